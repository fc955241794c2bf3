"""Tests WebDataset tars against the webdataset package."""

import gzip
import io
import json
import pickle
import re
import subprocess
import tarfile

import numpy as np
import pytest
import webdataset
from PIL import Image

import batchwell as bw
from batchwell.formats.webdataset import members as tar_members
from tests.support import DATA, assert_same, refused

SHARDS = DATA / "shards"


def png(value, form="PNG"):
    Image.new("RGB", (3, 2), value).save(file := io.BytesIO(), form)
    return file.getvalue()


def write(path, members, **options):
    with tarfile.open(path, "w", **options) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size, info.type = (0, tarfile.DIRTYPE) if content is None else (len(content), tarfile.REGTYPE)
            archive.addfile(info, io.BytesIO(content or b""))
    return path


def labelled(numbers):
    return {name: content for n in numbers for name, content in ((f"{n}.png", png(n)), (f"{n}.cls", b"%d" % n))}


@pytest.mark.parametrize("source", ["train-*.tar", "train-{000000..000001}.tar"])
def test_the_samples_equal_what_webdataset_gave(source):
    data = pickle.loads(pickle.dumps(bw.open(str(SHARDS / "webdataset" / source), split="train")))
    rows, batch = json.loads((SHARDS / "webdataset.expected.json").read_text())["train"], data[:]
    assert list(batch) == ["cls", "jpg", "json", "npy", "seg.png", "key"]
    assert (batch["key"], batch["json"]) == ([row["__key__"] for row in rows], [row["json"] for row in rows])
    assert_same(batch["cls"], np.array([row["cls"] for row in rows]))
    with np.load(SHARDS / "webdataset.expected.npz") as arrays:
        for field in ("jpg", "npy"):
            assert_same(list(batch[field]), [arrays[f"train/{field}/{row}"] for row in range(len(rows))])
        # webdataset was asked for RGB, and so gave each mask three times.
        assert_same(list(batch["seg.png"]), [arrays[f"train/seg.png/{row}"][..., 0] for row in range(len(rows))])
    assert data.split("train[1shard]")[:]["key"] == batch["key"][3:]


@pytest.mark.filterwarnings("ignore:.*left out")
def test_odd_members_are_grouped_as_webdataset_groups_them():
    path, rows = SHARDS / "webdataset/odd.tar", json.loads((SHARDS / "webdataset.expected.json").read_text())["odd"]
    assert bw.open(path, fields=["key"])[:]["key"] == [row["__key__"] for row in rows]
    for field in ("cls", "txt"):
        batch = bw.open(path, fields=["key", field], missing="drop")[:]
        assert list(zip(*batch.values(), strict=True)) == [(row["__key__"], row[field]) for row in rows if field in row]
    with np.load(SHARDS / "webdataset.expected.npz") as arrays:
        for row, field in enumerate(("jpg", "05.jpg")):
            assert_same(bw.open(path, fields=[field], missing="drop")[0][field], arrays[f"odd/{field}/{row}"])


@pytest.mark.parametrize("processes", [False, True])
def test_shards_get_a_true_shuffle_through_an_index_that_is_built_once(tmp_path, saved_indexes, processes):
    for split, numbers in (("train-000", range(60)), ("train-001", range(60, 90)), ("val-000", range(3))):
        with open(tmp_path / f"{split}.tar", "wb") as file, webdataset.TarWriter(file) as writer:
            for n in numbers:
                writer.write({"__key__": str(n % 50), "png": png(n), "cls": n, "npy": np.arange(n % 4)})
    assert bw.open(tmp_path).splits == ("train", "validation")
    saved = saved_indexes()
    train = bw.open(tmp_path, split="train")
    with bw.Loader(train, 30, shuffle=True, seed=0, memory=1000, processes=processes) as loader:
        batches = list(loader)
    assert (len(saved), saved_indexes()) == (3, saved)
    assert (len(loader), loader.stats()["shuffle"]) == (3, "full")
    assert sorted(np.concatenate([batch["cls"] for batch in batches])) == list(range(90))
    assert np.ptp(batches[0]["cls"]) > 60
    for batch in batches:
        assert [image[0, 0, 0] for image in batch["png"]] == batch["cls"].tolist()
        assert_same(batch["npy"], [np.arange(n % 4) for n in batch["cls"]])


