"""Single cells in four AnnData files, with 20,000 genes and about 1,900 counts a cell, as dense batches for scVI."""

from functools import partial

import h5py
import numpy as np
from scipy import sparse

import batchwell as bw
from benchmarks import peers
from benchmarks.ours import CACHE, FILES, Task, batchwell, from_cache
from benchmarks.rows import Contender, Data, Row, Target
from benchmarks.timing import whole_epochs

FILE_COUNT, CELLS, GENES, DONORS, BATCH = 4, 3000, 20_000, 8, 128
# scDataset shuffles this many cells at a time, whose entries take about as much memory.
FETCHED, MEMORY = 2048, "32MiB"


def counts(rng, popularity):
    depths = rng.lognormal(np.log(3000), 0.45, (CELLS // 250, 250, 1))
    return sparse.vstack([sparse.csr_matrix(rng.poisson(depth * popularity).astype("f4")) for depth in depths], "csr")


def write_anndata(path, matrix, donors, compression):
    """Write the layout of anndata 0.12, with the chunks that it gets from h5py."""

    def mark(node, encoding, version="0.2.0", **attributes):
        node.attrs.update({"encoding-type": encoding, "encoding-version": version, **attributes})

    with h5py.File(path, "w") as file:
        for name in ("data", "indices", "indptr"):
            file.create_dataset(f"X/{name}", data=getattr(matrix, name), maxshape=(None,), compression=compression)
        texts = {
            "obs/_index": [f"{path.stem}_{cell}" for cell in range(CELLS)],
            "obs/donor/categories": [f"d{donor}" for donor in range(DONORS)],
            "var/_index": [f"ENSG{gene:011}" for gene in range(GENES)],
        }
        for name, values in texts.items():
            mark(file.create_dataset(name, data=values, compression=compression), "string-array")
        mark(file.create_dataset("obs/donor/codes", data=donors, compression=compression), "array")
        mark(file, "anndata", "0.1.0")
        mark(file["X"], "csr_matrix", "0.1.0", shape=matrix.shape)
        mark(file["obs/donor"], "categorical", ordered=False)
        mark(file["obs"], "dataframe", _index="_index", **{"column-order": ["donor"]})
        mark(file["var"], "dataframe", _index="_index", **{"column-order": []})


def write(out, rng, compression):
    popularity = rng.lognormal(0, 1.9, GENES)
    for number in range(FILE_COUNT):
        matrix, donors = counts(rng, popularity / popularity.sum()), rng.integers(DONORS, size=CELLS, dtype="i1")
        write_anndata(out / f"part{number}.h5ad", matrix, donors, compression)


def task(root):
    return Task(bw.open(root / "*.h5ad", fields=["X", "donor"]), batch_size=BATCH, output=("X", "donor"))


class Backed:
    """Several files in anndata's backed mode, as one matrix. Rows come sorted."""

    def __init__(self, root):
        import anndata

        self.files = [anndata.read_h5ad(path, backed="r") for path in sorted(root.glob("*.h5ad"))]
        self.matrices = [file.X for file in self.files]
        self.donors = np.concatenate([file.obs["donor"].cat.codes for file in self.files])

    def __len__(self):
        return FILE_COUNT * CELLS

    def __getitem__(self, rows):
        rows = np.sort(rows)
        by_file = [rows[rows // CELLS == number] % CELLS for number in range(FILE_COUNT)]
        parts = [matrix[some] for matrix, some in zip(self.matrices, by_file, strict=True) if len(some)]
        return sparse.vstack(parts, "csr"), self.donors[rows]


def backed(root):
    cells, rng = Backed(root), np.random.default_rng(0)
    return lambda: (
        len(cells[rows][0].toarray()) for rows in np.array_split(rng.permutation(len(cells)), len(cells) // BATCH)
    )


def scdataset(root):
    """In runs of 16 cells."""
    from scdataset import BlockShuffling, scDataset

    def cut(fetched, rows):
        return fetched[0][rows].toarray(), fetched[1][rows]

    batches = scDataset(Backed(root), BlockShuffling(16), BATCH, FETCHED // BATCH, batch_callback=cut, seed=0)
    return lambda: (len(x) for x, _ in batches)


def annbatch(root):
    """With the settings of its README, on its own shuffled copy. The conversion is not timed. It needs Python 3.12.

    It reads runs of 32 cells, and shuffles 8,192 cells at a time. That is most of an epoch, so a trial is whole epochs.
    """
    import anndata
    import zarr
    from annbatch import DatasetCollection, Loader

    def convert(out, rng):
        DatasetCollection(out / "cells.zarr").add_adatas(sorted(root.glob("*.h5ad")), rng=rng)

    def load_donors_only(group):
        return anndata.AnnData(anndata.io.sparse_dataset(group["X"]), anndata.io.read_elem(group["obs"])[["donor"]])

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    anndata.settings.remove_unused_categories = False
    store, rng = Data(f"{root.name}.annbatch", convert).build(root.parent) / "cells.zarr", np.random.default_rng(0)
    loader = Loader(batch_size=BATCH, chunk_size=32, preload_nchunks=256, shuffle=True, rng=rng)
    loader.use_collection(DatasetCollection(store, mode="r"), load_adata=load_donors_only)
    return whole_epochs(lambda: (len(batch["X"].toarray()) for batch in loader))


def row(name, compression, ratio):
    contenders = {
        FILES: batchwell(task, memory=MEMORY),
        CACHE: from_cache(task),
        "scDataset": peers.peer(scdataset, "scdataset"),
        "anndata": peers.peer(backed, "anndata"),
        "annbatch, converted": Contender(annbatch, "annbatch", is_peer=True),
    }
    targets = Target(FILES, ratio, "scDataset"), Target(FILES, None, "annbatch, converted")
    return Row(Data(name, partial(write, compression=compression)), contenders, targets, by_cpu_time=True)


ROWS = {"cells": row("cells", None, 3), "cells_gzip": row("cells_gzip", "gzip", 2)}
