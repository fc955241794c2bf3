"""Says what windows are, in plain NumPy, and stores episodes in each way that a format can."""

import itertools

import h5py
import numpy as np

import batchwell as bw


def anchors_on(axis, episode, fields, stride, pad, cover):
    """`fields` maps each name to its source and to the offsets on each leading axis."""
    own = [
        (episode[source].shape[axis], np.atleast_1d(by_axis[axis]))
        for source, by_axis in fields.values()
        if len(by_axis) > axis and not isinstance(by_axis[axis], str | None)
    ]
    before, after = pad

    def fits(anchor):
        starts = anchor >= 0 if before == "all" else all(anchor + min(steps) >= -before for _, steps in own)
        ends = (anchor < size if after == "all" else anchor + max(steps) < size + after for size, steps in own)
        return starts and all(ends)

    fitting = list(filter(fits, range(-300, 300)))
    return sorted({*fitting[::stride], *fitting[-1:] * cover})


def cut(values, by_axis, anchor, fill):
    real = np.ones((), bool)
    for axis, offsets in reversed(list(enumerate(by_axis))):
        size = values.shape[axis]
        if offsets is not None:
            places = size - 1 if isinstance(offsets, str) else anchor[axis] + np.asarray(offsets)
            widths = [(300, 300) if one == axis else (0, 0) for one in range(values.ndim)]
            how = {"mode": fill} if isinstance(fill, str) else {"constant_values": fill}
            values = np.pad(values, widths, **how).take(places + 300, axis)
            real = np.multiply.outer((places >= 0) & (places < size), real)
    return values, real


def expected_windows(episodes, fields, stride=1, pad=(0, 0), fill="edge", cover=False):
    rank, samples = max(len(by_axis) for _, by_axis in fields.values()), []
    for number, episode in enumerate(episodes):
        for anchor in itertools.product(*(anchors_on(a, episode, fields, stride, pad, cover) for a in range(rank))):
            cuts = {name: cut(episode[source], by_axis, anchor, fill) for name, (source, by_axis) in fields.items()}
            sample = {name: values for name, (values, _) in cuts.items()}
            sample |= {"episode": np.int64(number), "step": np.array(anchor if rank > 1 else anchor[0])}
            for name, (_, by_axis) in fields.items():
                if pad != (0, 0) and not all(isinstance(one, str | None) for one in by_axis):
                    sample[f"{name}_valid"] = np.asarray(cuts[name][1])
            samples.append(sample)
    return samples


def _flat(episodes):
    arrays = {name: np.concatenate([one[name] for one in episodes]) for name in episodes[0]}
    return arrays, np.cumsum([len(next(iter(one.values()))) for one in episodes])


def _write(path, arrays, rng, compression):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            chunks = tuple(int(rng.integers(1, size + 1)) for size in values.shape) if compression else None
            options = {"gzip": {"compression": "gzip"}, "h5py": {"scaleoffset": 0}}.get(compression, {})
            file.create_dataset(name, data=values, chunks=chunks, **options)
    return path


STORES = [
    *("memory", "flat memory", "flat npz", "npz files", "npy patterns", "packed", "cached"),
    *(f"{layout} {how}" for layout in ("groups", "files", "flat", "shards") for how in ("", "gzip", "chunks", "h5py")),
]
EVEN_STORES = ["array", "array gzip", "array chunks", "array h5py", "array memory", "array npz", "array fortran"]


def stored(store, episodes, folder, rng):
    """Return a dataset with a row for each episode. All its values must be integers."""
    layout, _, how = store.partition(" ")
    names = list(episodes[0])
    flat, ends = _flat(episodes) if layout in ("flat", "shards") else (None, None)
    if layout == "groups":
        arrays = {f"demo_{n}/{name}": one[name] for n, one in enumerate(episodes) for name in names}
        return bw.open(_write(folder / "d.h5", arrays, rng, how), records="*", fields=names)
    if layout == "files":
        return bw.open([_write(folder / f"{n}.h5", one, rng, how) for n, one in enumerate(episodes)], records="/")
    if layout == "shards":
        edges = sorted({0, *rng.integers(ends[-1], size=2).tolist(), ends[-1]})
        parts = [{name: flat[name][a:b] for name in names} for a, b in itertools.pairwise(edges)]
        return bw.concat(
            _opened(_write(folder / f"{n}.h5", one, rng, how), one) for n, one in enumerate(parts)
        ).episodes(ends=ends)
    if layout in ("flat", "array"):
        arrays = flat if layout == "flat" else {name: np.stack([one[name] for one in episodes]) for name in names}
        if how in ("npz", "fortran"):
            np.savez(
                folder / "d.npz", **{n: np.asfortranarray(v) if how == "fortran" else v for n, v in arrays.items()}
            )
            data = _opened(folder / "d.npz", arrays)
        else:
            data = (
                bw.from_arrays(arrays)
                if how == "memory"
                else _opened(_write(folder / "d.h5", arrays, rng, how), arrays)
            )
        return data.episodes(ends=ends) if layout == "flat" else data
    if store == "npz files":
        for number, one in enumerate(episodes):
            np.savez(folder / f"{number}.npz", **one)
        return bw.open(folder / "*.npz", records="/")
    if store == "npy patterns":
        for (number, one), name in itertools.product(enumerate(episodes), names):
            np.save(folder / f"{name}_{number}.npy", one[name])
        return bw.open({name: f"{name}_{{id}}.npy" for name in names}, root=folder)
    data = bw.from_arrays({name: [one[name] for one in episodes] for name in names})
    if store == "packed":
        bw.write(folder / "packed.h5", data)
        return bw.open(folder / "packed.h5")
    return data.cache(folder) if store == "cached" else data


def _opened(path, arrays):
    return bw.open(path, fields=list(arrays), axes={name: "nabde"[: one.ndim] for name, one in arrays.items()})
