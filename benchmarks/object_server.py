"""A read-only object server on loopback, for the benchmarks and the tests. The folders of its root are its buckets.

It answers as S3, Google Cloud Storage, Azure and a plain web server do, as far as reading and listing need. It checks
no signature and limits no bandwidth. Run as a program, it prints its address and serves until its input closes.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import urllib.request
import weakref
from dataclasses import dataclass
from email.utils import formatdate
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

# Nothing listens here, so a client that looks for a machine's identity is turned away at once.
_NOWHERE = "127.0.0.1:9"
_SENT_DIRECTLY_BYTES = 1 << 17


def confine_clients():
    """Give cloud clients dummy keys, and point every metadata address at loopback. Call it before importing any."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "GCE_", "AZURE_", "IDENTITY_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy-key-id",
        AWS_SECRET_ACCESS_KEY="dummy-secret-key",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=f"http://{_NOWHERE}",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_METADATA_ENDPOINT=f"http://{_NOWHERE}",
        AWS_EC2_METADATA_SERVICE_ENDPOINT=f"http://{_NOWHERE}",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        GCE_METADATA_HOST=_NOWHERE,
        GCE_METADATA_IP=_NOWHERE,
        AZURE_MSI_ENDPOINT=f"http://{_NOWHERE}",
        AZURE_CONFIG_DIR=os.devnull,
        HF_ENDPOINT=f"http://{_NOWHERE}",
        NO_PROXY="127.0.0.1",
    )


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    # The path and the query as they were sent.
    target: str

    @property
    def is_listing(self):
        return "list-type" in self.query or "comp" in self.query or self.path.endswith("/")


def refusal(status, code="Refused", headers=None, detail=""):
    """An answer with S3's form of error."""
    return status, headers or {}, f"<Error><Code>{code}</Code>{detail}</Error>".encode()


def _etag(status):
    return f'"{status.st_mtime_ns:x}{status.st_size:x}"'


