import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from tests.support import DATA
from tests.tools.samples import assert_holds, hdf5_file, image_folder, noise, splits_of

RECIPE = """
data: {source: pets}
holdout: 0.5
train:
  batch_size: 2
  shuffle: true
  transforms: {image: [{RandomResizedCrop: 8}, ToFloat, {Normalize: {mean: 0.5, std: 0.2}}]}
"""


@pytest.fixture
def recipe(tmp_path):
    image_folder(tmp_path / "pets")
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return bw.Recipe.load(tmp_path / "recipe.yaml")


def test_help_and_version(batchwell):
    assert batchwell("--version").out == f"batchwell {bw.__version__}\n"
    for command in ("info", "preview", "bench", "check", "pack", "demo"):
        assert command in batchwell("--help").out
        assert "Usage" in batchwell(command, "--help").out


def test_every_command_takes_a_recipe(batchwell, recipe):
    report = batchwell("info", "recipe.yaml", "--json").json
    assert (list(report["splits"]), report["open"]) == (
        ["train", "val"],
        "bw.Recipe.load('recipe.yaml').loader('train')",
    )
    assert batchwell("check", "recipe.yaml", "--json").json["rows"] == {"train": 3, "val": 3}
    batchwell("preview", "recipe.yaml", "--output", "grid.png")
    with Image.open("grid.png") as picture:
        np.testing.assert_array_equal(picture, bw.preview(recipe.loader("train", seed=0)))
    timing = batchwell("bench", "recipe.yaml", "--seconds", 0.05, "--json").json
    assert (timing["split"], timing["batch_size"], timing["stage_seconds"]["transform"] > 0) == ("train", 2, True)
    batchwell("pack", "recipe.yaml", "out.h5")
    assert_holds("out.h5", {name: recipe.dataset(name) for name in ("train", "val")})


def test_check_fails_only_on_unreadable_data(batchwell, tmp_path):
    hdf5_file(tmp_path / "a.h5", {"train/x": np.full((2, 3), np.nan), "test/x": np.full((1, 3), np.nan)})
    text = batchwell("check", "a.h5").out
    assert all(words in text for words in ("6 NaN", "train[0] = test[0]", "Every row is readable"))
    (image_folder(tmp_path / "pets") / "dog/1.png").write_bytes(b"")
    assert "dog/1.png" in batchwell("check", "pets", status=1).out
    report = batchwell("check", "pets", "--json", status=1).json
    assert (report["ok"], report["unreadable"][0]["rows"]) == (False, [4])


def test_pack_takes_splits_flags_and_several_files(batchwell, tmp_path):
    source = DATA / "fuel/vlen.hdf5"
    batchwell("pack", source, "out.h5", "--compression", "gzip")
    assert_holds("out.h5", splits_of(bw.open(source)))
    assert "--overwrite" in batchwell("pack", source, "out.h5", status=1).err
    assert batchwell("pack", source, "out.h5", "--split", "train[:2]", "--overwrite", "--json").json["rows"] == {
        "train": 2
    }
    parts = [hdf5_file(tmp_path / f"{n}.h5", {"x": noise(2, 3, 4, seed=n), "y": [n, n]}) for n in (2, 10)]
    batchwell("pack", *parts, "out.h5", "--overwrite", "--fields", "image=/x", "--axes", "image=hw")
    assert_holds("out.h5", {"all": bw.open(parts, fields={"image": "/x"}, axes={"image": "hw"})})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["info", "missing.h5"], "no such file"),
        (["info", "cut.h5"], "truncated"),
        (["info", "a.h5", "--split", "tran"], "Did you mean 'train'"),
        (["info", "a.h5", "--axes", "hw"], "FIELD=VALUE"),
        (["info", "a.h5", "--memory", "lots"], "512MiB"),
        (["info", "recipe.yaml", "--mode", "L"], "under data"),
        (["check", "recipe.yaml", "--split", "test"], "Unknown section"),
        (["check", "a.h5", "--fields", "{"], "--fields"),
        (["bench", "a.h5", "--seconds", "nan"], "above 0"),
        (["preview", "a.h5", "--output", "a.h5"], ".png"),
        (["preview", "a.h5", "--output", "no/grid.png"], "does not exist"),
        (["preview", "pets", "--output", "pets/cat/0.png"], "its own source"),
        (["pack", "a.h5", "./a.h5", "--overwrite"], "its own source"),
        (["pack", "recipe.yaml", "recipe.yaml", "--overwrite"], "its own source"),
    ],
)
def test_an_error_is_one_line(arguments, words, batchwell, recipe, tmp_path):
    whole = hdf5_file(tmp_path / "a.h5", {"train/x": noise(4, 3), "test/x": noise(2, 3)}).read_bytes()
    (tmp_path / "cut.h5").write_bytes(whole[:-100])
    outcome = batchwell(*arguments, status=1)
    assert (outcome.out, outcome.err.count("\n")) == ("", 1)
    assert words in outcome.err


def test_markup_and_escapes_in_names_do_nothing(batchwell, tmp_path):
    name = "[red]:smile:[link=a]\x1b]0;title\x07\x9b2J\u202e\r\n"
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file[name] = np.full((3, 2), np.nan)
        file[name].attrs["scale_factor"] = "\x1b[2J"
        file.create_dataset("y", data=[0, 0, 0], dtype=h5py.enum_dtype({f"[/]{name}": 0}))
    hdf5_file(tmp_path / "b.h5", {name: [1, 2, 3], "y": [1, 2]})
    outcomes = [
        batchwell(command, path, status=None) for command in ("info", "check") for path in ("a.h5", "b.h5", name)
    ]
    assert "scale_factor" in outcomes[0].out
    for outcome in outcomes:
        assert (outcome.out + outcome.err).replace("\n", "").isprintable()
        assert r"[red]:smile:[link=a]\x1b]0;title" in outcome.out + outcome.err


@pytest.mark.skipif(os.name != "posix", reason="closes a pipe")
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_ends_it_quietly(form):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "batchwell", "info", DATA / "fuel/slices.hdf5", *form]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, timeout=240, check=False)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.skipif(os.name != "posix", reason="opens a terminal")
def test_progress_shows_only_on_a_terminal(batchwell, monkeypatch):
    source = DATA / "fuel/slices.hdf5"
    assert batchwell("check", source, "--json").err == ""
    screen, terminal = os.openpty()
    os.set_blocking(screen, False)
    with open(terminal, "w", encoding="utf-8") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        patch.setenv("TERM", "xterm")
        assert batchwell("check", source, "--split", "train", "--json").json["ok"]
        assert b"Checking train" in os.read(screen, 1 << 16)
    os.close(screen)
