"""Pretrain a tiny GPT on packed corpora under torchrun, then go on with other weights on another number of ranks.

Run it with plain Python: it writes two corpora, and calls torchrun on itself for each stage. Needs the `torch` extra.
"""

import itertools
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn

import batchwell as bw
from batchwell import transforms as T

END, VOCABULARY, LENGTH, ROWS_IN_STEP, STEPS_IN_STAGE = 0, 41, 32, 12, 60


def write_corpora(folder: Path) -> None:
    """Write token files in which each document counts up through 1 to 20, or down through 21 to 40, and then ends."""
    rng = np.random.default_rng(0)
    for name, first, step in (("web", 1, 1), ("code", 21, -1)):
        counts = (rng.integers(20) + step * np.arange(rng.integers(10, 60)) for _ in range(1500))
        np.concatenate([[*(first + count % 20), END] for count in counts]).astype("u2").tofile(folder / f"{name}.bin")


def packed(path: Path) -> bw.Dataset:
    documents = bw.open(path, dtype="uint16", fields={"tokens": "data"}).episodes(end=END)
    # With one token of overlap, a row holds both its inputs and their targets.
    return documents.sequences("tokens", LENGTH, overlap=1).with_index()


class TinyGpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 32), nn.Embedding(LENGTH, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True, norm_first=True)
        self.head = nn.Linear(32, VOCABULARY)

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        # A token attends to those before it in its own document, which began `position_ids` tokens ago.
        distances = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
        is_hidden = (distances < 0) | (distances > position_ids[:, :, None])
        embedded = self.tokens(input_ids) + self.positions(position_ids)
        return self.head(self.block(embedded, is_hidden.repeat_interleave(2, 0)))


def train_stage(folder: Path, stage: int) -> None:
    """Run on each rank. The second stage loads the first one's checkpoint, and gives code the greater weight."""
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    sources = {name: packed(folder / f"{name}.bin") for name in ("web", "code")}
    then = {STEPS_IN_STAGE * ROWS_IN_STEP: {"web": 1, "code": 3}} if stage else None
    mixed = bw.mix(sources, {"web": 9, "code": 1}, length=10**12, then=then)
    batch_size = ROWS_IN_STEP // distributed.get_world_size()
    loader = bw.Loader(mixed, batch_size, transforms=T.NextToken(shift=True), shard=True, to="torch")

    model = TinyGpt()
    parts = {"model": model, "optimizer": (optimizer := torch.optim.AdamW(model.parameters(), 1e-2)), "loader": loader}
    for name, state in torch.load(folder / "checkpoint.pt").items() if stage else ():
        parts[name].load_state_dict(state)
    parallel, seen = nn.parallel.DistributedDataParallel(model), []
    for batch in itertools.islice(loader, STEPS_IN_STAGE):
        logits = parallel(batch["input_ids"], batch["position_ids"])
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()).backward()
        optimizer.step()
        seen += zip(batch["source"].tolist(), batch["index"].tolist(), strict=True)

    np.save(folder / f"seen-{stage}-{distributed.get_rank()}.npy", seen)
    distributed.barrier()
    if distributed.get_rank() == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "checkpoint.pt")
    distributed.destroy_process_group()


def torchrun(ranks: int, *arguments: object) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, __file__, *map(str, arguments)], check=True
    )


def score(folder: Path) -> float:
    model = TinyGpt()
    model.load_state_dict(torch.load(folder / "checkpoint.pt")["model"])
    both = bw.concat([packed(folder / f"{name}.bin").subset(slice(100)) for name in ("web", "code")])
    batch = bw.Loader(both, 200, transforms=T.NextToken(shift=True), to="torch").batch(range(200))
    is_right = model(batch["input_ids"], batch["position_ids"]).argmax(-1) == batch["labels"]
    return is_right[batch["labels"] >= 0].float().mean().item()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_corpora(folder := Path(name))
        for stage, ranks in enumerate([2, 3]):
            torchrun(ranks, folder, stage)
            seen = np.concatenate([np.load(path) for path in folder.glob(f"seen-{stage}-*.npy")])
            print(f"stage {stage}, on {ranks} ranks: {len(seen)} rows, {seen[:, 0].mean():.0%} of them code")
        seen = np.concatenate([np.load(path) for path in folder.glob("seen-*.npy")])
        assert len(np.unique(seen, axis=0)) == len(seen), "a row was repeated"
        print(f"accuracy: {score(folder):.3f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        train_stage(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        main()
