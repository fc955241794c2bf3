"""Has zarr-python parse an array's metadata, and works out from that how much of a chunk our own kernels decode."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchwell._native.arrays import DType
from batchwell._native.threads import LIBRARY_LOCK
from batchwell.codecs import filters
from batchwell.codecs.chunks import grid_of
from batchwell.codecs.filters import Codec

FILE_NAMES = ("zarr.json", ".zarray", ".zgroup")
VLEN_TEXT = "vlen-utf8"
_KERNEL_CODECS = {
    "zstd": filters.ZSTD,
    "blosc": filters.BLOSC,
    "gzip": filters.GZIP_FILE,
    "zlib": filters.GZIP,
    "lz4": filters.LZ4_BLOCK,
    "shuffle": filters.SHUFFLE,
    "crc32c": filters.CRC32C,
    "fletcher32": filters.FLETCHER32,
}
_MOST_AXES, _MOST_CODECS, _MOST_ELEMENT_BYTES = 30, 30, 1 << 26


class Unusable(Exception):
    """An array cannot be part of a batch, though its store may be valid. The message says what it holds."""


class Shard(NamedTuple):
    """A file of several chunks, with an index of where they lie."""

    chunks: tuple[int, ...]  # how many it has along each axis
    index_first: bool
    has_checksum: bool


class _Step(NamedTuple):
    """One codec of either version."""

    name: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class ArraySpec:
    """How an array is stored, in plain values. A scalar is described as an array of one element."""

    shape: tuple[int, ...]
    chunks: tuple[int, ...]  # within a shard, if there are shards
    dtype: DType  # of Python objects, if the elements vary in length
    fill: bytes  # the stored bytes of one element
    key: str  # a template for the key of a file, from its place in the grid
    names: tuple[str, ...]  # of all the codecs
    codecs: tuple[Codec, ...]  # the last of them, as far as the kernels undo them
    axes: tuple[int, ...]  # in the order in which a chunk has them
    vlen: str | None
    shard: Shard | None
    # If other codecs come before the kernels', the metadata of an array of one chunk that has only those.
    foreign: str | None

    @property
    def is_plain(self) -> bool:
        """Whether undoing `codecs` gives a chunk's elements, in C order."""
        return not (self.foreign or self.vlen) and list(self.axes) == sorted(self.axes)


@functools.lru_cache(256)
def parse_metadata(document: str) -> Any:
    """Return zarr-python's form of a .zarray or a zarr.json."""
    import zarr

    try:
        if "imagecodecs_" in document:
            from imagecodecs.numcodecs import register_codecs

            register_codecs(verbose=False)
        # It warns that some codecs are not in the specification, which only a writer can mend.
        with LIBRARY_LOCK, warnings.catch_warnings(action="ignore"):
            place = zarr.storage.StorePath(zarr.storage.MemoryStore())
            return zarr.Array.from_dict(place, json.loads(document)).metadata
    except Exception as error:  # Each codec and type has errors of its own.
        raise Unusable(f"data that zarr-python cannot open ({type(error).__name__}: {error!s:.200})") from error


def sizes(value: Any, what: str) -> tuple[int, ...]:
    """Check a shape against our limits."""
    if len(value) > _MOST_AXES or not all(type(size) is int and size >= 0 for size in value):
        raise ValueError(f"its {what} is {value!r:.80}")
    if math.prod(max(size, 1) for size in value) >= 1 << 62:
        raise ValueError(f"its {what} {value} is larger than any store")
    return tuple(value)


def _step(codec: Any) -> _Step:
    if hasattr(codec, "get_config"):
        return _Step(codec.codec_id, codec.get_config())
    entry = codec.to_dict()
    return _Step(entry["name"].removeprefix("numcodecs."), entry.get("configuration", {}))


def _kernel_codecs(steps: Sequence[_Step]) -> tuple[Codec, ...]:
    """Return the longest tail of `steps` that the kernels undo."""
    if len(steps) > _MOST_CODECS:
        raise ValueError(f"it has {len(steps):,} codecs")
    codecs: list[Codec] = []
    for name, settings in reversed(steps):
        width = settings.get("elementsize", 4)
        if name not in _KERNEL_CODECS or settings.get("location", "end") != "end" or width not in range(1 << 16):
            break
        codecs.insert(0, Codec(_KERNEL_CODECS[name], max(1, int(width)) if name == "shuffle" else 0))
    return tuple(codecs)


