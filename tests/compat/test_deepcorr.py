import json
import pickle
import random
import shutil

import numpy as np
import pytest
import yaml

from batchwell import DataError
from batchwell.compat.deepcorr import Dataset, Generator
from tests.support import DATA, assert_same

FOLDER = DATA / "deepcorr"
RECORDED = json.loads((FOLDER / "expected.json").read_text())
with np.load(FOLDER / "expected.npz") as arrays:
    X, Y = arrays["x"], arrays["y"]
H5 = "data/tordata300.h5"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "run", copy_function=shutil.copyfile))


def configure(**changes):
    config = yaml.safe_load((FOLDER / "config.yml").read_text())
    config["data"] |= changes
    with open("changed.yml", "w") as file:
        yaml.safe_dump(config, file)
    return "changed.yml"


def rows_of(batches):
    """The file's row behind each sample, whose label must be that row's."""
    rows = []
    for x, y in batches:
        batch_rows = [int(np.flatnonzero((sample.reshape(8, 300) == X).all(axis=(1, 2)))[0]) for sample in x]
        assert_same(y, Y[batch_rows])
        rows += batch_rows
    return rows


@pytest.mark.filterwarnings("ignore:cv_i=4")
@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda c: f"{c['cv_i']}-{c['in_mem']}-{c['channel_last']}")
@pytest.mark.parametrize("part", ["train", "val", "test"])
def test_recorded_cases(case, part):
    dataset = Dataset(cv_i=case["cv_i"], in_mem=case["in_mem"], channel_last=case["channel_last"])
    generator, expected = getattr(dataset, f"{part}_generator"), case[part]
    batches = list(generator.epoch())
    assert (generator.ids, generator.spe) == (expected["ids"], expected["spe"])
    # The original left the channel axis out in memory, shuffled validation, and reversed the test rows.
    sample = (8, 300, 1) if case["channel_last"] else (1, 8, 300)
    assert [x.shape for x, _ in batches] == [(shape[0], *sample) for shape in expected["x_shapes"]]
    assert all(x.dtype == expected["x_dtype"] and x.flags.c_contiguous for x, _ in batches)
    order = sorted if part == "train" else list
    assert order(rows_of(batches)) == order(expected["ids"])


@pytest.mark.parametrize("name", ["crossval_indices.pkl", "crossval_indices_numpy2.pkl"])
def test_folds_from_either_numpy(name):
    assert Dataset(configure(crossval_indices_path=f"data/{name}")).crossval_dict == RECORDED["folds"]


def test_training_on_all_rows_warns():
    with pytest.warns(UserWarning, match="validation overlaps"):
        dataset = Dataset(cv_i=9)
    assert dataset.train_generator.ids == dataset.val_generator.ids


def test_the_configs_seed_alone_sets_a_new_order_each_epoch():
    def orders(config, keep_generator, **options):
        dataset = Dataset(config, **options)
        generator = dataset.train_generator
        list(dataset.val_generator.epoch())
        return [rows_of((generator if keep_generator else dataset.train_generator).epoch()) for _ in range(3)]

    state, first = random.getstate(), orders("config.yml", True)
    assert random.getstate() == state
    assert len(set(map(tuple, first))) == 3
    assert orders("config.yml", False, in_mem=False) == first != orders(configure(seed=1), True)


def test_test_only_scores_another_file_without_loading_the_rest():
    config = configure(h5_path="absent.h5", crossval_indices_path="absent.pkl")
    dataset = Dataset(config, test_only=True, h5_path=H5)
    assert dataset.x is None
    assert rows_of(dataset.test_generator.epoch()) == [8, 9, 16, 17]
    with pytest.raises(ValueError, match="test_only=False"):
        _ = dataset.train_generator


def test_changing_a_batch_leaves_the_data_alone():
    dataset = Dataset()
    for x, _ in dataset.test_generator.epoch():
        x[:] = 0
    assert_same([dataset.x, dataset.y], [X, Y])


def test_bad_arguments_and_configs():
    with pytest.raises(ValueError, match="cv_i must be at least 0"):
        Dataset(cv_i=-1)
    with pytest.raises(DataError, match="holds 4 folds, but n_fold is 6"):
        Dataset(configure(n_fold=6), cv_i=5)
    with pytest.raises(IndexError, match="Row 18"):
        list(Generator([18], H5, 2).epoch())
    for text, problem in [("data: {}", r"data\.h5_path is missing"), ("a: !!python/name:print", "plain YAML")]:
        with open("bad.yml", "w") as file:
            file.write(text)
        with pytest.raises(DataError, match=problem):
            Dataset("bad.yml")


def test_the_folds_pickle_cannot_run_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "folds.pkl").write_bytes(pickle.dumps({"train_0": Touches(), "val_0": [1]}))
    with pytest.raises(DataError, match=r"folds\.pkl"):
        Dataset(configure(crossval_indices_path=str(tmp_path / "folds.pkl")))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("source", [{}, {"x": X, "y": Y}, {"x": X[:, None], "y": Y}], ids=["file", "arrays", "4-D"])
def test_a_generator_made_directly(source):
    generator = Generator([5, 0, 5], None if source else H5, 2, is_test=True, channel_last=False, **source)
    assert_same(list(generator.epoch()), [(X[[5, 0], None], Y[[5, 0]]), (X[[5], None], Y[[5]])])
    assert list(Generator([], H5, 2, **source).epoch()) == []


@pytest.mark.parametrize("source", [{}, {"x": X, "y": Y}], ids=["file", "arrays"])
def test_append_and_feed_can_be_replaced(source):
    class Feeds(Generator):
        def feed(self, x, y):
            return super().feed(x + x, y + y)

    class Appends(Generator):
        def append(self, x, y, i):
            super().append(x, y, i)
            super().append(x, y, i)

    plain = rows_of(Generator(range(6), H5, 1, **source).epoch())
    for kind in (Feeds, Appends):
        batches = list(kind(range(6), H5, 1, **source).epoch())
        assert batches[0][0].shape == (2, 8, 300, 1)
        assert rows_of(batches) == np.repeat(plain, 2).tolist()
