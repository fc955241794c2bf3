"""Train a graph network on graphs that lie end to end in an HDF5 file, to tell whether edges join like nodes."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn

import batchwell as bw
from batchwell import transforms as T

GRAPHS, WIDTH = 1000, 16


def write_graphs(path: Path, rng: np.random.Generator) -> None:
    """Each node is red or blue. In a graph of class 1, most edges join nodes of one colour."""
    labels, colours, edges = rng.integers(2, size=GRAPHS), [], []
    for label in labels:
        colours.append(colour := rng.integers(2, size=rng.integers(12, 30)))
        chances = np.where((colour[:, None] == colour) == label, 0.4, 0.05)
        edges.append(np.argwhere(rng.random(chances.shape) < chances))
    with h5py.File(path, "w") as file:
        file["x"], file["y"] = np.eye(2, dtype=np.float32)[np.concatenate(colours)], labels
        file["edge_index"] = np.concatenate(edges).T
        file["ptr"], file["edge_ptr"] = np.cumsum([0, *map(len, colours)]), np.cumsum([0, *map(len, edges)])


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.node, self.head = nn.Sequential(nn.Linear(4, WIDTH), nn.ReLU()), nn.Linear(WIDTH, 2)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        x, (sources, targets) = batch["x"], batch["edge_index"].T
        neighbours = torch.zeros_like(x).index_add(0, targets, x[sources])
        nodes = self.node(torch.cat([x, neighbours], dim=1))
        sums = torch.zeros(len(batch["y"]), WIDTH).index_add(0, batch["x_batch"], nodes)
        return self.head(sums / batch["x_ptr"].diff()[:, None])


def train_and_score(graphs: bw.Dataset) -> float:
    train, val = graphs.holdout(0.2, stratify="y")
    join = T.Concatenate(["x"], indices={"edge_index": "x"})
    model, loader = Network(), bw.Loader(train, 32, shuffle=True, transforms=join, to="torch")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(4):
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
    batches = bw.Loader(val, 128, transforms=join, to="torch")
    return sum((model(batch).argmax(dim=1) == batch["y"]).sum().item() for batch in batches) / len(val)


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_graphs(path := Path(folder, "graphs.h5"), np.random.default_rng(0))
        with bw.open(path, offsets={"x": "ptr", "edge_index": "edge_ptr"}, axes={"edge_index": "cn"}) as graphs:
            print(f"accuracy: {train_and_score(graphs):.2f}")


if __name__ == "__main__":
    main()
