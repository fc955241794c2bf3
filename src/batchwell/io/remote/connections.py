"""Sets up urllib3 by obstore's `client_options`, and follows redirects.

obstore's own HTTP store sends headers and queries on to the host that a redirect names, changes escapes in paths, hides
Retry-After, and needs new connections for each signed URL.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import urllib3

from batchwell.errors import DataError
from batchwell.io.remote.client import BROKEN, UNTRUSTED, Outage
from batchwell.io.remote.pool import MOST_IN_FLIGHT, REQUEST_THREAD
from batchwell.io.remote.retries import Interrupted, Retry

_MOST_REDIRECTS, _MOST_DRAINED_BYTES = 10, 64 << 10
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_IGNORED_OPTIONS = re.compile(r"allow_http|default_content_type|pool_\w+|randomize_addresses|http[12]_\w+")

# urllib3 logs each URL with its query.
for _logger in ("urllib3.connectionpool", "urllib3.connection", "urllib3.util.retry"):
    logging.getLogger(_logger).addFilter(lambda record: record.threadName != REQUEST_THREAD)


def _seconds(duration: str | timedelta) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if not (parts := re.findall(r"([0-9.]+) *(ms|[smhd])", str(duration))):
        raise DataError("a timeout in client_options must be seconds, a timedelta, or text such as '60s'")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def _is_within(url: str, origin: str) -> bool:
    """Tell whether a URL is of an origin, or of the same host over TLS."""
    return url.lower().startswith((f"{origin}/".lower(), f"https://{origin.partition('://')[2]}/".lower()))


def _translated(error: Exception) -> DataError:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return DataError(UNTRUSTED)
    if isinstance(error, ValueError | ssl.SSLError):
        return DataError("the URL, a redirect or an option is malformed. Check storage_options=")
    # urllib3 retries a request only up to the answer's headers, and leaves out the faults of TLS and of proxies.
    is_exhausted = isinstance(error, urllib3.exceptions.MaxRetryError)
    is_left_out = isinstance(error.__cause__, urllib3.exceptions.SSLError | urllib3.exceptions.ProxyError)
    return Outage(BROKEN) if is_exhausted and not is_left_out else Interrupted(BROKEN)


class Connections:
    """Connections to any hosts, which are kept open. The `headers`, which may hold secrets, go only to `origin`."""

    def __init__(self, origin: str, client_options: Mapping[str, Any], headers: Mapping[str, str]) -> None:
        options = dict(client_options)
        self._origin = origin
        self._headers = {**options.pop("default_headers", {}), **headers}
        self._agent = {"User-Agent": options.pop("user_agent", "batchwell")}
        silence = _seconds(options.pop("read_timeout", options.pop("timeout", "20s")))
        self._timeout = urllib3.Timeout(connect=_seconds(options.pop("connect_timeout", "5s")), read=silence)
        self._authorities = [options.pop(name, "") for name in ("root_certificate", "proxy_ca_certificate")]
        self._verifies = str(options.pop("allow_invalid_certificates", False)).lower() != "true"
        self._proxy, self._unproxied = options.pop("proxy_url", None), options.pop("proxy_excludes", "")
        if unknown := [name for name in options if not _IGNORED_OPTIONS.fullmatch(name)]:
            raise DataError(f"client_options has no {unknown[0]!r}. Check storage_options=")
        self._pool = functools.cache(self._new_pool)

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        for pem in filter(None, self._authorities):
            context.load_verify_locations(cadata=pem.decode() if isinstance(pem, bytes) else pem)
        if not self._verifies:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    def _new_pool(self, scheme: str, host: str) -> urllib3.PoolManager:
        proxies = {"all": self._proxy, "no": self._unproxied} if self._proxy else urllib.request.getproxies()
        is_direct = urllib.request.proxy_bypass_environment(host, proxies)  # type: ignore[attr-defined]
        options: dict[str, Any] = {"maxsize": MOST_IN_FLIGHT, "timeout": self._timeout}
        if scheme == "https":
            options |= {"ssl_context": self._tls, "cert_reqs": self._tls.verify_mode}
        if is_direct or not (proxy := proxies.get(scheme) or proxies.get("all")):
            return urllib3.PoolManager(**options)
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
        return urllib3.ProxyManager(address.url, proxy_headers=login, **options)

    @contextlib.contextmanager
    def request(
        self, method: str, url: str, headers: Mapping[str, str], retry: Retry
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """Give the last answer, whose body is yet to be read. Each host on the way gets its own proxy and headers."""
        try:
            for _ in range(_MOST_REDIRECTS):
                sent = {**self._agent, **(self._headers if _is_within(url, self._origin) else {}), **headers}
                response = self._pool(*urlsplit(url)[:2]).urlopen(
                    method, url, False, headers=sent, retries=retry, preload_content=False, decode_content=False
                )
                try:
                    if not (location := response.get_redirect_location()):
                        # urllib3 forgets the URL of a request that it has retried.
                        response.url = url
                        yield response
                        return
                finally:
                    _release(response)
                url = urljoin(url, location)
        except DataError:
            raise
        except (ValueError, ssl.SSLError, urllib3.exceptions.HTTPError) as error:
            raise _translated(error) from None
        raise DataError("the server's redirects do not end")


def _release(response: urllib3.BaseHTTPResponse) -> None:
    # Reading the rest of a short answer saves its connection.
    if response.length_remaining is not None and response.length_remaining <= _MOST_DRAINED_BYTES:
        response.drain_conn()
    response.close()
    response.release_conn()
