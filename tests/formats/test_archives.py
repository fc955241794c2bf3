"""Tests that a zip or a plain tar gives what the folder inside it gives."""

import gc
import os
import pickle
import shutil
import struct
import subprocess
import tarfile
import zipfile
import zlib

import h5py
import numpy as np
import pytest
import zarr
from PIL import Image

import batchwell as bw
from batchwell.io import archives
from tests.support import DATA, assert_same, calls_of, resources, run_python

KINDS = ["stored.zip", "deflated.zip", "plain.tar"]


def packed(folder, path, top=""):
    if path.suffix == ".tar":
        with tarfile.open(path, "w") as archive:
            archive.add(folder, top or ".")
        return path
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED * ("deflated" in path.name)) as archive:
        for file in sorted(folder.rglob("*"), reverse=True):
            archive.write(file, os.path.join(top, file.relative_to(folder)))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("contest"), np.random.default_rng(0)
    names = [
        f"pets/{split}/{kind}/{kind}{n}.jpg" for split in ("train", "val") for kind in ("cat", "été") for n in (2, 10)
    ]
    for name in [*names, *(f"{kind}/{n}.png" for kind in ("images", "masks") for n in "ab")]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(6, 5, 3), dtype="u1")).save(root / name)
    (root / "pets/train/empty").mkdir()
    (root / "train.csv").write_text("id,label\nb,x\na,y\n")
    (root / "list.txt").write_text("images/a.png 3\n./images/b.png 4\n")
    (root / "arrays").mkdir()
    for n in "ab":
        np.save(root / f"masks/{n}.npy", rng.random(3))
        with h5py.File(root / f"arrays/{n}.h5", "w") as file:
            file.create_dataset("x", data=rng.random((9, 2)), compression="gzip", chunks=(2, 2))
            file["name"] = [f"{n}{row}" for row in range(9)]
    with h5py.File(root / "records.h5", "w") as file:
        for n in range(3):
            file[f"{n}/data"], file[f"{n}/target"] = rng.random(4), n
    zarr.open_group(root / "a.zarr", mode="w").create_array("x", data=rng.random((5, 2)), chunks=(2, 2))
    return root


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("pets", {"split": "all"}),
        ("pets/train/*/*.jpg", {}),
        ("**/cat2.jpg", {"split": "all"}),
        ("train.csv", {"root": "images"}),
        ("list.txt", {}),
        ({"image": "images/{id}.png", "mask": "masks/{id}.png", "x": "masks/{id}.npy"}, {"kinds": {"mask": "mask"}}),
        ("arrays", {}),
        ("records.h5", {}),
        ("masks/a.npy", {}),
        ("a.zarr", {}),
    ],
)
def test_every_layout_gives_what_its_folder_gives(folder, tmp_path, kind, source, options):
    def opened(top):
        return (
            bw.open(source, root=top, **options) if isinstance(source, dict) else bw.open(f"{top}/{source}", **options)
        )

    expected, data = opened(folder), opened(packed(folder, tmp_path / kind))
    assert dict(data.fields) == dict(expected.fields)
    assert_same(pickle.loads(pickle.dumps(data))[:], expected[:])
    # A state that was saved on the folder resumes on its archive.
    ours, theirs = (bw.Loader(one, 1, shuffle=True, seed=0) for one in (data, expected))
    next(batches := iter(theirs))
    ours.load_state_dict(theirs.state_dict())
    assert_same(list(ours), list(batches))
    assert os.listdir(tmp_path) == [kind]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("top", ["", "wrapper"])
