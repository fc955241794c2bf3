"""Episodes and windows in recipes, and in the commands."""

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.support import DATA, assert_same, write_hdf5

ROBOMIMIC, PUSHT = DATA / "sequences" / "robomimic.hdf5", DATA / "sequences" / "diffusion_policy.h5"


def recipe(folder, text):
    (folder / "r.yaml").write_text(text)
    return folder / "r.yaml"


def test_a_recipe_holds_out_episodes_and_then_cuts_them(tmp_path):
    text = f"""
data: {{source: {PUSHT}, fields: [img, action, state], axes: {{img: hwc}}}}
episodes: {{ends: episode_ends}}
holdout: 0.34
windows:
  fields:
    img: -1:1
    action: range(0, 6, 2)
    goal: [state, last]
    now: [state, 0]
    near: [state, [-1, 1]]
    whole: [state, null]
  pad: [all, all]
  fill: {{action: 0}}
train:
  batch_size: 5
  shuffle: false
  transforms:
    - Stack: {{names: [now, goal], into: x}}
    - img: [{{Transpose: tchw}}]
"""
    ends = bw.open(PUSHT, fields=["episode_ends"])[:]["episode_ends"]
    runs = bw.open(PUSHT, fields=["img", "action", "state"], axes={"img": "hwc"}).episodes(ends=ends)
    fields = {"img": range(-1, 1), "action": [0, 2, 4], "goal": ("state", "last"), "now": ("state", 0)}
    fields |= {"near": ("state", [-1, 1]), "whole": ("state", None)}
    stages = [T.Stack(["now", "goal"], "x"), {"img": [T.Transpose("tchw")]}]
    for section, rows in zip(("train", "val"), runs.holdout(0.34), strict=True):
        expected = bw.Loader(rows.windows(fields, pad="all", fill={"action": 0}), 5, transforms=stages)
        assert_same(list(bw.Recipe.load(recipe(tmp_path, text)).loader(section)), list(expected))


@pytest.mark.parametrize(
    ("episodes", "lengths"),
    [
        (True, [9]),
        ("run", [2, 3, 4]),
        ({"by": "run"}, [2, 3, 4]),
        ({"ends": [4, 9]}, [4, 5]),
        ({"ends": "timeouts"}, [9]),
        ({"ends": ["terminals", "timeouts"]}, [3, 6]),
    ],
)
def test_the_ways_to_tell_episodes(episodes, lengths, tmp_path):
    arrays = {"run": np.repeat([7, 3, 5], [2, 3, 4]), "terminals": np.arange(9) == 2, "timeouts": np.arange(9) // 8}
    settings = {"data": str(write_hdf5(tmp_path / "d.h5", arrays)), "episodes": episodes}
    loaded = bw.Recipe.load({**settings, "train": {"batch_size": 1}, "test": {"split": "all", "episodes": False}})
    assert (list(map(len, loaded.dataset("train")[:]["run"])), len(loaded.dataset("test"))) == (lengths, 9)


@pytest.mark.parametrize(
    ("windows", "message"),
    [
        ("{stride: 2}", "windows needs fields"),
        ("{fields: {actions: 0:4}, strid: 2}", "Did you mean 'stride'"),
        ("{fields: {actions: range(0, 4)}}", "a range such as 0:16"),
        ("{fields: {actions: 0:4:0}}", "step is not 0"),
        ("{fields: {action: 0:4}}", "Did you mean 'actions'"),
    ],
)
def test_a_mistake_in_windows_names_its_line(windows, message, tmp_path):
    with pytest.raises(bw.DataError, match=f"line 3.*{message}"):
        bw.Recipe.load(recipe(tmp_path, f"data: {ROBOMIMIC}\ntrain:\n  windows: {windows}\n  split: train")).dataset(
            "train"
        )


def test_info_reports_episodes_and_named_splits(batchwell):
    splits = batchwell("info", ROBOMIMIC, "--json").json["splits"]
    whole = batchwell("info", ROBOMIMIC, "--split", "all", "--json").json["splits"]["all"]
    assert whole["episodes"] == {"count": 11, "steps": 60, "shortest": 3, "median": 5, "longest": 9}
    assert (splits["train"]["episodes"]["steps"], splits["valid"]["episodes"]["steps"]) == (52, 8)
    assert all(word in batchwell("info", ROBOMIMIC).out for word in ("Episodes", "use windows()"))
    assert "Episodes" not in batchwell("info", DATA / "records" / "fixed.h5").out


def test_every_command_takes_a_recipe_of_windows(batchwell, tmp_path):
    windows = "{fields: {obs/agentview_image: -1:1, actions: 0:4}, pad: all}"
    path = recipe(tmp_path, f"data: {ROBOMIMIC}\nwindows: {windows}\ntrain: {{split: train}}\nval: {{split: valid}}")
    report = batchwell("info", path, "--json").json
    assert report["sample"].startswith("A sample is one window of an episode")
    assert (report["splits"]["val"]["rows"], report["splits"]["val"]["episodes"]["count"]) == (8, 2)
    assert batchwell("check", path, "--json").json["rows"] == {"train": 52, "val": 8}
    assert batchwell("bench", path, "--seconds", 0.05, "--json").json["samples"]
    batchwell("preview", path)
    with Image.open("preview.png") as picture:
        assert picture.width > 500
    batchwell("pack", path, "packed.h5")
    assert_same(bw.open("packed.h5", split="val")[:], bw.Recipe.load(path).dataset("val")[:])


def colours_across(picture, wanted):
    """Return which of the `wanted` colours the picture has, from left to right."""
    pixels = np.asarray(picture)
    columns = {colour: np.flatnonzero((pixels == colour).all(axis=2).sum(axis=0) > 20) for colour in wanted}
    return sorted((colour for colour in wanted if len(columns[colour])), key=lambda colour: columns[colour][0])


def test_preview_shows_a_window_as_a_strip_of_its_frames():
    colours = [(200, 10, 10), (10, 200, 10), (10, 10, 200), (200, 200, 10)]
    frames = np.broadcast_to(np.array(colours, "u1")[:, None, None], (4, 12, 12, 3))
    windows = bw.from_arrays({"x": frames}).episodes().windows({"x": [3, 0, 1]})
    assert colours_across(bw.preview(windows), colours) == [colours[3], colours[0], colours[1]]


def test_preview_shows_a_patch_by_its_three_middle_slices():
    volume = np.zeros((1, 16, 16, 16), "u1")
    volume[0, 8, :6, :6], volume[0, :6, 8, :6], volume[0, :6, :6, 8], volume[0, 3, 3, 3] = 70, 140, 210, 100
    patches = bw.from_arrays({"x": volume}).windows({"x": (range(16),) * 3})
    greys = [(grey,) * 3 for grey in (70, 140, 210, 100)]
    assert colours_across(bw.preview(patches), greys) == greys[:3]
