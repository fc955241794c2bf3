"""Turns the metadata of a Zarr array, of either version, into one checked description of how it is stored."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchwell._native.arrays import DType
from batchwell.codecs import filters
from batchwell.codecs.chunks import grid_of
from batchwell.codecs.filters import Codec

FILE_NAMES = ("zarr.json", ".zarray", ".zgroup")
# These are the codecs of bytes that Batchwell undoes itself.
_CODECS = {
    "zstd": filters.ZSTD,
    "blosc": filters.BLOSC,
    "gzip": filters.GZIP_FILE,
    "zlib": filters.GZIP,
    "lz4": filters.LZ4_BLOCK,
    "shuffle": filters.SHUFFLE,
    "crc32c": filters.CRC32C,
    "fletcher32": filters.FLETCHER32,
}
VLEN_TEXT, VLEN_BYTES = "vlen-utf8", "vlen-bytes"
_NUMBERS = {"bool", "float16", "float32", "float64", "complex64", "complex128"}
_NUMBERS |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_SIZED_TYPES = {"fixed_length_utf32": ("U", 4), "null_terminated_bytes": ("S", 1), "raw_bytes": ("V", 1)}
_VARIABLE_TYPES = ("string", "variable_length_utf8", "bytes", "variable_length_bytes")
_MOST_AXES, _MOST_CODECS, _MOST_ELEMENT_BYTES = 30, 30, 1 << 26


class Unusable(Exception):
    """This is raised for a sound array that cannot be part of a batch. The message says what it holds."""


class Shard(NamedTuple):
    """A shard is a file of several chunks, with an index of where they lie."""

    chunks: tuple[int, ...]  # how many it has along each axis
    index_first: bool
    has_checksum: bool


class Step(NamedTuple):
    """A step is one codec as the metadata names it, or a data type, which is spelt alike."""

    name: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class ArraySpec:
    """This says how an array is stored. A scalar is described as an array of one element."""

    shape: tuple[int, ...]
    chunks: tuple[int, ...]  # within a shard, if there are shards
    dtype: DType  # of Python objects, if the elements vary in length
    fill: bytes  # the stored bytes of one element
    key: str  # a template for the key of a file, from its place in the grid
    names: tuple[str, ...]  # of all the codecs
    codecs: tuple[Codec, ...]  # the last of them, as far as Batchwell undoes them itself
    axes: tuple[int, ...]  # in the order in which a chunk has them
    vlen: str | None = None
    shard: Shard | None = None
    # If other codecs come before ours, this is the metadata of an array of one chunk that has only those.
    foreign: str | None = None

    @property
    def is_plain(self) -> bool:
        """This tells whether undoing `codecs` gives a chunk's elements, in C order."""
        return not (self.foreign or self.vlen) and list(self.axes) == sorted(self.axes)


def sizes(value: Any, what: str, rank: int | None = None) -> tuple[int, ...]:
    """Check a shape, which must have `rank` axes if that is given."""
    is_sound = isinstance(value, list) and all(type(size) is int and size >= 0 for size in value)
    if not is_sound or len(value) > _MOST_AXES or rank not in (None, len(value)):
        raise ValueError(f"its {what} is {value!r:.80}")
    if math.prod(max(size, 1) for size in value) >= 1 << 62:
        raise ValueError(f"its {what} {value} is larger than any store")
    return tuple(value)


