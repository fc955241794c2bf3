import json
import os
import pickle

import numpy as np
import pytest
from sklearn.model_selection import GroupKFold, PredefinedSplit, StratifiedShuffleSplit, TimeSeriesSplit

import batchwell as bw
from tests.support import DATA

PATIENT = np.repeat(np.arange(20), 7)
LABEL = (PATIENT < 5).astype(int)
SLICES = bw.from_arrays({"label": LABEL[:, None], "patient": [f"p{n}" for n in PATIENT]}).with_index()


def rows(dataset):
    return dataset.select("index")[:]["index"]


@pytest.mark.parametrize("stratify", [None, "label", LABEL])
@pytest.mark.parametrize("group", [None, "patient", PATIENT])
def test_folds_and_holdouts_divide_the_rows(stratify, group):
    options = {"stratify": stratify, "group": group}
    folds, held = SLICES.kfold(5, **options), SLICES.holdout(0.2, **options)
    assert sorted(np.concatenate([rows(val) for _, val in folds])) == list(range(140))
    for train, val in ([rows(part) for part in pair] for pair in [*folds, held]):
        assert sorted([*train, *val]) == list(range(140))
        assert len(val) == 28
        assert bool(set(PATIENT[train]) & set(PATIENT[val])) == (group is None)
        assert stratify is None or LABEL[val].sum() == 7
    assert rows(SLICES.holdout(0.2, **options)[1]).tolist() == rows(held[1]).tolist()
    assert len({tuple(rows(SLICES.holdout(0.2, seed=seed, **options)[1])) for seed in range(4)}) > 1


def test_a_rare_tag_reaches_every_fold():
    tags = np.zeros((100, 3), np.float32)
    tags[:, 0], tags[::2, 1], tags[:5, 2] = 1, 1, 1
    folds = bw.from_arrays({"tags": tags}).kfold(5, stratify="tags")
    assert [val[:]["tags"][:, 2].sum() for _, val in folds] == [1] * 5


@pytest.mark.parametrize(
    ("divide", "message"),
    [
        (lambda d: d.kfold(21, group="patient"), r"more folds \(21\) than groups \(20\)"),
        (lambda d: d.kfold(1), "k must be at least 2"),
        (lambda d: d.holdout(1.0), "fraction"),
        (lambda d: d.holdout(0.1, stratify="lable"), "Did you mean 'label'"),
        (lambda d: d.holdout(0.1, stratify=[0, 1]), "140 rows"),
        (lambda d: d.holdout(0.1, stratify=PATIENT / 3), "needs classes"),
        (lambda d: d.folds("nothing"), "neither a file nor"),
        (lambda d: d.folds(GroupKFold(2)), "group="),
    ],
)
def test_bad_arguments_are_refused_by_name(divide, message):
    with pytest.raises(ValueError, match=message):
        divide(SLICES)


@pytest.mark.parametrize(("splitter", "group"), [(TimeSeriesSplit(3), None), (GroupKFold(4), PATIENT)])
def test_a_splitter_gives_its_own_folds(splitter, group):
    found = [[rows(part).tolist() for part in pair] for pair in SLICES.folds(splitter, group=group)]
    assert found == [[part.tolist() for part in pair] for pair in splitter.split(LABEL, groups=group)]


def test_a_fold_column_means_what_it_does_in_scikit_learn():
    fold = np.array([2, 0, -1, 2, 0, 1])
    found = bw.from_arrays({"fold": fold}).with_index().folds("fold")
    assert [[rows(part).tolist() for part in pair] for pair in found] == [
        [part.tolist() for part in pair] for pair in PredefinedSplit(fold).split()
    ]


@pytest.mark.parametrize("name", ["crossval_indices.pkl", "crossval_indices_numpy2.pkl"])
def test_a_fold_file_names_rows_of_the_source(name):
    folder = DATA / "deepcorr" / "data"
    source = bw.open(folder / "tordata300.h5")
    everything = np.load(DATA / "deepcorr" / "expected.npz")["x"]
    expected = pickle.loads((folder / "crossval_indices_numpy2.pkl").read_bytes())
    folds = source.split("train").folds(folder / name)
    assert len(folds) == 4
    for number, (train, val) in enumerate(folds):
        np.testing.assert_array_equal(train[:]["x"], everything[expected[f"train_{number}"]])
        np.testing.assert_array_equal(val[:]["x"], everything[expected[f"val_{number}"]])
    with pytest.raises(bw.DataError, match="not in this dataset"):
        source.split("test").folds(folder / name)


