"""Gets text out of a file's bytes: finds its compression and its encoding, and undoes them."""

from __future__ import annotations

import codecs
import contextlib
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from batchwell.errors import DataError, as_data_error
from batchwell.io.paths import open_binary

# This much of a file shows how it is written.
HEAD_BYTES = 1 << 16
MOST_UNPACKED_BYTES = 1 << 29
COMPRESSED_SUFFIX = r"(\.gz|\.zstd?|\.bz2|\.xz)"
# This many bytes show a file's compression.
SIGNATURE_BYTES = 10

_COMPRESSIONS = {
    "gzip": re.compile(rb"\x1f\x8b"),
    # A file may start with a frame that is to be skipped, as those of pzstd do.
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
}
_PIECE_BYTES = 1 << 22
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# Any bytes pass for Windows-1252. Other scripts then give runs of accents, and UTF-8 gives pairs such as Ã©.
_FOLLOWING = bytes(range(0x80, 0xC0)).decode("cp1252", "ignore")
_GARBLED = re.compile(f"[^\x00-\x7f]{{4}}|[Â-ß][{_FOLLOWING}]|[à-ï][{_FOLLOWING}]{{2}}")


def compression_of(start: bytes) -> str | None:
    """Return the name of the compression of a file with these first bytes, if it has one."""
    return next((name for name, signature in _COMPRESSIONS.items() if signature.match(start)), None)


def unpacked(file: BinaryIO, compression: str, where: str, piece_bytes: int) -> Iterator[bytes]:
    """Yield the content of a compressed file in pieces."""
    import lzma

    import pyarrow as pa

    with as_data_error(
        (OSError, EOFError, lzma.LZMAError, pa.ArrowException),
        lambda error: f"{where}: the {compression} file is damaged or cut short ({error}). Fetch it again.",
    ):
        stream = lzma.LZMAFile(file) if compression == "xz" else pa.CompressedInputStream(file, compression)  # noqa: SIM115
        while piece := stream.read(piece_bytes):
            yield piece


def read_unpacked(path: Path, size: int | None = None) -> bytes:
    """Return the unpacked bytes of a file, or the first `size` of them."""
    with open_binary(path) as file:
        compression = compression_of(file.read(SIGNATURE_BYTES))
        file.seek(0)
        if compression is None:
            # With its size given, the file is read without a copy.
            length = file.seek(0, io.SEEK_END)
            file.seek(0)
            return file.read(size or length)
        pieces = unpacked(file, compression, str(path), size or _PIECE_BYTES)
        data = b"".join(itertools.islice(pieces, 1 if size else MOST_UNPACKED_BYTES // _PIECE_BYTES + 1))
    if len(data) > MOST_UNPACKED_BYTES:
        raise DataError(f"{path}: the file unpacks to over the limit of {MOST_UNPACKED_BYTES:,} bytes. Unpack it.")
    return data


def _find_encoding(head: bytes) -> str:
    """Return the likeliest encoding of text that is not UTF-8."""
    from charset_normalizer import from_bytes

    # It ranks text as prose, which a table is not. The right encoding is the one that shows line ends and no NULs.
    matches = from_bytes(head, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    ranks = {match.encoding: ("\0" not in str(match), len(re.findall("[\r\n,]", str(match)))) for match in matches}
    return max(ranks, key=ranks.__getitem__, default="cp1252")


def _is_wide(head: bytes) -> bool:
    """Tell whether text is in UTF-16 or UTF-32, which spell digits and separators with NULs."""
    return head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or head.count(0) > len(head) // 5


def encoding_of(head: bytes) -> str:
    """Return the encoding of a file by its first bytes. UTF-8 with a few bad bytes is still UTF-8."""
    if not _is_wide(head):
        with contextlib.suppress(UnicodeError):
            codecs.getincrementaldecoder("utf-8")().decode(head)
            return "utf-8"
        if _GARBLED.search(head.decode("cp1252", "replace")):
            return "utf-8"
    return _find_encoding(head)


def text_of_head(head: bytes) -> str | None:
    """Return roughly what a file's first bytes say, or None if they have too many control characters for text."""
    text = head.decode(_find_encoding(head) if _is_wide(head) else "utf-8", "replace").lstrip("\ufeff")
    return None if len(_CONTROL.findall(text)) > 1 + len(text) // 100 else text


def as_utf8(data: bytes, given_encoding: str | None, where: str) -> bytes:
    """Return a whole file in UTF-8, or raise DataError with the line at which it cannot be decoded."""

    def error(before: str, cause: str) -> DataError:
        line = len(re.split("\r\n?|\n", before))
        return DataError(f"{where}, line {line}: {cause}. Save the file as UTF-8, or name its encoding with encoding=.")

    if given_encoding is None and not _is_wide(data[:HEAD_BYTES]):
        with contextlib.suppress(UnicodeError):
            if data.isascii() or data.decode():
                return data
    encoding = given_encoding or _find_encoding(data[:HEAD_BYTES])
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as cause:
        before = data[: cause.start].decode(encoding, "replace")
        raise error(before, f"the text is not valid {given_encoding or 'UTF-8, UTF-16 or Windows-1252'}") from None
    if given_encoding is None and encoding == "cp1252" and (garbled := _GARBLED.search(text)):
        raise error(text[: garbled.start()], "the text is neither UTF-8 throughout, nor UTF-16, nor Windows-1252")
    return text.encode("utf-8", "replace")