def _chunk_shape(value: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    chunks = sizes(value, "chunk shape", len(shape))
    if any(whole and not part for whole, part in zip(shape, chunks, strict=True)):
        raise ValueError(f"its chunk shape is {value}")
    return tuple(max(1, size) for size in chunks)


def _step(value: Any) -> Step:
    name, settings = (value, {}) if isinstance(value, str) else (value["name"], value.get("configuration") or {})
    return Step(name.removeprefix("numcodecs."), dict(settings))


def _own_codecs(steps: Sequence[Step]) -> tuple[Codec, ...]:
    """Return the longest tail of `steps` that Batchwell undoes itself."""
    if len(steps) > _MOST_CODECS:
        raise ValueError(f"it has {len(steps):,} codecs")
    found: list[Codec] = []
    for name, settings in reversed(steps):
        width = settings.get("elementsize", 4) if name == "shuffle" else 0
        if name not in _CODECS or settings.get("location", "end") != "end" or width not in range(1 << 16):
            break
        found.insert(0, Codec(_CODECS[name], max(1, int(width)) * (name == "shuffle")))
    return tuple(found)


def _float(value: Any, dtype: DType) -> Any:
    if isinstance(value, str) and value.startswith("0x"):
        return np.frombuffer(int(value, 16).to_bytes(dtype.itemsize), dtype.newbyteorder(">"))[0]
    return float(value)


def _fill_bytes(value: Any, dtype: DType) -> bytes:
    """Return the stored bytes of a fill value, in any of its spellings."""
    if dtype.hasobject:
        return value.encode() if isinstance(value, str) else b""
    if not 0 < dtype.itemsize <= _MOST_ELEMENT_BYTES or dtype.subdtype:
        raise ValueError(f"its type is {dtype}")
    if value is None or (dtype.kind in "SUV" and value == 0):
        return bytes(dtype.itemsize)
    if dtype.kind in "SV":
        return (bytes(value) if isinstance(value, list) else base64.b64decode(value)).ljust(dtype.itemsize, b"\0")
    if dtype.kind == "c":
        parts = value if isinstance(value, list) else [value, 0]
        return b"".join(_fill_bytes(part, np.dtype(f"{dtype.str[0]}f{dtype.itemsize // 2}")) for part in parts)
    with np.errstate(all="ignore"):
        return np.array(_float(value, dtype) if dtype.kind == "f" else value, dtype).tobytes()


def _fill(value: Any, dtype: DType, vlen: str | None) -> bytes:
    fill = _fill_bytes(value, dtype)
    if not dtype.hasobject and len(fill) != dtype.itemsize:
        raise ValueError(f"its fill value is {value!r:.80}")
    return base64.b64decode(fill) if vlen == VLEN_BYTES else fill


def _refuse_pickles(codecs: object) -> None:
    if "pickle" in json.dumps(codecs).lower():
        raise Unusable("pickled Python objects")


def _type_2(value: Any) -> DType:
    if isinstance(value, str):
        return np.dtype(value)
    return np.dtype([(name, _type_2(kind), tuple(*shape)) for name, kind, *shape in value])


def _key(prefix: list[str], separator: str, rank: int) -> str:
    if separator not in (".", "/"):
        raise ValueError(f"its keys have the separator {separator!r:.20}")
    return separator.join(prefix + ["{}"] * rank) or "0"


def version_2(meta: dict[str, Any], separator: str) -> ArraySpec:
    """Describe an array from its .zarray. `separator` is that of its keys, unless it says otherwise."""
    shape, dtype = sizes(meta["shape"], "shape"), _type_2(meta["dtype"])
    chunks = _chunk_shape(meta["chunks"], shape)
    stated = [*(meta.get("filters") or ()), *filter(None, [meta["compressor"]])]
    _refuse_pickles(stated)
    steps = [_step({"name": one["id"], "configuration": one}) for one in stated]
    vlen = steps[0].name if dtype == np.dtype(object) and steps and steps[0].name in (VLEN_TEXT, VLEN_BYTES) else None
    if dtype.hasobject and not vlen:
        raise Unusable("Python objects")
    if meta["order"] not in ("C", "F"):
        raise ValueError(f"its order is {meta['order']!r:.20}")
    codecs, foreign = _own_codecs(steps), None
    if (rest := stated[: len(stated) - len(codecs)])[bool(vlen) :]:
        own = {"shape": chunks, "chunks": chunks, "filters": rest[:-1] or None, "compressor": rest[-1]}
        foreign = json.dumps(meta | own | {"dimension_separator": "."})
    return ArraySpec(
        shape or (1,),
        chunks or (1,),
        dtype,
        _fill(meta.get("fill_value"), dtype, vlen),
        _key([], meta.get("dimension_separator") or separator, len(shape)),
        tuple(step.name for step in steps),
        codecs,
        tuple(range(len(shape) or 1))[:: -1 if meta["order"] == "F" else 1],
        vlen,
        None,
        foreign,
    )


def _type_3(value: Any) -> DType:
    name, settings = _step(value)
    if name in _NUMBERS or name in _VARIABLE_TYPES:
        return np.dtype(name if name in _NUMBERS else object)
    if name in _SIZED_TYPES:
        return np.dtype(f"{_SIZED_TYPES[name][0]}{settings['length_bytes'] // _SIZED_TYPES[name][1]}")
    if name in ("numpy.datetime64", "numpy.timedelta64"):
        return np.dtype(f"{name.removeprefix('numpy.')}[{settings['scale_factor']}{settings['unit']}]")
    if name == "structured":
        return np.dtype([(member, _type_3(kind)) for member, kind in settings["fields"]])
    raise Unusable(f"values of the type {name!r}")


def _shard(stated: list[Any], outer: tuple[int, ...]) -> tuple[Shard | None, tuple[int, ...], list[Any]]:
    """Return an array's shards, its chunks and their codecs. A shard of an unusual kind counts as one chunk."""
    name, settings = _step(stated[0])
    if len(stated) > 1 or name != "sharding_indexed":
        return None, outer, stated
    first, *others = map(_step, settings["index_codecs"])
    if first != ("bytes", {"endian": "little"}) or others not in ([], [("crc32c", {})]):
        return None, outer, stated
    chunks, location = _chunk_shape(settings["chunk_shape"], outer), settings.get("index_location", "end")
    if any(whole % part for whole, part in zip(outer, chunks, strict=True)) or location not in ("start", "end"):
        raise ValueError(f"its shards of {outer} have chunks of {chunks}, and their index at {location!r:.20}")
    return Shard(tuple(grid_of(outer, chunks)) or (1,), location == "start", bool(others)), chunks, settings["codecs"]


def version_3(meta: dict[str, Any]) -> ArraySpec:
    """Describe an array from its zarr.json."""
    shape, dtype, grid = sizes(meta["shape"], "shape"), _type_3(meta["data_type"]), _step(meta["chunk_grid"])
    encoding = _step(meta["chunk_key_encoding"])
    extensions = [name for name, value in meta.items() if isinstance(value, dict) and value.get("must_understand")]
    unknown = [grid.name] * (grid.name != "regular") + [encoding.name] * (encoding.name not in ("default", "v2"))
    unknown += [_step(one).name for one in meta.get("storage_transformers") or ()]
    if unknown := [*unknown, *(name for name in extensions if name not in ("attributes", "chunk_grid"))]:
        raise Unusable(f"chunks that need the extension {unknown[0]!r}")
    _refuse_pickles(meta["codecs"])
    shard, chunks, stated = _shard(meta["codecs"], _chunk_shape(grid.settings["chunk_shape"], shape))
    steps = list(map(_step, stated))
    codecs, axes, foreign = _own_codecs(steps), tuple(range(len(shape))), None
    *before, last = steps[: len(steps) - len(codecs)]
    vlen = (VLEN_BYTES if "bytes" in _step(meta["data_type"]).name else VLEN_TEXT) if dtype.hasobject else None
    if last.name == (vlen or "bytes") and all(step.name == "transpose" for step in before):
        for order in (step.settings["order"] for step in before):
            if sorted(sizes(order, "order of axes")) != sorted(axes):
                raise ValueError(f"its order of axes is {order}")
            axes = tuple(axes[axis] for axis in order)
        dtype = dtype.newbyteorder({"little": "<", "big": ">"}[last.settings.get("endian") or "little"])  # type: ignore[arg-type]
    else:
        own = {"name": "regular", "configuration": {"chunk_shape": chunks}}
        changes = {"shape": chunks, "chunk_grid": own, "codecs": stated[: len(before) + 1], "attributes": {}}
        foreign = json.dumps(meta | changes | {"chunk_key_encoding": {"name": "v2"}})
    is_default = encoding.name == "default"
    return ArraySpec(
        shape or (1,),
        chunks or (1,),
        dtype,
        _fill(meta["fill_value"], dtype, vlen),
        _key(["c"] * is_default, encoding.settings.get("separator", "/" if is_default else "."), len(shape)),
        tuple(step.name for step in steps if step.name != "bytes"),
        codecs,
        axes or (0,),
        vlen,
        shard,
        foreign,
    )
