"""The caller owns each batch, and buffers are reused only once nothing refers to them."""

import os
import weakref

import numpy as np
import pytest

import batchwell as bw
from batchwell._native import buffers
from tests.loader.streams import joined
from tests.support import assert_same, numbered_images, run_python, write_hdf5


@pytest.mark.parametrize("keep", ["batch", "view", "memoryview", "tensor"])
def test_what_the_caller_keeps_never_changes(tmp_path, keep):
    x = numbered_images(600, (64, 64, 3))
    part = {"batch": lambda b: b, "view": lambda b: b.reshape(10, -1).T, "memoryview": memoryview}.get(keep)
    part = part or (lambda b: pytest.importorskip("torch").from_numpy(b)[1:])
    loader = bw.Loader(bw.open(write_hdf5(tmp_path / "d.h5", {"x": x})), 10, output="x")
    kept = [part(batch) for step, batch in enumerate(loader) if step % 3 == 0]
    for batch in loader:
        batch[:] = 0
    assert_same(kept, [part(x[start : start + 10]) for start in range(0, 600, 30)])
    assert_same(np.concatenate(list(loader)), x)


def test_buffers_that_nothing_refers_to_are_reused():
    loader = bw.Loader(
        bw.from_arrays({"x": numbered_images(600, (64, 64, 3))}), 10, output="x", num_workers=0, prefetch=1
    )
    # Weak references, since a freed buffer's id and address would be used again without any pool.
    buffers = [weakref.ref(batch.base) for batch in loader]
    assert all(buffer() is not None for buffer in buffers)
    assert len({id(buffer()) for buffer in buffers}) <= 3


def test_a_batch_of_many_fields_does_not_search_the_pool_for_each(monkeypatch):
    x, tried = np.zeros((256 * 4, 65), np.float32), []
    loader = bw.Loader(bw.from_arrays({f"f{number}": x for number in range(1000)}), 256, num_workers=0)
    for _ in loader:
        pass
    count = buffers.reference_count
    monkeypatch.setattr(buffers, "reference_count", lambda *buffer: tried.append(1) or count(*buffer))
    for _ in loader:
        pass
    assert 4 * 1000 <= len(tried) <= 3 * 4 * 1000


def test_changing_a_batch_does_not_change_what_the_loader_keeps(chunked):
    loader = bw.Loader(chunked, 50)
    for _ in range(2):
        for batch in loader:
            batch["x"][:], batch["row"][:] = 0, 0
    assert_same(joined(loader), chunked[:])


@pytest.mark.skipif(os.name != "posix", reason="forks")
def test_a_batch_does_not_change_under_a_forked_child():
    code = """
        import os, numpy as np, batchwell as bw
        data = bw.from_arrays({"x": np.repeat(np.arange(200, dtype="int32")[:, None], 8192, 1)})
        wait, go = os.pipe()
        for step, batch in enumerate(bw.Loader(data, 4, output="x", num_workers=1, processes=True)):
            if step == 1 and not os.fork():
                os.read(wait, 1)
                print(batch[:, -1].tolist(), flush=True)
                os._exit(0)
            batch[:2] = -1
        os.write(go, b"!")
        os.wait()
    """
    assert run_python(code) == "[4, 5, 6, 7]\n"
