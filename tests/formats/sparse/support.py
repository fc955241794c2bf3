"""Writes matrices in the layouts of AnnData and SciPy, without anndata. tests/data/cells has its own files."""

import shutil

import h5py
import numpy as np
import pytest
import scipy.sparse

from tests.support import DATA

CELLS = DATA / "cells"
EXPECTED = dict(np.load(CELLS / "expected.npz"))
CONTAINERS = ["contiguous", "chunked", "gzip", "lzf", "zarr2", "zarr3", "raw zarr", "zipped zarr"]


def genes(numbers):
    return [f"G{number}" for number in numbers]


def random_matrix(rng, rows, width, dtype="f4", index_type="i4", mean=4):
    """CSR with empty rows, stored zeros, and indices that are unsorted and repeated."""
    lengths = rng.poisson(mean, rows) * (rng.random(rows) < 0.8)
    values, indices = rng.integers(0, 9, lengths.sum()).astype(dtype), rng.integers(0, width, lengths.sum())
    matrix = scipy.sparse.csr_array((values, indices, np.append(0, np.cumsum(lengths))), (rows, width))
    matrix.indices, matrix.indptr = matrix.indices.astype(index_type), matrix.indptr.astype(index_type)
    return matrix


def _contents(matrix, names, types):
    """The arrays and the attributes of AnnData, by path."""
    arrays, attributes = {}, {"": {"encoding-type": "anndata"}}
    if scipy.sparse.issparse(matrix):
        arrays |= {"X/data": matrix.data, "X/indices": matrix.indices, "X/indptr": matrix.indptr}
        attributes["X"] = {"encoding-type": "csr_matrix", "shape": list(map(int, matrix.shape))}
    else:
        arrays["X"] = matrix
    arrays["var/_index"] = np.array(names or genes(range(matrix.shape[1])), "S")
    arrays["obs/row"], attributes["var"] = np.arange(matrix.shape[0]), {"_index": "_index"}
    if types is not None:
        categories = sorted(set(types) - {""})
        arrays["obs/type/codes"] = np.int8([categories.index(name) if name else -1 for name in types])
        arrays["obs/type/categories"] = np.array(categories, "S4")
        attributes["obs/type"] = {"encoding-type": "categorical"}
    return arrays, attributes


def write_anndata(stem, matrix, container="chunked", names=None, types=None, chunk=16, changes=()):
    """Write a file or a store, and return its path. `changes` replaces some of its arrays."""
    arrays, attributes = _contents(matrix, names, types)
    arrays |= dict(changes)
    if "zarr" in container:
        return _write_zarr(stem.with_suffix(".zarr"), arrays, attributes, container, chunk)
    with h5py.File(path := stem.with_suffix(".h5ad"), "w") as file:
        for name, values in arrays.items():
            options = {"chunks": (chunk,), "maxshape": (None,)} if name.startswith("X/") else {}
            options |= {"compression": container} if options and container in ("gzip", "lzf") else {}
            file.create_dataset(name, data=values, **{} if container == "contiguous" else options)
        for name, values in attributes.items():
            file[name or "/"].attrs.update(values)
    return path


def _write_zarr(path, arrays, attributes, container, chunk):
    zarr = pytest.importorskip("zarr")
    root = zarr.open_group(path, mode="w", zarr_format=2 if container == "zarr2" else 3)
    for name, values in arrays.items():
        options = {"compressors": None} if container == "raw zarr" else {}
        # The tests of absent chunks remove them themselves.
        options |= {"chunks": (chunk,), "config": {"write_empty_chunks": True}} if name.startswith("X/") else {}
        if values.dtype.kind == "S":
            root.create_array(name, shape=values.shape, dtype=str)[:] = values.astype(str)
        else:
            root.create_array(name, shape=values.shape, dtype=values.dtype, **options)[...] = values
    for name, values in attributes.items():
        (root[name] if name else root).attrs.update(values)
    return path.parent / shutil.make_archive(str(path), "zip", path) if container == "zipped zarr" else path


def delivered(loader, name="X"):
    """One epoch's samples of a field, in the order of the field `index`."""
    batches = list(loader)
    return np.concatenate([batch[name] for batch in batches])[np.argsort(np.concatenate([b["index"] for b in batches]))]
