"""Random datasets, each with a NumPy model of what it must hold.

Every stored row has a number of its own, and the value of each field is a function of that number. So the model of any
view is only which stored rows it shows, and a large dataset costs no more to model than a small one.
"""

import functools
import itertools
from dataclasses import dataclass, replace

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import batchwell as bw

# The source number n holds the stored rows from n times this.
SOURCE_SPAN = 100_000
PADDING = -1
LONGEST = 12
STORAGES = ("memory", "npy", "contiguous", "small chunks", "large chunks", "parquet")
COMPRESSED = ("small chunks", "large chunks", "parquet")


def pick(rng, *options):
    return options[rng.integers(len(options))]


def lengths_of(rows):
    """The length of `tokens` and of `text`. Some are 0."""
    return rows * 7919 % 101 % (LONGEST + 1)


def damage_chunk(path, name, number):
    """Overwrite the end of one chunk of an HDF5 array, and return the slice of the rows that it holds."""
    with h5py.File(path) as file:
        chunk = file[name].id.get_chunk_info(number % file[name].id.get_num_chunks())
        first, count = chunk.chunk_offset[0], file[name].chunks[0]
    with open(path, "r+b") as file:
        file.seek(chunk.byte_offset + chunk.size // 2)
        file.write(b"\xff" * (chunk.size // 2))
    return slice(first, first + count)


@dataclass
class View:
    """A dataset, the stored rows that each field shows in each of its rows, and the episode of each."""

    data: bw.Dataset
    rows: dict
    episodes: np.ndarray

    def __len__(self):
        return len(self.episodes)

    def narrowed(self, data, chosen):
        return View(data, {name: rows[chosen] for name, rows in self.rows.items()}, self.episodes[chosen])


class Sources:
    """Writes the sources of one case, and makes views of them. `notes` says what was chosen."""

    def __init__(self, rng, folder, url, *, is_large):
        self.rng, self.folder, self.is_large = rng, folder, is_large
        self.url = url if rng.random() < 0.2 else None
        self.width = 512 if is_large else pick(rng, 3, 16, 100)
        self.varying = pick(rng, (), (), ("tokens",), ("text",), ("tokens", "text"))
        self.is_sorted = rng.random() < 0.1
        self.damages = rng.random() < 0.3
        self.offsets = pick(rng, None, None, None, range(3), [-2, 0], [4, 0, 0])
        self.pad, self.fill, self.stride = pick(rng, 0, "all"), pick(rng, "edge", 0), pick(rng, 1, 1, 3)
        self.zips = rng.random() < 0.3
        self.damaged_rows, self.count, self.stored_bytes, self.chunk_bytes = [], 0, 0, 0
        self.notes = [f"width {self.width}", *self.varying, *["remote"] * bool(self.url), *["sorted"] * self.is_sorted]

    def values(self, name, rows):
        """What the field `name` holds in these stored rows."""
        if name in ("x", "extra"):
            values = (rows[..., None, None] + np.arange(2 * self.width).reshape(2, -1) % 251).astype("f4")
            values[rows == PADDING] = 0
            return values
        if name == "tokens":
            return [np.arange(row, row + lengths_of(row), dtype="i4") for row in rows.tolist()]
        if name == "text":
            return [(f"{row}é" * LONGEST)[: lengths_of(row)] for row in rows.tolist()]
        if name == "label":
            return rows % SOURCE_SPAN // (500 if self.is_large else 40) if self.is_sorted else lengths_of(rows) % 3
        return {"row": rows, "length": lengths_of(rows) + 1}[name]

    def source(self, count, names):
        rng = self.rng
        self.count += 1
        rows = self.count * SOURCE_SPAN + np.arange(count)
        # Each source numbers its episodes from 0, and may have only one, so equal numbers meet in a concat.
        episodes = np.cumsum(rng.random(count) < pick(rng, 0, 0.01, 0.03, 0.1))
        arrays = {name: episodes if name == "run" else self.values(name, rows) for name in names}
        storage = pick(rng, *COMPRESSED, *COMPRESSED, *STORAGES)
        if storage == "npy" and self.varying:
            storage = "contiguous"
        chunk_rows = min(count, pick(rng, 1, 3, 8) if storage == "small chunks" else pick(rng, 16, 50))
        self.notes.append(f"{storage}({count} by {chunk_rows})")
        self.stored_bytes += sum(
            values.nbytes if isinstance(values, np.ndarray) else count * (16 + 4 * LONGEST)
            for values in arrays.values()
        )
        self.chunk_bytes = max(self.chunk_bytes, chunk_rows * arrays[names[0]][0].nbytes)
        shown = {name: rows for name in names if name != "run"}
        return View(self._stored(storage, arrays, chunk_rows, rows), shown, self.count * SOURCE_SPAN + episodes)

    def _stored(self, storage, arrays, chunk_rows, rows):
        if storage == "memory":
            return bw.from_arrays(arrays)
        path = self.folder / str(self.count)
        if storage == "npy":
            paths = {name: path.with_suffix(f".{name}.npy") for name in arrays}
            for name, values in arrays.items():
                np.save(paths[name], values)
            return functools.reduce(bw.zip, [self._open(paths[name], {name: "data"}) for name in arrays])
        if storage == "parquet":
            path = path.with_suffix(".parquet")
            table = pa.table({name: _arrow_array(values) for name, values in arrays.items()})
            pq.write_table(table, path, row_group_size=chunk_rows, use_dictionary=["text", "label"])
        else:
            path = path.with_suffix(".h5")
            self._write_hdf5(path, arrays, None if storage == "contiguous" else chunk_rows)
            if storage != "contiguous" and self.damages:
                damaged = damage_chunk(path, next(iter(arrays)), self.rng.integers(SOURCE_SPAN))
                self.damaged_rows += rows[damaged].tolist()
                self.notes.append(f"damaged({damaged})")
        return self._open(path, list(arrays))

    def _open(self, path, fields):
        return bw.open(f"{self.url}/{path.name}" if self.url else path, fields=fields)

    def _write_hdf5(self, path, arrays, chunk_rows):
        with h5py.File(path, "w") as file:
            for name, values in arrays.items():
                dtype = {"tokens": h5py.vlen_dtype("i4"), "text": h5py.string_dtype()}.get(name)
                if dtype:
                    values = np.fromiter(values, dtype, len(values))
                options = {}
                if chunk_rows:
                    # Fields differ in their chunks, and a chunk may hold only a part of each of its rows.
                    chunks = (chunk_rows, pick(self.rng, 1, 2, 2), self.width)
                    if values.ndim == 1:
                        chunks = (min(len(values), pick(self.rng, 50, 70, 1000)),)
                    options = {"chunks": chunks, "compression": "gzip", "compression_opts": 1}
                file.create_dataset(name, data=values, **options)

    def is_damaged(self, view):
        """For each row of a view, whether it shows any part of a damaged chunk."""
        shown = np.hstack([view.rows[name].reshape(len(view), -1) for name in ("x", "extra") if name in view.rows])
        return np.isin(shown, self.damaged_rows).any(axis=1)

    def view(self, count):
        """A random chain of views over about `count` stored rows. Its field `index` numbers its rows."""
        rng, names = self.rng, ["x", "row", "length", "label", "run", *self.varying]
        parts = [self.source(count // share, names) for share in pick(rng, [1], [1], [2, 2], [2, 4, 4])]
        parts = [self.subset(part, keeps_runs=True) if rng.random() < 0.2 else part for part in parts]
        if self.offsets and rng.random() < 0.3:
            view = self.concat([self.windows(part) for part in parts])
        else:
            view = self.windows(self.concat(parts)) if self.offsets else self.concat(parts)
        if self.zips:
            other = self.source(len(view), ["extra"])
            view = View(bw.zip(view.data, other.data), view.rows | other.rows, view.episodes)
            self.notes.append("zip")
        if rng.random() < 0.3:
            view = self.subset(view, keeps_runs=False)
        if rng.random() < 0.3 and len(set(view.episodes.tolist())) > 4:
            view = self.holdout(view)
        assert len(view.data) == len(view)
        return replace(view, data=view.data.select(*view.rows).with_index())

    def subset(self, view, *, keeps_runs):
        rng, count = self.rng, len(view)
        choices = {
            "tail": slice(count // 4, None),
            "reversed": slice(None, None, -1),
            "alternate": slice(None, None, 2),
            "most": np.flatnonzero(rng.random(count) < 0.8),
        }
        if not keeps_runs:
            choices |= {"permuted": rng.permutation(count), "repeats": rng.integers(count, size=count)}
        name = pick(rng, *choices)
        self.notes.append(f"subset({name})")
        return view.narrowed(view.data.subset(choices[name]), choices[name])

    def concat(self, views):
        if len(views) == 1:
            return views[0]
        self.notes.append("concat")
        rows = {name: np.concatenate([view.rows[name] for view in views]) for name in views[0].rows}
        return View(bw.concat([view.data for view in views]), rows, np.concatenate([view.episodes for view in views]))

    def windows(self, view):
        self.notes.append(f"windows({self.offsets}, pad {self.pad} with {self.fill}, stride {self.stride})")
        offsets = np.array(self.offsets)
        before, after = (0, 0) if self.pad else (-offsets.min(), offsets.max())
        edges = [0, *(np.flatnonzero(np.diff(view.episodes)) + 1), len(view)]
        anchors, steps = [], []
        for start, stop in itertools.pairwise(edges):
            anchors.append(np.arange(start + before, stop - after, self.stride))
            wanted = anchors[-1][:, None] + offsets
            shown = view.rows["x"][wanted.clip(start, stop - 1)]
            steps.append(
                shown if self.fill == "edge" else np.where((start <= wanted) & (wanted < stop), shown, PADDING)
            )
        cuts = {"x": self.offsets, "row": 0, "length": 0, "label": 0}
        data = view.data.select(*cuts, "run").episodes("run")
        data = data.windows(cuts, pad=self.pad, fill=self.fill, stride=self.stride).select(*cuts)
        anchors = np.concatenate(anchors)
        rows = dict.fromkeys(cuts, view.rows["row"][anchors]) | {"x": np.concatenate(steps)}
        return View(data, rows, view.episodes[anchors])

    def holdout(self, view):
        """The larger side of a holdout, once it is known that the sides share nothing and lose nothing."""
        self.notes.append("holdout")
        rest, held = view.data.holdout(0.25, seed=int(self.rng.integers(99)))
        rest_rows, held_rows = (side.select("row")[:]["row"] for side in (rest, held))
        is_held = np.isin(view.rows["row"], held_rows)
        assert held_rows.tolist() == view.rows["row"][is_held].tolist()
        assert rest_rows.tolist() == view.rows["row"][~is_held].tolist(), "a stored row is on both sides"
        if self.offsets:
            assert not set(view.episodes[is_held]) & set(view.episodes[~is_held]), "an episode is on both sides"
        return view.narrowed(rest, ~is_held) if len(rest) > len(held) else view.narrowed(held, is_held)


def _arrow_array(values):
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return pa.FixedSizeListArray.from_arrays(_arrow_array(values.reshape(-1, *values.shape[2:])), values.shape[1])
    return pa.array(values)
