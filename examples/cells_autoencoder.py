"""Train an autoencoder on single cells from AnnData files whose genes differ, and find cell types in its codes."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn

import batchwell as bw
from batchwell import transforms as T

GENES, CELLS, TYPES = 300, 800, ["B", "Monocyte", "NK", "T"]


def write_cells(path: Path, profiles: np.ndarray, rng: np.random.Generator) -> None:
    """Write one sample's counts as anndata would. It has most of the genes, and its own order of the cell types."""
    genes, order = rng.permutation(GENES)[:280], rng.permutation(len(TYPES))
    codes = rng.integers(len(TYPES), size=CELLS)
    counts = rng.poisson(rng.lognormal(0, 0.4, (CELLS, 1)) * profiles[order[codes]][:, genes])
    with h5py.File(path, "w") as file:
        file["X/data"], file["X/indices"] = counts[counts > 0].astype(np.float32), counts.nonzero()[1]
        file["X/indptr"] = np.append(0, np.count_nonzero(counts, axis=1).cumsum())
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": counts.shape})
        file["obs/cell_type/codes"], file["obs/cell_type/categories"] = codes, [TYPES[place] for place in order]
        file["obs/cell_type"].attrs["encoding-type"] = "categorical"
        file["var/_index"] = [f"GENE{gene}" for gene in genes]
        file["var"].attrs["_index"] = "_index"


def train_and_score(cells: bw.Dataset) -> float:
    train, val = cells.holdout(0.2)
    steps = [T.Log1p(total=100), T.Normalize(*train.mean_std("x", transforms=T.Log1p(total=100)))]

    def loader(rows: bw.Dataset, shuffle: bool) -> bw.Loader:
        return bw.Loader(rows, 128, shuffle=shuffle, transforms={"x": steps}, output=("x", "type"), to="torch")

    width = len(cells.fields["x"].columns)
    encoder, decoder = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 4)), nn.Linear(4, width)
    optimizer, batches = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3), loader(train, True)
    for epoch in range(5):
        for x, _ in batches:
            loss = nn.functional.mse_loss(decoder(encoder(x)), x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    @torch.no_grad()
    def encoded(rows: bw.Dataset) -> tuple[torch.Tensor, torch.Tensor]:
        codes, types = zip(*((encoder(x), types) for x, types in loader(rows, False)), strict=True)
        return torch.cat(codes), torch.cat(types)

    # The model never saw a type. Each cell of validation takes that of its nearest training cell.
    (train_codes, train_types), (val_codes, val_types) = encoded(train), encoded(val)
    return (train_types[torch.cdist(val_codes, train_codes).argmin(dim=1)] == val_types).float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    profiles = rng.lognormal(-1.5, 1, (len(TYPES), GENES))
    with tempfile.TemporaryDirectory() as folder:
        for number in range(3):
            write_cells(Path(folder, f"sample{number}.h5ad"), profiles, rng)
        with bw.open(f"{folder}/*.h5ad", fields={"x": "X", "type": "cell_type"}, columns="shared") as cells:
            print(f"accuracy: {train_and_score(cells):.2f}")


if __name__ == "__main__":
    main()
