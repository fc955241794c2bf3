"""What is costly and repeats is cached within `memory`, once for a machine, and no batch shows it."""

import json
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.support import ROOT, assert_same, numbered_images, write_hdf5

COUNT = 48
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="caches are shared only on Linux")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name in ("image", "mask"):
        (folder / name).mkdir()
    for row in range(COUNT):
        size = (100 + row % 5 * 8, 120 + row % 3 * 16)
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(
            folder / f"image/{row}.{'png' if row % 8 == 3 else 'jpg'}"
        )
        Image.fromarray(rng.integers(0, 4, size, np.uint8)).save(folder / f"mask/{row}.png")
    return folder


def epochs(data, count=3, **options):
    """Return the batches of some epochs, and the bytes that each decoded. The batches are then written over."""
    batches, decoded = [], [0]
    with bw.Loader(data, 10, shuffle=True, seed=0, **options) as loader:
        for _ in range(count):
            for batch in loader:
                batches.append({name: [np.array(sample) for sample in values] for name, values in batch.items()})
                for sample in (sample for values in batch.values() for sample in values):
                    if isinstance(sample, np.ndarray):
                        sample[...] = 0
            decoded.append(loader.stats()["bytes_decoded"])
    return batches, np.diff(decoded).tolist()


def darkened(image):
    image //= 2
    return image


PIPELINES = {
    "nothing": [],
    "a random crop": [T.RandomResizedCrop(32), T.RandomHorizontalFlip()],
    "in place": [T.ColorJitter(0.5), T.RandomCrop(64)],
    "a function in place": [T.PerSample(darkened, thread_safe=True)],
    "a fixed size first": [T.Resize((24, 24)), T.RandomCrop(20, 2), T.ToFloat(), T.Normalize(0.5, 0.2)],
    "validation": [T.Resize(40), T.CenterCrop(32), T.ToFloat(), T.Normalize(0.5, 0.2), T.ChannelsFirst()],
    "a shorter side": [T.Resize(40), T.RandomErasing(1)],
    "larger first": [T.Resize((160, 160)), T.RandomVerticalFlip()],
}


@pytest.mark.parametrize("steps", PIPELINES)
@pytest.mark.parametrize("jpeg", ["exact", "fast"])
def test_batches_are_the_same_in_any_memory(photos, steps, jpeg):
    data, transforms = bw.open(photos / "image", jpeg=jpeg), {"image": PIPELINES[steps]}
    expected, uncached = epochs(data, transforms=transforms, memory=1, num_workers=0)
    for memory, workers in [("1GiB", 2), (40_000, 0), (1_000_000, 2)]:
        batches, decoded = epochs(data, transforms=transforms, memory=memory, num_workers=workers)
        assert_same(batches, expected)
        if memory == "1GiB" and jpeg == "exact":
            assert decoded[1:] == [0, 0]
    assert min(uncached) > 0


def test_masks_are_cached_and_still_follow(photos):
    data = bw.zip(
        bw.open(photos / "image").select("image"),
        bw.open({"mask": "mask/{id}.png"}, root=photos).select("mask"),
        by="position",
    )
    transforms = {"image": [T.Resize((48, 48)), T.RandomCrop(32)]}
    batches, decoded = epochs(data, transforms=transforms)
    assert_same(batches, epochs(data, transforms=transforms, memory=1)[0])
    assert decoded[1:] == [0, 0]


def test_a_field_is_kept_in_its_smallest_form(photos):
    data, room = bw.open(photos / "image").select("image"), COUNT * (32 * 32 * 3 + 1)
    assert epochs(data, transforms={"image": PIPELINES["validation"]}, memory=room)[1][1] == 0
    # Stored at the larger size, they would take 3.7 MB.
    assert epochs(data, transforms={"image": PIPELINES["larger first"]}, memory=2_400_000)[1][1] == 0


@pytest.mark.parametrize("share", [0.25, 0.5])
def test_the_part_that_fits_is_kept(photos, tmp_path, share):
    rows = np.random.default_rng(0).integers(0, 9, (200, 1000))
    compressed = bw.open(write_hdf5(tmp_path / "a.h5", {"x": rows}, chunks=(1, 1000), compression="gzip"))
    for data in (bw.open(photos / "image").select("image"), compressed):
        whole = epochs(data, 1, memory=1)[1][0]
        assert epochs(data, memory=int(share * whole))[1][2] / whole == pytest.approx(1 - share, abs=0.06)


def test_new_transforms_keep_the_cache_if_it_still_fits(photos):
    loader, decoded = bw.Loader(bw.open(photos / "image"), 16, seed=0), []
    for step in (T.RandomResizedCrop(16), T.RandomResizedCrop(24), T.Resize((8, 8)), T.Resize((12, 12))):
        loader.transforms = {"image": [step]}
        assert {batch["image"].shape[1:3] for batch in loader} == {step.size}
        decoded.append(loader.stats()["bytes_decoded"])
    assert (np.diff(decoded) > 0).tolist() == [False, True, True]


