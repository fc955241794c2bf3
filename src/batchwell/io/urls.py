"""Lets a URL stand where an absolute path does, and keeps the secrets in URLs and options out of sight."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from urllib.parse import unquote

# A scheme of one letter would be a drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_HARMLESS_OPTIONS = re.compile(
    r"(aws_|azure_|azure_storage_|google_)?((default_)?region(_name)?|profile|anon|skip_signature|account_name|"
    r"request_payer|virtual_hosted_style_request|endpoint(_url)?|base_url|allow_\w+|\w*timeout|max_retries|"
    r"\w+_backoff|base|user_agent|\w+_certificate)"
)
# A password may have any characters, a slash among them. Digits up to a slash are a port.
_LOGIN = r"[^\s/?#@:\[]*:(?![0-9]+(?:[/?#\s]|$))[^@\s]*(?:@[^/?#@\s]*)*"
HIDDEN = "***"


def is_url(value: object) -> bool:
    """Tell whether a value is a URL, as text or as a path."""
    return isinstance(value, str | os.PathLike) and _URL.match(str(value)) is not None


def is_web(url: str) -> bool:
    """Tell whether a URL is of a plain web server."""
    return url[:8].lower().startswith(("http://", "https://"))


def divided(url: str) -> tuple[str, str]:
    """Return a URL's origin, such as `s3://bucket`, and the path below that."""
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    return f"{scheme}://{host}", path


class Address(NamedTuple):
    """A URL as the user gave it, taken apart. Only `name` may ever be shown or saved."""

    name: str
    login: str
    query: str
    # The name with its escapes.
    typed: str

    @classmethod
    def of(cls, url: str) -> Address:
        scheme, _, rest = url.partition("://")
        password = re.match(f"({_LOGIN})@", rest)
        rest = rest[password.end() :] if password else rest
        query = ""
        # Elsewhere a question mark is a glob's, unless an argument follows it.
        if is_web(url) or re.search(r"\?[\w-]+=", rest):
            rest, _, query = (rest.partition("#")[0] if is_web(url) else rest).partition("?")
        host, _, path = rest.partition("/")
        login, _, bare = host.rpartition("@")
        # Azure writes its container before the "@".
        login, host = (login, bare) if is_web(url) or ":" in login else ("", host)
        origin = f"{scheme.lower()}://{host}"
        name = f"{origin}/{unquote(path) if is_web(url) else path}"
        return cls(name, password[1] if password else login, query, f"{origin}/{path}")


def _keeping_scheme(change: Callable[[str], str], path: str | os.PathLike[str]) -> str:
    text = os.fspath(path)
    if not (match := _URL.match(text)):
        return change(text)
    origin, inner = divided(match[0] + text[match.end() :].lstrip("/"))
    return origin + posixpath.normpath("/" + inner.lstrip("/")).rstrip("/")


def absolute(path: str | os.PathLike[str]) -> str:
    """Do `os.path.abspath`, for a URL too."""
    return _keeping_scheme(os.path.abspath, path)


def normalised(path: str | os.PathLike[str]) -> str:
    """Do `os.path.normpath`, for a URL too. No `..` leads out of a bucket."""
    return _keeping_scheme(os.path.normpath, path)


def joined(folder: str | os.PathLike[str], path: str) -> str:
    """Do `os.path.join`, in which a URL counts as absolute."""
    return path if is_url(path) else os.path.join(folder, path)


if TYPE_CHECKING:
    _ConcretePath = Path
else:
    _ConcretePath = type(Path())


class UrlPath(_ConcretePath):
    """A URL with the methods that take a path apart. Those that look at a disk find nothing."""

    def __str__(self) -> str:
        return super().__str__().replace(os.sep, "/").replace(":/", "://", 1)

    def absolute(self) -> Self:
        return self


def as_path(path: str | os.PathLike[str]) -> Path:
    """Do `Path(path)`, which by itself would take one slash from a URL."""
    return UrlPath(path) if is_url(path) else Path(path)


def without_secrets(value: Any, name: str = "") -> Any:
    """Return arguments of `open` as they may be shown: with no logins or queries, and with few `storage_options`."""
    if isinstance(value, Mapping) and name == "storage_options":
        return {
            key: without_secrets(item, name)
            if isinstance(item, Mapping)
            else without_secrets(item)
            if item is None or _HARMLESS_OPTIONS.fullmatch(str(key).lower())
            else HIDDEN
            for key, item in value.items()
        }
    if isinstance(value, Mapping):
        return {key: without_secrets(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_secrets, value))
    if is_url(value) and (address := Address.of(str(value)))[1:3] != ("", ""):
        return address.name
    return value


def has_secrets(arguments: Mapping[str, Any]) -> bool:
    """Tell whether arguments of `open` hold anything that may not be shown."""
    return bool(without_secrets(arguments) != arguments)


def scrubbed(text: str) -> str:
    """Return text without the logins and the queries of the URLs in it."""
    return re.sub(r"(://[^\s?'\"]*)\?[\w-]+=[^\s'\"]*", r"\1", re.sub(f"://{_LOGIN}@", "://", text))
