"""A write that fails or is stopped leaves no output, and harms no file."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import batchwell as bw
from tests.support import DATA, run_python
from tests.tools.samples import hdf5_file, image_folder

DATASET = bw.from_arrays({"x": np.arange(3)})
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals, limits and unnamed files")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_file_is_replaced_only_when_asked(tmp_path):
    out = tmp_path / "out.h5"
    out.write_bytes(b"precious")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        bw.write(out, DATASET)
    assert contents(tmp_path) == {out: b"precious"}
    bw.write(out, DATASET, overwrite=True)
    assert bw.open(out)[:]["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_the_source_is_never_the_output(link, tmp_path):
    source = out = hdf5_file(tmp_path / "in.h5", {"x": np.arange(3)})
    if link:
        link(source, out := tmp_path / "link.h5")
    before = contents(tmp_path)
    for data in (bw.open(source), bw.concat([DATASET, bw.open(source).subset([1])])):
        with pytest.raises(ValueError, match="its own source"):
            bw.write(out, data, overwrite=True)
    assert contents(tmp_path) == before


def test_images_tables_and_metadata_are_sources_too(tmp_path):
    images = image_folder(tmp_path / "images")
    (images / "labels.csv").write_text("path,label\ncat/0.png,1\n")
    tfds = shutil.copytree(DATA / "tfds/tfrecord/kinds/1.2.3", tmp_path / "tfds")
    before = contents(tmp_path)
    for source, out in [(images, images / "dog/1.png"), (images / "labels.csv",) * 2, (tfds, tfds / "features.json")]:
        with pytest.raises(ValueError, match="its own source"):
            bw.write(out, bw.open(source), overwrite=True)
    assert contents(tmp_path) == before


def test_bad_data_in_mid_write_leaves_nothing(tmp_path):
    data = bw.open(image_folder(tmp_path / "images"))
    (tmp_path / "images/dog/2.png").unlink()
    before = contents(tmp_path)
    with pytest.raises(bw.DataError, match=r"2\.png"):
        bw.write(tmp_path / "out.h5", data)
    assert contents(tmp_path) == before


@linux_only
def test_a_full_disk_at_any_point_leaves_nothing(tmp_path):
    (tmp_path / "out.h5").write_bytes(b"precious")
    code = """
        import errno, os, resource, sys
        import numpy as np
        import batchwell as bw

        os.chdir(sys.argv[1])
        x = np.random.default_rng(0).random((300, 200))
        data = bw.from_arrays({"x": x, "r": [row[: 1 + n] for n, row in enumerate(x)], "t": ["text"] * 300})
        for compression in (None, "gzip"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
            bw.write("whole.h5", data, compression=compression)
            size = os.path.getsize("whole.h5")
            os.remove("whole.h5")
            for limit in [0, 100, 3000, *range(size - 1, 0, -size // 8)]:
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
                try:
                    bw.write("out.h5", data, compression=compression, overwrite=True)
                except OSError as error:
                    assert (error.errno, error.filename) == (errno.EFBIG, "out.h5"), error
                else:
                    raise AssertionError(limit)
    """
    run_python(code, tmp_path)
    assert contents(tmp_path) == {tmp_path / "out.h5": b"precious"}


@linux_only
@pytest.mark.parametrize(("stop", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_a_signal_in_mid_write_leaves_nothing(stop, status, tmp_path):
    hdf5_file(tmp_path / "in.h5", {"x": np.ones((3000, 1000))})
    (tmp_path / "out.h5").write_bytes(b"precious")
    before = contents(tmp_path)
    code = f"""if True:
        import os, signal
        from batchwell.cli import main
        from batchwell.formats.hdf5.packed_writer import _ShieldedFile

        signal.signal(signal.SIGINT, signal.default_int_handler)
        write, sent = _ShieldedFile.write, []

        def write_then_signal(self, data):
            written = write(self, data)
            if written > 1 << 20 and not sent:
                sent.append(os.kill(os.getpid(), {int(getattr(signal, stop))}))
            return written

        _ShieldedFile.write = write_then_signal
        main()
    """
    command = [sys.executable, "-c", code, "pack", "in.h5", "out.h5", "--overwrite"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240, check=False)
    assert (done.returncode, done.stderr.strip()) == (status, "")
    assert contents(tmp_path) == before
