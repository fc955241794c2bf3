"""LeRobot's folders, against the values that its own `LeRobotDataset` gave for folders that it wrote."""

import ast
import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T

pytest.importorskip("av")

from tests.video.films import AV1, damage_packet, numbers_in, picture, write_video

DATA = Path(__file__).parents[1] / "data" / "lerobot"
TOP, WRIST = "observation.images.top", "observation.images.wrist"
NUMBERS = [100 * episode + step for episode, length in enumerate((5, 4, 7)) for step in range(length)]
both_versions = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def copied(tmp_path, version):
    return Path(shutil.copytree(DATA / version, tmp_path / version))


def change_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_column(path, name, change):
    table = pq.read_table(path)
    values = pa.array(change(table[name].to_numpy().copy()), table[name].type)
    pq.write_table(table.set_column(table.column_names.index(name), name, values), path)


def second_video(root):
    return root / f"videos/chunk-000/{TOP}/episode_000001.mp4"


@both_versions
def test_windows_give_what_lerobot_gives(version):
    expected = np.load(DATA / f"{version}.npz")
    frames = bw.open(DATA / version)
    assert frames.splits == ("train",)
    assert frames.fields[TOP] == bw.Field(np.dtype(np.uint8), (64, 96, 3), "hwc", "image")
    offsets = dict.fromkeys(frames.fields, 0) | {TOP: [-2, 0], "observation.state": [-1, 0], "action": range(4)}
    (batch,) = bw.Loader(frames.episodes("episode_index").windows(offsets, pad="all"), 16)
    assert set(frames.fields) == {name for name in expected if not name.endswith("_is_pad")}
    for name, values in expected.items():
        if name.endswith("_is_pad"):
            np.testing.assert_array_equal(batch[name.replace("_is_pad", "_valid")], ~values)
        elif name in (TOP, WRIST):
            assert np.abs(np.moveaxis(batch[name], -1, -3)[..., ::7, ::7].astype(int) - values).max() <= 3
        else:
            np.testing.assert_array_equal(batch[name], values, strict=name != "task")


@both_versions
@pytest.mark.filterwarnings("ignore:.*The shuffle mixes only")
@pytest.mark.parametrize(
    "options", [{}, {"memory": 200_000}, {"memory": 200_000, "num_workers": 2}, {"processes": True}]
)
@pytest.mark.parametrize("has_windows", [False, True])
def test_every_frame_comes_once_with_its_row(version, options, has_windows):
    data = bw.open(DATA / version, fields=[TOP, WRIST, "episode_index", "index"])
    if has_windows:
        data = data.episodes("episode_index").windows(dict.fromkeys(data.fields, 0))
    batches = list(bw.Loader(data, 3, shuffle=True, seed=0, transforms={TOP: T.Resize((32, 48))}, **options))
    rows = np.concatenate([batch["index"] for batch in batches])
    assert sorted(rows) == list(range(16)) != rows.tolist()
    for camera in (TOP, WRIST):
        shown = np.concatenate([numbers_in(batch[camera]) for batch in batches])
        np.testing.assert_array_equal(shown, np.take(NUMBERS, rows))


def test_a_group_of_pictures_is_decoded_once_in_an_epoch():
    windows = bw.open(DATA / "v3.0").episodes("episode_index").windows({TOP: [-1, 0]}, pad="all")
    loader = bw.Loader(windows, 2, shuffle=True, num_workers=0)
    list(loader)
    assert loader.stats()["bytes_decoded"] == 16 * 64 * 96 * 3


@both_versions
def test_a_dataset_survives_pickling_closing_and_packing(tmp_path, version):
    data = bw.open(DATA / version)
    expected = data[:]
    bw.write(tmp_path / "packed.h5", data)
    data.close()
    for same in (pickle.loads(pickle.dumps(data)), data, bw.open(tmp_path / "packed.h5")):
        np.testing.assert_array_equal(same[:][TOP], expected[TOP])
        assert same[:]["task"] == expected["task"]


@both_versions
def test_splits_are_ranges_of_episodes(tmp_path, version):
    change_info(root := copied(tmp_path, version), splits={"train": "0:2", "test": "2:3"})
    np.testing.assert_array_equal(numbers_in(bw.open(root, split="test")[:][TOP]), NUMBERS[9:])
    assert len(bw.open(root, split="train")) == 9


@pytest.mark.parametrize("is_packed", [False, True])
def test_no_split_parts_an_episode(tmp_path, is_packed):
    path = DATA / "v3.0"
    if is_packed:
        bw.write(path := tmp_path / "packed.h5", {"train": bw.open(DATA / "v3.0")})
    frames = bw.open(path, fields=["index"])
    episodes = [list(range(5)), list(range(5, 9)), list(range(9, 16))]
    assert sorted(val.column("index").tolist() for _, val in frames.kfold(3)) == episodes
    for seed in range(3):
        assert frames.holdout(0.3, seed=seed)[1].column("index").tolist() in episodes
    assert [len(bw.open(path, split=split)) for split in ("train[:65%]", "train[65%:]")] == [9, 7]
    with pytest.raises(ValueError, match="an episode"):
        bw.open(path, split="train[80%:]")


@pytest.mark.parametrize("name", ["observation.state", "action"])
def test_statistics_are_those_that_lerobot_wrote(name):
    frames, stats = bw.open(DATA / "v3.0"), json.loads((DATA / "v3.0/meta/stats.json").read_text())[name]
    expected = [stats[figure] for figure in ("mean", "std", "min", "max")]
    np.testing.assert_allclose([*frames.mean_std(name), *frames.min_max(name)], expected, atol=1e-5)


