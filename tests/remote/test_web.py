"""Web servers: redirects, escapes, pages in place of files, rate limits and TLS."""

import email.utils
import functools
import http.server
import shutil
import ssl
import subprocess
import threading
import time

import numpy as np
import pytest
import zarr
from PIL import Image

import batchwell as bw
from benchmarks.object_server import Server, refusal
from tests.remote.helpers import impatient, noise, skipped_pauses, stream, write_rows, write_tars
from tests.support import assert_same

LOGIN_PAGES = [b"<html>Sign in</html>", b'<form><input type="password"><a href="help.html">Help</a></form>']


@pytest.mark.parametrize("source", ["a.h5", "*.h5"])
def test_headers_logins_and_queries_stay_with_their_host(root, server, source):
    write_rows(root / "a.h5", 200)
    at_home, elsewhere = [], []

    def redirect(request):
        at_home.append(request.headers.get("x-key"))
        is_first = request.path.startswith("/old")
        return 307, {"Location": request.path.removeprefix("/old") if is_first else other.address + request.path}, b""

    with Server(root.parent) as other:
        server.fault, other.fault = redirect, elsewhere.append
        url = f"{server.address.replace('://', '://me:secret@')}/old/b/{source}?key=secret"
        assert bw.open(url, storage_options={"headers": {"X-Key": "secret"}})[150]["y"] == 150
    assert set(at_home) == {"secret"}
    assert "secret" not in repr(elsewhere)
    assert not any("authorization" in request.headers for request in elsewhere)


def test_a_server_that_forbids_its_folders_gets_the_advice_to_name_the_files(root, server):
    (root / "d").mkdir()
    write_rows(root / "d/a.h5", 10)
    server.fault = lambda request: refusal(403) if request.is_listing else None
    with pytest.raises(bw.DataError, match=r"no index page.*name the files"):
        bw.open(f"{server.address}/b/d/*.h5")
    assert len(bw.open([f"{server.address}/b/d/a.h5"])) == 10


@pytest.mark.parametrize("is_bucket", [True, False])
def test_a_timeout_may_be_a_number_of_seconds(root, server, is_bucket):
    write_rows(root / "a.h5", 10)
    url = "s3://b/a.h5" if is_bucket else f"{server.address}/b/a.h5"
    assert len(bw.open(url, storage_options={"client_options": {"read_timeout": 60, "connect_timeout": 2.5}})) == 10


def test_a_cache_dir_that_is_a_file_is_refused(root, server):
    write_rows(root / "a.h5", 10)
    with pytest.raises(ValueError, match=r"cache_dir must be a folder, but .*a\.h5 is a file"):
        bw.open(f"{server.address}/b/a.h5", cache_dir=root / "a.h5")


def test_redirects_that_do_not_end_are_an_error(server):
    server.fault = lambda request: (302, {"Location": request.path}, b"")
    with pytest.raises(bw.DataError, match=r"b/a\.h5: the server's redirects do not end"):
        bw.open(f"{server.address}/b/a.h5")


@pytest.mark.parametrize("name", ["x=1%2Ftrain-000.tar", "x=1%2Ftrain-{000..001}.tar"])
def test_a_path_is_sent_as_it_was_typed(root, server, name):
    (root / "x=1").mkdir()
    write_tars(root / "x=1", 2, 5)
    server.fault = lambda request: None if request.target.startswith("/b/x=1%2Ftrain-00") else refusal(404)
    assert stream(bw.open(f"{server.address}/b/{name}"), output="cls")[0][:5].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("query", "is_one_object"),
    [
        ("shard={}", False),
        ("token={}", False),
        ("se={}", False),
        ("sv=2025&sig=x&split={}", False),
        ("sv=2025&se={0}&sig={0}", True),
        ("X-Amz-Date={0}&X-Amz-Signature={0}", True),
        ("Key-Pair-Id=k&Expires={0}&Signature={0}", True),
    ],
)
def test_only_a_clouds_signature_is_left_out_of_what_is_cached(root, server, tmp_path, query, is_one_object):
    write_rows(root / "a.h5", 200)
    for number in (1, 2):
        server.bytes = 0
        bw.open(f"{server.address}/b/a.h5?{query.format(number)}", cache_dir=tmp_path / "kept")[:]
    assert (server.bytes < 400_000) == is_one_object


@pytest.mark.parametrize("page", LOGIN_PAGES)
@pytest.mark.parametrize("redirects", [False, True])
@pytest.mark.parametrize("has_index_pages", [False, True])
def test_a_login_page_is_no_absent_chunk_and_no_empty_folder(root, server, page, redirects, has_index_pages):
    zarr.create_array(root / "a.zarr", data=noise(64, 100), chunks=(8, 100), compressors=None, zarr_format=2)
    server.has_index_pages = has_index_pages

    def log_in(request):
        if redirects and not request.path.startswith("/login") and "/.z" not in request.path:
            return 302, {"Location": "/login/"}, b""
        is_chunk = request.path.endswith((".0", "/"))
        return (200, {"Content-Type": "text/html"}, page) if is_chunk else None

    server.fault = log_in
    with pytest.raises(bw.DataError, match="a web page in place of the file"):
        bw.open(f"{server.address}/b/a.zarr", missing="fill")[:]


def test_other_bytes_than_those_asked_for_are_an_error(root, server):
    path = write_rows(root / "a.h5", 200)
    data = bw.open(f"{server.address}/b/a.h5", fields=["x"])

    def from_the_start(request):
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        request.headers["range"] = f"bytes=0-{last - first}"
        return server.answer_with(request, path)

    server.fault = from_the_start
    with pytest.raises(bw.DataError, match="other bytes than those asked for"):
        data[150]


