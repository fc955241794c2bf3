"""What belongs to the samples is read or refused. The rest is skipped in silence."""

import shutil

import h5py
import numpy as np
import pytest

import batchwell as bw
from tests.formats.hdf5.layout_support import ramp, write
from tests.formats.images.samples import make_images, values
from tests.support import DATA, assert_same, refused

SPLITS = {"train/x": ramp(9, 4), "train/y": ramp(9), "test/x": ramp(5, 4), "test/y": ramp(5)}


def records(count):
    return {f"demo_{number}/x": ramp(2 + number % 3, start=number) for number in range(count)}


def whole(data):
    return data.split("all") if data.splits else data


@pytest.mark.parametrize("rows", [SPLITS, {"x": ramp(9, 4), "y": ramp(9)}, records(12)])
def test_what_describes_the_samples_is_skipped(saved, rows, batchwell):
    path = saved(rows | {"stats/mean": ramp(4), "class_names": ramp(3), "version": 2})
    assert_same(whole(bw.open(path))[:], whole(bw.open(saved(rows, "clean")))[:])
    assert {"/stats/mean", "/class_names"} <= set(batchwell("info", path, "--json").json["skipped"])


def test_a_row_for_each_sample_beside_the_splits_is_refused(saved):
    splits, _ = refused(saved(SPLITS | {"weights": ramp(14)}), "'/weights' lie beside the splits")
    assert (splits.splits, list(splits.fields)) == (("train", "test"), ["x", "y"])


@pytest.mark.parametrize("count", [12, 300])
def test_labels_beside_records_are_read_or_refused_from_the_cache_too(tmp_path, count):
    arrays = records(count) | {"labels": ramp(count)}
    in_order = write(tmp_path / "a.h5", arrays)
    with_gap = write(tmp_path / "b.h5", {name.replace("demo_0/", "demo_999/"): x for name, x in arrays.items()})
    for _ in range(2):
        assert bw.open(in_order)[:]["labels"].tolist() == list(range(count))
        assert list(refused(with_gap, "'/labels' may belong")[0].fields) == ["x"]


def test_an_array_that_few_records_hold_is_refused(saved):
    path = saved(records(20) | {"demo_2/depth": ramp(3)})
    with pytest.raises(bw.DataError, match=r"(?s)'depth'.*fields="):
        bw.open(path)
    data = bw.open(path, fields=["x"])
    assert (list(data.fields), len(data)) == (["x"], 20)


@pytest.mark.parametrize("link", [h5py.SoftLink("/gone"), h5py.ExternalLink("gone.h5", "/y")])
@pytest.mark.parametrize("arrays", [{"x": ramp(3)}, SPLITS, records(12)])
def test_a_link_that_leads_nowhere_is_refused(tmp_path, arrays, link):
    (data,) = refused(write(tmp_path / "a.h5", arrays | {"more/y": link}), r"/more/y \(a broken link\)")
    assert "x" in data.fields


def test_members_and_cell_arrays_of_references_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["t"] = np.array([(row, file.ref) for row in range(3)], [("n", "i4"), ("to", h5py.ref_dtype)])
        file.create_dataset("scans", (1, 3), h5py.ref_dtype).attrs["MATLAB_class"] = "cell"
    (data,) = refused(tmp_path / "a.h5", "'/scans', '/t/to' may belong")
    assert_same(data[:], {"n": ramp(3)})


def test_fuels_table_says_which_arrays_are_fields(tmp_path, batchwell):
    path = shutil.copy(DATA / "fuel" / "refs.hdf5", tmp_path)
    with h5py.File(path, "a") as file:
        file["weights"] = ramp(6)
    assert batchwell("info", path, "--json").json["skipped"] == ["/weights"]