def test_an_archive_stands_for_its_folder(folder, tmp_path, kind, top):
    def archive(inner):
        (tmp_path / inner.name).mkdir()
        return packed(inner, tmp_path / inner.name / kind, top)

    assert_same(
        bw.open(archive(folder / "pets"), split="val", fields=["image", "label"])[:],
        bw.open(folder / "pets", split="val", fields=["image", "label"])[:],
    )
    assert_same(
        bw.open(folder / "train.csv", root=archive(folder / "images"))[:],
        bw.open(folder / "train.csv", root="images")[:],
    )
    assert_same(bw.open(archive(folder / "arrays"))[:], bw.open(folder / "arrays")[:])
    assert_same(bw.open(archive(folder / "a.zarr"))[:], bw.open(folder / "a.zarr")[:])
    assert bw.open({"image": "images/{id}.png"}, root=archive(folder))[:]["id"] == ["a", "b"]


@pytest.mark.parametrize("kind", KINDS)
def test_tfds_opens_in_an_archive(tmp_path, kind):
    version = next(path.parent for path in sorted((DATA / "tfds").rglob("*-train.tfrecord-00000*")))
    assert_same(
        bw.open(packed(version, tmp_path / kind, "set/1.0.0"), split="train")[:3], bw.open(version, split="train")[:3]
    )


def test_the_recorded_zip_gives_what_pillow_gave():
    data = bw.open(DATA / "shards/images.zip")
    with np.load(DATA / "shards/images_zip.expected.npz") as images:
        assert sorted(images) == sorted(data[:]["path"])
        assert_same(data[:]["image"], [images[path] for path in data[:]["path"]])
    assert (data.fields["label"].classes, data[:]["label"].tolist()) == (("cat", "dog"), [0, 0, 1, 1])


def test_a_lone_table_and_an_archive_in_an_archive(folder, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as outer:
        outer.write(packed(folder / "images", tmp_path / "deflated.zip", "images"), "images.zip")
        outer.write(folder / "train.csv", "train.csv")
    expected = bw.open(folder / "train.csv", root="images")[:]
    assert_same(bw.open(tmp_path / "all.zip/train.csv", root="images.zip")[:], expected)
    with zipfile.ZipFile(tmp_path / "train.csv.zip", "w") as outer:
        outer.write(folder / "train.csv", "train.csv")
    assert_same(bw.open(tmp_path / "train.csv.zip", root=folder / "images")[:], expected)


def test_names_in_utf_8_that_do_not_say_so(folder, tmp_path):
    content = bytearray(packed(folder / "pets/val", tmp_path / "stored.zip").read_bytes())
    for at in range(len(content)):
        if content[at : at + 4] == b"PK\x01\x02":
            content[at + 9] = 0
    (tmp_path / "stored.zip").write_bytes(content)
    assert bw.open(tmp_path / "stored.zip").fields["label"].classes == ("cat", "été")


def test_names_in_the_unicode_path_field(folder, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for stored, named_for, name in (("AA", "猫".encode("gbk"), "猫"), ("dog", b"renamed since", "狗")):
            field = struct.pack("<BI", 1, zlib.crc32(named_for + b"/a.png")) + f"{name}/a.png".encode()
            member = zipfile.ZipInfo(f"{stored}/a.png")
            member.extra = struct.pack("<HHB", 0x5455, 1, 0) + struct.pack("<HH", 0x7075, len(field)) + field
            archive.writestr(member, (folder / "images/a.png").read_bytes())
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"AA/", "猫/".encode("gbk")))
    assert bw.open(tmp_path / "a.zip").fields["label"].classes == ("dog", "猫")


def test_a_v7_tar_and_a_zip_with_a_marker(folder, tmp_path):
    subprocess.run(["tar", "--format=v7", "-cf", tmp_path / "v7.tar", "-C", folder / "images", "."], check=True)
    (tmp_path / "a.zip").write_bytes(b"PK00" + packed(folder / "images", tmp_path / "stored.zip").read_bytes())
    for name in ("v7.tar", "a.zip"):
        assert_same(bw.open(tmp_path / name)[:], bw.open(folder / "images")[:])


def damaged(path, sound, changed):
    content = path.read_bytes()
    assert sound in content
    path.write_bytes(content.replace(sound, changed, 1))
    return path