@pytest.mark.parametrize("form", ["seconds", "date", "hub"])
def test_a_server_that_says_how_long_to_wait_is_obeyed(root, server, monkeypatch, form):
    write_rows(root / "a.h5", 200)
    data, pauses = bw.open(f"{server.address}/b/a.h5", fields=["x"]), skipped_pauses(monkeypatch)
    headers = {
        "seconds": {"Retry-After": 200},
        "date": {"Retry-After": email.utils.formatdate(time.time() + 200, usegmt=True)},
        "hub": {"RateLimit": '"resolvers";r=0;t=200'},
    }[form]
    server.fault = lambda request: None if pauses else refusal(429, headers=headers)
    assert_same(data[150]["x"], noise(200, 2000)[150])
    assert pauses == [pytest.approx(200, abs=60)]


def test_a_wait_beyond_the_timeout_is_an_error_at_once(server):
    server.fault = lambda request: refusal(429, headers={"Retry-After": 3600})
    with pytest.raises(bw.DataError, match="the server answered 429"):
        bw.open(f"{server.address}/b/a.h5")
    assert server.requests < 5


@pytest.mark.parametrize("elsewhere", [refusal(403), (200, {"Content-Type": "text/html"}, b"<html>Home</html>")])
@pytest.mark.parametrize("name", ["rows.csv", "test.csv"])
def test_a_link_to_a_table_needs_no_right_to_its_folder(root, server, elsewhere, name):
    (root / name).write_text("x,note,label\n1.5,first,cat\n2.5,second,dog\n")
    server.fault = lambda request: None if request.path == f"/b/{name}" else elsewhere
    assert bw.open(f"{server.address}/b/{name}?sig=1")[:]["x"].tolist() == [1.5, 2.5]


def test_bare_index_pages_with_empty_folders_and_other_links(root, server):
    (root / "full").mkdir()
    write_rows(root / "full/a.h5", 20)
    links = {"/b/": ["full/", "empty/"], "/b/full/": ["a.h5", "mailto:b.h5"], "/b/empty/": []}

    def index(request):
        page = "".join(f'<a href="{link}">.</a>' for link in links.get(request.path, ()))
        return (200, {"Content-Type": "text/html"}, f"<pre>\n{page}</pre>".encode()) if request.path in links else None

    server.fault = index
    assert len(bw.open(f"{server.address}/b/*/*.h5")) == 20


def test_many_signed_urls_share_their_connections(root, server):
    for number in range(50):
        np.save(root / f"{number}.npy", np.arange(20_000))
    data = bw.open([f"{server.address}/b/{number}.npy?sig={number}" for number in range(50)], along=0)
    server.connections = server.requests = 0
    assert {data[number * 20_000 + 19_000]["data"] for number in range(50)} == {19_000}
    assert server.requests == 50
    assert server.connections < 5


def test_a_presigned_link_goes_through_the_proxy_as_it_is(root, server):
    write_rows(root / "a.h5", 20)
    seen = []
    server.fault = seen.append
    url = "http://127.0.0.2:9/b/a.h5?X-Amz-Signature=1"
    assert bw.open(url, storage_options={"client_options": {"proxy_url": server.address}})[7]["y"] == 7
    assert {(request.target, request.headers.get("authorization")) for request in seen} == {(url, None)}


@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_with_a_private_authority(root, tmp_path):
    write_rows(root / "a.h5", 20)
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for arguments in (
        "-subj /CN=authority -addext keyUsage=keyCertSign -keyout authority.key -out authority.pem",
        "-subj /CN=server -CA authority.pem -CAkey authority.key -addext basicConstraints=CA:FALSE "
        "-addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.pem",
    ):
        subprocess.run(f"{new} {arguments}".split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    handler = type("Quiet", (http.server.SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=root.parent)) as server:
        server.socket, server.handle_error = context.wrap_socket(server.socket, server_side=True), lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            top = f"https://127.0.0.1:{server.server_port}"
            for url, options in [(f"{top}/b/a.h5", {}), ("s3://b/a.h5", {"endpoint": top})]:
                with pytest.raises(bw.DataError, match=r"a\.h5: the server's certificate is not trusted"):
                    bw.open(url, storage_options=impatient(**options))
            authority = (tmp_path / "authority.pem").read_bytes()
            for trust in ({"root_certificate": authority}, {"allow_invalid_certificates": True}):
                assert bw.open(f"{top}/b/*.h5", storage_options={"client_options": trust})[7]["y"] == 7
        finally:
            server.shutdown()


@pytest.mark.parametrize("fault", [refusal(503), "drop"])
@pytest.mark.parametrize("path", ["/b/pets/cat/", "/b/pets/"])
def test_an_index_page_counts_when_it_comes_at_the_second_try(root, server, fault, path):
    for name in ("cat/a", "dog/b"):
        (root / "pets" / name).parent.mkdir(parents=True)
        Image.new("L", (4, 4)).save(root / "pets" / f"{name}.png")
    faults = [fault]
    server.fault = lambda request: faults.pop() if faults and request.path == path else None
    assert bw.open(f"{server.address}/b/pets").column("label").tolist() == [0, 1]
    assert not faults


@pytest.mark.parametrize("start", ["s3://b", "{}/b"])
def test_patterns_may_be_urls(root, server, start):
    for name, shade in [("image/a", 1), ("mask/a", 2)]:
        (root / name).parent.mkdir()
        Image.new("L", (4, 4), shade).save(root / f"{name}.png")
    data = bw.open({name: f"{start.format(server.address)}/{name}/{{id}}.png" for name in ("image", "mask")})
    assert [data[0][name].max() for name in ("image", "mask")] == [1, 2]
