"""Documents whose tokens tell their row and place, the ways to store them, and plain Python twins of packing."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import batchwell as bw

# A token is its document's number times this, plus its place and 1. So 0 is only ever padding.
SPAN = 1000


def documents(rng, count, longest=40):
    lengths = rng.integers(0, longest, count) * (rng.random(count) > 0.1)
    return [np.arange(1, length + 1, dtype=np.int32) + row * SPAN for row, length in enumerate(lengths)]


def in_memory(rows, folder):
    return bw.from_arrays({"tokens": [*rows, np.zeros(1, np.int32), np.zeros(2, np.int32)]}).subset(slice(len(rows)))


def _ends(rows):
    return np.cumsum(list(map(len, rows)))


def flat(rows, folder):
    np.concatenate(rows).tofile(folder / "flat.bin")
    return bw.open(folder / "flat.bin", dtype="int32", fields={"tokens": "data"}).episodes(ends=_ends(rows))


def compressed(rows, folder):
    with h5py.File(folder / "flat.h5", "w") as file:
        file.create_dataset("tokens", data=np.concatenate(rows), chunks=(50,), maxshape=(None,), compression="gzip")
    return bw.open(folder / "flat.h5").episodes(ends=_ends(rows))


def parquet(rows, folder):
    pq.write_table(pa.table({"tokens": pa.array(rows, pa.list_(pa.int32()))}), folder / "rows.parquet", 7)
    return bw.open(folder / "rows.parquet")


def joined(rows, folder):
    """Three files, of which one is stored backwards."""
    parts = []
    for number, part in enumerate(np.array_split(np.arange(len(rows)), 3)):
        (folder / str(number)).mkdir()
        step = -1 if number == 1 else 1
        stored = flat([*(rows[row] for row in part[::step]), np.ones(1, np.int32)], folder / str(number))
        parts.append(stored.subset(slice(-1)).subset(slice(None, None, step)))
    return bw.concat(parts)


def packed(rows, folder):
    return in_memory(rows, folder).cache(folder)


STORAGES = [in_memory, flat, compressed, parquet, joined, packed]


def rows_of_pieces(pieces_by_row, width, fill=0):
    tokens, positions, segments = [], [], []
    for pieces in pieces_by_row:
        padding = width - sum(map(len, pieces))
        tokens.append([token for piece in pieces for token in piece] + [fill] * padding)
        positions.append([place for piece in [*pieces, range(padding)] for place in range(len(piece))])
        segments.append([number for number, piece in enumerate(pieces, 1) for _ in piece] + [0] * padding)
    return {"tokens": np.array(tokens, np.int32), "position": np.array(positions), "segment": np.array(segments, "i4")}


def cut_twin(rows, length, overlap=0):
    stream = [(number, token) for number, row in enumerate(rows) for token in row]
    pieces_by_row = []
    for start in range(0, len(stream) - length - overlap + 1, length):
        pieces = {}
        for number, token in stream[start : start + length + overlap]:
            pieces.setdefault(number, []).append(token)
        pieces_by_row.append(list(pieces.values()))
    return rows_of_pieces(pieces_by_row, length + overlap)


def whole_twin(rows, length, long="split", fill=0):
    pieces_by_row = []
    for first in range(0, len(rows), 1024):
        pieces, bins = [], []
        for row in rows[first : first + 1024]:
            kept = row if long == "split" or len(row) <= length else row[:length] if long == "cut" else row[:0]
            pieces += [kept[start : start + length].tolist() for start in range(0, len(kept), length)]
        for piece in sorted(pieces, key=len, reverse=True):
            fitting = [held for held in bins if sum(map(len, held)) + len(piece) <= length]
            if not fitting:
                bins.append(tightest := [])
            else:
                tightest = max(fitting, key=lambda held: sum(map(len, held)))
            tightest.append(piece)
        pieces_by_row += bins
    return rows_of_pieces(pieces_by_row, length, fill)