def test_a_damaged_image_is_an_error_in_every_epoch(photos, tmp_path):
    for row in range(3):
        content = (photos / f"image/{row}.jpg").read_bytes()
        (tmp_path / f"{row}.jpg").write_bytes(content[: 700 if row == 1 else None])
    loader = bw.Loader(bw.open(tmp_path), 3, max_errors=1, transforms={"image": [T.RandomResizedCrop(8)]})
    assert [batch["valid"].tolist() for _ in range(2) for batch in loader] == [[True, False, True]] * 2


@linux_only
def test_worker_processes_fill_one_cache(photos):
    data, transforms = bw.open(photos / "image"), {"image": PIPELINES["a random crop"]}
    batches, decoded = epochs(data, transforms=transforms, processes=True, num_workers=2)
    assert_same(batches, epochs(data, transforms=transforms, memory=1)[0])
    assert decoded[1:] == [0, 0]


RANK = """
    import json, os, re, sys, batchwell as bw
    sources = bw.open(sys.argv[2]), bw.open(sys.argv[3], along=0)
    loaders = [bw.Loader(data, 4, shuffle=True, shard=(int(sys.argv[1]), 4), num_workers=1) for data in sources]
    for line in sys.stdin:
        total = sum(int(sample.sum()) for loader in loaders for batch in loader for sample in batch["image"])
        files = set(re.findall(r"(\\d+) +/memfd:batchwell-cache", open("/proc/self/maps").read()))
        print(json.dumps([total, [loader.stats()["bytes_decoded"] for loader in loaders], sorted(files)]), flush=True)
"""


@linux_only
def test_four_ranks_decode_each_row_once_and_hold_one_copy(photos, tmp_path):
    rows = np.random.default_rng(0).integers(0, 9, (400, 500))
    chunked = write_hdf5(tmp_path / "a.h5", {"image": rows}, chunks=(20, 500), compression="gzip")
    images, before = bw.open(photos / "image")[:]["image"], set(os.listdir("/dev/shm"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    command = [sys.executable, "-c", textwrap.dedent(RANK)]
    ranks = [subprocess.Popen([*command, str(rank), photos / "image", chunked], **pipes) for rank in range(4)]
    try:
        for _ in range(3):
            for rank in ranks:
                print(file=rank.stdin, flush=True)
            totals, decoded, files = zip(*(json.loads(rank.stdout.readline()) for rank in ranks), strict=True)
            assert sum(totals) == rows.sum() + sum(int(image.sum()) for image in images)
        assert np.sum(decoded, axis=0).tolist() == [sum(image.nbytes for image in images), rows.nbytes]
        assert len(files[0]) == 2
        assert files == (files[0],) * 4
        links = [f"/proc/{ranks[0].pid}/fd/{name}" for name in os.listdir(f"/proc/{ranks[0].pid}/fd")]
        assert {os.stat(link).st_mode & 0o777 for link in links if "batchwell-cache" in os.readlink(link)} == {0o600}
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert set(os.listdir("/dev/shm")) <= before


@linux_only
def test_ranks_never_find_the_rows_of_other_data_or_of_an_earlier_loader(tmp_path):
    def rank_of(value, rank):
        Image.new("L", (4, 4), value).save(tmp_path / "0.bmp")
        Image.new("L", (4, 4), value).save(tmp_path / "1.bmp")
        loader = bw.Loader(bw.open(tmp_path), 1, shuffle=True, seed=0, shard=(rank, 2), output="image")
        assert {int(batch[0].max()) for _ in range(6) for batch in loader} == {value}
        return loader

    alive = [rank_of(1, 0), rank_of(1, 1), rank_of(2, 0), rank_of(2, 1)]
    assert [loader.stats()["bytes_decoded"] > 0 for loader in alive] == [True, False, True, False]


@pytest.mark.parametrize(
    ("storage", "options", "kept"),
    [
        ({}, {}, True),
        ({}, {"memory": 300 * 192}, False),
        ({}, {"memory": 300 * 400, "shard": (0, 4)}, True),
        ({"chunks": (1, 8, 8, 3), "compression": "gzip"}, {}, True),
    ],
)
def test_small_rows_are_read_once_if_they_fit(tmp_path, storage, options, kept):
    data = bw.open(write_hdf5(tmp_path / "d.h5", {"x": numbered_images(300)}, **storage)).with_index()
    loader, read = bw.Loader(data, 25, **options), []
    for _ in range(2):
        for batch in loader:
            assert_same(batch["x"], numbered_images(300)[batch["index"]])
            batch["x"][:] = 0
        read.append(loader.stats()["bytes_read"])
    assert read[1] == read[0] * (1 if kept else 2) > 0
    assert threading.active_count() < 10