def test_a_stored_image_is_verified_and_can_be_skipped(tmp_path):
    (tmp_path / "set").mkdir()
    for value in range(1, 7):
        Image.new("RGB", (200, 200), (value,) * 3).save(tmp_path / f"set/{value}.tiff")
    data = bw.open(damaged(packed(tmp_path / "set", tmp_path / "stored.zip"), b"\5" * 99, b"\0" * 99))
    with pytest.raises(bw.DataError, match=r"stored\.zip/5\.tiff.*checksum"):
        pickle.loads(pickle.dumps(data))[:]
    (batch,) = bw.Loader(data, 6, max_errors=1)
    assert batch["valid"].tolist() == [True, True, True, True, False, True]


@pytest.mark.parametrize("width", [4, 100_000])
def test_a_stored_zarr_chunk_is_verified(tmp_path, width):
    values = np.arange(1, 9, dtype="u1").repeat(width).reshape(8, width)
    zarr.open_group(tmp_path / "a.zarr", mode="w").create_array("x", data=values, chunks=(4, width), compressors=None)
    data = bw.open(damaged(packed(tmp_path / "a.zarr", tmp_path / "stored.zip"), b"\7" * 4, b"\0" * 4))
    assert_same(data[:4]["x"], values[:4])
    with pytest.raises(bw.DataError, match="checksum"):
        data[:]


