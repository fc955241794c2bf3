"""What a server or a network can do wrong is retried, handled or named, and never becomes wrong data."""

import itertools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import zarr

import batchwell as bw
from benchmarks.object_server import Server, refusal
from tests.remote.helpers import (
    FAULTS,
    a_tenth_failing,
    impatient,
    noise,
    skipped_pauses,
    stream,
    write_rows,
    write_tars,
)
from tests.support import DATA, ROOT, assert_same, run_python

IDS = ["503", "429", "500", "drop", "short", "stall"]


@pytest.mark.parametrize("fault", FAULTS, ids=IDS)
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_fault_is_retried_and_then_named_with_the_url(root, server, fault, scheme):
    write_rows(root / "a.h5", 200)
    url = "s3://b/a.h5" if scheme == "s3" else f"{server.address}/b/a.h5"
    data, tries = bw.open(url, fields=["x"], storage_options=impatient(3)), itertools.count(1)
    server.fault = lambda request: fault if next(tries) < 3 else None
    assert_same(data[100]["x"], noise(200, 2000)[100])
    server.fault, server.requests = lambda request: fault, 0
    with pytest.raises(bw.DataError, match=f"{url}: .*. Check the network"):
        data[150]
    assert server.requests == 3
    with pytest.raises(bw.DataError, match=url):
        stream(data, shuffle=True)
    server.fault = lambda request: None
    assert_same(data[150]["x"], noise(200, 2000)[150])


def test_the_pauses_between_tries_grow(root, server, monkeypatch):
    write_rows(root / "a.h5", 200)
    data, pauses = bw.open(f"{server.address}/b/a.h5", fields=["x"]), skipped_pauses(monkeypatch)
    server.fault = lambda request: refusal(503)
    with pytest.raises(bw.DataError, match="503 Refused"):
        data[100]
    most = [min(15, 0.1 * 2**step) for step in range(10)]
    assert all(limit / 2 <= pause <= limit for pause, limit in zip(pauses, most, strict=True))


def test_obstores_retries_outlast_its_own_short_schedule(root, server):
    write_rows(root / "a.h5", 200)
    a_tenth_of_the_pauses = {"retry_config": {"backoff": {"init_backoff": 0.01, "max_backoff": 1.5}}}
    data, started = bw.open("s3://b/a.h5", fields=["x"], storage_options=a_tenth_of_the_pauses), time.monotonic()
    server.fault = lambda request: refusal(503) if time.monotonic() < started + 0.35 else None
    assert_same(data[100]["x"], noise(200, 2000)[100])


@pytest.mark.parametrize("backoff", [{"init_backoff": 0}, {"base": 1}, {"init_backoff": 1, "max_backoff": 0}])
def test_pauses_that_do_not_grow_are_allowed(root, server, backoff):
    write_rows(root / "a.h5", 200)
    data = bw.open("s3://b/a.h5", fields=["x"], storage_options={"retry_config": {"backoff": backoff}})
    faults = [refusal(503)] * 2
    server.fault = lambda request: faults.pop() if faults else None
    assert_same(data[100]["x"], noise(200, 2000)[100])


def test_after_an_outage_the_next_requests_are_tried_once(root, server):
    write_rows(root / "a.h5", 200)
    data = bw.open("s3://b/a.h5", fields=["x"], storage_options=impatient(3))
    server.fault, server.requests = lambda request: refusal(503), 0
    for row in (100, 150):
        with pytest.raises(bw.DataError, match="503"):
            data[row]
    assert server.requests == 3 + 1


def test_a_listing_that_breaks_off_is_asked_for_again(root, server):
    write_rows(root / "a.h5", 20)
    faults = ["short"] * 2
    server.fault = lambda request: faults.pop() if faults and request.is_listing else None
    assert len(bw.open("s3://b/*.h5", storage_options=impatient(3))) == 20
    assert not faults


def test_a_fault_under_fsspec_is_retried_and_then_named(root, monkeypatch):
    system = pytest.importorskip("fsspec").filesystem("memory")
    system.put(str(write_rows(root / "a.h5", 200)), "/flaky/a.h5")
    data, cat_file = bw.open("memory://flaky/a.h5", fields=["x"], storage_options=impatient(3)), type(system).cat_file
    faults = [ConnectionResetError("reset")] * 5

    def flaky(*arguments, **options):
        if faults:
            raise faults.pop()
        return cat_file(*arguments, **options)

    monkeypatch.setattr(type(system), "cat_file", flaky)
    with pytest.raises(bw.DataError, match=r"memory://flaky/a\.h5: reset\. Check the network"):
        data[100]
    assert len(faults) == 2
    data = bw.open("memory://flaky/a.h5", fields=["x"], storage_options=impatient(3))
    assert_same(data[100]["x"], noise(200, 2000)[100])


