"""Every format gives from a URL what it gives from a disk."""

import functools
import http.server
import os
import shutil
import subprocess
import tarfile
import threading
import time
import warnings

import h5py
import numpy as np
import pytest
import zarr

import batchwell as bw
from tests.remote.helpers import a_tenth_failing, assert_same_data, impatient, noise, write_rows, write_tars
from tests.support import DATA, assert_same

_FILES = [
    *(f"fuel/{name}" for name in ("ilsvrc.hdf5", "offsets.hdf5", "refs.hdf5", "slices.hdf5", "vlen.hdf5")),
    *(f"released/{name}.h5" for name in ("packed", "packed_images", "records", "splits", "encoded")),
    *(f"released/numpy/{path.name}" for path in sorted((DATA / "released/numpy").iterdir())),
    "records/ragged_gzip.h5",
    "sequences/robomimic.hdf5",
    "zarr/diffusion_policy.zarr.zip",
    "shards/images.zip",
    "csv/train.csv",
    "detection/annotations/instances_train.json",
    "detection/data.yaml",
    "released/images/labels.txt",
]
_FOLDERS = [
    *(f"shards/{name}" for name in ("hf_parquet", "hf_parquet_older", "hf_saved", "webdataset/train-*")),
    *(f"zarr/{name}.zarr" for name in ("xarray_v2", "xarray_v3", "zarr_v2", "zarr_v3")),
    *(str(path.relative_to(DATA)) for path in sorted(DATA.glob("tfds/*/*/"))),
    "detection",
    "released/images/png",
    "released/images/jpeg/*/*.jpg",
    "released/parts/*.h5",
    "released/parts/{1..3}.npy",
]
_ARGUMENTS = {
    "csv/train.csv": {"root": "csv/img"},
    **{f"zarr/zarr_v{version}.zarr": {"missing": "fill"} for version in (2, 3)},
    "zarr/diffusion_policy.zarr.zip": {"fields": ["data/action", "data/img"]},
    "fuel/pytables_blosc.h5": {"fields": ["Data/X", "Data/ragged", "Data/table/a"]},
    "released/splits.h5": {"fields": ["/data/x"]},
    "patterns": {"root": "released/images", "exif": False},
    "released/numpy/plain.npy ": {"dtype": "uint8", "format": "binary"},
}
SOURCES = list(dict.fromkeys([*_FILES, *_FOLDERS, *_ARGUMENTS]))


def _open(top, name, **options):
    arguments = {key: f"{top}/{value}" if key == "root" else value for key, value in _ARGUMENTS.get(name, {}).items()}
    patterns = {"image": "jpeg/{label}/{id}.jpg", "mask": "masks/{label}/{id}.png"}
    with warnings.catch_warnings(record=True, action="always") as caught:
        data = bw.open(patterns if name == "patterns" else f"{top}/{name.strip()}", **arguments, **options)
    return data, [str(one.message).replace(str(top).removeprefix("file://"), "") for one in caught]


def _compare(top, name, **options):
    (remote, said), (local, expected) = _open(top, name, **options), _open(DATA, name)
    assert said == expected
    assert_same_data(remote, local)


@pytest.fixture
def fixtures(root, server):
    root.rmdir()
    root.symlink_to(DATA)
    return server


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_fixtures_equal_the_local_files_with_a_tenth_of_the_requests_failing(fixtures, scheme, name):
    fixtures.fault, fixtures.page = a_tenth_failing(), 7
    _compare("s3://b" if scheme == "s3" else f"{fixtures.address}/b", name, storage_options=impatient(12))