def _shard(metadata: Any) -> Shard | None:
    """Return an array's shards. One with an unusual index counts as a chunk, which zarr-python decodes."""
    if metadata.shards is None:
        return None
    (sharding,) = metadata.codecs
    first, *others = map(_step, sharding.index_codecs)
    if first != ("bytes", {"endian": "little"}) or others not in ([], [("crc32c", {})]):
        return None
    if 0 in sizes(metadata.shards, "shard shape"):
        raise ValueError(f"its shard shape is {metadata.shards}")
    chunks = tuple(grid_of(metadata.shards, metadata.chunks)) or (1,)
    return Shard(chunks, _step(sharding).settings["index_location"] == "start", bool(others))


def _fill_bytes(value: Any, dtype: DType) -> bytes:
    if dtype.hasobject:
        return value.encode() if isinstance(value, str) else value or b""
    if not 0 < dtype.itemsize <= _MOST_ELEMENT_BYTES:
        raise ValueError(f"its type is {dtype}")
    return bytes(dtype.itemsize) if value is None else np.array(value, dtype).tobytes()


def _one_chunk(document: dict[str, Any], chunks: tuple[int, ...], codecs: Sequence[Any]) -> str:
    """Return the metadata of an array that is one chunk of this one, stored with only `codecs`."""
    if document["zarr_format"] == 2:
        *others, last = (codec.get_config() for codec in codecs)
        changes = {"chunks": chunks, "filters": others or None, "compressor": last, "dimension_separator": "."}
    else:
        changes = {
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
            "codecs": [codec.to_dict() for codec in codecs],
            "chunk_key_encoding": {"name": "v2"},
        }
    return json.dumps(document | changes | {"shape": chunks})


def _chunking(metadata: Any) -> tuple[Shard | None, tuple[int, ...], Sequence[Any]]:
    """Return an array's shards, its chunks, and their codecs in the order in which they were applied."""
    if metadata.zarr_format == 2:
        return None, metadata.chunks, [*(metadata.filters or ()), *filter(None, [metadata.compressor])]
    if shard := _shard(metadata):
        return shard, metadata.chunks, metadata.inner_codecs
    return None, metadata.chunk_grid.chunk_shape, metadata.codecs


def _arranged(metadata: Any, steps: Sequence[_Step], dtype: DType) -> tuple[DType, tuple[int, ...]]:
    """Return the type in its stored byte order, and the axes in their stored order."""
    axes = tuple(range(metadata.ndim))
    if metadata.zarr_format == 2 and metadata.order == "F":
        return dtype, axes[::-1]
    for name, settings in steps:
        if name == "transpose":
            axes = tuple(axes[axis] for axis in settings["order"])
        elif settings.get("endian") == "big":
            dtype = dtype.newbyteorder(">")
    return dtype, axes


@functools.lru_cache(256)
def _spec_of(document: str) -> ArraySpec:
    metadata = parse_metadata(document)
    shard, chunks, stated = _chunking(metadata)
    if any(whole and not part for whole, part in zip(metadata.shape, sizes(chunks, "chunk shape"), strict=True)):
        raise ValueError(f"its chunk shape is {chunks}")
    chunks = tuple(max(1, size) for size in chunks)
    steps = list(map(_step, stated))
    codecs = _kernel_codecs(steps)
    vlen = getattr(metadata.dtype, "object_codec_id", None)
    others = steps[: len(steps) - len(codecs)]
    dtype = np.dtype(object) if vlen else metadata.dtype.to_native_dtype()
    axes, foreign = tuple(range(metadata.ndim)), None
    if all(step.name in ("transpose", "bytes", vlen) for step in others):
        dtype, axes = _arranged(metadata, others, dtype)
    else:
        foreign = _one_chunk(json.loads(document), chunks, stated[: len(others)])
    return ArraySpec(
        shape=metadata.shape,
        chunks=chunks or (1,),
        dtype=dtype,
        fill=_fill_bytes(metadata.fill_value, dtype),
        key=metadata.encode_chunk_key(("{}",) * metadata.ndim),
        names=tuple(step.name for step in steps if step.name != "bytes"),
        codecs=codecs,
        axes=axes or (0,),
        vlen=vlen,
        shard=shard,
        foreign=foreign,
    )


def array_spec(document: dict[str, Any]) -> ArraySpec:
    """Describe an array from its .zarray or zarr.json."""
    if "pickle" in json.dumps([document.get(key) for key in ("filters", "compressor", "codecs")]).lower():
        raise Unusable("pickled Python objects")
    shape = sizes(document["shape"], "shape")
    # Without its lengths and attributes, one parse serves the same array of many records.
    general = document | {"shape": [min(size, 1) for size in shape], "attributes": {}}
    return dataclasses.replace(_spec_of(json.dumps(general)), shape=shape or (1,))