def test_a_closed_loader_of_a_stalled_server_holds_up_no_other_server(root, server):
    write_rows(root / "a.h5", 6000)
    # With these options the requests would never end by themselves.
    data = bw.open(
        "s3://b/a.h5", storage_options={"client_options": {"timeout": "1h"}, "retry_config": {"max_retries": 0}}
    )
    first, stalled = server.bytes, []
    server.fault = lambda request: (stalled.append(1) or "stall") if server.bytes - first > 500_000 else None
    with bw.Loader(data, 20, shuffle="full", memory="4MiB", output="x") as loader, Server(root.parent) as other:
        batches = iter(loader)
        next(batches)
        while len(stalled) < 32:
            time.sleep(0.02)
        loader.close()
        assert bw.open(f"{other.address}/b/a.h5")[3000]["y"] == 3000


@pytest.mark.parametrize("options", [{"shuffle": "full"}, {"shuffle": True}, {}])
def test_the_stream_is_the_same_with_a_tenth_of_the_requests_failing(root, server, options):
    write_tars(root, 4, 60)
    options = {"memory": "2MiB", "seed": 3, **options}
    expected = stream(bw.open("s3://b"), 16, **options)
    server.fault, server.requests = a_tenth_failing(FAULTS), 0
    assert_same(stream(bw.open("s3://b", storage_options=impatient(12)), 16, **options), expected)
    assert server.requests > 20


def test_a_fault_while_opening_never_changes_what_the_data_is_taken_for(root, server, tmp_path, monkeypatch):
    import h5py

    with h5py.File(root / "a.h5", "w") as file:
        file["first"] = noise(20, 20_000)
        images = file.create_dataset("image", (20,), h5py.vlen_dtype("u1"))
        images[:] = [np.frombuffer((DATA / "csv/img/train_0.png").read_bytes() + bytes(9000), "u1")] * 20
        file["last"] = noise(20, 20_000)
    expected = dict(bw.open(root / "a.h5").fields)
    assert expected["image"].kind == "image"
    bw.open("s3://b/a.h5")
    refused = 0
    for failing in range(server.requests):
        monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / str(failing)))
        count = itertools.count()
        server.fault = lambda request: refusal(503) if next(count) >= failing else None  # noqa: B023
        with pytest.raises(bw.DataError, match=r"s3://b/a\.h5: the server answered 503"):
            bw.open("s3://b/a.h5", storage_options=impatient(1))
        refused += 1
        server.fault = lambda request: None
        assert dict(bw.open("s3://b/a.h5").fields) == expected
    assert refused > 2


def _write_zarr(path, **layout):
    values = noise(64, 100)
    values[8:16] = 0
    zarr.create_array(path, data=values, **layout)
    return values


@pytest.mark.parametrize("layout", [{"chunks": (8, 100)}, {"chunks": (2, 100), "shards": (8, 100)}])
@pytest.mark.parametrize(
    "fault", [refusal(403), refusal(400), refusal(404, "NoSuchBucket"), refusal(503), "drop", "short"]
)
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_only_not_found_means_an_absent_zarr_chunk(root, server, layout, fault, scheme):
    values = _write_zarr(root / "a.zarr", **layout)
    url, options = "s3://b/a.zarr" if scheme == "s3" else f"{server.address}/b/a.zarr", impatient(2)
    data = bw.open(url, missing="fill", storage_options=options)
    assert_same(list(data[:].values()), [values])
    server.fault = lambda request: fault if request.path.endswith("c/3/0") else None
    for read in (lambda: stream(data), lambda: bw.open(url, missing="fill", storage_options=options)[:]):
        with pytest.raises(bw.DataError, match="c/3/0"):
            read()


def test_a_zarr_chunk_that_is_removed_or_rewritten_is_an_error(root, server):
    _write_zarr(root / "a.zarr", chunks=(8, 100))
    data = bw.open("s3://b/a.zarr", missing="fill")
    (root / "a.zarr/c/3/0").unlink()
    zarr.open_array(root / "a.zarr")[32:40] = 1
    with pytest.raises(bw.DataError, match="c/3/0: the object was removed"):
        data[24]
    with pytest.raises(bw.DataError, match="c/4/0: the object was changed"):
        data[32]


def test_a_large_zarr_array_that_is_written_anew_is_an_error(root, server):
    array = zarr.create_array(root / "a.zarr", shape=(100_000, 4), chunks=(1, 4), dtype="u1")
    array[1:3] = 7
    data = bw.open("s3://b/a.zarr", missing="fill")
    assert_same(list(data[2].values()), [np.full(4, 7, "u1")])
    data = bw.open("s3://b/a.zarr", missing="fill")
    zarr.create_array(root / "a.zarr", shape=(100_000, 2), chunks=(1, 2), dtype="u2", overwrite=True)[1:3] = 9
    with pytest.raises(bw.DataError, match=r"zarr\.json: the object was changed"):
        data[2]


