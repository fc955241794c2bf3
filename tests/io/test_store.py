"""The store reads ranges of many files in one call, whatever the platform and the limit on descriptors."""

import os
import pickle
import platform
import sys

import numpy as np
import pytest

import batchwell as bw
from batchwell import ext
from tests.support import assert_same, numbered_images, run_python, write_hdf5

CONTENT = np.random.default_rng(0).integers(0, 256, (5, 100_000), np.uint8)


@pytest.fixture
def files(tmp_path):
    for number, content in enumerate(CONTENT):
        content.tofile(tmp_path / str(number))
    return ext.FileSet(child.file() for child in ext.Location(tmp_path).children())


def read(files, owners, offsets, sizes):
    out = np.empty(sum(max(size, 0) for size in sizes), np.uint8)
    files.read_ranges(np.array(offsets), np.array(sizes), out, ext.ReadContext(), np.array(owners))
    return out


def sliced(owners, offsets, sizes):
    return np.concatenate([CONTENT[o, at : at + size] for o, at, size in zip(owners, offsets, sizes, strict=True)])


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="known only for this platform")
def test_the_fast_path_is_on():
    from batchwell.codecs import filter_kernels
    from batchwell.io import local_kernels

    assert (local_kernels.CAN_READ, local_kernels.CAN_ADVISE, local_kernels.CAN_CHECK) == (True, True, True)
    assert filter_kernels.HAS_C_FUNCTIONS


@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_ranges_of_several_files_are_read_end_to_end(files, cold, seed):
    for file in files if cold and hasattr(os, "posix_fadvise") else ():
        with open(file.path) as handle:
            os.fsync(handle.fileno())
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    rng = np.random.default_rng(seed)
    # Few distinct sizes and places, so that many ranges are neighbours, in one file or in two.
    ranges = rng.integers(5, size=300), rng.integers(4, size=300) * 9000, rng.choice([0, 7, 9000], 300)
    for _ in ("opened by the kernel", "from the pool"):
        assert_same(read(files, *ranges), sliced(*ranges))
    assert_same(read(pickle.loads(pickle.dumps(files)), *ranges), sliced(*ranges))


@pytest.mark.parametrize("largest", [3, 300, 3000])
def test_ranges_with_small_gaps_leave_out_what_lies_between(files, largest):
    edges = np.cumsum(np.random.default_rng(0).integers(largest, size=100_000))
    edges = edges[edges <= 100_000]
    chosen = np.flatnonzero(np.random.default_rng(1).random(len(edges) - 1) < 0.5)
    ranges = chosen * 2 // len(edges), edges[chosen], np.diff(edges)[chosen]
    assert_same(read(files, *ranges), sliced(*ranges))


@pytest.mark.parametrize(("offset", "size"), [(99_995, 10), (-1, 4), (2**62, 4), (10, -4)])
def test_a_range_outside_its_file_is_an_error_that_names_it(files, offset, size):
    with pytest.raises(bw.DataError, match=r"/3: .*bytes.*truncated or damaged"):
        read(files, [0, 3], [0, offset], [4, size])


@pytest.mark.parametrize("held", [False, True])
def test_a_changed_file_is_named(files, held):
    if held:
        read(files, range(5), [0] * 5, [1] * 5)
    os.utime(files[2].path, (1, 1))
    assert_same(read(files, [1, 4], [5, 5], [9, 9]), sliced([1, 4], [5, 5], [9, 9]))
    with pytest.raises(bw.DataError, match="/2: the file was changed"):
        read(files, range(5), [0] * 5, [1] * 5)


@pytest.mark.skipif(sys.platform == "win32", reason="limits the descriptors")
@pytest.mark.parametrize("missing", ["", "1", "posix_fadvise,statx"])
def test_more_files_than_descriptors_read_the_same_on_any_platform(tmp_path, missing):
    for number, part in enumerate(np.split(numbered_images(600), 100)):
        write_hdf5(tmp_path / f"{number}.h5", {"x": part})
    code = """
        import os, resource, batchwell as bw
        from batchwell.io import local_kernels
        from tests.support import assert_same, numbered_images, resources
        resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))
        before, data = resources()[1], bw.open("*.h5").with_index()
        for batch in bw.Loader(data, 70, shuffle=True, num_workers=4):
            assert_same(batch["x"], numbered_images(600)[batch["index"]])
        assert 0 < resources()[1] - before <= 20
        data.close()
        assert resources()[1] == before
        os.truncate("50.h5", 2500)
        try:
            data[:]
        except bw.DataError as error:
            print(local_kernels.CAN_READ, local_kernels.CAN_CHECK, "50.h5" in str(error))
    """
    printed = run_python(code, cwd=tmp_path, env={"BATCHWELL_NO_NATIVE": missing})
    assert printed == f"{missing != '1'} {not missing} True\n"


class Bucket(ext.Store):
    """This is a store of three methods, over bytes in memory."""

    def __init__(self, objects):
        self.objects = objects

    def stat(self, key):
        if key not in self.objects:
            raise FileNotFoundError(key)
        return ext.Stamp(len(self.objects[key]), ("etag",))

    def list(self, prefix):
        return [ext.Entry(key, False) for key in self.objects]

    def read_many(self, keys, owners, offsets, sizes, out):
        pieces = [
            self.objects[keys[o].path][at : at + size] for o, at, size in zip(owners, offsets, sizes, strict=True)
        ]
        out[:] = np.frombuffer(b"".join(pieces), np.uint8)


def test_a_column_reads_from_any_store():
    bucket = Bucket({"a": b"head" + bytes(range(12)), "b": b"xy"})
    column = ext.ContiguousColumn(ext.File(bucket, "a"), "x", 4, (4, 3), np.dtype(np.uint8))
    assert column.read(np.array([3, 0]), ext.ReadContext()).tolist() == [[9, 10, 11], [0, 1, 2]]
    assert ext.File(bucket, "a").read(1, 3) == b"ead"
    out = np.zeros(5, np.uint8)
    assert bucket.read_whole(["b", "a", "missing", "b"], out).tolist() == [0, 2, 2, 2, 4]
    assert out.tobytes() == b"xyxy\0"