@pytest.mark.parametrize("name", ["fuel/vlen.hdf5", "zarr/zarr_v3.zarr", "shards/hf_parquet", "released/images/png"])
@pytest.mark.parametrize("scheme", ["gs", "az", "memory", "file"])
def test_other_schemes(fixtures, scheme, name):
    import fsspec

    fixtures.page, fixtures.has_index_pages = 2, False
    options = {"gs": {"base_url": fixtures.address}, "az": {"account_name": "a", "endpoint": fixtures.address}}
    if scheme == "memory":
        fsspec.filesystem("memory").put(str(DATA / name), f"/b/{name}", recursive=True)
    _compare(f"file://{DATA}" if scheme == "file" else f"{scheme}://b", name, storage_options=options.get(scheme))


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    """A real S3 server, which checks signatures and If-Match, with the fixtures in the bucket "data"."""
    import socket

    import boto3

    if not (program := os.environ.get("BATCHWELL_SEAWEEDFS")):
        pytest.skip("BATCHWELL_SEAWEEDFS does not name the program `weed`")
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(8)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    command = [program, "server", f"-dir={tmp_path_factory.mktemp('weed')}", "-ip=127.0.0.1", "-s3"]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false", "-master.volumeSizeLimitMB=64"]
    command += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            # SeaweedFS refuses the older kind of signed URL if its key has to be escaped.
            config = boto3.session.Config(signature_version="s3v4")
            client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{ports[0]}", config=config)
            deadline = time.monotonic() + 90
            while True:
                try:
                    client.create_bucket(Bucket="data")
                    break
                except Exception:
                    if time.monotonic() > deadline:
                        raise
            for path in filter(os.path.isfile, DATA.rglob("*")):
                client.put_object(Bucket="data", Key=path.relative_to(DATA).as_posix(), Body=path.read_bytes())
            yield client
        finally:
            process.kill()


def test_a_real_s3_server(seaweed, tmp_path):
    options = {"endpoint": seaweed.meta.endpoint_url}
    for name in SOURCES:
        _compare("s3://data", name, storage_options=options)
    wrong = options | {"access_key_id": "dummy-key-id", "secret_access_key": "wrong-secret"}
    with pytest.raises(bw.DataError, match=r"access is denied .*SignatureDoesNotMatch"):
        bw.open("s3://data/fuel/vlen.hdf5", storage_options=wrong)
    with pytest.raises(bw.DataError, match="no such file or folder"):
        bw.open("s3://data/absent.h5", storage_options=options)
    key = "odd/a b%20+é[1].h5"
    seaweed.put_object(Bucket="data", Key=key, Body=write_rows(tmp_path / "a.h5", 500).read_bytes())
    seaweed.put_object(Bucket="data", Key="odd/", Body=b"")
    signed = seaweed.generate_presigned_url("get_object", {"Bucket": "data", "Key": key})
    opened = [bw.open(one, storage_options=options) for one in (f"s3://data/{key}", "s3://data/odd", signed)]
    for data in opened:
        assert_same(data[:]["x"], noise(500, 2000))
    seaweed.put_object(Bucket="data", Key=key, Body=write_rows(tmp_path / "a.h5", 600).read_bytes())
    for data in opened:
        with pytest.raises(bw.DataError, match="changed or replaced"):
            data[:]
    for number in range(1100):
        seaweed.put_object(Bucket="data", Key=f"many/{number}.bin", Body=number.to_bytes(2, "little"))
    many = bw.open("s3://data/many/*.bin", dtype="uint16", storage_options=options)
    assert many[:]["data"].tolist() == list(range(1100))


def test_names_that_a_url_must_escape(root, server):
    (root / "a b").mkdir()
    local = write_rows(root / "a b" / "50% é+[1]#.h5", 20)
    for source in ("s3://b/a b/50% é+[1]#.h5", "s3://b/a b/", "s3://b/a?b/*", f"{server.address}/b/a%20b/*.h5"):
        assert_same_data(bw.open(source), bw.open(local))
    assert bw.open("s3://b/a b").with_source().fields["file"].classes == ("s3://b/a b/50% é+[1]#.h5",)


def test_paths_lead_through_remote_archives(root, server):
    write_rows(root / "rows.h5", 50, chunks=(5, 2000), compression="gzip")
    with tarfile.open(root / "all.tar", "w") as archive:
        archive.add(root / "rows.h5", "inner/rows.h5")
        archive.add(DATA / "released/images/png", "pictures")
    for inner in ("inner/rows.h5", "inner/*.h5", "pictures"):
        assert_same_data(bw.open(f"s3://b/all.tar/{inner}"), bw.open(f"{root}/all.tar/{inner}"))


def test_a_local_table_may_name_remote_images(fixtures):
    table = DATA / "csv/train.csv"
    assert_same_data(bw.open(table, root="s3://b/csv/img"), bw.open(table, root=DATA / "csv/img"))


