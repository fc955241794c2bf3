"""Makes HTTP requests through urllib3, with obstore's `client_options`.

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
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urljoin, urlsplit

from batchwell.io.remote.client import BROKEN, MOST_IN_FLIGHT, REQUEST_THREAD, UNTRUSTED, Failed, Failure, library

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse, PoolManager

_MOST_REDIRECTS, _MOST_DRAINED_BYTES = 10, 64 << 10
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TUNING = re.compile(r"allow_http|default_content_type|pool_\w+|randomize_addresses|http[12]_\w+")

# urllib3 logs each URL with its query.
for _logger in ("urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_logger).addFilter(lambda record: record.threadName != REQUEST_THREAD)


def _seconds(duration: str | timedelta) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if not (parts := re.findall(r"([0-9.]+) *(ms|[smhd])", str(duration))):
        raise Failed(Failure.OTHER, "a timeout in client_options must be a timedelta, or text such as '60s'")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def _is_within(url: str, origin: str) -> bool:
    """Tell whether a URL is of an origin, or of the same host over TLS."""
    return url.lower().startswith((f"{origin}/".lower(), f"https://{origin.partition('://')[2]}/".lower()))


class Connections:
    """Connections to any hosts, which are kept open. The `headers`, which may hold secrets, go only to `origin`."""

    def __init__(self, origin: str, client_options: Mapping[str, Any], headers: Mapping[str, str]) -> None:
        self._urllib3, options = library("urllib3"), dict(client_options)
        self._origin, self._headers = origin, {**options.pop("default_headers", {}), **headers}
        self._agent = {"User-Agent": options.pop("user_agent", "batchwell")}
        silence = options.pop("read_timeout", options.pop("timeout", "20s"))
        self._timeout = self._urllib3.Timeout(
            connect=_seconds(options.pop("connect_timeout", "5s")), read=_seconds(silence)
        )
        self._authorities = [options.pop(name, "") for name in ("root_certificate", "proxy_ca_certificate")]
        self._verifies = str(options.pop("allow_invalid_certificates", False)).lower() != "true"
        self._proxy, self._unproxied = options.pop("proxy_url", None), options.pop("proxy_excludes", "")
        if unknown := [name for name in options if not _TUNING.fullmatch(name)]:
            raise Failed(Failure.OTHER, f"client_options has no {unknown[0]!r}. Check storage_options=")
        self._pool = functools.cache(self._new_pool)

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        for pem in filter(None, self._authorities):
            context.load_verify_locations(cadata=pem.decode() if isinstance(pem, bytes) else pem)
        if not self._verifies:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    def _new_pool(self, scheme: str, host: str) -> PoolManager:
        proxies = {"all": self._proxy, "no": self._unproxied} if self._proxy else urllib.request.getproxies()
        is_direct = urllib.request.proxy_bypass_environment(host, proxies)  # type: ignore[attr-defined]
        options = {"maxsize": MOST_IN_FLIGHT, "timeout": self._timeout, "retries": False}
        if scheme == "https":
            options |= {"ssl_context": self._tls, "cert_reqs": self._tls.verify_mode}
        if is_direct or not (proxy := proxies.get(scheme) or proxies.get("all")):
            return self._urllib3.PoolManager(**options)  # type: ignore[no-any-return]
        address = self._urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = self._urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
        return self._urllib3.ProxyManager(address.url, proxy_headers=login, **options)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def _one_request(self, method: str, url: str, headers: Mapping[str, str]) -> Iterator[BaseHTTPResponse]:
        headers = {**self._agent, **(self._headers if _is_within(url, self._origin) else {}), **headers}
        options = {"headers": headers, "redirect": False, "preload_content": False, "decode_content": False}
        response = self._pool(*urlsplit(url)[:2]).urlopen(method, url, **options)  # type: ignore[arg-type]
        try:
            yield response
        finally:
            # Reading the rest of a short answer saves its connection.
            if response.length_remaining is not None and response.length_remaining <= _MOST_DRAINED_BYTES:
                response.drain_conn()
            response.close()
            response.release_conn()

    @contextlib.contextmanager
    def request(self, method: str, url: str, headers: Mapping[str, str]) -> Iterator[tuple[str, BaseHTTPResponse]]:
        """Follow redirects, and give the last URL and its answer, whose body is yet to be read."""
        failure, errors = Failed(Failure.OTHER, "the server's redirects do not end"), self._urllib3.exceptions
        try:
            for _ in range(_MOST_REDIRECTS):
                with self._one_request(method, url, headers) as response:
                    if not (location := response.get_redirect_location()):
                        yield url, response
                        return
                url = urljoin(url, location)
        except (ValueError, ssl.SSLError):
            failure = Failed(Failure.OTHER, "the URL, a redirect or an option is malformed. Check storage_options=")
        except errors.HTTPError as error:
            is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
            failure = Failed(Failure.OTHER, UNTRUSTED) if is_untrusted else Failed(Failure.PASSING, BROKEN)
        # Out here it has no context, which would quote the URL's query.
        raise failure
