"""What a folder or a glob of images leaves out, and the other ways to read it. Every piece of advice is run."""

import numpy as np
import pytest

import batchwell as bw
from tests.formats.images.samples import make_images, values
from tests.support import refused, warned


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data [v2] {new}"


def whole(data):
    return data.split("all") if data.splits else data


def make_pairs(root, first, second, ids=("1", "2", "10")):
    """Each file of `second` has the value of its partner, plus the number of pairs, which is returned."""
    rows = [(s, c, i) for s in ("train", "val") for c in ("cat", "dog") for i in ids]
    names = [list(dict.fromkeys(one.format(s=s, c=c, i=i) for s, c, i in rows)) for one in (first, second)]
    make_images(root, *names[0], *names[1])
    return len(names[0])


def assert_paired(data, count):
    data = whole(data)
    first, second = (values(data, name) for name in list(data.fields)[:2])
    assert sorted(zip(first, second, strict=True)) == [(row, row + count) for row in range(count)]


@pytest.mark.parametrize("name", ["cat/2.heic", "cat/2.CR2", "cat/IM0002", "cat/2.mp4", "2.dng"])
def test_a_file_that_is_not_read_is_named(root, name):
    data, (same,) = warned(make_images(root, "cat/1.jpg", "dog/1.png", name), f"1 file.*{name}.*left out")
    assert values(data, "path") == values(same, "path") == ["cat/1.jpg", "dog/1.png"]


@pytest.mark.parametrize(("name", "lost"), [("train/emu/1.dcm", "train/emu"), ("test/cat/1.exr", "test")])
def test_a_class_or_split_that_vanishes_is_named(root, name, lost):
    warned(make_images(root, "train/cat/1.jpg", "val/cat/1.jpg", name), f"nothing is read from '{lost}'")


def test_arrays_among_images_are_offered_as_a_pattern(root):
    make_images(root, "cat/1.jpg", "dog/1.jpg")
    np.save(root / "cat/2.npy", [7])
    _, (_, arrays) = warned(root, r"\.npy")
    assert values(arrays, "data") == [[7]]


def test_a_folder_of_unread_images_names_their_type(root):
    with pytest.raises(bw.DataError, match=r"holds no images.*2 files \(\.heic"):
        bw.open(make_images(root, "cat/1.heic", "dog/1.heic"))


def test_images_beside_splits_are_named(root):
    _, (same, loose) = warned(make_images(root, "train/1.png", "val/1.png", "extra.png"), "'extra.png'.*no split")
    assert (values(whole(same), "image"), values(loose, "image")) == ([0, 1], [2])


@pytest.mark.parametrize(
    "names",
    [
        "cat/1.jpg cat/1.txt cat/1.xml cat/Thumbs.db cat/README LICENSE SHA256SUMS mean.npy notes/a.json dog/1.jpg",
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
    ],
)
def test_plain_folders_are_quiet(root, names):
    assert len(whole(bw.open(make_images(root, *names.split())))) == names.count(".jpg") + names.count(".png")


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
        ("DIV2K_{s}_LR/X2/{i}x2.png", "DIV2K_{s}_HR/{i}.png"),
        ("{s}/A/{i}.png", "{s}/B/{i}.png"),
        ("noisy/{s}/{i}.jpg", "clean/{s}/{i}.png"),
        ("{c}/images/{i}.png", "{c}/masks/{i}.png"),
        ("in {{1}}/{i}.png", "GT [2]/{i}.png"),
    ],
)
def test_pairs_are_offered_beside_the_present_reading(root, first, second):
    count = make_pairs(root, first, second)
    data, (pairs, same) = warned(root, "a sample of its own")
    assert_paired(pairs, count)
    assert data.splits == same.splits
    for name in data.splits or [None]:
        one, other = (each.split(name) if name else each for each in (data, same))
        assert (one.fields, values(one, "path")) == (other.fields, values(other, "path"))


def test_folders_with_the_same_unusual_names_pair_unless_they_are_named_as_classes(root):
    count = make_pairs(root, "day/{i}.png", "night/{i}.png", ids=("bridge", "harbour", "tower"))
    assert_paired(warned(root, "'day' and 'night'")[1][0], count)
    assert len(bw.open(root, classes=["day", "night"])) == 6


def test_an_occasional_second_mask_is_dropped(root):
    count = make_pairs(root, "{c}/{c} ({i}).png", "{c}/{c} ({i})_mask.png")
    (root / "cat/cat (1)_mask_1.png").write_bytes(b"")
    _, (pairs, _) = warned(root, "without the files that have no partner")
    assert_paired(pairs, count)
    assert pairs.fields["label"].classes == ("cat", "dog")