@pytest.mark.parametrize("name", ["cat/2.heic", "cat/2.CR2", "cat/IM0002", "cat/2.mp4", "2.dng", "emu/1.dcm"])
def test_a_picture_that_cannot_be_read_is_refused(root, name):
    make_images(root, "cat/1.jpg", "dog/1.png")
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_bytes(bytes(64))
    (data,) = refused(root, f"{name}' may be samples")
    assert values(data, "path") == ["cat/1.jpg", "dog/1.png"]


def test_images_beside_splits_are_refused(root):
    (data,) = refused(make_images(root, "train/1.png", "val/1.png", "extra.png"), r"'extra.png'.*no split")
    assert len(whole(data)) >= 2


@pytest.mark.parametrize("partner", ["{}.txt", "{}.json", "{}.npy"])
def test_a_file_for_each_image_is_refused(root, partner):
    make_images(root, "cat/a.png", "dog/b.png")
    for stem in ("cat/a", "dog/b"):
        (root / partner.format(stem)).write_text("a caption")
    with pytest.raises(bw.DataError, match="named as the images are"):
        bw.open(root)
    assert values(bw.open(root, format="folder"), "label") == [0, 1]


def test_a_table_beside_unlabelled_images_is_offered(root):
    (make_images(root, "a.png", "b.png", "c.png") / "answers.csv").write_text("file,label\nb.png,7\na.png,8\nc.png,9\n")
    labelled, plain = refused(root, "may hold the labels")
    assert (values(labelled, "image"), values(labelled, "label"), len(plain)) == ([1, 0, 2], [7, 8, 9], 3)


@pytest.mark.parametrize(
    "names",
    [
        "cat/1.jpg cat/2.jpg cat/Thumbs.db cat/README README.md stats.csv LICENSE mean.npy notes/a.json dog/1.jpg",
        *(
            " ".join(f"{folder}/{name.format(number)}" for folder in folders.split() for number in range(12))
            for folders in ("cat dog", "a b", "0 1", "mask no_mask", "low medium high", "train/a train/b val/a val/b")
            for name in ("{}.png", "img_{:03}.jpg")
        ),
        "cat.1.jpg cat.2.jpg dog.1.jpg dog.2.jpg",
        "1_left.jpg 1_right.jpg 2_left.jpg 2_right.jpg",
        "cat/cat_1.jpg cat/cat_2.png dog/dog_1.jpg dog/dog_2.png",
        "n01/images/1.jpg n02/images/1.jpg",
        "1_mask.png 2_mask.png",
        "cat.jpg cat_grey.jpg bike.jpg",
    ],
)
def test_plain_folders_need_no_argument(root, names):
    assert len(whole(bw.open(make_images(root, *names.split())))) == names.count(".jpg") + names.count(".png")


def make_pairs(root, first, second, ids=("1", "2", "10")):
    """Each file of `second` has the value of its partner, plus the number of pairs, which is returned."""
    rows = [(s, c, i) for s in ("train", "val") for c in ("cat", "dog") for i in ids]
    names = [list(dict.fromkeys(form.format(s=s, c=c, i=i) for s, c, i in rows)) for form in (first, second)]
    make_images(root, *names[0], *names[1])
    return len(names[0])


