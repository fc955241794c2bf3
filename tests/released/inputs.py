"""Makes the input files in tests/data/released.

A saved state holds a digest of its files' bytes, and those differ between versions of HDF5, zlib and Pillow. So the
files are committed, and the recorder makes only those that are missing.
"""

import io
import json
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

import batchwell as bw

DATA = Path(__file__).resolve().parent.parent / "data"
RELEASED = DATA / "released"
ROWS = 90


def numbers(*shape, dtype="uint8", start=0):
    """Return values from 0 to 250 that look irregular and depend on no library's generator."""
    index = np.arange(start, start + np.prod(shape), dtype=np.int64)
    return ((index * index * 7 + index * 31 + index // 251 * 17) % 251).reshape(shape).astype(dtype)


def picture(row, height, width):
    """Return an RGB image of slopes and noise, which spans neither all grey levels nor just a few."""
    y, x, channel = np.ogrid[:height, :width, :3]
    slopes = (y * (3 + channel) * 30 // height + x * (5 - channel) * 30 // width + row * 37 + channel * 60) % 180
    return (20 + slopes + numbers(height, width, 3, start=row) // 8).astype(np.uint8)


def encoded(row, form, height=10, width=12, mode="RGB", **options):
    image, file = Image.fromarray(picture(row, height, width)), io.BytesIO()
    (image.quantize(5) if mode == "P" else image.convert(mode)).save(file, form, **options)
    return file.getvalue()


def ragged(samples, dtype):
    return np.fromiter(samples, h5py.vlen_dtype(dtype))


def words(count):
    return [f"wörd {row}" + "x" * (row % 7) for row in range(count)]


def table(count):
    rows = np.zeros(
        count, [("id", "<i4"), ("point", ">f4", (3,)), ("tag", "S4"), ("inner", [("a", "u1"), ("b", "f8")])]
    )
    rows["id"], rows["point"], rows["tag"] = np.arange(count), numbers(count, 3), np.arange(count).astype("S4")
    rows["inner"]["a"], rows["inner"]["b"] = numbers(count), numbers(count) / 4
    return rows


def columns(path):
    """Write an array for each kind of storage and of type."""
    import hdf5plugin

    x, gzip = numbers(ROWS, 4, 6, dtype="int16"), {"compression": "gzip"}
    tokens = ragged((numbers(row % 9, dtype="int32", start=row) for row in range(ROWS)), "int32")
    long = ragged((numbers(60 + row, start=row) for row in range(ROWS)), "uint8")
    text = np.array(words(ROWS), h5py.string_dtype())
    arrays = {
        "row": (np.arange(ROWS), {}),
        "row_gzip": (np.arange(ROWS), {"chunks": (25,), **gzip}),
        "contiguous": (x, {}),
        "big_endian": (x[:, 0].astype(">f4"), {}),
        "half": (x[:, 0].astype("f2"), {}),
        "complex": (x[:, 0, 0] * (1 + 2j), {}),
        "bool": (x[:, 0] > 99, {}),
        "enum": ((np.arange(ROWS) % 3).astype(h5py.enum_dtype({"a": 0, "b": 1, "c": 2}, "u1")), {}),
        "opaque": (numbers(ROWS, 5).view("V5")[:, 0], {}),
        "unfiltered": (x, {"chunks": (7, 4, 6)}),
        "gzip": (x, {"chunks": (4, 4, 6), **gzip}),
        "gzip_rows": (x[:, 0], {"chunks": (1, 6), **gzip}),
        "lzf": (x, {"chunks": (7, 4, 6), "compression": "lzf"}),
        "shuffle": (x, {"chunks": (8, 3, 4), "shuffle": True, "fletcher32": True, **gzip}),
        "automatic": (numbers(ROWS, 12, 12, dtype="float32") // 64, {"chunks": True, **gzip}),
        "columnwise": (x.reshape(ROWS, 24), {"chunks": (30, 2)}),
        "transposed": (x[:, 0].T, {"chunks": (6, 8), **gzip}),
        "lz4": (x, {"chunks": (9, 4, 6), **hdf5plugin.LZ4()}),
        "zstd": (x, {"chunks": (9, 4, 6), **hdf5plugin.Zstd()}),
        "blosc": (x, {"chunks": (9, 4, 6), **hdf5plugin.Blosc()}),
        "bitshuffle": (x, {"chunks": (9, 4, 6), **hdf5plugin.Bitshuffle()}),
        "scaleoffset": (x, {"chunks": (6, 4, 6), "scaleoffset": 0}),
        "vlen": (tokens, {}),
        "vlen_gzip": (tokens, {"chunks": (30,), **gzip}),
        "vlen_long_gzip": (long, {"chunks": (4,), **gzip}),
        "text": (text, {}),
        "text_gzip": (text, {"chunks": (30,), **gzip}),
        "bytes": (np.char.encode(words(ROWS)), {}),
        "bytes_gzip": (np.char.encode(words(2 * ROWS)).reshape(ROWS, 2), {"chunks": (6, 2), **gzip}),
        "compound": (table(ROWS), {}),
        "compound_gzip": (table(ROWS), {"chunks": (5,), **gzip}),
    }
    with h5py.File(path, "w") as file:
        for name, (values, options) in arrays.items():
            file.create_dataset(name, data=values, **options)
        file.create_dataset("unwritten", x.shape, x.dtype, chunks=(8, 4, 6), fillvalue=7, **gzip)[20:50] = x[20:50]
        layout = h5py.VirtualLayout(x.shape, x.dtype)
        layout[:] = h5py.VirtualSource(".", "gzip", x.shape)
        file.create_virtual_dataset("virtual", layout)
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=x[:, 0], dcpl=compact)


def encoded_images(path):
    files = [encoded(row, "PNG" if row % 3 == 2 else "JPEG", 8 + row, 14 - row) for row in range(7)]
    padded = np.array(files).view(np.uint8).reshape(len(files), -1)
    with h5py.File(path, "w") as file:
        file["vlen"] = ragged((np.frombuffer(content, np.uint8) for content in files), "uint8")
        file["padded"], file["strings"] = padded, np.array(files)
        file.create_dataset("padded_gzip", data=padded, chunks=(2, padded.shape[1]), compression="gzip")


def records(path):
    with h5py.File(path, "w", libver=("v108", "v108")) as file:
        for row in range(11):
            group = file.create_group(f"{'test' if row > 8 else 'train'}/item_{row}")
            group["scan"], group["label"] = numbers(3 + row % 4, 5, dtype="float32", start=row), row % 3
            group["photo"], group["note"] = np.frombuffer(encoded(row, "PNG", 4, 5), np.uint8), words(11)[row]
            group.attrs["age"], group.attrs["name"], group["scan"].attrs["scale"] = 30 + row, f"n{row}", row / 4


def splits(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("data/x", data=numbers(ROWS, 40), chunks=(5, 40), compression="gzip")
        file["data/y"] = np.arange(ROWS)
        file["indices/train"], file["indices/test"] = np.arange(70) * 37 % ROWS, np.arange(ROWS) % 4 == 0


def parts(folder):
    """Write files to be joined. The chunks differ between the HDF5 files, and one has none."""
    folder.mkdir()
    for number, rows, chunk in [(1, 31, 4), (2, 17, None), (10, 42, 6)]:
        x, y = numbers(rows, 40, start=number), np.arange(rows) + 100 * number
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=x, **({"chunks": (chunk, 40), "compression": "gzip"} if chunk else {}))
            file["y"] = y
    for number in range(12):
        np.save(folder / f"{number}.npy", numbers(1 + number % 5, 6, dtype="float32", start=number))
    for number in range(5):
        np.savez_compressed(folder / f"{number}.npz", x=numbers(9 + number, 40, start=number), y=numbers(9 + number))


def numpy_files(folder):
    folder.mkdir()
    x = numbers(30, 4, 5, dtype="int16")
    np.save(folder / "plain.npy", x)
    np.save(folder / "fortran.npy", np.asfortranarray(x))
    np.save(folder / "big_endian.npy", x.astype(">f4"))
    np.save(folder / "structured.npy", table(30))
    np.save(folder / "text.npy", words(30))
    arrays = {"x_train": x, "y_train": np.arange(30), "x_test": x[:7] + 1, "y_test": np.arange(7)}
    np.savez(folder / "stored.npz", **arrays)
    np.savez_compressed(folder / "compressed.npz", **arrays)


def images(folder):
    def put(name, content):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)

    turned = Image.Exif()
    turned[0x0112] = 6
    kinds = [{}, {"subsampling": 0}, {"progressive": True}, {"mode": "L"}, {"exif": turned}, {"mode": "CMYK"}]
    names = [f"{('cat', 'dog')[row % 2]}/{row * 3}.jpg" for row in range(6)]
    for row, (name, options) in enumerate(zip(names, kinds, strict=True)):
        size = 64 + 7 * row, 96 - 5 * row
        put(f"jpeg/{name}", encoded(row, "JPEG", *size, quality=50, **options))
        put(f"masks/{name[:-4]}.png", encoded(row, "PNG", *size, mode="P"))
    for row, mode in enumerate(["RGB", "RGBA", "L", "P", "1", "LA", "RGB"]):
        put(f"png/{'val' if row > 4 else 'train'}/{row % 2 * 5}/{row}.png", encoded(row, "PNG", 6, 7, mode))
    for row, form in enumerate(["bmp", "gif", "tiff", "webp"]):
        put(f"other/{row}.{form}", encoded(row, form, 6, 7, lossless=True))
    for row in range(9):
        put(f"damaged/{row}.png", encoded(row, "PNG", 4, 5)[: 60 if row in (2, 7) else None])
    tags = ["a b", "b", "", "c a", "c", "a b c"]
    lines = [
        f"{name},{('ant', 'bee', '')[row % 3]},{row / 4},{tags[row]},{row % 2},{row // 3},"
        f"{'train' if row < 5 else 'val'},../masks/{name[:-4]}.png"
        for row, name in enumerate(names)
    ]
    put("table.csv", "\n".join(["file,kind,score,tags,odd,late,part,mask", *lines, ""]).encode())
    put("labels.txt", "".join(f"jpeg/{name} {row % 4}\n" for row, name in enumerate(names)).encode())
    put("vectors.txt", "".join(f"jpeg/{name} {row % 2} 1 {row // 3}\n" for row, name in enumerate(names)).encode())
    put("names.txt", "".join(f"jpeg/{name}\n" for name in names).encode())


def packed(path):
    arrays = {"x": numbers(20, 10, 8), "tokens": [numbers(1 + row % 4, 2) for row in range(20)], "note": words(20)}
    data = bw.from_arrays(arrays)
    bw.write(path, {"train": data.subset(slice(15)), "val": data.subset(slice(15, 20))}, compression="gzip")


def make_missing():
    makers = {
        "columns.h5": columns,
        "encoded.h5": encoded_images,
        "records.h5": records,
        "splits.h5": splits,
        "parts": parts,
        "numpy": numpy_files,
        "images": images,
        "packed.h5": packed,
        "packed_images.h5": lambda path: bw.write(path, {"train": bw.open(RELEASED / "images/png", split="train")}),
        "folds.json": lambda path: path.write_text(json.dumps({"train_0": [9, 3, 40, 41, 7, 80], "val_0": [1, 2]})),
    }
    RELEASED.mkdir(exist_ok=True)
    for name, make in makers.items():
        if not (RELEASED / name).exists():
            make(RELEASED / name)
