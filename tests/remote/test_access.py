"""Credentials come from their usual places, and are never shown or saved."""

import base64
import copy
import json
import logging
import pickle
import sys
import time
import traceback
from pathlib import Path

import pytest

import batchwell as bw
from batchwell.cli import main
from benchmarks.object_server import Server, refusal
from tests.remote.helpers import assert_same_data, impatient, stream, write_rows, write_tars
from tests.support import DATA, run_python

SECRET = "s3cr3t-VALUE"


@pytest.fixture
def seen(root, server):
    """The requests that the server gets."""
    write_rows(root / "a.h5", 200)
    requests = []
    server.fault = requests.append
    return requests


@pytest.fixture
def no_keys(monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("HOME", str(tmp_path))


def _signers(requests):
    return {one.headers.get("authorization", "").partition("Credential=")[2].partition("/s3/")[0] for one in requests}


def test_keys_come_from_the_environment_or_the_options(seen):
    for options, key in [
        (None, "dummy-key-id"),
        ({"access_key_id": "given", "secret_access_key": SECRET}, "given"),
        ({"key": "as-in-s3fs", "secret": SECRET}, "as-in-s3fs"),
        ({"anon": True}, ""),
        ({"skip_signature": True}, ""),
    ]:
        seen.clear()
        bw.open("s3://b/a.h5", storage_options=options)[100]
        assert {one.partition("/")[0] for one in _signers(seen)} == {key}


def test_aws_profiles(seen, server, no_keys, monkeypatch, tmp_path):
    keys = "".join(f"[{name}]\naws_access_key_id={name}-id\naws_secret_access_key=x\n" for name in ("default", "work"))
    (tmp_path / "credentials").write_text(keys)
    (tmp_path / "config").write_text(f"[profile work]\nregion=eu-north-1\nendpoint_url={server.address}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_DEFAULT_REGION")

    def signer(**options):
        seen.clear()
        bw.open("s3://b/a.h5", storage_options=options)[100]
        (found,) = _signers(seen)
        return found.split("/")[::2]

    assert signer() == ["default-id", "us-east-1"]
    assert signer(profile="work", region="ap-south-1") == ["work-id", "ap-south-1"]
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert signer() == ["work-id", "eu-north-1"]
    with pytest.raises(bw.DataError, match=r"the AWS profile cannot be used.*could not be found"):
        signer(profile="wrok")


def test_options_win_over_the_environment(seen, server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-another-account")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    for more, token in [({}, None), ({"aws_session_token": "given"}, "given")]:
        seen.clear()
        bw.open("s3://b/a.h5", storage_options=impatient(endpoint=server.address, key="own", secret=SECRET, **more))
        assert {signer.partition("/")[0] for signer in _signers(seen)} == {"own"}
        assert {request.headers.get("x-amz-security-token") for request in seen} == {token}


def test_a_containers_keys_are_renewed_before_they_expire(seen, server, no_keys, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{server.address}/keys")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", "dummy")
    current = ["first"]

    def answer(request):
        if request.path != "/keys":
            return None if request.headers["x-amz-security-token"] == current[0] else refusal(400, "ExpiredToken")
        end = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 60))
        keys = {"AccessKeyId": "container", "SecretAccessKey": "x", "Token": current[0], "Expiration": end}
        return 200, {}, json.dumps(keys).encode()

    server.fault = answer
    data, current[0] = bw.open("s3://b/a.h5"), "second"
    time.sleep(1.2)
    assert data[150]["y"] == 150


def test_a_login_of_gcloud_that_obstore_cannot_read(seen, server, no_keys, tmp_path):
    (folder := tmp_path / ".config/gcloud").mkdir(parents=True)
    (folder / "application_default_credentials.json").write_text('{"type": "external_account"}')
    with pytest.raises(bw.DataError, match=r"the login of gcloud cannot be used.*'skip_signature': True"):
        bw.open("gs://b/a.h5", storage_options={"base_url": server.address})
    assert bw.open("gs://b/a.h5", storage_options={"base_url": server.address, "skip_signature": True})[7]["y"] == 7


def test_a_public_bucket_needs_no_credentials_and_a_private_one_takes_the_machines(seen, server, no_keys, monkeypatch):
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.address)
    bw.open("s3://b/a.h5")[100]
    assert {one.path for one in seen} == {"/b/a.h5"}
    assert _signers(seen) == {""}
    keys = {"AccessKeyId": "machine", "SecretAccessKey": "x", "Token": "y", "Expiration": "2999-01-01T00:00:00Z"}

    def private(request, has_role=True):
        if not request.path.startswith("/latest/"):
            return None if "machine" in request.headers.get("authorization", "") else refusal(403)
        return (
            (200, {}, json.dumps(keys).encode() if request.path.endswith("/role") else b"role")
            if has_role
            else refusal(404)
        )

    server.fault = private
    assert bw.open("s3://b/a.h5")[100]["y"] == 100
    hiccups = [refusal(503)]
    server.fault = lambda request: hiccups.pop() if hiccups and "/latest/" in request.path else private(request)
    assert bw.open("s3://b/a.h5")[100]["y"] == 100
    server.fault = lambda request: private(request, False)
    with pytest.raises(bw.DataError, match=r"access is denied.*No credentials were used"):
        bw.open("s3://b/a.h5")


