import platform
import shlex
import sys

import h5py
import numpy as np
import pytest

import batchwell as bw
from tests.support import COMMAND, DATA, corpus_files, run_python
from tests.tools.samples import hdf5_file, image_folder, noise


def pasted(line):
    return eval(line, {"bw": bw})


def test_info_starts_with_what_a_sample_is(batchwell, tmp_path):
    image_folder(tmp_path / "pets", ("train",))
    hdf5_file(tmp_path / "a.h5", {"x": noise(10, 4)})
    hdf5_file(tmp_path / "b.h5", {"demo0/x": noise(4), "demo1/x": noise(4)})
    for words, sample in [
        (["pets"], "one image file: 'image' is uint8"),
        (["image={label}/{id}.png", "--root", "pets/train"], "one file for each pattern"),
        (["a.h5"], "one row of each array: 'x' is uint8 (4,)."),
        (["a.h5", "--records", "/"], "one record, which has a name of its own: 'x' is uint8 (10, 4)."),
        (["b.h5"], "one record"),
    ]:
        assert batchwell("info", *words).out.splitlines()[1].startswith(f"  A sample is {sample}")


def test_it_lists_what_was_skipped(batchwell, tmp_path):
    hdf5_file(tmp_path / "a.h5", {"train/x": noise(10, 4), "test/x": noise(5, 4), "mean": np.zeros(4)})
    assert batchwell("info", "a.h5", "--json").json["skipped"] == ["/mean"]
    assert "Skipped, as no part of the samples\n  /mean\n" in batchwell("info", "a.h5").out


def test_a_recipe_gets_its_choices_in_python(batchwell, tmp_path):
    hdf5_file(tmp_path / "a.h5", {"ann": noise(10, 4), "bo": noise(10, 4)})
    (tmp_path / "run.yaml").write_text("data: a.h5\ntrain:\n  batch_size: 2\n")
    error = batchwell("check", "run.yaml", status=1).err
    assert all(words in error for words in ("run.yaml, line 1", "records='*'", "along=0"))


def test_it_describes_splits_fields_and_storage(batchwell, tmp_path):
    image_folder(tmp_path / "pets", ("train", "val"))
    text = batchwell("info", "pets").out
    for words in ("folder", "val", "uint8", "(None, None, 3)", "hwc", "'cat', 'dog'", "image files", "direct", "full"):
        assert words in text
    report = batchwell("info", "pets", "--json", "--mode", "L").json
    assert {name: split["rows"] for name, split in report["splits"].items()} == {"train": 6, "val": 6}
    assert report["fields"]["label"]["classes"] == ["cat", "dog"]
    assert report["open"] == "bw.open('pets', split='train', mode='L')"
    assert pasted(report["open"])[0]["image"].shape == (10, 12)


def test_a_bad_chunk_shape_is_named_and_the_suggested_pack_cures_it(batchwell, tmp_path, store_reads):
    x = np.random.default_rng(0).random((800, 8, 300), np.float32)
    hdf5_file(tmp_path / "my data.h5", {"x": x, "y": np.arange(800)}, chunks=(200, 1, 19), compression=1)
    assert "chunk shape (200, 1, 19) of 'x' is the problem" in batchwell("info", "my data.h5").out
    report = batchwell("info", "my data.h5", "--memory", "2MiB", "--json").json
    # A single row would take a quarter of the file.
    assert sum(store_reads) < x.nbytes / 50
    assert report["splits"]["all"]["shuffle"] == "blocks"
    assert report["fields"]["x"]["storage"]["amplification"] == pytest.approx(200 * 304 / 300)
    _, *command = shlex.split(report["pack"])
    batchwell(*command)
    after = batchwell("info", command[-1], "--memory", "2MiB", "--json").json
    assert (after["splits"]["all"]["shuffle"], after["amplification"], after["pack"]) == ("full", 1, None)
    loader = bw.Loader(pasted(after["open"]), 800, shuffle=True, memory="2MiB")
    (batch,) = loader
    assert loader.stats()["shuffle"] == "full"
    np.testing.assert_array_equal(batch["x"], x[batch["y"]])