def test_fields_have_their_shapes_whatever_the_parquet_files_declare(tmp_path):
    path, images = copied(tmp_path, "v3.0") / "data/chunk-000/file-000.parquet", []
    for number in NUMBERS:
        Image.fromarray(picture(number)).save(file := io.BytesIO(), "png")
        images.append({"bytes": file.getvalue(), "path": f"{number}.png"})
    columns = pq.read_table(path).to_pydict()
    pq.write_table(pa.table(columns | {TOP: images}), path)
    features = json.loads((DATA / "v3.0/meta/info.json").read_text())["features"]
    change_info(tmp_path / "v3.0", features=features | {TOP: {"dtype": "image", "shape": [3, 64, 96]}})
    (batch,) = bw.Loader(bw.open(tmp_path / "v3.0"), 16)
    assert (batch["action"].shape, batch[TOP].shape) == ((16, 3), (16, 64, 96, 3))
    np.testing.assert_array_equal(batch["action"], columns["action"])
    np.testing.assert_array_equal(numbers_in(batch[TOP]), NUMBERS)


@pytest.mark.parametrize("folders", [(DATA, "v3.0"), (DATA / "v3.0", ".")])
def test_a_zip_opens_as_its_folder_does(tmp_path, folders):
    frames = bw.open(shutil.make_archive(tmp_path / "robot", "zip", *folders))
    np.testing.assert_array_equal(numbers_in(frames[:][TOP]), NUMBERS)


def test_a_folder_of_datasets_is_refused_with_a_list_that_opens():
    with pytest.raises(bw.DataError, match="not one LeRobot dataset") as refusal:
        bw.open(DATA)
    both = bw.open(ast.literal_eval(str(refusal.value).rpartition("open")[2].rstrip(".")))
    np.testing.assert_array_equal(numbers_in(both[:][TOP]), NUMBERS * 2)


def test_an_absent_file_is_refused_unless_its_episode_is_to_be_dropped(tmp_path):
    second_video(root := copied(tmp_path, "v2.1")).unlink()
    with pytest.raises(bw.DataError, match=r"episode_000001\.mp4.*absent"):
        bw.open(root)
    with pytest.warns(bw.LayoutWarning, match="1 episodes"):
        np.testing.assert_array_equal(numbers_in(bw.open(root, missing="drop")[:][TOP]), NUMBERS[:5] + NUMBERS[9:])
    assert len(bw.open(root, fields=[WRIST, "task"])) == 16


def test_an_episode_with_fewer_rows_than_its_length_is_refused(tmp_path):
    path = copied(tmp_path, "v3.0") / "data/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(path).take([row for row in range(16) if row != 6]), path)
    with pytest.raises(bw.DataError, match=r"file-000\.parquet: episode 1 has 3 rows, but its length is 4"):
        bw.open(tmp_path / "v3.0")
    with pytest.warns(bw.LayoutWarning):
        rest = bw.open(tmp_path / "v3.0", missing="drop")
    np.testing.assert_array_equal(numbers_in(rest[:][WRIST]), NUMBERS[:5] + NUMBERS[9:])


def second_timestamps(root, shift):
    change_column(
        root / "data/chunk-000/episode_000001.parquet", "timestamp", lambda times: times + shift * np.arange(4)
    )


FAULTS = {
    "4 rows, but 3 frames": lambda root: write_video(second_video(root), 3, AV1, fps=10),
    "4 rows, but 5 frames": lambda root: write_video(second_video(root), 5, AV1, fps=10),
    "frame 3 is 0.150 s from its time": lambda root: write_video(second_video(root), 4, AV1, fps=20),
    "has frame_index 2 and the timestamp 0.260": lambda root: second_timestamps(root, 0.03),
    r"height and width \(64, 64\)": lambda root: write_video(second_video(root), [picture(0, 64, 64)] * 4, AV1, fps=10),
    "damaged": lambda root: [damage_packet(second_video(root), frame) for frame in (0, 2)],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_episode_is_an_error_of_its_own_rows(tmp_path, message):
    FAULTS[message](root := copied(tmp_path, "v2.1"))
    windows = bw.open(root).episodes("episode_index").windows({TOP: 0, "index": 0})
    with pytest.raises(bw.DataError, match=rf"episode_000001\.mp4.*{message}"):
        list(bw.Loader(windows, 4))
    (batch,) = bw.Loader(windows, 16, max_errors=4)
    np.testing.assert_array_equal(np.flatnonzero(~np.asarray(batch["valid"])), [5, 6, 7, 8])
    np.testing.assert_array_equal(numbers_in(batch[TOP]), np.take(NUMBERS, batch["index"]))


def test_timestamps_may_drift_by_less_than_half_a_frame(tmp_path):
    second_timestamps(root := copied(tmp_path, "v2.1"), 0.01)
    np.testing.assert_array_equal(numbers_in(bw.open(root)[:][TOP]), NUMBERS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codebase_version": "v1.6"}, "Convert it"),
        ({"video_path": "../{video_key}.mp4"}, "outside the folder"),
        ({"data_path": "{episode_index.real}"}, "not a template"),
        ({"total_episodes": 4}, "3 distinct episodes"),
        ({"fps": None}, "cannot be read"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, changes, message):
    change_info(root := copied(tmp_path, "v2.1"), **changes)
    with pytest.raises(bw.DataError, match=message):
        bw.open(root)