def test_google_and_azure_credentials(seen, server, no_keys, monkeypatch):
    host = server.address.removeprefix("http://")
    monkeypatch.setenv("GCE_METADATA_HOST", host)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(b"dummy").decode())
    token = (200, {}, b'{"access_token": "of-the-machine", "expires_in": 3600}')
    allowed = ("Bearer of-the-machine", "SharedKey account:")
    server.fault = lambda request: (
        token
        if request.path.startswith("/computeMetadata")
        else None
        if request.headers.get("authorization", "").startswith(allowed)
        else refusal(401)
    )
    assert bw.open("gs://b/a.h5", storage_options={"base_url": server.address})[100]["y"] == 100
    assert bw.open("az://b/a.h5", storage_options={"endpoint": server.address})[100]["y"] == 100


def test_logins_headers_and_queries_reach_a_web_server(root, seen, server):
    top = f"{server.address}/b"
    write_tars(root, 2, 5)
    for source in (f"{top}/train-{{000..001}}.tar", f"{top}/*.tar", f"{top}/a.h5"):
        seen.clear()
        stream(
            bw.open(f"{source.replace('://', '://me:p%40ss@')}?sig=a%2Bb", storage_options={"headers": {"X-Own": "1"}})
        )
        files = [one for one in seen if not one.is_listing]
        found = {(one.query.get("sig"), one.headers["authorization"], one.headers["x-own"]) for one in files}
        assert found == {("a+b", "Basic bWU6cEBzcw==", "1")}
    seen.clear()
    stream(bw.open([f"{top}/train-00{shard}.tar?sig={shard}" for shard in range(2)]))
    assert {(one.path[-5], one.query["sig"]) for one in seen} == {("0", "0"), ("1", "1")}
    with pytest.raises(ValueError, match="differ only in their queries"):
        bw.open([f"{top}/a.h5?id=1", f"{top}/a.h5?id=2"])


def test_a_query_that_chooses_the_file_is_part_of_what_is_cached(root, server, tmp_path):
    server.etag = lambda status: '"same"'
    for name in "12":
        (root / name).write_bytes(name.encode() * 100)
    server.fault = lambda request: server.answer_with(request, root / request.query["id"])
    found = [bw.open(f"{server.address}/b/get?id={n}", dtype="u1", cache_dir=tmp_path / "c")[50]["data"] for n in "12"]
    assert found == [ord("1"), ord("2")]


def _sources(address):
    keys = {"access_key_id": f"ID{SECRET}", "secret_access_key": SECRET, "session_token": f"T{SECRET}"}
    return [
        ("s3://b/{}", keys),
        (f"{address}/b/{{}}?X-Amz-Signature={SECRET}", {}),
        (f"{address.replace('://', f'://me:{SECRET}@')}/b/{{}}", {"headers": {"X-Token": SECRET}}),
        ("az://b/{}", {"account_name": "a", "endpoint": address, "sas_key": f"sig={SECRET}"}),
    ]


def _echo(status):
    """An answer that quotes the request, as S3's does after a bad signature."""
    return lambda request: refusal(status, "SignatureDoesNotMatch", detail=f"{request.headers} {request.query}")


@pytest.mark.parametrize("way", range(4))
def test_secrets_are_in_no_message_log_state_repr_or_cache_file(root, server, tmp_path, way, caplog):
    write_rows(root / "a.h5", 3000)
    write_tars(root, 1, 5)
    (root / "odd.dat").write_bytes(bytes(range(256)))
    caplog.set_level(logging.DEBUG)
    (url, options), shown = _sources(server.address)[way], []

    def opened(name, **more):
        return bw.open(url.format(name), storage_options=impatient(1, **options, **more), cache_dir=tmp_path / "kept")

    def fails(action):
        with pytest.raises((ValueError, TypeError)) as caught:
            action()
        error = caught.value
        shown.append("".join(traceback.format_exception(error)))
        while error := error.__cause__ or error.__context__:
            shown.append(repr(error))

    for name in ("a.h5", "train-000.tar"):
        data = opened(name).with_source()
        loader = bw.Loader(data, 2, memory=10_000)
        next(iter(loader))
        shown += [repr(data), repr(dict(data.fields)), repr(loader), repr(loader.state_dict()), repr(loader.stats())]
    for name in ("absent.h5", "odd.dat", "*.npy"):
        fails(lambda: opened(name))  # noqa: B023
    # A request that the loader above left in flight may still add to the disk cache, so this takes another file.
    write_rows(root / "b.h5", 3000)
    data = opened("b.h5")
    for fault in (_echo(400), _echo(403), _echo(503), lambda request: "drop"):
        server.fault = fault
        fails(lambda: data[2000])
        fails(lambda: opened("a.h5"))
        fails(lambda: list(bw.Loader(data, 1, max_errors=1, memory=10_000)))
    saved = [
        path.read_bytes() for folder in ("kept", "indexes") for path in (tmp_path / folder).rglob("*") if path.is_file()
    ]
    assert len(saved) > 2
    assert not any(SECRET.encode() in one for one in saved)
    assert SECRET not in "".join([*shown, caplog.text])