def test_a_stored_table_is_verified(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", "x,y\n" + "".join(f"{row},{row % 7}\n" for row in range(200_000)))
    with pytest.raises(bw.DataError, match="checksum"):
        bw.open(damaged(tmp_path / "a.zip", b"\n150000,", b"\n150001,"))[:]


@pytest.mark.parametrize(("dtype", "order"), [("<i4", "C"), (">i4", "C"), ("<i4", "F")])
@pytest.mark.parametrize("source", ["part1.npz", "part*.npz"])
def test_an_array_of_a_stored_npz_is_verified_once_all_of_it_is_read(tmp_path, dtype, order, source):
    values = np.arange(40_000, dtype=dtype).reshape(20, 2000).copy(order)
    for number in range(2):
        np.savez(tmp_path / f"part{number}.npz", x=values, y=np.arange(20))
    assert_same(bw.open(str(tmp_path / source))[:]["x"][-20:], values.astype("i4"))
    damaged(tmp_path / "part1.npz", np.array(30_000, dtype).tobytes(), bytes(4))
    for read in (lambda data: data[:], lambda data: list(bw.Loader(data, 3, shuffle=True, num_workers=0))):
        data = bw.open(str(tmp_path / source))
        assert data.select("y")[:]["y"][-1] == 19
        with pytest.raises(bw.DataError, match=r"part1\.npz: the array 'x' fails its checksum"):
            read(data)


def test_no_name_reaches_outside_its_archive(folder, tmp_path):
    secret = shutil.copy(folder / "images/a.png", tmp_path / "secret.png")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in ("in.png", "../up.png", "x/../../around.png"):
            archive.add(folder / "images/b.png", name)
        for name, kind, target in (
            ("link.png", tarfile.SYMTYPE, secret),
            ("twin.png", tarfile.LNKTYPE, "in.png"),
            ("out.png", tarfile.LNKTYPE, secret),
        ):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, str(target)
            archive.addfile(link)
        for number, name in enumerate(("../secret.png", secret)):
            (tmp_path / "t.csv").write_text(f"path,y\n{name},1\n")
            archive.add(tmp_path / "t.csv", f"t{number}.csv")
    data = bw.open(tmp_path / "a.tar", format="folder")
    assert data.select("path")[:]["path"] == ["in.png", "link.png", "out.png", "twin.png"]
    assert_same(data[3]["image"], data[0]["image"])
    for row in (1, 2):
        with pytest.raises(bw.DataError, match="symbolic link"):
            data[row]
    for source in ("t0.csv", "t1.csv", "../secret.png"):
        with pytest.raises(bw.DataError, match=r"missing|no such file"):
            bw.open(f"{tmp_path}/a.tar/{source}")
    with pytest.raises(bw.DataError, match="no file matches"):
        bw.open({"image": "../{id}.png"}, root=tmp_path / "a.tar")


def patched(path, offset, form, value):
    """Change a field of every member in the central directory."""
    content = bytearray(path.read_bytes())
    for at in range(len(content)):
        if content[at : at + 4] == b"PK\x01\x02":
            struct.pack_into(form, content, at + offset, value)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(("offset", "value", "cause"), [(8, 1, "encrypted"), (10, 9, "compressed with Deflate64")])
def test_a_zip_that_cannot_be_read_is_refused_on_opening(folder, tmp_path, offset, value, cause):
    path = patched(packed(folder / "images", tmp_path / "deflated.zip"), offset, "<H", value)
    for source, options in ((path, {}), (folder / "train.csv", {"root": path})):
        with pytest.raises(bw.DataError, match=rf"deflated\.zip/.\.png: this member is {cause}\. Unpack .*7z x"):
            bw.open(source, **options)


@pytest.mark.parametrize(
    ("offset", "value", "cause"), [(16, 5, "checksum"), (24, 9, "damaged"), (24, 2**31, "over the limit")]
)
def test_a_member_that_is_not_what_it_claims(folder, tmp_path, offset, value, cause):
    data = bw.open(patched(packed(folder / "images", tmp_path / "deflated.zip"), offset, "<I", value), max_pixels=2**40)
    with pytest.raises(bw.DataError, match=rf"deflated\.zip/a\.png.*{cause}"):
        data[0]


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_that_is_cut_short_or_changes(folder, tmp_path, kind):
    data = bw.open(path := packed(folder / "images", tmp_path / kind))
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(bw.DataError, match="changed"):
        data[0]
    with pytest.raises(bw.DataError, match=f"{kind}: .*truncated"):
        bw.open(path)


def test_an_archive_is_listed_once_is_let_go_and_is_never_written_over(folder, tmp_path, monkeypatch):
    path, listings = packed(folder, tmp_path / "deflated.zip"), calls_of(monkeypatch, zipfile.ZipFile, "infolist")
    # pyarrow keeps a pipe from the first CSV that it reads.
    bw.open(folder / "train.csv", root=folder / "images").close()
    gc.collect()
    before = resources()
    with bw.open(path / "train.csv", root="images") as data:
        assert len(data[:]["image"]) == 2
        with pytest.raises(ValueError, match="its own source"):
            bw.write(path, data, overwrite=True)
    assert len(listings) == 1
    # The list holds the archive too.
    listings.clear()
    assert resources() == before


def test_large_members_that_are_inflated_again_and_again_are_said(tmp_path, monkeypatch):
    (tmp_path / "set").mkdir()
    for number in range(2):
        with h5py.File(tmp_path / f"set/part{number}.h5", "w") as file:
            file["x"] = np.zeros((600, 1000))
    data = bw.open(packed(tmp_path / "set", tmp_path / "deflated.zip"))
    assert len(list(bw.Loader(data, 50, shuffle=True, memory="1MB", seed=0))) == 24
    monkeypatch.setattr(archives, "MOST_INFLATED_BYTES", 6 << 20)
    data.close()
    with pytest.warns(UserWarning, match="inflated again and again"):
        list(bw.Loader(data, 50, shuffle=True, memory="1MB", num_workers=0, prefetch=1, seed=0))


def test_worker_processes_read_an_archive_and_the_program_ends_cleanly(folder, tmp_path):
    code = """
        import sys, batchwell as bw
        kept = [bw.open(sys.argv[1] + "/pets", split="train"), bw.open(sys.argv[1] + "/arrays")]
        print([sum(1 for _ in bw.Loader(data, 2, processes=True, num_workers=1)) + len(data[0]) for data in kept])
    """
    assert run_python(code, packed(folder, tmp_path / "deflated.zip")) == "[5, 11]\n"
