"""No holdout, fold or split expression puts the same file, stored row or step on both sides."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit

import batchwell as bw
from tests.support import write_hdf5


def values(data, field="x"):
    return {value for sample in data[:][field] for value in np.ravel(sample).tolist()}


def assert_apart(data, field="x", **options):
    for train, val in [*(data.holdout(0.3, seed=seed, **options) for seed in range(4)), *data.kfold(2, **options)]:
        assert len(train) + len(val) == len(data)
        assert len(train) * len(val)
        assert values(train, field).isdisjoint(values(val, field))


def picture(path, value):
    path.parent.mkdir(exist_ok=True)
    Image.new("L", (2, 2), value).save(path)


def packed(data, folder):
    bw.write(folder / "packed.h5", data, overwrite=True)
    return bw.open(folder / "packed.h5")


@pytest.fixture
def photos(tmp_path):
    for number in range(12):
        picture(tmp_path / f"photos/{number}.png", number)
    return tmp_path / "photos"


def captions(photos, numbers, suffix=".csv", **options):
    table = {"file": [f"{number}.png" for number in numbers], "label": [number % 2 for number in numbers]}
    path = photos.parent / f"captions{suffix}"
    if suffix == ".csv":
        path.write_text(
            "file,label\n" + "".join(f"{file},{label}\n" for file, label in zip(*table.values(), strict=True))
        )
    else:
        pq.write_table(pa.table(table), path)
    return bw.open(path, root=photos, **options)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_rows_of_one_image_stay_together_through_every_view(photos, suffix):
    data = captions(photos, [*range(12)] * 3, suffix)
    weights = bw.from_arrays({"weight": np.ones(36)})
    views = [data, data.subset(slice(None, 3, -1)), data.cache(), bw.zip(weights, data), packed(data, photos.parent)]
    for view in views:
        assert_apart(view, "image")
        assert_apart(view, "image", stratify="label")
    assert_apart(data, "image", group=np.arange(36) % 12 // 2 + (np.arange(36) > 30) * 6)
    assert_apart(captions(photos, [*range(12)] * 3, suffix, fields=["file", "label"]), "file")


def test_a_splitter_that_parts_an_image_is_refused_but_a_fold_column_is_obeyed(photos):
    data = captions(photos, [*range(12)] * 2)
    for train, val in data.folds(GroupKFold(3)):
        assert values(train, "image").isdisjoint(values(val, "image"))
    with pytest.raises(ValueError, match="both sides"):
        data.folds(KFold(2))
    assert len(bw.zip(data, bw.from_arrays({"fold": np.arange(24) // 12})).folds("fold")) == 2


def test_rows_that_share_any_file_of_a_pattern_stay_together(tmp_path):
    for take in range(18):
        picture(tmp_path / f"noisy/{take // 3}_{take}.png", 100 + take)
        picture(tmp_path / f"clean/{take // 3}.png", take // 3)
    assert_apart(bw.open({"x": "noisy/{id}_{take}.png", "y": "clean/{id}.png"}, root=tmp_path), "y")


def test_a_joined_picture_is_shared_but_a_joined_number_is_not(photos):
    questions = bw.from_arrays({"about": [str(row % 12) for row in range(36)]})
    assert_apart(questions.join(bw.open(photos), on=("about", "path")), "image")
    weights = bw.from_arrays({"about": list(map(str, range(12))), "weight": np.arange(12)})
    assert questions.join(weights, on="about").holdout(0.3)[1][:]["about"] == questions.holdout(0.3)[1][:]["about"]


def test_a_row_that_is_repeated_stays_on_one_side(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"x": np.arange(20)})
    assert_apart(bw.concat([bw.open(path), bw.open(path).subset(slice(5, 15))]))
    assert_apart(bw.open(path, split="all+all[:10]"))
    assert_apart(bw.from_arrays({"x": np.arange(20)}).subset(np.arange(50) % 20))


def test_a_folder_that_is_opened_twice_has_the_same_files(photos):
    folder = bw.open(photos).select("image")
    for other in (folder, bw.open(photos), captions(photos, range(12))):
        assert_apart(bw.concat([folder, other.select("image").subset([7, 2, 9, 4])]), "image")


def test_other_rows_of_one_file_are_not_taken_for_the_same(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"day": np.arange(6), "night": np.arange(6, 10)})
    both = bw.concat([bw.open(path, fields={"x": name}) for name in ("day", "night")])
    assert values(both.split("all[6:]")) == {6, 7, 8, 9}


def test_ordinary_rows_are_divided_without_tracing_each(photos, monkeypatch):
    monkeypatch.setattr("batchwell.dataset.lineage._Boxes.row_by_row", None)
    arrays = bw.from_arrays({"x": np.arange(12)})
    for data in (arrays, bw.open(photos), bw.zip(bw.open(photos), arrays).subset([9, 1, 5, 3, 0])):
        data.holdout(0.2)[0].holdout(0.2)[0].split("all[1:]")


def test_rows_that_share_nothing_are_divided_as_scikit_learn_divides_them():
    twins = bw.concat([bw.from_arrays({"x": np.zeros(10)}) for _ in range(2)]).with_index()
    _, expected = next(ShuffleSplit(1, test_size=5, random_state=3).split(np.zeros(20)))
    assert twins.holdout(0.25, seed=3)[1][:]["index"].tolist() == sorted(expected)


def test_a_percentage_moves_to_the_edge_of_an_image_and_other_cuts_are_refused(photos):
    data = captions(photos, np.arange(36) // 3)
    train, val = data.split("all[:70%]"), data.split("all[70%:]")
    assert (len(train), len(val)) == (24, 12)
    assert (len(data.split("all[:25]")), len(data.split("all[24:]"))) == (25, 12)
    with pytest.raises(ValueError, match=r"both sides.*holdout"):
        data.split("all[25:]")
    with pytest.raises(ValueError, match=r"both sides.*holdout"):
        captions(photos, [*range(12)] * 3).split("all[50%:]")


def test_windows_are_sliced_between_episodes_or_where_they_do_not_overlap(tmp_path):
    runs = bw.from_arrays({"x": np.arange(200).reshape(10, 20)}).windows({"x": range(5)})
    tiles = bw.from_arrays({"x": np.arange(200)}).episodes().windows({"x": range(5)}, stride=5)
    for data in (runs, tiles, packed(runs, tmp_path)):
        train, val = data.split("all[:77%]"), data.split("all[77%:]")
        assert len(train) + len(val) == len(data)
        assert values(train).isdisjoint(values(val))


def test_slices_that_share_no_step_still_stay_with_their_volume():
    slices = bw.from_arrays({"x": np.arange(100).reshape(10, 10)}).windows({"x": 0})
    assert (len(slices.split("all[:77%]")), len(slices.split("all[77:]"))) == (80, 23)
    with pytest.raises(ValueError, match="both sides"):
        slices.folds(KFold(3))
    assert len(slices.holdout(0.25, group=np.arange(100))[1]) == 25


def test_one_episode_is_divided_only_where_its_windows_do_not_overlap(tmp_path):
    volume = bw.from_arrays({"x": np.arange(144).reshape(1, 12, 12)})
    assert_apart(volume.windows({"x": (range(4), range(4))}, stride=4))
    overlapping = volume.windows({"x": (range(4), range(4))}, stride=3)
    for data in (overlapping, packed(overlapping, tmp_path)):
        with pytest.raises(ValueError, match="one episode"):
            data.holdout(0.5)
        with pytest.raises(ValueError, match="both sides"):
            data.split("all[50%:]")


def test_a_series_may_be_folded_in_time_with_a_gap():
    windows = bw.from_arrays({"x": np.arange(60)}).episodes().windows({"x": range(4)})
    folds = windows.folds(TimeSeriesSplit(3, gap=3))
    assert all(values(train).isdisjoint(values(val)) for train, val in folds)
    with pytest.raises(ValueError, match="both sides"):
        windows.folds(TimeSeriesSplit(3, gap=2))


@pytest.mark.parametrize("seed", range(12))
def test_episodes_that_overlap_in_their_stored_rows_stay_together(seed, tmp_path):
    random = np.random.default_rng(seed)
    steps = bw.open([write_hdf5(tmp_path / f"{n}.h5", {"x": np.arange(3000) + 3000 * n}) for n in range(3)])
    # These are selected as a range, as runs and as a list of rows.
    views = [steps, steps.split("all[:3500]+all[4000:]"), steps.subset(np.arange(9000))]
    starts = [*random.integers(2900, 3100, 5), *random.integers(3400, 4100, 12), 0, 8000]
    episodes = bw.concat(
        views[number % 3].subset(slice(start, start + 60)).episodes(ends=[25, 60])
        for number, start in enumerate(starts)
    )
    windows = episodes.windows({"x": [-2, 0, 3]}, stride=int(random.integers(1, 9)), pad="all")
    for data in (episodes, windows, packed(windows, tmp_path)):
        assert_apart(data)
    assert_apart(windows, group=np.arange(len(windows)))


def test_packed_splits_that_share_rows_give_them_once_and_keep_them_together(tmp_path):
    data = bw.from_arrays({"x": np.arange(12)})
    both = packed({"small": data.subset([7, 2]), "full": data}, tmp_path)
    assert both.split("all")[:]["x"].tolist() == [7, 2, 0, 1, 3, 4, 5, 6, 8, 9, 10, 11]
    assert_apart(both.split("small+full"))
    bw.write(tmp_path / "again.h5", both)
    assert len(bw.open(tmp_path / "again.h5", split="all")) == 12


def test_packed_splits_whose_rows_only_have_the_same_numbers_keep_them_all(tmp_path):
    source = bw.open(write_hdf5(tmp_path / "a.h5", {"train/x": np.arange(6), "test/x": np.arange(6, 12)}))
    train = source.split("train[:4]")
    doubled = train.cache(transforms={"x": [bw.transforms.PerBatch(lambda x: 2 * x)]})
    splits = {"train": train, "test": source.split("test[:4]"), "doubled": doubled}
    assert len(packed(splits, tmp_path).split("all")) == 12


@pytest.mark.parametrize("seed", range(40))
def test_any_chain_of_views_is_divided_without_a_leak_or_refused(seed):
    random = np.random.default_rng(seed)

    def view(data):
        start, size = int(random.integers(len(data))), len(data) // 3 + 2
        runs = [data.subset(rows) for rows in (slice(start, start + size), slice(0), slice(size))]
        drawn = data.subset(random.integers(len(data), size=size))
        return [data, bw.concat(runs), drawn, data.subset(slice(None, None, -2))][random.integers(4)]

    steps = view(view(bw.from_arrays({"x": np.arange(3600).reshape(600, 6)})))
    episodes = view(steps.episodes(ends=np.unique([*random.integers(1, len(steps), 30), len(steps)])))
    offsets = [range(-1, 2), (range(2), range(2))][seed % 2]
    windows = view(episodes.windows({"x": offsets}, stride=int(random.integers(1, 5)), pad="all"))
    divisions = []
    for data in (steps, episodes, windows):
        with contextlib.suppress(ValueError):
            divisions.append(data.holdout(0.3))
        with contextlib.suppress(ValueError):
            divisions.append((data.split("all[:60%]"), data.split("all[60%:]")))
    assert divisions
    assert all(values(train).isdisjoint(values(val)) for train, val in divisions)


def test_a_list_that_repeats_its_images_keeps_each_on_one_side(tmp_path):
    paths = [tmp_path / f"p{row}.png" for row in range(10)]
    for row, path in enumerate(paths):
        Image.new("L", (2, 2), row).save(path)
    train, val = ({int(image.max()) for image in side[:]["image"]} for side in bw.open(paths * 3).holdout(0.3))
    assert (len(train), len(val), train & val) == (7, 3, set())