def test_a_server_without_index_pages(fixtures, tmp_path):
    fixtures.has_index_pages, top = False, f"{fixtures.address}/b"
    version = next(DATA.glob("tfds/tfrecord/kinds/**/dataset_info.json")).parent.relative_to(DATA)
    for name in (
        "zarr/xarray_v2.zarr",
        "zarr/xarray_v3.zarr",
        "released/images/labels.txt",
        "released/parts/{1..3}.npy",
        str(version),
    ):
        _compare(top, name)
    with pytest.raises(bw.DataError, match=r"cannot be listed, so each name needs its extension"):
        _open(top, "csv/train.csv")
    for name in ("released/images/png", "released/parts/*.h5", "fuel/misspelt.hdf5"):
        with pytest.raises(bw.DataError, match=r"no such file, and no index page.*name the files"):
            bw.open(f"{top}/{name}")


def test_a_zarr_group_without_a_listing_or_consolidated_metadata(root, server):
    zarr.open_group(root / "a.zarr", mode="w").create_array("x", data=noise(10, 5), chunks=(2, 5))
    server.has_index_pages = False
    with pytest.raises(bw.DataError, match="consolidate_metadata"):
        bw.open(f"{server.address}/b/a.zarr")
    assert_same(list(bw.open(f"{server.address}/b/a.zarr/x")[:].values()), [noise(10, 5)])


def test_pythons_own_server_which_ignores_range(root):
    shutil.copytree(DATA / "released/images/png", root / "pictures")
    write_tars(root, 2, 10)
    write_rows(root / "pictures.h5", 10_000)
    handler = type("Quiet", (http.server.SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=root)) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            top = f"http://127.0.0.1:{server.server_port}"
            for name in ("pictures", "train-*.tar"):
                assert_same_data(bw.open(f"{top}/{name}"), bw.open(f"{root}/{name}"))
            with pytest.raises(bw.DataError, match=r"pictures\.h5: the server ignores Range.*Download it"):
                bw.open(f"{top}/pictures.h5")
        finally:
            server.shutdown()


@pytest.mark.parametrize("kind", ["link", "external", "virtual"])
def test_a_remote_hdf5_file_never_leads_to_another_file(root, server, kind, monkeypatch):
    monkeypatch.chdir(root)
    write_rows(root / "other.h5", 10)
    (root / "raw.bin").write_bytes(bytes(range(10)))
    with h5py.File(root / "a.h5", "w") as file:
        file["y"] = np.arange(10) + 100
        if kind == "link":
            file["x"] = h5py.ExternalLink("other.h5", "/y")
        elif kind == "external":
            file.create_dataset("x", (10,), "u1", external=[("raw.bin", 0, 10)])
        else:
            layout = h5py.VirtualLayout((10,), "i8")
            layout[:] = h5py.VirtualSource("other.h5", "y", (10,))
            file.create_virtual_dataset("x", layout)
    assert bw.open("a.h5", fields=["x"])[:]["x"].tolist() == list(range(10))
    if kind == "link":
        with pytest.raises(bw.DataError, match="to another file"):
            bw.open("s3://b/a.h5")
    else:
        with pytest.raises(bw.DataError, match=r"s3://b/a\.h5.*other files"):
            bw.open("s3://b/a.h5", fields=["x"])[:]
    assert bw.open("s3://b/a.h5", fields=["y"])[:]["y"][0] == 100


def test_windows_statistics_caches_and_packing(root, server, tmp_path):
    write_rows(root / "a.h5", 3000, 1000)
    remote, local = bw.open("s3://b/a.h5"), bw.open(root / "a.h5")
    assert_same(remote.mean_std("x"), local.mean_std("x"))
    assert_same(remote.cache(tmp_path / "kept")[:], local[:])
    bw.write(tmp_path / "packed.h5", {"train": remote})
    assert_same(bw.open(tmp_path / "packed.h5")[:], local[:])
    cut = [
        one.episodes(ends=[1000, 3000]).windows({"x": range(3), "y": 0}).subset(range(0, 2900, 97))
        for one in (remote, local)
    ]
    assert_same_data(*cut)