class Server:
    """`fault` may give, for a Request, an answer of its own, or "drop", "short" or "stall"."""

    def __init__(self, root, delay=0.0):
        self.root, self.delay = Path(root), delay
        self.fault = lambda request: None
        self.page, self.serves_ranges, self.has_index_pages, self.checks_conditions = 1000, True, True, True
        self.etag = _etag
        self.requests = self.connections = self.bytes = self.in_flight = self.most_in_flight = 0

    def _entries(self, bucket, query, after):
        """One page of keys, each with its status or None for a folder, and the key after which the next page starts."""
        prefix, found = query.get("prefix", ""), {}
        folder = bucket / prefix.rpartition("/")[0]
        for path in folder.glob("*" if "delimiter" in query else "**/*"):
            key = path.relative_to(bucket).as_posix()
            if path.is_file():
                found[key] = path.stat()
            elif "delimiter" in query:
                found[key + "/"] = None
        keys = sorted(key for key in found if key.startswith(prefix) and key > after)
        return [(key, found[key]) for key in keys[: self.page]], keys[self.page - 1] if len(keys) > self.page else ""

    def _s3_listing(self, bucket, query):
        entries, last = self._entries(bucket, query, query.get("continuation-token") or query.get("start-after", ""))
        parts = [f"<NextContinuationToken>{escape(last)}</NextContinuationToken>"] * bool(last)
        for key, status in entries:
            if status is None:
                parts.append(f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>")
                continue
            changed = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(status.st_mtime))
            parts.append(
                f"<Contents><Key>{escape(key)}</Key><Size>{status.st_size}</Size><ETag>{self.etag(status)}</ETag>"
                f"<LastModified>{changed}</LastModified></Contents>"
            )
        return f"<ListBucketResult>{''.join(sorted(parts))}</ListBucketResult>"

    def _azure_listing(self, bucket, query):
        entries, last = self._entries(bucket, query, query.get("marker", ""))
        parts = [
            f"<BlobPrefix><Name>{escape(key)}</Name></BlobPrefix>"
            if status is None
            else f"<Blob><Name>{escape(key)}</Name><Properties><Content-Length>{status.st_size}</Content-Length>"
            f"<Last-Modified>{formatdate(status.st_mtime, usegmt=True)}</Last-Modified>"
            f"<Content-Type>binary</Content-Type><Etag>{self.etag(status)[1:-1]}</Etag></Properties></Blob>"
            for key, status in entries
        ]
        marker = f"<NextMarker>{escape(last)}</NextMarker>" * bool(last)
        return f"<EnumerationResults><Blobs>{''.join(sorted(parts))}</Blobs>{marker}</EnumerationResults>"

    def _index_page(self, request, folder):
        if not request.path.endswith("/"):
            return 301, {"Location": quote(request.path) + "/"}, b""
        names = ["../", "?C=N;O=D", *(quote(one.name) + "/" * one.is_dir() for one in sorted(folder.iterdir()))]
        links = "".join(f'<a href="{name}">entry</a>' for name in names)
        return 200, {"Content-Type": "text/html"}, f"<html><title>Index of</title>{links}</html>".encode()

    def _file(self, request, file):
        # The version and the bytes come from one descriptor, so that they agree even as the file is replaced.
        status, headers = os.fstat(file.fileno()), request.headers
        size, etag = status.st_size, self.etag(status)
        fields = {"Last-Modified": formatdate(status.st_mtime, usegmt=True)} | ({"ETag": etag} if etag else {})
        if "if-match" in headers and self.checks_conditions and headers["if-match"].strip('"') != etag.strip('"'):
            return refusal(412, "PreconditionFailed")
        if "range" not in headers or not self.serves_ranges:
            return 200, fields, (file, 0, size)
        first, last = headers["range"].removeprefix("bytes=").split("-")
        start, stop = (int(first), min(size, int(last or size) + 1)) if first else (max(0, size - int(last)), size)
        if start >= stop:
            return refusal(416, "InvalidRange")
        return 206, fields | {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}, (file, start, stop - start)

    def answer_with(self, request, path):
        """The answer that a request would get if it named the file at `path`, for a `fault` to return."""
        with path.open("rb") as file:
            status, fields, body = self._file(request, file)
            return status, fields, body if isinstance(body, bytes) else os.pread(file.fileno(), body[2], body[1])

    def answer(self, request, files):
        """A status, headers, and either bytes or a file, an offset and a size. The ExitStack `files` closes it."""
        path, query = self.root / request.path.strip("/"), request.query
        if request.method not in ("GET", "HEAD"):
            return refusal(405, "MethodNotAllowed")
        if ".." in f"{request.path}/{query.get('prefix')}".split("/") or query.get("prefix", "").startswith("/"):
            return refusal(400, "InvalidURI")
        if "list-type" in query or "comp" in query:
            listing = self._s3_listing if "list-type" in query else self._azure_listing
            return (200, {}, listing(path, query).encode()) if path.is_dir() else refusal(404, "NoSuchBucket")
        if path.is_file() and not request.path.endswith("/"):
            return self._file(request, files.enter_context(path.open("rb", buffering=0)))
        is_cloud = any(name.startswith(("x-amz", "x-ms")) for name in request.headers)
        if path.is_dir() and self.has_index_pages and not is_cloud:
            return self._index_page(request, path)
        return refusal(404, "NoSuchKey")

    async def _send(self, writer, request, answer, is_short):
        status, fields, body = answer
        size = len(body) if isinstance(body, bytes) else body[2]
        head = "".join(f"{name}: {value}\r\n" for name, value in {"Content-Length": size, **fields}.items())
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{head}\r\n".encode()
        size = 0 if request.method == "HEAD" else size // 2 if is_short else size
        if isinstance(body, bytes):
            writer.write(head + body[:size])
            return
        self.bytes += size
        if size < _SENT_DIRECTLY_BYTES:
            writer.write(head + os.pread(body[0].fileno(), size, body[1]))
        else:
            writer.write(head)
            await asyncio.get_running_loop().sendfile(writer.transport, body[0], body[1], size)

    async def _exchange(self, reader, writer):
        """Answer one request, and tell whether the connection goes on."""
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        method, target, _ = first.split()
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        url = urlsplit(target)
        request = Request(method, unquote(url.path), dict(parse_qsl(url.query)), headers, target)
        await reader.readexactly(int(headers.get("content-length", 0)))
        if url.path == "/_counts":
            await self._send(writer, request, (200, {}, json.dumps([self.requests, self.bytes]).encode()), False)
            return False
        self.requests += 1
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await asyncio.sleep(self.delay)
        self.in_flight -= 1
        fault = self.fault(request)
        if fault == "stall":
            await reader.read()
        if fault in ("stall", "drop"):
            return False
        with contextlib.ExitStack() as files:
            answer = fault if isinstance(fault, tuple) else self.answer(request, files)
            await self._send(writer, request, answer, fault == "short")
        await writer.drain()
        return fault != "short"

    async def _connection(self, reader, writer):
        with contextlib.suppress(OSError, EOFError, RuntimeError, asyncio.CancelledError), contextlib.closing(writer):
            while await self._exchange(reader, writer):
                pass

    async def _serve(self, ready):
        self._loop, self._stopping, transports = asyncio.get_running_loop(), asyncio.Event(), weakref.WeakSet()

        def accept(reader, writer):
            self.connections += 1
            transports.add(writer.transport)
            return self._connection(reader, writer)

        server = await asyncio.start_server(accept, "127.0.0.1", 0, backlog=4096)
        self.address = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        ready.set()
        await self._stopping.wait()
        # Closing the server would strand the connections that it is accepting, which takes a few turns of the loop.
        self._loop.remove_reader(server.sockets[0].fileno())
        for _ in range(8):
            await asyncio.sleep(0)
        server.close()
        # Closing a connection would wait for bytes that no client reads.
        for transport in list(transports):
            transport.abort()
        await asyncio.sleep(0)

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(ready)), daemon=True)
        self._thread.start()
        ready.wait()
        return self

    def __exit__(self, *exception):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()


def in_own_process(root, delay):
    """Start a server that ends with this process. Return its address and its process."""
    command = [sys.executable, __file__, str(root), str(delay)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return process.stdout.readline().strip(), process


def counts(address):
    """The requests that a server has had so far, and the bytes of files that it has sent."""
    with urllib.request.urlopen(f"{address}/_counts") as answer:
        return json.load(answer)


if __name__ == "__main__":
    with Server(sys.argv[1], float(sys.argv[2])) as running:
        print(running.address, flush=True)
        sys.stdin.read()