@pytest.mark.parametrize("way", range(4))
def test_a_pickle_holds_no_secret_and_says_so(root, server, way):
    write_rows(root / "a.h5", 200)
    url, options = _sources(server.address)[way]
    data = bw.open(url.format("a.h5"), storage_options=options)
    settings = {"data": {"source": url.format("a.h5"), "storage_options": options}, "train": {"batch_size": 2}}
    for value, read in [
        (data, lambda data: data[150]),
        (bw.Loader(data, 2), list),
        (bw.Recipe.load(settings), lambda recipe: list(recipe.loader("train"))),
    ]:
        assert read(value)
        assert read(copy.deepcopy(value))
        assert SECRET.encode() not in pickle.dumps(value)
    for value, read in [
        (data, lambda data: data[150]),
        (bw.Recipe.load(settings), lambda recipe: recipe.loader("train")),
    ]:
        restored = pickle.loads(pickle.dumps(value))
        with pytest.raises(bw.DataError, match=r"a pickle holds no keys.*Open the data again"):
            read(restored)


def test_options_that_are_none_or_end_with_a_newline(seen):
    data = bw.open("s3://b/a.h5", storage_options={"key": None, "secret": None, "client_kwargs": None})
    assert pickle.loads(pickle.dumps(data))[150]["y"] == 150
    bw.open("s3://b/a.h5", storage_options={"key": "id\n", "secret": SECRET, "token": "given\n"})
    assert seen[-1].headers["x-amz-security-token"] == "given"


def test_a_recipe_does_not_quote_misplaced_secrets():
    with pytest.raises(bw.DataError, match="storage_options must be a mapping") as caught:
        bw.Recipe.load({"data": {"source": "s3://b", "storage_options": f"key={SECRET}"}, "train": {"batch_size": 2}})
    assert SECRET not in str(caught.value)


def test_our_workers_and_those_of_torch_get_the_secrets(root, server):
    write_rows(root / "a.h5", 200)
    server.fault = lambda request: None if request.query.get("key") == SECRET else refusal(403)
    code = f"""
        import torch, batchwell as bw
        data = bw.open("{server.address}/b/a.h5?key={SECRET}")
        theirs = torch.utils.data.DataLoader(data, 100, num_workers=1, multiprocessing_context="spawn")
        for loader in (theirs, bw.Loader(data, 100, processes=True, num_workers=1, memory=1)):
            print(sum(int(batch["y"].sum()) for batch in loader))
    """
    assert run_python(code, timeout=100).split() == ["19900"] * 2


@pytest.mark.parametrize("password", ["se/cret", "/secret", "se?cr#et", "se/c@ret", "12ab/secret"])
def test_a_password_may_have_any_characters(seen, server, password):
    url = server.address.replace("://", f"://me:{password}@")
    assert "cret" not in repr(bw.open(f"{url}/b/a.h5")).replace("c@r", "cr")
    assert {request.headers["authorization"] for request in seen} == {
        "Basic " + base64.b64encode(f"me:{password}".encode()).decode()
    }


@pytest.mark.skipif(sys.platform == "win32", reason="has no modes")
def test_only_its_owner_can_read_the_disk_cache(seen, tmp_path):
    bw.open("s3://b/a.h5", cache_dir=tmp_path / "kept")[:]
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "kept").iterdir()} == {0o700}


@pytest.mark.parametrize("way", range(4))
def test_the_command_line_shows_no_secret(root, server, way, capsys, monkeypatch, tmp_path):
    import h5py

    write_rows(root / "a.h5", 20)
    with h5py.File(root / "unclear.h5", "w") as file:
        file["x"], file["y"] = range(5), range(7)
    url, options = _sources(server.address)[way]
    for name in ("a.h5", "unclear.h5", "absent.h5"):
        for command in (["info"], ["info", "--json"], ["check"]):
            monkeypatch.setattr(
                sys, "argv", ["batchwell", *command, url.format(name), "--storage-options", json.dumps(options)]
            )
            with pytest.raises(SystemExit):
                main()
    printed = "".join(capsys.readouterr())
    assert "It holds" in printed
    assert "Each epoch" in printed
    assert SECRET not in printed


