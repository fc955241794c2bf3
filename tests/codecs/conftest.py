import io
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwell as bw
from tests.codecs.support import dataset_of


@pytest.fixture(params=["folder", "tar", "parquet", "hdf5"])
def stored(request, tmp_path):
    """Open image files from one kind of container, as the field `name`."""

    def make(files, name="image", **options):
        path, source_name = tmp_path / f"set{len(list(tmp_path.iterdir()))}.{request.param}", "image"
        if request.param == "folder":
            path.mkdir()
            for row, data in enumerate(files):
                (path / f"{row:02}.png").write_bytes(data)
        elif request.param == "tar":
            source_name = "png"
            with tarfile.open(path, "w") as archive:
                for row, data in enumerate(files):
                    for extension, content in (("png", data), ("cls", b"0")):
                        member = tarfile.TarInfo(f"{row:02}.{extension}")
                        member.size = len(content)
                        archive.addfile(member, io.BytesIO(content))
            options["format"] = "tar"
        elif request.param == "parquet":
            pq.write_table(pa.table({"image": files}), path, row_group_size=3)
        else:
            with h5py.File(path, "w") as file:
                array = file.create_dataset("image", len(files), h5py.vlen_dtype(np.uint8))
                for row, data in enumerate(files):
                    array[row] = np.frombuffer(data, np.uint8)
        return bw.open(path, fields={name: source_name}, **options)

    return make


@pytest.fixture
def opened(tmp_path):
    return lambda files, **options: dataset_of(tmp_path, files, **options)


@pytest.fixture
def decode(opened):
    return lambda data, **options: opened([data], **options)[0]["image"]