class Loud:
    def __reduce__(self):
        return pytest.fail, ("A member was unpickled.",)


def test_nothing_is_unpickled(tmp_path):
    np.save(objects := io.BytesIO(), np.array([Loud()]))
    members = {f"a.{kind}": pickle.dumps(Loud()) for kind in ("pkl", "pyd", "pth")} | {"a.npy": objects.getvalue()}
    path = write(tmp_path / "a-000.tar", members)
    assert {one.tobytes() for one in bw.open(path, fields=["pkl", "pyd", "pth"])[0].values()} == {members["a.pkl"]}
    with pytest.raises(bw.DataError, match=r"member 'a\.npy'.*only numbers"):
        bw.open(path)


def test_values_in_json_are_fields_and_take_classes(tmp_path):
    notes = [{"label": "cat", "size": {"w": 3}, "p": 1}, {"label": "dog", "size": {"w": 4}, "p": 0.5}]
    path = write(tmp_path / "a-000.tar", {f"{n}.json": json.dumps(one).encode() for n, one in enumerate(notes)})
    data = bw.open(path, fields={"y": "json/label", "w": "json/size/w", "p": "json/p"}, classes=["dog", "cat"])
    assert_same(data[:], {"y": np.array([1, 0]), "w": np.array([3, 4]), "p": np.array([1, 0.5])})
    assert json.loads(bw.open(path, text="json")[0]["json"]) == notes[0]
    with pytest.raises(bw.DataError, match=r"member '0\.json'.*'lable'\. Did you mean 'label'"):
        bw.open(path, fields=["json/lable"])


@pytest.mark.parametrize(("name", "cause"), [("cls", "whole number"), ("json", "not JSON"), ("txt", "not UTF-8")])
def test_a_bad_member_is_named(tmp_path, name, cause):
    data = bw.open(write(tmp_path / "a-000.tar", {f"a.{name}": b"1", f"b.{name}": b"1\xff"}))
    with pytest.raises(bw.DataError, match=f"a-000.tar, row 1, member 'b.{name}': .*{cause}"):
        data[:]


def test_a_sample_that_lacks_a_member(tmp_path):
    members = labelled(range(4))
    del members["2.cls"]
    path = write(tmp_path / "a.tar", members)
    with pytest.warns(bw.LayoutWarning, match="left out 1 of the 4 samples in a.tar"):
        dropped, images = refused(path, "a.tar: the sample '2' has no member for 'cls'; 1 of 4")
    assert (dropped[:]["cls"].tolist(), len(images), list(images.fields)) == ([0, 1, 3], 4, ["png", "key"])


def test_images_with_either_extension_are_one_field_in_every_split(tmp_path):
    for name, forms in (("train.tar", ["png", "bmp", "tiff"]), ("val.tar", ["bmp", "bmp"])):
        samples = [
            {f"{n}.{form}": png(n, form), f"{n}.left.{form}": png(n + 9, form), f"{n}.txt": b"a"}
            for n, form in enumerate(forms)
        ]
        write(tmp_path / name, [member for sample in samples for member in sample.items()])
    batch = bw.open(tmp_path, split="all")[:]
    assert list(batch) == ["image", "left.image", "txt", "key"]
    assert [image[0, 0, 0] for image in [*batch["image"], *batch["left.image"]]] == [0, 1, 2, 0, 1, 9, 10, 11, 9, 10]
    assert bw.open(tmp_path / "val.tar", fields=["image"])[1]["image"][0, 0, 0] == 1


