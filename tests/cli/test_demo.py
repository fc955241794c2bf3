"""`batchwell demo` learns, and times two loops that do the same work."""

import h5py
import numpy as np

import batchwell as bw
from batchwell.tools import demo
from tests.support import run_python


def test_the_demo_learns_without_extras_and_leaves_nothing(tmp_path):
    code = """
        import runpy, sys
        from batchwell.tools import demo

        demo._EPOCHS, demo._TIMED_SECONDS = 20, 0.01
        try:
            runpy.run_module("batchwell", run_name="__main__")
        finally:
            assert not {"torch", "jax", "tensorflow", "hdf5plugin"} & set(sys.modules)
    """
    text = run_python(code, "demo", cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert float(text.partition("accuracy")[2].partition("%")[0]) > 85
    assert text.count("samples/s") == 2
    assert not list(tmp_path.iterdir())


def test_the_demos_h5py_loop_does_the_loaders_work(tmp_path):
    demo._write_digits(tmp_path / "digits.h5")  # noqa: SLF001
    train = bw.open(tmp_path / "digits.h5", split="train")
    padded = np.pad(train[:]["image"], ((0, 0), (1, 1), (1, 1))).astype(np.float32) / 16
    shifted = {
        (image[top : top + 8, left : left + 8].tobytes(), label)
        for image, label in zip(padded, train[:]["label"], strict=True)
        for top, left in np.ndindex(3, 3)
    }
    with h5py.File(tmp_path / "digits.h5") as file:
        for epoch in (demo._augmented_loader(train), demo._h5py_epoch(file["train"], np.random.default_rng(0))):  # noqa: SLF001
            samples = [(image.tobytes(), label) for batch in epoch for image, label in zip(*batch, strict=True)]
            assert len(samples) == len(train)
            assert set(samples) <= shifted
