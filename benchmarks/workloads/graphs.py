"""Graphs of about 32 nodes and 96 edges, end to end in four HDF5 files, joined into batches for a graph network."""

import h5py
import numpy as np

import batchwell as bw
from benchmarks.ours import FILES, Task, files_and_cache
from benchmarks.peers import data_loader, peer
from benchmarks.rows import Row, Target, generated

FILE_COUNT, GRAPHS, BATCH = 4, 10_000, 128


@generated("graphs")
def data(out, rng):
    for number in range(FILE_COUNT):
        nodes = rng.integers(8, 57, GRAPHS)
        edges = 3 * nodes
        with h5py.File(out / f"part{number}.h5", "w") as file:
            file["x"], file["y"] = rng.random((nodes.sum(), 9), np.float32), rng.random(GRAPHS, np.float32)
            file["edge_index"] = rng.integers(nodes.repeat(edges), size=(2, edges.sum()))
            file["ptr"], file["edge_ptr"] = np.append(0, nodes.cumsum()), np.append(0, edges.cumsum())


def task(root):
    graphs = bw.open(root / "*.h5", offsets={"x": "ptr", "edge_index": "edge_ptr"}, axes={"edge_index": "cn"})
    join = bw.transforms.Concatenate(["x"], indices={"edge_index": "x"})
    return Task(graphs, batch_size=BATCH, transforms=join, output=("y", "x", "edge_index", "x_batch"), to="torch")


class Graphs:
    """What one writes by hand, with the offsets and the labels in memory."""

    def __init__(self, root):
        files = [h5py.File(path) for path in sorted(root.glob("*.h5"))]
        self.parts = [
            (f["x"], f["edge_index"], f["y"][:], f["ptr"][:].tolist(), f["edge_ptr"][:].tolist()) for f in files
        ]

    def __len__(self):
        return FILE_COUNT * GRAPHS

    def __getitem__(self, row):
        import torch
        from torch_geometric.data import Data

        (x, edge_index, y, nodes, edges), at = self.parts[row // GRAPHS], row % GRAPHS
        arrays = x[nodes[at] : nodes[at + 1]], edge_index[:, edges[at] : edges[at + 1]], y[at : at + 1]
        return Data(**dict(zip(("x", "edge_index", "y"), map(torch.from_numpy, arrays), strict=True)))


def pyg(make_dataset):
    def make_epoch(root):
        from torch_geometric.data import Batch

        return data_loader(make_dataset(root), BATCH, "y", workers=0, shuffle=True, collate_fn=Batch.from_data_list)

    return peer(make_epoch, "torch_geometric")


def in_memory(root):
    graphs = Graphs(root)
    return [graphs[row] for row in range(len(graphs))]


PEERS = {"h5py and PyG": pyg(Graphs), "PyG, in memory": pyg(in_memory)}
TARGETS = Target(FILES, 15, "h5py and PyG"), Target(FILES, None, "PyG, in memory")
ROWS = {"graphs": Row(data, files_and_cache(task, "torch") | PEERS, TARGETS, by_cpu_time=True)}
