"""Mutates small images. A PNG must decode as Pillow decodes it, and no error may be other than DataError."""

import os
import random
import struct
import warnings
import zlib

import numpy as np
import pytest

import batchwell as bw
from batchwell import DataError, Field
from batchwell import transforms as T
from batchwell.dataset.column import read_decoded
from batchwell.dataset.memory import MemoryColumn
from batchwell.ext import ReadContext, Request
from batchwell.formats.api import MediaOptions
from batchwell.formats.columns.images import image_column
from tests.codecs.support import chunk, dataset_of, encode, picture, pillow, random_png
from tests.support import assert_same

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", 1500))
SEED = int(os.environ.get("BATCHWELL_FUZZ_SEED", 0))
MAX_PIXELS = 1 << 16


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        match rng.randrange(6):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + rng.randint(1, 8)]
            case 2:
                data[at:at] = rng.randbytes(rng.randint(1, 8))
            case 3:
                data[at : at + 4] = rng.choice([b"\0\0\0\0", b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\0\0\0\1"])
            case _:
                data[at : at + 1] = bytes([rng.choice([rng.randrange(8), rng.randrange(256)])])
    return bytes(data)


def resealed(rng, data):
    """Mutate under the checksums, so that the damage reaches the code behind them."""
    chunks, at = [], 8
    while at < len(data):
        size, name = struct.unpack_from(">I4s", data, at)
        chunks.append([name, data[at + 8 : at + 8 + size]])
        at += size + 12
    victim = rng.choice(chunks)
    match rng.randrange(5):
        case 0:
            chunks.insert(rng.randrange(len(chunks)), victim)
        case 1:
            chunks.remove(victim)
        case 2:
            victim[1] = mutated(rng, victim[1])
        case _:
            rows = zlib.decompress(b"".join(body for name, body in chunks if name == b"IDAT"))
            chunks = [chunks[0], [b"IDAT", zlib.compress(mutated(rng, rows))], chunks[-1]]
    return data[:8] + b"".join(chunk(name, body) for name, body in chunks)


def decode(data, field=None, **options):
    """Decode from memory, since a file for each round would take most of the time."""
    files = MemoryColumn([np.frombuffer(data, np.uint8)], Field(np.dtype(np.uint8), (None,)))
    column = image_column(files, Request(MediaOptions(**options)), "x", field=field)
    return read_decoded(column, np.arange(1), ReadContext())[0]


def outcome(data, **arguments):
    try:
        return decode(data, max_pixels=MAX_PIXELS, **arguments)
    except DataError:
        return None


def test_damaged_pngs_are_right_or_refused():
    rng, accepted = random.Random(SEED), 0
    for seed in range(ROUNDS):
        shape = rng.randint(1, 12), rng.randint(1, 40), rng.randint(1, 4)
        good = random_png(*shape, seed=seed, piece=rng.choice([50, 1 << 20]), extra=chunk(b"tIME", bytes(7)))
        field = Field(np.dtype(np.uint8), rng.choice([shape, (None, None, shape[2])]))
        sealed = rng.random() < 0.7
        data = resealed(rng, good) if sealed else mutated(rng, good)
        if (found := outcome(data, field=field)) is not None:
            accepted += 1
            expected = pillow(data if sealed else good, ["L", "LA", "RGB", "RGBA"][shape[2] - 1])
            # Pillow clips 16-bit grey.
            if data[24:26] != b"\x10\0":
                assert_same(found, np.atleast_3d(expected))
    assert 0 < accepted < ROUNDS


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "BMP", "TIFF", "GIF"])
def test_other_damaged_images_decode_or_are_refused(kind):
    rng, refused = random.Random(SEED), 0
    files = [encode(picture(11, 18).convert(mode), kind) for mode in ("RGB", "L")]
    with warnings.catch_warnings():
        # Pillow warns of damaged metadata.
        warnings.simplefilter("ignore")
        for _ in range(ROUNDS // 10):
            data = mutated(rng, rng.choice(files))
            outcome(data, mode="unchanged")
            outcome(data)
            found = outcome(data, mode="RGB", exif=False)
            refused += found is None
            if found is not None:
                assert found.shape == pillow(data, "RGB").shape
    assert refused


def test_damaged_jpegs_resize_as_they_decode_or_are_refused(tmp_path):
    def resized(data, seed):
        return next(iter(bw.Loader(data, 1, seed=seed, num_workers=0, transforms={"image": [T.RandomResizedCrop(9)]})))

    rng, refused = random.Random(SEED), 0
    files = [encode(picture(70, 90), "JPEG", subsampling=at % 3, progressive=at == 3) for at in range(4)]
    folder = dataset_of(tmp_path, files[:1], max_pixels=MAX_PIXELS)
    (path,) = tmp_path.glob("*/*")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for seed in range(ROUNDS):
            path.write_bytes(data := mutated(rng, rng.choice(files)))
            if (whole := outcome(data)) is None:
                refused += 1
                with pytest.raises(DataError):
                    resized(folder, seed)
            else:
                decoded = bw.from_arrays({"image": whole[None]}, axes={"image": "hwc"})
                assert_same(resized(folder, seed), resized(decoded, seed))
    assert 0 < refused < ROUNDS
