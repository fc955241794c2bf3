"""Files that are larger than `memory` are shuffled well, and each chunk is decoded about once."""

import sys

import h5py
import numpy as np
import pytest

import batchwell as bw
from tests.loader.streams import ORDERS, SMALL, joined
from tests.support import assert_same, numbered_images, run_python, write_hdf5

DECODED_ONCE = 68 * 3 * 192


@pytest.mark.parametrize("order", ORDERS)
def test_each_chunk_is_decoded_once_a_pass_or_once_for_all(chunked, order):
    loader = bw.Loader(chunked, 16, **ORDERS[order])
    list(loader), list(loader)
    assert loader.stats()["bytes_decoded"] == DECODED_ONCE * (2 if "memory" in ORDERS[order] else 1)
    assert loader.stats()["shuffle"] == {"function": "sampler", "full": "full", "blocks": "blocks"}.get(order, "none")


def test_automatic_chunks_count_as_one_block_for_each_range_of_rows(tmp_path):
    x = numbered_images(3000, (32, 32, 3)) // 64
    loader = bw.Loader(bw.open(write_hdf5(tmp_path / "d.h5", {"x": x}, compression="gzip")), 64, shuffle=True, seed=0)
    list(loader), list(loader)
    assert x.nbytes <= loader.stats()["bytes_decoded"] < 1.2 * x.nbytes


def test_too_few_blocks_warn(chunked):
    remedies = r"d\.h5.*memory=.*cache\(directory\).*batchwell pack"
    with pytest.warns(UserWarning, match=remedies):
        bw.Loader(chunked, 4, shuffle=True, memory=5000)


def test_either_word_pins_the_shuffle(chunked, tmp_path):
    pinned = bw.Loader(chunked, 16, shuffle="full", memory=SMALL, seed=0)
    assert_same(list(pinned), list(bw.Loader(chunked, 16, shuffle=True, seed=0)))
    plain = bw.open(write_hdf5(tmp_path / "d.h5", {"row": np.arange(50_000)}))
    for memory in (40_000, "1GiB"):
        loader = bw.Loader(plain, 500, shuffle="blocks", memory=memory, seed=0)
        rows = joined(loader)["row"]
        assert loader.stats()["shuffle"] == "blocks"
        assert sorted(rows) == list(range(50_000)) != rows.tolist()
    assert bw.Loader(plain, 500, shuffle=True, memory=40_000, seed=0).stats()["shuffle"] == "full"


@pytest.mark.filterwarnings("ignore:.*mixes only")
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("memory", [300, 4000, 30_000, "1MiB"])
def test_fields_of_different_chunks_in_several_files_stay_together(tmp_path, shuffle, memory):
    x = numbered_images(240)
    for part, rows in enumerate(np.split(np.arange(240), [100, 130])):
        with h5py.File(tmp_path / f"{part}.h5", "w") as file:
            file.create_dataset("x", data=x[rows], chunks=(20, 4, 8, 3), compression="gzip" if part != 1 else None)
            file.create_dataset("z", data=x[rows, :3], chunks=(7, 3, 8, 3), compression="lzf")
            file.create_dataset("text", data=[str(row).encode() for row in rows], chunks=(9,), compression="gzip")
            file["row"] = rows
    found = joined(bw.Loader(bw.open(tmp_path / "*.h5"), 16, shuffle=shuffle, memory=memory))
    assert sorted(found["row"]) == list(range(240))
    assert_same(
        [found["x"], found["z"], found["text"].astype(int)], [x[found["row"]], x[found["row"], :3], found["row"]]
    )


def test_a_sorted_file_mixes_well_with_room_for_a_hundred_blocks(tmp_path):
    arrays = {"x": np.zeros((64_000, 256), np.uint8), "y": np.arange(64_000) // 640}
    data = bw.open(write_hdf5(tmp_path / "d.h5", arrays, chunks=(64, 256), compression="lzf"))

    def classes(**options):
        return np.mean([len(set(batch["y"])) for batch in bw.Loader(data, 256, shuffle=True, seed=0, **options)])

    assert classes(memory=100 * 64 * 256) >= 0.8 * classes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("row_bytes", "shuffle"), [(4096, ""), (4096, "shuffle"), (784, "shuffle")])
def test_a_file_twenty_times_the_memory_stays_within_it(tmp_path, row_bytes, shuffle):
    memory, width = 32 << 20, row_bytes // 4
    rows = 20 * memory // row_bytes // 4096 * 4096 + 4096
    with h5py.File(tmp_path / "d.h5", "w") as file:
        x = file.create_dataset("x", (rows, width), np.int32, chunks=(128, width // 2), compression="lzf")
        for start in range(0, rows, 4096):
            x[start : start + 4096] = np.arange(start, start + 4096, dtype=np.int32)[:, None].repeat(width, 1)
        file.create_dataset("y", data=np.arange(rows), compression="gzip", compression_opts=1)
    code = """
        import sys, warnings, numpy as np, batchwell as bw
        from tests.support import resident_bytes
        data, options = bw.open("d.h5"), {"shuffle": bool(sys.argv[1]), "output": ("x", "y"), "num_workers": 2}
        with warnings.catch_warnings(action="ignore"):
            for _ in bw.Loader(data.subset(slice(4096)), 128, memory="1MiB", **options):
                pass
        seen = np.ones(len(data), np.uint8)
        open("/proc/self/clear_refs", "w").write("5")
        idle = resident_bytes()
        for x, y in bw.Loader(data, 128, memory="32MiB", **options):
            np.add.at(seen, y, x[:, -1] == y)
        print(resident_bytes("VmHWM") - idle, (seen == 2).all())
    """
    growth, every_row_once = run_python(code, shuffle, cwd=tmp_path).split()
    assert every_row_once == "True"
    assert int(growth) <= 1.3 * memory
