"""Cases about files of records and tokens."""

import io
import json
import struct

import numpy as np
from PIL import Image

from batchwell import transforms as T
from benchmarks.survey.cases import case, epoch, first_epoch, plain_epoch


@case
def megatron_documents(root, rng):
    lengths = rng.lognormal(np.log(200), 0.8, 40_000).astype("<i4") + 1
    starts = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    (root / "web.idx").write_bytes(b"".join([header, lengths, starts, np.arange(len(lengths) + 1, dtype="<i8")]))
    rng.integers(0, 50_000, lengths.sum(), dtype="<u2").tofile(root / "web.bin")
    mapped = np.memmap(root / "web.bin", mode="r").data

    def document(row):
        return np.frombuffer(mapped, "<u2", lengths[row], starts[row]).copy()

    return first_epoch(root / "web.idx", 32), plain_epoch(document, len(lengths), 32, list)


@case
def mds_small_samples(root, rng):
    count, sample = 40_000, np.dtype([("label", "<i8"), ("x", "<f4", 16)])
    edges = 4 * (count + 2) + sample.itemsize * np.arange(count + 1)
    shard = np.array([count, *edges], "<u4").tobytes() + np.zeros(count, sample).tobytes()
    entry = {
        "format": "mds",
        "samples": count,
        "raw_data": {"basename": "shard.00000.mds", "bytes": len(shard)},
        "column_names": ["label", "x"],
        "column_encodings": ["int", "ndarray:float32:16"],
        "column_sizes": [8, 64],
    }
    (root / "shard.00000.mds").write_bytes(shard)
    (root / "index.json").write_text(json.dumps({"version": 2, "shards": [entry]}))
    mapped = np.memmap(root / "shard.00000.mds", mode="r").data

    def read(row):
        start, stop = struct.unpack_from("<II", mapped, 4 + 4 * row)
        return mapped[start:stop]

    return first_epoch(root, 128), plain_epoch(read, count, 128, lambda rows: np.frombuffer(b"".join(rows), sample))


@case
def decode_foreign_jpegs(root, rng):
    file = io.BytesIO()
    Image.fromarray(rng.integers(0, 256, (47, 63, 3), np.uint8)).resize((500, 375)).save(file, "JPEG", quality=90)
    samples = [{"image": file.getvalue()}] * 128

    def resized(row):
        return np.asarray(Image.open(io.BytesIO(samples[row]["image"])).resize((224, 224), Image.Resampling.BILINEAR))

    ours = epoch(samples, 32, transforms={"image": [T.Decode(), T.Resize((224, 224))]})
    return ours, plain_epoch(resized, len(samples), 32)