def test_it_says_why_h5py_reads_a_field(batchwell, tmp_path):
    hdf5_file(tmp_path / "a.h5", {"x": np.arange(40).reshape(10, 4)}, scaleoffset=0)
    storage = batchwell("info", "a.h5", "--json").json["fields"]["x"]["storage"]
    text = batchwell("info", "a.h5").out
    assert not storage["direct"]
    assert "through h5py" in text
    assert storage["fallback"] in text


def test_an_ambiguous_file_shows_its_tree_and_choices_that_work(batchwell, tmp_path):
    hdf5_file(tmp_path / "a.h5", {"data/x": noise(10, 4), "data/y": np.arange(10), "a,b=c": np.arange(7)})
    text = batchwell("info", "a.h5").out
    assert all(words in text for words in ("data/", "x: uint8 (10, 4)", "fields="))
    choices = batchwell("info", "a.h5", "--json").json["choices"]
    assert [len(pasted(choice["open"])) for choice in choices] == [10, 7, 1]
    for choice in choices:
        assert batchwell(*shlex.split(choice["info"])[1:], "--json").json["open"] == choice["open"]
    assert "One choice is --fields" in batchwell("check", "a.h5", status=1).err


def test_a_file_with_no_rows_shows_its_tree(batchwell, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["settings/rate"], file["nothing"], file["loop"] = 0.5, h5py.Empty("f4"), h5py.SoftLink("/")
    text = batchwell("info", "a.h5").out
    assert all(words in text for words in ("settings/", "rate: float64 scalar", "no arrays of rows"))


def test_a_small_file_that_claims_many_rows_is_described(batchwell, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (1 << 40, 4), "f4", chunks=(1024, 4), compression=1)
    assert batchwell("info", "a.h5", "--missing", "fill", "--json").json["splits"]["all"]["rows"] == 1 << 40


def test_a_broken_split_is_shown_beside_the_others(batchwell):
    report = batchwell("info", DATA / "fuel/overlap.hdf5", "--json").json
    assert "differ in length" in report["splits"]["unequal"]["problem"]
    assert len(pasted(report["open"]))


@pytest.mark.parametrize("path", corpus_files("hdf5"), ids=lambda path: path.name)
def test_every_file_of_the_corpus_is_described(path, batchwell):
    assert batchwell("info", path, "--missing", "fill").out.count("\n") > 4
    report = batchwell("info", path, "--missing", "fill", "--json").json
    if "open" in report:
        assert len(pasted(report["open"])) in [split["rows"] for split in report["splits"].values()]
    else:
        assert report["problem"]
        assert report["outline"]


def test_the_objects_of_an_image_are_not_taken_for_images_to_pad(batchwell):
    report = batchwell("info", str(DATA / "detection/annotations/instances_train.json"), "--json").json
    assert report["sample"].startswith("A sample is one image, with its objects")
    assert report["splits"]["all"]["episodes"] is None
    assert [text for text in report["advice"] if "shape of" in text or "axes" in text] == [
        "The shape of 'image' may vary, so a batch of it is a list. Resize or RandomResizedCrop makes it an array."
    ]


@pytest.mark.parametrize("setting", ["", "1"])
def test_fast_paths_that_are_off_are_named(tmp_path, setting):
    if not setting and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the fast paths are known only for Linux on x86-64")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.zeros((8, 4)), chunks=(1, 4), compression="gzip")
    printed = run_python(COMMAND, "info", tmp_path / "a.h5", "--json", env={"BATCHWELL_NO_NATIVE": setting})
    expected = "The fast path is off for reading local files, decompressing chunks, because BATCHWELL_NO_NATIVE is set."
    assert (expected in printed) if setting else ("fast path" not in printed)