def test_alternatives_and_gzipped_members_give_what_webdataset_gives(tmp_path):
    np.save(array := io.BytesIO(), np.arange(3))
    packed = {"txt": "é".encode(), "json": b'{"n": 4}', "cls": b"7", "npy": array.getvalue(), "bin": b"\0\1"}
    members = {}
    for n, forms in enumerate([["png"], ["png", "ppm"], ["ppm"]]):
        members |= {f"{n}.{form}": png(10 * n + len(form) + place, form) for place, form in enumerate(forms)}
        members |= {
            f"{n}.{field}.gz": gzip.compress(content[:1]) + gzip.compress(content[1:])
            for field, content in packed.items()
        }
    path, names = write(tmp_path / "a.tar", members), ["ppm;jpg;png", *(f"{field}.gz" for field in packed)]
    with open(path, "rb") as file:
        samples = webdataset.tariterators.group_by_keys(
            webdataset.tariterators.tar_file_expander([{"url": "a", "stream": file}])
        )
        expected = list(webdataset.to_tuple(*names)(webdataset.decode("rgb8")(samples)))
    for ours, theirs in zip(bw.open(path, fields=names), expected, strict=True):
        np.testing.assert_equal([*list(ours.values())[:-1], ours["bin.gz"].tobytes()], theirs)
    assert bw.open(path, fields=["json.gz/n"])[:]["json.gz/n"].tolist() == [4] * 3
    assert bw.open(path, fields=["txt.gz"], decode=False)[0]["txt.gz"].tobytes() == members["0.txt.gz"]
    with pytest.warns(bw.LayoutWarning, match="left out 2"):
        *_, first_image = refused(path, "has no member for 'ppm'")
    assert [image[0, 0, 0] for image in first_image[:]["image"]] == [3, 13, 23]
    with pytest.raises(bw.DataError, match="not of one kind"):
        bw.open(path, fields=["png;txt.gz"])


def test_a_gzipped_member_is_verified_and_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_members, "_MOST_GUNZIPPED_BYTES", 1000)
    sound = gzip.compress(b"sound")
    members = {"0.txt.gz": sound, "1.txt.gz": sound[:-5] + b"x" + sound[-4:], "2.txt.gz": gzip.compress(bytes(1001))}
    data = bw.open(write(tmp_path / "corpus.tar", members))
    assert data[0] == {"txt.gz": "sound", "key": "0"}
    for row, cause in ((1, "CRC check failed"), (2, "over 1,000 bytes")):
        with pytest.raises(bw.DataError, match=f"row {row}, member .*{cause}"):
            data[row]


@pytest.mark.parametrize("names", [["train1.txt", "test1.txt"], ["part-0.json", "part-1.json"], ["a.txt", "b.txt"]])
def test_lone_members_are_samples_only_if_numbered_as_such(tmp_path, names):
    (samples,) = refused(write(tmp_path / "a.tar", dict.fromkeys(names, b"1")), "one sample or hold many")
    assert len(samples) == 2


def test_a_table_beside_unlabelled_samples_is_not_skipped(tmp_path):
    members = {"README.md": b"hello", "1.txt": b"good", "2.txt": b"bad", "3.txt": b"fair"}
    assert len(bw.open(write(tmp_path / "a.tar", members))) == 3
    with pytest.raises(bw.DataError, match="has no member"):
        bw.open(write(tmp_path / "b.tar", {**members, "labels.csv": b"1,0"}))


def test_notes_are_skipped_and_links_are_not(tmp_path):
    path = write(tmp_path / "a.tar", {"README.md": b"hello", **labelled(range(3)), "stats.json": b"{}"})

    def link(key, kind):
        with tarfile.open(path, "a") as archive:
            for field in ("png", "cls"):
                info = tarfile.TarInfo(f"{key}.{field}")
                info.type, info.linkname = kind, f"1.{field}"
                archive.addfile(info)

    link("hard", tarfile.LNKTYPE)
    assert (list(bw.open(path).fields), bw.open(path)[:]["cls"].tolist()) == (["png", "cls", "key"], [0, 1, 2, 1])
    link("soft", tarfile.SYMTYPE)
    with pytest.raises(bw.DataError, match="the sample 'soft' has no member"):
        bw.open(path)


