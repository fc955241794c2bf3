"""Damaged tables and lists either raise DataError, or open with each row's image, if any, the one that it names."""

import io
import os
import random
import zipfile

import pytest

import batchwell as bw
from tests.formats.images.samples import make_images, png, values

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", "150"))
SEED = int(os.environ.get("BATCHWELL_FUZZ_SEED", "0"))

FILES = ["007.png", "b.jpg", "cat/c.png"]
TABLE = 'Survey\nid,kind,tags,score,fold\n007,NA,a b,1.5,x\nb.jpg,"café, hot",,-2e3,y\ncat\\c,dog,b,"1,234.5",x\n'
SAMPLES = {
    "commas": (TABLE.encode(), {}),
    "options": (TABLE.encode("cp1252"), {"multilabel": "tags", "split_column": "fold", "text": "kind"}),
    "utf-16": (
        TABLE.replace("1,234", "1234").replace(",", "\t").encode("utf-16"),
        {"classes": {"kind": ["NA", "dog", "café hot"]}},
    ),
    "semicolons": (b"sep=;\r\n;file;p;q;w\r\n0;007;1;0;0,5\r\n1;b;0;1;1.234\r\n", {"multilabel": {"f": ["p", "q"]}}),
    "integer tags": (b"id,t\n007,[1; 2]\nb,['3']\n", {"multilabel": "t"}),
    "spaces": (b"2\nOld Young\n007.png -1  1\nb.jpg  1 -1\n", {}),
    "vectors": (b"007.png 1 0 0.5\nb.jpg 0 1 2\n", {}),
    "list": (b'"007.png","a"\nb.jpg,d\ncat/c.png\n', {}),
    "paths": (b"cat/c\n007\nb\n", {}),
}
TOKENS = [bytes([byte]) for byte in b"\0\n\r\t \"',;|.#-/\\[]e09\xff\x81"]
TOKENS += [b"9" * 30, b"9" * 5000, b"NA", b"1e999", b"\xef\xbb\xbf", b"image", b"path", "²\u0663\u2028".encode()]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = rng.choice([rng.choice(TOKENS), rng.choice(TOKENS), rng.randbytes(1), b"", data[other : other + 12]])
        data[at : at + rng.choice([0, 0, 1, 1, 2, 8, len(data)])] = new
    return bytes(data)


def check(path, options):
    try:
        data = bw.open(path, split="all", decode=False, **options)
    except bw.DataError:
        return
    batch = data[:]
    assert {len(found) for found in batch.values()} == {len(data)}
    if "image" not in batch:
        # Damage may leave a table that names no images. A row that names one is then no header.
        assert {"007", "b", "cat/c", *FILES}.isdisjoint(list(batch)[:1])
        return
    stems = [{png(n): name.rpartition(".")[0] for n, name in enumerate(FILES)}[bytes(f)] for f in batch["image"]]
    texts = [found for name, found in batch.items() if data.fields[name].dtype.kind == "U"]
    assert any(all(stem.rpartition("/")[2] in text for stem, text in zip(stems, some, strict=True)) for some in texts)
    for name, field in data.fields.items():
        if field.classes and not field.shape:
            assert all(-1 <= label < len(field.classes) for label in values(data, name))


@pytest.mark.parametrize("sample", SAMPLES)
def test_mutated_text(tmp_path, sample):
    data, options = SAMPLES[sample]
    path = make_images(tmp_path / "data", *FILES) / "table"
    path.write_bytes(data)
    assert len(bw.open(path, split="all", **options)) > 1
    rng = random.Random(f"{SEED} {sample}")
    for _ in range(ROUNDS):
        path.write_bytes(mutated(data, rng))
        check(path, options)


def test_mutated_workbooks(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in (["id", "kind", "score"], ["007", "cat", 1.5], ["b.jpg", None, 2]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    path = make_images(tmp_path / "data", *FILES) / "table.xlsx"
    rng = random.Random(SEED)
    for _ in range(ROUNDS // 3):
        chosen = rng.choice([None, rng.choice(list(members)), "xl/worksheets/sheet1.xml", "xl/worksheets/sheet1.xml"])
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), mutated(data, rng) if name == chosen else data)
        if chosen is None:
            path.write_bytes(mutated(path.read_bytes(), rng))
        check(path, {})
