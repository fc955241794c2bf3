"""Makes image files, and datasets of them."""

import io
import os
import platform
import struct
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.formats.tfds import writers
from tests.support import assert_same

with_fast_paths = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or bool(os.environ.get("BATCHWELL_NO_NATIVE")),
    reason="the fast paths are promised only on Linux x86-64",
)


def noise(*shape, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).max, size=shape, dtype=dtype, endpoint=True)


def picture(height, width, seed=0):
    """Smooth, as photographs are."""
    coarse = noise(height // 24 + 2, width // 24 + 2, 3, seed=seed)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, kind, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, kind, **options)
    return buffer.getvalue()


def pillow(data, mode=None):
    image = Image.open(io.BytesIO(data))
    image.load()
    image.info.pop("transparency", None)
    return np.asarray(image.convert(mode) if mode else image)


def dataset_of(parent, files, **options):
    """Open a new folder under `parent` that holds `files`, whatever their formats."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    for row, data in enumerate(files):
        (folder / f"{row}.png").write_bytes(data)
    return bw.open(folder, fields=["image"], **options)


def declared(parent, files, shape, dtype="uint8", **options):
    """Open a new TFDS folder under `parent`, whose metadata declares the shape and type of the images in `files`."""
    features, records = {"image": writers.image(shape, dtype)}, [{"image": data} for data in files]
    return bw.open(writers.write(Path(tempfile.mkdtemp(dir=parent)), "tfrecord", features, records), **options)


def chunk(name, body=b""):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png_of(rows, height, width, channels, depth=8, piece=1 << 30, extra=b"", colour=None):
    """A PNG of rows that are already filtered, each after its filter's number."""
    colour = {1: 0, 2: 4, 3: 2, 4: 6}[channels] if colour is None else colour
    stream = zlib.compress(bytes(rows))
    body = b"".join(chunk(b"IDAT", stream[at : at + piece]) for at in range(0, len(stream), piece))
    header = chunk(b"IHDR", struct.pack(">IIBBxxx", width, height, depth, colour))
    return b"\x89PNG\r\n\x1a\n" + header + extra + body + chunk(b"IEND")


def random_png(height, width, channels, seed=0, filters=range(5), **options):
    rows = noise(height, width * channels + 1, seed=seed)
    rows[:, 0] = np.random.default_rng(seed).choice(filters, height)
    return png_of(rows, height, width, channels, **options)


PHOTO = picture(37, 53)


def resized(data, *steps):
    return next(iter(bw.Loader(data, len(data), seed=1, transforms={"image": list(steps)})))["image"]


def assert_gives(data, expected):
    assert_same(data[:]["image"], expected)
    height = data.fields["image"].axes.index("h")
    for row, pixels in enumerate(expected):
        assert_same(resized(data.subset([row]), T.Resize(pixels.shape[height : height + 2]))[0], pixels)


FILES = {
    "jpeg": encode(PHOTO, "JPEG"),
    "jpeg 4:4:4": encode(PHOTO, "JPEG", subsampling=0),
    "jpeg 4:2:2": encode(PHOTO, "JPEG", subsampling=1),
    "jpeg of rgb": encode(PHOTO, "JPEG", keep_rgb=True),
    "jpeg grey": encode(PHOTO.convert("L"), "JPEG"),
    "jpeg cmyk": encode(PHOTO.convert("CMYK"), "JPEG"),
    "jpeg progressive": encode(PHOTO, "JPEG", progressive=True),
    "jpeg of one pixel": encode(PHOTO.resize((1, 1)), "JPEG"),
    "jpeg with stray bytes": encode(PHOTO, "JPEG").replace(b"\xff\xda", b"\0\0\xff\xda"),
    "jpeg with two frames": encode(PHOTO, "MPO", save_all=True, append_images=[picture(37, 53, 1)]),
    "png": encode(PHOTO, "PNG"),
    "png grey": encode(PHOTO.convert("L"), "PNG"),
    "png alpha": encode(noise(9, 7, 4), "PNG"),
    "png grey alpha": encode(noise(9, 7, 2), "PNG"),
    "png palette": encode(PHOTO.quantize(200), "PNG", transparency=bytes(range(200))),
    "png small palette": encode(PHOTO.quantize(4), "PNG"),
    "png one bit": encode(PHOTO.convert("1"), "PNG"),
    "png animated": encode(PHOTO, "PNG", save_all=True, append_images=[picture(37, 53, 1)]),
    "webp": encode(PHOTO, "WEBP"),
    "webp lossless": encode(noise(9, 7, 4), "WEBP", lossless=True),
    "bmp": encode(PHOTO, "BMP"),
    "tiff": encode(PHOTO, "TIFF"),
    "tiff lzw": encode(PHOTO, "TIFF", compression="tiff_lzw"),
    "gif": encode(PHOTO, "GIF"),
}
STILLS = sorted(set(FILES) - {"png animated"})