class _Hub:
    """Answers as the Hugging Face Hub does for one data set, whose large files lie at addresses that expire."""

    def __init__(self, server, commits):
        self.server, self.commits, self.main, self.signature, self.resolves = server, commits, "a" * 40, "1", 0

    def __call__(self, request):
        parts = request.path.strip("/").split("/")
        if parts[0] == "storage":
            assert "authorization" not in request.headers
            is_valid = request.query["Signature"] == self.signature
            if not is_valid:
                return refusal(403)
            return self.server.answer_with(request, self.commits[parts[1]].joinpath(*parts[2:]))
        if request.headers.get("authorization") != f"Bearer {SECRET}":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if parts[0] == "datasets":
            self.resolves += 1
            size = self.commits[parts[4]].joinpath(*parts[5:]).stat().st_size
            address = f"{self.server.address.replace('127.0.0.1', 'localhost')}/storage/{'/'.join(parts[4:])}"
            fields = {"X-Repo-Commit": parts[4], "X-Linked-Etag": '"e"', "X-Linked-Size": size}
            return 302, fields | {"Location": f"{address}?Signature={self.signature}"}, b""
        if parts[4:5] != ["tree"]:
            return 200, {}, json.dumps({"id": "me/set", "sha": self.main}).encode()
        top = self.commits[parts[5]]
        if not (folder := top.joinpath(*parts[6:])).is_dir():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        entries = [
            {
                "type": "file" if one.is_file() else "directory",
                "path": str(one.relative_to(top)),
                "oid": parts[5] + one.name,
            }
            | {"size": one.stat().st_size}
            for one in folder.iterdir()
        ]
        return 200, {}, json.dumps(entries).encode()


def test_the_hub_is_read_at_one_commit_and_its_addresses_are_reused(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    commits = {"a" * 40: DATA / "shards/hf_parquet", "b" * 40: DATA / "shards/hf_parquet_older"}
    server.fault = hub = _Hub(server, commits)
    options = impatient(endpoint=server.address, token=SECRET)
    data = bw.open("hf://datasets/me/set", storage_options=options)
    hub.main = "b" * 40
    assert_same_data(data, bw.open(commits["a" * 40]))
    assert hub.resolves <= sum(path.is_file() for path in commits["a" * 40].rglob("*"))
    hub.signature = "2"
    assert_same_data(data, bw.open(commits["a" * 40]))
    assert_same_data(bw.open("hf://datasets/me/set", storage_options=options), bw.open(commits["b" * 40]))
    with pytest.raises(bw.DataError, match="hf://datasets/me/set: access is denied"):
        bw.open("hf://datasets/me/set", storage_options=options | {"token": "other"})


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'batchwell\[cloud\]'"):
        bw.open("s3://b/a.h5")


@pytest.mark.parametrize(
    ("url", "options", "is_refused"),
    [
        ("s3://b/a.h5", {"key": "k", "secret": SECRET}, False),
        ("s3://b/a.h5", {"key": "k", "secret": "s", "token": SECRET}, True),
        ("s3://b/a.h5", {"anon": True, "client_options": {"default_headers": {"X-Key": SECRET}}}, True),
        ("az://b/a.h5", {"account_name": "a", "sas_key": f"sv=1&sig={SECRET}"}, True),
    ],
)
def test_no_secret_follows_an_endpoints_redirect_to_another_host(root, server, url, options, is_refused):
    write_rows(root / "a.h5", 200)
    options, elsewhere = {**options, "endpoint": server.address}, []
    with Server(root.parent) as other:
        address, other.fault = other.address.replace("127.0.0.1", "localhost"), elsewhere.append
        server.fault = lambda request: (307, {"Location": address + request.path}, b"")
        if is_refused:
            with pytest.raises(bw.DataError, match=r"redirects to another host.*proxy_excludes"):
                bw.open(url, storage_options=options)
            assert not elsewhere
            options["client_options"] = {**options.get("client_options", {}), "proxy_excludes": "localhost"}
        assert bw.open(url, storage_options=options)[150]["y"] == 150
    assert is_refused or SECRET not in repr(elsewhere)


def test_mistyped_urls_and_endpoints_are_named_without_their_secrets(server):
    with pytest.raises(bw.DataError, match="must start with http://"):
        bw.open("s3://b/a.h5", storage_options={"endpoint": server.address.removeprefix("http://")})
    with pytest.raises(TypeError, match="Pass the URL as a str") as caught:
        bw.open(Path(f"{server.address}/b/a.h5?key={SECRET}"))
    assert SECRET not in str(caught.value)