def assert_paired(data, count):
    first, second = (values(whole(data), name) for name in list(data.fields)[:2])
    assert sorted(zip(first, second, strict=True)) == [(row, row + count) for row in range(count)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("{c}/{i}.png", "{c}/{i}_mask.png"),
        ("{s}/{i}_sat.jpg", "{s}/{i}_mask.png"),
        ("{i}.png", "mask_{i}.png"),
        ("image{i}.png", "label{i}.png"),
        ("{i}.jpg", "{i}.png"),
        ("{c}/x{i}.png", "{c}/x{i}-lesion.png"),
        ("case{i}/image.png", "case{i}/mask.png"),
        ("input/scene_{i}.png", "target/scene_{i}.png"),
        ("LR/{i}x2.png", "HR/{i}.png"),
        ("{s}/A/{i}.png", "{s}/B/{i}.png"),
        ("noisy/{s}/{i}.jpg", "clean/{s}/{i}.png"),
        ("{c}/images/{i}.png", "{c}/masks/{i}.png"),
        ("in {{1}}/{i}.png", "GT [2]/{i}.png"),
        ("images/{i}.png", "masks/{i}_mask.png"),
        ("images/{s}/{i}.jpg", "masks/{s}/{i}.png"),
        ("{s}/images/{i}.jpg", "{s}/masks/{i}.png"),
        ("{s}_images/{i}.jpg", "{s}_masks/{i}.png"),
        ("{i}.jpg", "masks/{i}.png"),
        ("Input/x{i}.jpg", "GroundTruth/x{i}_segmentation.png"),
        ("{i}L.jpg", "{i}L_1stHO.png"),
        ("volume{i}.png", "labels{i}.png"),
        ("images/{c}/{i}.jpg", "masks/{c}/{i}.png"),
    ],
)
def test_halves_of_pairs_are_refused_with_the_patterns_that_pair_them(root, first, second):
    count = make_pairs(root, first, second)
    pairs, plain = refused(root)
    assert_paired(pairs, count)
    assert len(whole(plain)) == 2 * count


def test_folders_with_the_same_unusual_names_pair_unless_they_are_named_as_classes(root):
    count = make_pairs(root, "day/{i}.png", "night/{i}.png", ids=("bridge", "harbour", "tower"))
    assert_paired(refused(root, "'day' and 'night'")[0], count)
    assert len(bw.open(root, classes=["day", "night"])) == 6


@pytest.mark.parametrize("splits", [[""], ["train/", "val/"]])
@pytest.mark.parametrize("alley", ["a/alley", "b/alley"])
def test_nested_class_folders_are_refused(root, splits, alley):
    make_images(root, *(f"{split}{name}/1.jpg" for split in splits for name in ("a/abbey", alley, "b/bar")))
    inner, outer = refused(root, "either could be the classes")
    assert (inner.fields["label"].classes, outer.fields["label"].classes) == (("abbey", "alley", "bar"), ("a", "b"))


def test_a_glob_or_a_list_is_the_users_choice(root):
    make_images(root, "10.png", "2.png", "0.json", "masks/2.png", "masks/10.png")
    assert values(bw.open(root / "2.png"), "path") == ["2.png"]
    data = bw.open(f"{root}/*.png")
    assert (list(data.fields), values(data, "image")) == (["image", "path"], [1, 0])
    assert values(bw.zip(data, bw.open(f"{root}/masks/*.png", fields={"mask": "image"})), "mask") == [3, 4]


def test_a_stray_file_among_many_images_is_skipped_unless_it_is_a_picture(root):
    make_images(root, *(f"{label}/{number}.png" for label in "ab" for number in range(60)))
    (root / "a/RENAME2").write_text("#!/usr/bin/perl")
    (root / "a/0.png:Zone.Identifier").write_text("[ZoneTransfer]")
    assert len(bw.open(root)) == 120
    (root / "a/0.png").rename(root / "a/0")
    assert len(refused(root, "'a/0' may be samples")[0]) == 119


def test_an_unlabelled_split_beside_its_labels_fails_when_it_is_chosen(root):
    (make_images(root, "train/a/0.png", "train/b/0.png", "val/images/0.png") / "val/answers.txt").write_text("0.png a")
    assert len(bw.open(root, split="train")) == 2
    with pytest.raises(bw.DataError, match=r"'val/answers.txt' may hold the labels"):
        bw.open(root, split="val")


def test_what_may_label_a_folder_of_arrays_is_refused(saved, tmp_path):
    for name in ("moves/walk/part0", "moves/run/part0", "scans/images"):
        saved({"x": ramp(4, 2)}, name)
    (tmp_path / "scans/labels.csv").write_text("label\n0\n1\n0\n1\n")
    assert [len(refused(tmp_path / name, "may be the labels")[0]) for name in ("moves", "scans")] == [8, 4]