def test_members_that_lie_apart_are_put_in_order_by_the_advice(tmp_path):
    path = write(tmp_path / "a b.tar", sorted(labelled(range(3)).items(), key=lambda item: item[0][-1]))
    for options in ({}, {"missing": "drop"}):
        with pytest.raises(bw.DataError, match="the members of the sample '0' lie apart") as caught:
            bw.open(path, **options)
    subprocess.run(re.search("`(.*?)`", str(caught.value))[1], shell=True, cwd=tmp_path, check=True)
    assert bw.open(tmp_path / "sorted.tar")[:]["cls"].tolist() == [0, 1, 2]
    assert len(bw.open(path, format="folder")) == 3


def test_a_repeated_member_is_refused(tmp_path):
    with pytest.raises(bw.DataError, match="the sample 'a' has two members for 'cls'"):
        bw.open(write(tmp_path / "a.tar", [("a.cls", b"1"), ("a.CLS", b"2")]))


@pytest.mark.parametrize("kept", [700, 1024, 2048, 2100, 3072 + 5])
def test_a_truncated_tar_is_refused_wherever_it_ends(tmp_path, kept):
    path = write(tmp_path / "a-000.tar", labelled(range(3)), format=tarfile.GNU_FORMAT)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(bw.DataError, match=r"a-000\.tar: the tar is truncated or damaged"):
        bw.open(path)


def test_a_damaged_header_does_not_pass_for_the_end_and_joined_tars_are_read_whole(tmp_path):
    first, second = (write(tmp_path / "a.tar", labelled(own)).read_bytes() for own in ([0, 1], [2]))
    (tmp_path / "a.tar").write_bytes(first + second)
    assert bw.open(tmp_path / "a.tar")[:]["cls"].tolist() == [0, 1, 2]
    (tmp_path / "a.tar").write_bytes(first[:2048] + b"x" + first[2049:])
    with pytest.raises(bw.DataError, match="damaged at byte 2,048, after 2 members"):
        bw.open(tmp_path / "a.tar")


def test_a_compressed_or_absent_shard_among_others_is_named(tmp_path):
    write(tmp_path / "a-000.tar", labelled([0]))
    with pytest.raises(bw.DataError, match=r"a-001\.tar: no such file"):
        bw.open(str(tmp_path / "a-{000..001}.tar"))
    with tarfile.open(tmp_path / "a-001.tar", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("1.cls"))
    with pytest.raises(bw.DataError, match=r"a-001\.tar: this is a tar archive compressed with gzip"):
        bw.open(tmp_path)


@pytest.mark.parametrize("listed", [{}, {"cat": None, "dog": None}])
def test_class_folders_with_notes_may_be_either(tmp_path, listed):
    members = {**listed, "cat/1.png": png(1), "cat/1.txt": b"a", "dog/2.png": png(2), "dog/2.txt": b"b"}
    samples, folders = refused(write(tmp_path / "pets.tar", members), "'cat', 'dog' may be classes")
    assert (list(samples.fields), folders.fields["label"].classes) == (["png", "txt", "key"], ("cat", "dog"))


@pytest.mark.parametrize("names", [["pos/1.txt", "neg/2.txt"], ["train/1.cls", "test/2.cls"]])
def test_the_folders_of_other_members_are_not_lost_in_silence(tmp_path, names):
    (samples,) = refused(write(tmp_path / "a.tar", dict.fromkeys(names, b"1")), "may be classes or splits")
    assert len(samples) == 2


def test_numbered_images_are_no_samples(tmp_path):
    path = write(tmp_path / "a.tar", {f"{kind}.{n}.png": png(n) for kind in ("cat", "dog") for n in range(3)})
    assert (len(bw.open(path)), list(bw.open(path).fields)) == (6, ["image", "path"])