@pytest.mark.parametrize("splits", [[""], ["train/", "val/"]])
def test_nested_classes(root, splits):
    make_images(root, *(f"{split}{name}/1.jpg" for split in splits for name in ("a/abbey", "a/alley", "b/bar")))
    data, (inner, same) = warned(root, "inner ones may be the classes")
    assert whole(inner).fields["label"].classes == ("abbey", "alley", "bar")
    assert whole(data).fields["label"].classes == whole(same).fields["label"].classes == ("a", "b")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("images/{i}.png", "masks/{i}_mask.png"),
        ("images/{s}/{i}.jpg", "masks/{s}/{i}.png"),
        ("{s}/images/{i}.jpg", "{s}/masks/{i}.png"),
        ("{s}_images/{i}.jpg", "{s}_masks/{i}.png"),
        ("{i}.jpg", "masks/{i}.png"),
    ],
)
def test_a_refusal_offers_patterns_for_the_real_names(root, first, second):
    count = make_pairs(root, first, second)
    pairs, *_, plain = refused(root, "not two classes|lie beside")
    assert_paired(pairs, count)
    assert len(whole(plain)) == 2 * count


def test_cityscapes_offers_each_kind_of_mask(root):
    count = make_pairs(
        root, "leftImg8bit/{s}/{c}/{c}_{i}_leftImg8bit.png", "gtFine/{s}/{c}/{c}_{i}_gtFine_labelIds.png"
    )
    for path in list(root.rglob("*labelIds.png")):
        make_images(path.parent, *(path.name.replace("labelIds", kind) for kind in ("color", "instanceIds")))
    _, _, labels, _ = refused(root, "not two classes")
    assert labels.splits == ("train", "val")
    assert_paired(labels, count)


def test_voc_has_masks_for_only_some_images(root):
    make_images(root, *(f"JPEGImages/2007_{number}.jpg" for number in range(4)), "Annotations/2007_0.xml")
    make_images(root, "SegmentationClass/2007_1.png", "SegmentationClass/2007_3.png", "SegmentationObject/2007_3.png")
    classes, objects, _ = refused(root, "missing='drop'")
    assert (values(classes, "image"), values(classes, "mask"), values(objects, "image")) == ([1, 3], [0, 1], [3])


def test_splits_beside_other_folders_offer_the_splits(root):
    make_images(root, "train/a/1.png", "train/b/1.png", "val/a/1.png", "figures/plot.png")
    both, train, val, classes = refused(root, "look like splits")
    assert (both.splits, len(train), len(val), len(classes)) == (("train", "val"), 2, 1, 4)


def test_one_image_and_a_glob_of_images(root):
    make_images(root, "10.png", "2.png", "0.json")
    assert values(bw.open(root / "2.png"), "path") == ["2.png"]
    data = bw.open(f"{root}/*")
    assert (list(data.fields), values(data, "image")) == (["image", "path"], [1, 0])
    assert data.with_source().fields["file"].classes == (str(root / "2.png"), str(root / "10.png"))
    assert len(warned(f"{make_images(root, '3.heic')}/*", "3.heic")[1][0]) == 2


def test_a_list_of_images_keeps_its_order_and_gets_its_folders_labels_and_splits(root):
    names = ["train/dog/1.png", "val/cat/1.png", "train/cat/1.png", "train/dog/0.png"]
    make_images(root, *names)
    data = bw.open([root / name for name in names], sort=False)
    assert (values(data.split("train"), "image"), values(data.split("train"), "label")) == ([0, 2, 3], [1, 0, 1])
    assert values(data.split("val"), "path") == ["val/cat/1.png"]
    assert len(whole(bw.open(f"{root}/**"))) == 4


def test_a_glob_of_paired_folders_has_no_labels(root):
    count = make_pairs(root, "images/{i}.png", "masks/{i}.png")
    data, (pairs, same) = warned(f"{root}/*/*.png", "pair by name")
    assert list(data.fields) == list(same.fields) == ["image", "path"]
    assert_paired(pairs, count)
    masks = bw.open(f"{root}/masks/*.png", fields={"mask": "image"})
    assert values(bw.zip(bw.open(root / "images"), masks), "mask") == [3, 4, 5]


def test_a_list_of_folders_still_joins_them(root):
    make_images(root, "a/1.png", "b/1.png")
    assert values(bw.open([root / "a", root / "b"]), "path") == ["1.png", "1.png"]