@pytest.mark.parametrize("kind", ["s3", "ignores If-Match", "weak ETags", "no ETags"])
def test_an_object_that_changes_in_mid_run_is_an_error(root, server, kind):
    server.checks_conditions = kind != "ignores If-Match"
    server.etag = {"weak ETags": lambda status: f'W/"{status.st_mtime_ns}"', "no ETags": lambda status: ""}.get(
        kind, server.etag
    )
    path = write_rows(root / "a.h5", 6000)
    data = bw.open("s3://b/a.h5" if kind == "s3" else f"{server.address}/b/a.h5")
    batches, taken = iter(bw.Loader(data, 50, shuffle=True, memory="1MiB")), []
    taken.append(next(batches))
    (root / "new").write_bytes(bytes(path.stat().st_size))
    os.utime(root / "new", (0, path.stat().st_mtime + 5))
    (root / "new").replace(path)
    with pytest.raises(bw.DataError, match=r"b/a\.h5: the object was changed or replaced"):
        taken.extend(batches)
    values = noise(6000, 2000)
    for batch in taken:
        assert_same(batch["x"], values[batch["y"]])


def test_an_image_that_changes_is_an_error(root, server):
    (root / "cat").mkdir()
    (root / "dog").mkdir()
    for number, name in enumerate(["cat/0.png", "cat/1.png", "dog/2.png"]):
        (root / name).write_bytes((DATA / f"csv/img/train_{number}.png").read_bytes())
    data = bw.open("s3://b")
    (root / "dog/2.png").write_bytes((DATA / "csv/img/train_4.png").read_bytes())
    with pytest.raises(bw.DataError, match=r"dog/2\.png: the object was changed"):
        stream(data)


def test_missing_things_and_rights_are_named(root, server):
    (root / "data").mkdir()
    write_rows(root / "data/a.h5", 20)
    for url, match in [
        ("s3://b/other.h5", "s3://b/other.h5: no such file or folder. Check the URL"),
        ("s3://b/data/*.npy", "no file matches this pattern"),
        ("s3://other/*.h5", "there is no such bucket"),
        ("nonesuch://a/b.h5", "Protocol not known"),
    ]:
        with pytest.raises(bw.DataError, match=match):
            bw.open(url)
    with pytest.raises(bw.DataError, match=r"'regoin' is not valid.*Check storage_options="):
        bw.open("s3://b/data", storage_options={"regoin": "x"})
    server.fault = lambda request: refusal(403, "AccessDenied")
    with pytest.raises(
        bw.DataError, match=r"a\.h5: access is denied \(.*403 AccessDenied\). Check that the credentials"
    ):
        bw.open("s3://b/data/a.h5")
    server.fault = lambda request: refusal(403) if request.is_listing else None
    assert len(bw.open("s3://b/data/a.h5")) == 20
    with pytest.raises(bw.DataError, match="Without the right to list a folder, name its files"):
        bw.open("s3://b/data/*.h5")
    # This is a policy that allows data/* alone.
    server.fault = lambda request: None if "data/" in request.path + request.query.get("prefix", "") else refusal(403)
    assert len(bw.open("s3://b/data")) == 20


