"""Shuffled documents of a Megatron pair, with a median of 400 tokens, packed into rows of 2,048 with positions."""

import bisect
import struct

import numpy as np

import batchwell as bw
from benchmarks.ours import CACHE, FILES, Task, files_and_cache
from benchmarks.peers import data_loader, peer
from benchmarks.rows import Row, Target, generated

DOCUMENTS, VOCABULARY, LENGTH, BATCH = 20_000, 50_257, 2048, 8


@generated("packing")
def data(out, rng):
    lengths = rng.lognormal(6, 1, DOCUMENTS).clip(8, 20_000).astype("<i4")
    ends = lengths.cumsum(dtype="<i8")
    rng.integers(VOCABULARY, size=ends[-1]).astype("<u2").tofile(out / "corpus.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, DOCUMENTS, DOCUMENTS + 1)
    arrays = lengths, (ends - lengths) * 2, np.arange(DOCUMENTS + 1, dtype="<i8")
    (out / "corpus.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))


def packed(root, whole):
    """Batchwell also makes the labels, which the peers do not."""
    sequences = bw.open(root / "corpus").sequences("tokens", LENGTH, whole=whole)
    return Task(sequences, batch_size=BATCH, transforms=bw.transforms.NextToken(), to="torch")


def mapped_documents(root):
    lengths = np.fromfile(root / "corpus.idx", "<i4", DOCUMENTS, offset=34)
    return np.split(np.memmap(root / "corpus.bin", "<u2", "r").view(np.ndarray), lengths.cumsum()[:-1])


class CutRows:
    """What one writes by hand: the documents in a shuffled order, and a search for each row's first."""

    def __init__(self, root):
        documents = mapped_documents(root)
        self.documents = [documents[number] for number in np.random.default_rng(0).permutation(DOCUMENTS)]
        self.starts = np.cumsum([0, *map(len, self.documents)]).tolist()

    def __len__(self):
        return self.starts[-1] // LENGTH

    def __getitem__(self, row):
        ids, positions = np.empty((2, LENGTH), np.int64)
        filled, number = 0, bisect.bisect_right(self.starts, row * LENGTH) - 1
        while filled < LENGTH:
            piece = self.documents[number][row * LENGTH + filled - self.starts[number] :][: LENGTH - filled]
            ids[filled : filled + len(piece)] = piece
            positions[filled : filled + len(piece)] = np.arange(len(piece))
            filled, number = filled + len(piece), number + 1
        return ids, positions


def by_hand(workers):
    return peer(lambda root: data_loader(CutRows(root), BATCH, workers=workers, shuffle=True), "torch")


def grain_peer(make_packer):
    def make_epoch(root):
        import grain

        documents = [{"ids": document[:LENGTH].astype(np.int64)} for document in mapped_documents(root)]
        source = grain.MapDataset.source(documents).shuffle(0).to_iter_dataset(grain.ReadOptions(0, 0))
        batches = make_packer(grain.experimental, source, {"ids": LENGTH}).batch(BATCH)
        return lambda: (len(batch["ids"]) for batch in batches)

    return peer(make_epoch, "grain")


def trl_rows(root):
    """Reading the rows that TRL has packed. The packing is not timed."""
    import datasets
    import torch
    from trl.data_utils import pack_dataset

    def collate(rows):
        ids, positions = np.zeros((2, len(rows), LENGTH), np.int64)
        for place, row in enumerate(rows):
            ids[place, : len(row["ids"])] = row["ids"]
            positions[place, : len(row["ids"])] = np.concatenate([np.arange(count) for count in row["seq_lengths"]])
        return torch.from_numpy(ids), torch.from_numpy(positions)

    table = datasets.Dataset.from_dict({"ids": [document.astype(np.int32) for document in mapped_documents(root)]})
    rows = pack_dataset(table, LENGTH, "bfd").with_format("numpy")
    return data_loader(rows, BATCH, workers=0, shuffle=True, collate_fn=collate)


CUT_PEERS = {
    "DataLoader, inline": by_hand(0),
    "DataLoader": by_hand(2),
    "Grain": grain_peer(lambda kinds, source, sizes: kinds.ConcatThenSplitIterDataset(source, length_struct=sizes)),
}
WHOLE_PEERS = {
    "TRL": peer(trl_rows, "trl"),
    "Grain": grain_peer(
        lambda kinds, source, sizes: kinds.FirstFitPackIterDataset(source, length_struct=sizes, num_packing_bins=64)
    ),
}
ROWS = {
    "packing": Row(
        data,
        files_and_cache(lambda root: packed(root, False), "torch") | CUT_PEERS,
        (Target(CACHE, 3), Target(CACHE, 15, "Grain"), Target(FILES, None)),
        by_cpu_time=True,
    ),
    "packing_whole": Row(
        data,
        files_and_cache(lambda root: packed(root, True), "torch") | WHOLE_PEERS,
        (Target(CACHE, 10), Target(FILES, None)),
        by_cpu_time=True,
    ),
}
