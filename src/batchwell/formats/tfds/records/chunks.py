"""Takes the wanted records out of ArrayRecord chunks."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell.formats.tfds.records.pieces import FIRST, LAST, POSITION, TOO_LARGE, Plan, Records

CODECS = {ord("z"): "zstd", ord("b"): "brotli", ord("s"): "snappy"}
_MALFORMED = "the chunk is malformed"


class BadChunkError(Exception):
    def __init__(self, piece: Rows, cause: str) -> None:
        super().__init__(cause)
        self.piece = piece


def _decompress(codec: str, stored: Bytes, start: int, stop: int, size: int) -> Bytes | None:
    import imagecodecs

    # With a byte to spare, data that is longer than it claims shows.
    try:
        decoded = getattr(imagecodecs, f"{codec}_decode")(stored[start:stop], out=bytearray(size + 1))
    except (RuntimeError, ValueError):
        return None
    return np.frombuffer(decoded, np.uint8) if len(decoded) == size else None


class Unpacker:
    """Collects the records of a plan in `out`, or in a larger array if they do not fit."""

    def __init__(self, plan: Plan, out: Bytes) -> None:
        from batchwell.formats.tfds.records import chunk_kernels

        self._plan = plan
        self._out = out
        self._filled = 0
        self._spans = np.empty((2, len(plan.slots)), np.int64)
        self._facts = np.zeros(chunk_kernels.FACTS, np.int64)
        self.bytes_decoded = 0
        self.met_transposed = False

    def unpack(self, pieces: Rows, stored: Bytes) -> None:
        """Add the records of some of the plan's pieces, which lie end to end in `stored`. That is overwritten."""
        from batchwell.formats.tfds.records import chunk_kernels as kernels

        _, slots, places = self._plan
        origin = pieces[0, POSITION]
        while len(pieces):
            self._out, self._filled, done, status = kernels.unpack_chunks(
                stored, origin, pieces, slots, places, self._spans, self._out, self._filled, self._facts,
                kernels.CAN_DECOMPRESS,
            )  # fmt: skip
            if status == kernels.OTHER_CODEC:
                self._unpack_with_imagecodecs(pieces[done], stored)
            elif status == kernels.BAD_HASH:
                raise BadChunkError(pieces[done], "the hash does not match, so the data is damaged")
            elif status != kernels.DONE:
                raise BadChunkError(pieces[done], TOO_LARGE if status == kernels.OVER_LIMIT else _MALFORMED)
            pieces = pieces[done + 1 :]
        self.bytes_decoded = int(self._facts[kernels.DECODED])
        self.met_transposed = bool(self._facts[kernels.TRANSPOSED])

    def _unpack_with_imagecodecs(self, piece: Rows, stored: Bytes) -> None:
        from batchwell.formats.tfds.records import chunk_kernels as kernels

        facts, wanted = self._facts.tolist(), slice(piece[FIRST], piece[LAST])
        if facts[kernels.CODEC] not in CODECS:
            raise BadChunkError(piece, f"the codec {chr(facts[kernels.CODEC])!r} is unknown")
        sizes, values = (
            _decompress(CODECS[facts[kernels.CODEC]], stored, *facts[buffer : buffer + 3])
            for buffer in (kernels.SIZES, kernels.VALUES)
        )
        if sizes is None or values is None:
            raise BadChunkError(piece, _MALFORMED)
        slots, places = self._plan.slots[wanted], self._plan.places[wanted]
        self._out, self._filled = kernels.pick_records(
            sizes, values, facts[kernels.COUNT], slots, places, self._spans, self._out, self._filled
        )
        if self._filled < 0:
            raise BadChunkError(piece, _MALFORMED)
        self._facts[kernels.DECODED] += len(values)

    def records(self) -> Records:
        """Those in transposed chunks have the start -1."""
        return Records(self._out[: self._filled], self._spans[0], self._spans[1])
