"""Tests that the commands say what a sample is and what is in doubt, with choices that work when pasted."""

import shlex
from pathlib import Path

import numpy as np
import pytest

import batchwell as bw
from tests.tools.samples import hdf5_file, image_folder, noise


@pytest.fixture(params=["order", "sample files", "left out"])
def doubtful(request, batchwell):
    """This is a source, in the words of a command, that opens with one doubt."""
    if request.param == "left out":
        arrays = {f"{split}/x": noise(10, 4, 4) for split in ("train", "test")}
        hdf5_file(Path("my data.h5"), {**arrays, "mean": np.zeros(3)})
        return ["my data.h5"]
    for number in range(5):
        np.save(f"case {number}.npy", noise(64, 48) if request.param == "sample files" else noise(10 + number, 4))
    return ["case*.npy"] if request.param == "sample files" else ["case 1.npy", "case 0.npy"]


def test_info_starts_with_what_a_sample_is(batchwell, tmp_path):
    image_folder(tmp_path / "pets", ("train",))
    hdf5_file(tmp_path / "a.h5", {"x": noise(10, 4)})
    hdf5_file(tmp_path / "b.h5", {"r0/x": noise(4), "r1/x": noise(4)})
    for words, sample in [
        (["pets"], "one image file: 'image' is uint8"),
        (["image={label}/{id}.png", "--root", "pets/train"], "one file for each pattern"),
        (["a.h5"], "one row of each array: 'x' is uint8 (4,)."),
        (["a.h5", "--records", "/"], "one whole file: 'x' is uint8 (10, 4)."),
        (["b.h5"], "one of the file's records"),
    ]:
        assert batchwell("info", *words).out.splitlines()[1].startswith(f"  A sample is {sample}")


def test_info_reports_a_doubt_and_does_not_warn(batchwell, doubtful):
    shown = batchwell("info", *doubtful)
    (doubt,) = batchwell("info", *doubtful, "--json").json["doubts"]
    assert not shown.err
    assert shown.out.index(doubt["cause"][1:]) < shown.out.index("Splits")
    assert doubt["choices"]
    for choice in doubt["choices"]:
        assert choice["info"] in shown.out
        after = batchwell(*shlex.split(choice["info"])[1:], "--json").json
        assert (list(after["fields"]), after["doubts"]) == (list(eval(choice["open"], {"bw": bw}).fields), [])


@pytest.mark.parametrize("words", [["check"], ["pack", "out file.h5"], ["bench", "--seconds", "0.01"], ["preview"]])
def test_other_commands_warn_with_commands_that_settle_it(batchwell, doubtful, words):
    warning, *choices = batchwell(words[0], *doubtful, *words[1:]).err.splitlines()
    assert warning.startswith("Warning: ")
    assert choices
    for line in choices:
        program, *again = shlex.split(line, comments=True)
        assert (program, again[0], batchwell(*again).err) == ("batchwell", words[0], "")
        assert set(words) <= set(again)


def test_a_recipe_gets_its_choices_in_python(batchwell):
    for number in range(2):
        np.save(f"{number}.npy", noise(10 + number, 4))
    Path("run.yaml").write_text("data:\n  source: [1.npy, 0.npy]\ntrain:\n  batch_size: 2\n")
    assert "\n    sort=False  # " in batchwell("check", "run.yaml").err
    (doubt,) = batchwell("info", "run.yaml", "--json").json["doubts"]
    assert [(one["open"], one["info"]) for one in doubt["choices"]] == [("sort=True", None), ("sort=False", None)]