@pytest.mark.parametrize("form", ["json", "npz", *range(6)])
def test_fold_files_of_every_form_load(tmp_path, form):
    content = {
        "train_0": np.array([9, 3], ">i4"),
        "val_0": [np.int64(5)],
        "train_1": np.array([5]),
        "val_1": range(3, 4),
    }
    path = tmp_path / "folds.npz"
    if form == "npz":
        np.savez(path, **content)
    elif form == "json":
        path.write_text(json.dumps({key: np.asarray(value).tolist() for key, value in content.items()}), "utf-8-sig")
    else:
        path.write_bytes(pickle.dumps(content, form))
    found = SLICES.subset([9, 5, 3]).folds(path)
    assert [[rows(part).tolist() for part in pair] for pair in found] == [[[9, 3], [5]], [[5], [3]]]


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train_0": [1, 2], "val_0": [2, 3]}, "overlap"),
        ({"train_0": [1], "val_0": [2], "train_1": [2]}, "val_1 is missing"),
        ({"train_0": [1.5], "val_0": [2]}, "row numbers"),
        ({"train_0": [-1], "val_0": [2]}, "not in this dataset"),
        ({"train_0": np.array([1], object), "val_0": [2]}, "not allowed"),
        ({"train_0": Runs("made"), "val_0": [2]}, "mkdir, which is not allowed"),
        ([1, 2], "expected the keys"),
    ],
)
def test_bad_fold_files_are_refused(tmp_path, monkeypatch, content, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folds.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(bw.DataError, match=rf"folds\.pkl.*{message}"):
        SLICES.folds("folds.pkl")
    assert os.listdir() == ["folds.pkl"]


@pytest.mark.parametrize("seed", range(10))
def test_a_grouped_holdout_keeps_every_class(seed):
    group = np.repeat(np.arange(100), 5)
    held = bw.from_arrays({"y": group % 10, "g": group}).holdout(0.15, stratify="y", group="g", seed=seed)[1]
    assert len(held) == 75
    assert set(np.bincount(held[:]["y"], minlength=10)) == {5, 10}


@pytest.mark.parametrize("seed", range(5))
def test_a_holdout_too_small_for_the_classes_gives_each_its_share_rounded(seed):
    labels = np.repeat(np.arange(21), [60, *[3] * 20])
    held = bw.from_arrays({"y": labels}).holdout(0.1, stratify="y", seed=seed)[1][:]["y"]
    assert sorted(np.unique(held, return_counts=True)[1]) == [1] * 6 + [6]


def test_a_seed_holds_out_the_rows_that_scikit_learn_does():
    rng = np.random.default_rng(0)
    for seed in range(300):
        # Classes of equal sizes have equal remainders, among which lots are drawn.
        sizes = rng.choice(rng.integers(2, 60, 4), rng.integers(1, 12))
        labels = rng.permutation(np.repeat(rng.choice(40, len(sizes), replace=False), sizes))
        count = int(rng.integers(len(sizes), len(labels) - len(sizes) + 1))
        _, expected = next(StratifiedShuffleSplit(1, test_size=count, random_state=seed).split(labels, labels))
        data = bw.from_arrays({"label": labels}).with_index()
        _, held = data.holdout(count / len(labels), seed=seed, stratify="label")
        assert rows(held).tolist() == sorted(expected)


def test_a_seed_gives_the_grouped_folds_that_scikit_learn_does():
    groups = np.random.default_rng(0).integers(0, 300, 400)
    expected = GroupKFold(5, shuffle=True, random_state=3).split(groups, groups=groups)
    folds = bw.from_arrays({"group": groups}).with_index().kfold(5, seed=3, group="group")
    assert [[rows(side).tolist() for side in fold] for fold in folds] == [[a.tolist(), b.tolist()] for a, b in expected]