@pytest.mark.parametrize("tells", [True, False])
def test_a_wrong_region_is_corrected_or_named(root, server, tells):
    write_rows(root / "a.h5", 20)
    moved = refusal(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-3"} if tells else {})
    server.fault = lambda request: None if "/eu-west-3/" in request.headers.get("authorization", "") else moved
    if not tells:
        with pytest.raises(bw.DataError, match=r"another region. Name it, as in storage_options=\{'region'"):
            bw.open("s3://b/a.h5")
    assert len(bw.open("s3://b/a.h5", storage_options=None if tells else {"region": "eu-west-3"})[:]["y"]) == 20


def test_an_empty_object_that_marks_a_folder_is_no_file(root, server):
    (root / "data").mkdir()
    write_rows(root / "data/a.h5", 20)
    (root / "empty").touch()
    server.fault = lambda request: server.answer_with(request, root / "empty") if request.path == "/b/data" else None
    assert len(bw.open("s3://b/data")) == 20


def test_a_key_that_obstore_refuses_does_not_hide_its_folder(root, server):
    write_rows(root / "a.h5", 20)
    (root / "Icon\t").touch()
    assert bw.open("s3://b/*.h5")[7]["y"] == 7
    with pytest.raises(bw.DataError, match=r"a control character, which cannot be read\. Rename it, or name the files"):
        bw.open("gs://b/*.h5", storage_options={"base_url": server.address, "skip_signature": True})


@pytest.mark.parametrize("stray", ["log.txt", "b.h5"])
def test_a_key_with_two_slashes_is_passed_over_only_if_it_is_no_data(root, server, stray):
    (root / "d").mkdir()
    write_rows(root / "d/a.h5", 20)
    facts = "<Size>1</Size><LastModified>2024-01-01T00:00:00.000Z</LastModified><ETag>e</ETag>"

    def with_stray(request):
        if request.query.get("prefix") == "d//":
            return (
                200,
                {},
                f"<ListBucketResult><Contents><Key>d//{stray}</Key>{facts}</Contents></ListBucketResult>".encode(),
            )
        if request.query.get("prefix") == "d/":
            status, headers, listing = server.answer(request, None)
            folder = b"<CommonPrefixes><Prefix>d//</Prefix></CommonPrefixes>"
            return status, headers, listing.replace(b"<Contents>", folder + b"<Contents>")
        return None

    server.fault = with_stray
    if stray == "log.txt":
        assert bw.open("s3://b/d/*.h5")[7]["y"] == 7
    else:
        with pytest.raises(bw.DataError, match=r"'d//b\.h5' has `//`, and cannot be read"):
            bw.open("s3://b/d/*.h5")


def test_a_listing_of_many_pages(root, server):
    for number in range(1200):
        (root / f"{number}.bin").write_bytes(number.to_bytes(2, "little"))
    server.fault, server.page = a_tenth_failing(FAULTS[:4]), 100
    data = bw.open("s3://b/*.bin", dtype="uint16", storage_options=impatient(12))
    assert np.concatenate(stream(data, 500, output="data")).tolist() == list(range(1200))


def test_a_forked_child_raises_with_the_remedy_and_a_spawned_one_works(root, server):
    write_rows(root / "a.h5", 200)
    code = """
        import pickle, subprocess, sys, torch, batchwell as bw
        data = bw.open("s3://b/a.h5")
        for dataset in (data, type("Late", (), {"__len__": lambda _: 1, "__getitem__": lambda *_: bw.open("s3://b")})()):
            try:
                next(iter(torch.utils.data.DataLoader(dataset, num_workers=1, multiprocessing_context="fork")))
            except RuntimeError as error:
                print("multiprocessing_context='spawn'" in str(error))
        child = [sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer)[150]['y'])"]
        print(subprocess.run(child, input=pickle.dumps(data), capture_output=True).stdout.decode())
    """
    assert run_python(code, timeout=100).split() == ["True", "True", "150"]


def test_a_child_that_is_forked_before_any_request_works(root, server):
    write_rows(root / "a.h5", 200)
    code = """
        import os, batchwell as bw, obstore
        if not os.fork():
            print(bw.open("s3://b/a.h5")[150]["y"], flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code, timeout=60) == "150\n"


_WORK = {
    "opening": "bw.open(['s3://b/a.h5', 's3://b/b.h5'])",
    "a window": "list(bw.Loader(data, 50, shuffle=True, memory='2MiB'))",
    "inline": "list(bw.Loader(data, 50, shuffle=True, num_workers=0))",
    "a scan": "data.mean_std('x')",
    "exit": "batches = iter(bw.Loader(data, 50, shuffle=True, memory='2MiB')); next(batches)",
}


@pytest.mark.parametrize(
    ("work", "fault"), [*((work, "stall") for work in _WORK), ("a window", "drop"), ("exit", "drop")]
)
def test_ctrl_c_and_exit_do_not_wait_for_a_stalled_server_or_for_retries(root, server, work, fault):
    write_rows(root / "a.h5", 6000)
    # With these options the requests would never end by themselves.
    code = f"""
import batchwell as bw
patience = {{"client_options": {{"timeout": "1h"}}, "retry_config": {{"max_retries": 1000, "retry_timeout": 3600}}}}
data = bw.open("s3://b/a.h5", storage_options=patience)
data[0], print(flush=True), input()
{_WORK[work]}
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, text=True, **pipes) as process:
        try:
            process.stdout.readline()
            first, stalled = server.bytes, []
            allowed = 2_000_000 * (work == "exit")
            server.fault = lambda request: (stalled.append(1) or fault) if server.bytes - first >= allowed else None
            print(file=process.stdin, flush=True)
            if work != "exit":
                while not stalled and process.poll() is None:
                    time.sleep(0.05)
                process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, errors[-18:]) == (
        (0, "") if work == "exit" else (-signal.SIGINT, "KeyboardInterrupt\n")
    )
