"""A format and a transform, written against `batchwell.ext` alone."""

from dataclasses import dataclass

import numpy as np

from batchwell import ext


class Rows:
    """A file is the letters ROWS, and then two arrays of bytes of the same size."""

    @dataclass(frozen=True)
    class Options:
        row_width: int = ext.option("Rows: the bytes in a row.", default=2, metavar="N")

    def recognises(self, location):
        return location.starts_with(b"ROWS")

    def describe(self, location, request):
        file, width = location.file(), request.options.row_width
        half = (file.size - 4) // 2
        columns = {
            name: ext.ContiguousColumn(file, name, offset, (half // width, width), np.dtype(np.uint8))
            for name, offset in (("left", 4), ("right", 4 + half))
        }
        return ext.Source(file.path, "rows", ext.Table(columns))


class _Swap(ext.Op):
    def __init__(self, fields, stream, p):
        self.outputs, self._stream, self._p = fields, stream, p

    def __call__(self, batch, context):
        first, second = batch.values()
        chosen = context.uniform(self._stream, 1)[:, 0] < self._p
        first[chosen], second[chosen] = second[chosen], first[chosen]
        return batch


class RandomSwap(ext.Transform):
    """Two fields change places, in a share `p` of the samples."""

    random = True

    def __init__(self, p: float = 0.5):
        self.p = p

    def bind(self, fields, stream):
        if len(set(fields.values())) != 1 or len(fields) != 2:
            raise ValueError("it needs two fields that are alike.")
        return _Swap(fields, stream, self.p)
