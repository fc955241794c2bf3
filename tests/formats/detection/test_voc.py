"""Pascal VOC gives what torchvision's VOCDetection reads from it."""

import shutil

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from tests.support import DATA, assert_same, refused

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def element(name, box, extra="", tag="object"):
    corners = "".join(f"<{corner}>{value}</{corner}>" for corner, value in zip(CORNERS, box, strict=False))
    return f"<{tag}>{extra}<name>{name}</name><bndbox>{corners}</bndbox></{tag}>"


def annotation(*objects, size=(40, 30)):
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{''.join(objects)}</annotation>"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "detection/voc", tmp_path / "voc")


@pytest.fixture
def year(tmp_path):
    """The folder VOCdevkit/VOC2012, with a list for each class and split, as well as for each split."""
    year = tmp_path / "VOCdevkit/VOC2012"
    for name in ("Annotations", "JPEGImages", "ImageSets/Main", "SegmentationClass"):
        (year / name).mkdir(parents=True)
    hand = element("hand", (3, 4, 5, 6), tag="part")
    objects = {
        "2008_1": [element("train", (1, 1, 40, 30), "<difficult>1</difficult>")],
        "2008_2": [
            element("person", (2, 3, 20, 25), f"<difficult>0</difficult>{hand}"),
            element("cat", (5, 6, 7.5, 8)),
        ],
        "2008_3": [element("train", (9, 9, 12, 12))],
        "2011_4": [element("person", (1, 2, 3, 4))],
    }
    for shade, (name, elements) in enumerate(objects.items()):
        Image.new("RGB", (40, 30), (60 * shade, 0, 0)).save(year / f"JPEGImages/{name}.jpg")
        (year / f"Annotations/{name}.xml").write_text(annotation(*elements))
    for split, numbers in {"train": "21", "val": "3", "trainval": "123"}.items():
        (year / f"ImageSets/Main/{split}.txt").write_text("".join(f"2008_{number}\n" for number in numbers))
        for name in ("cat", "train"):
            (year / f"ImageSets/Main/{name}_{split}.txt").write_text("".join(f"2008_{n} -1\n" for n in numbers))
    return year


@pytest.mark.parametrize("split", ["train", "val", "trainval"])
def test_rows_equal_those_of_torchvision(year, tmp_path, split):
    reference = pytest.importorskip("torchvision.datasets").VOCDetection(tmp_path, image_set=split)
    for path in (year, year.parent, tmp_path):
        data = bw.open(path, split=split)
        assert (set(data.splits), len(data)) == ({"train", "val", "trainval"}, len(reference))
        assert data.fields["labels"].classes == ("cat", "person", "train")
        for row, (image, target) in zip(map(data.__getitem__, range(len(data))), reference, strict=True):
            objects = target["annotation"]["object"]
            assert_same(row["image"], np.asarray(image))
            assert row["boxes"].tolist() == [[float(entry["bndbox"][key]) for key in CORNERS] for entry in objects]
            assert [data.fields["labels"].classes[label] for label in row["labels"]] == [o["name"] for o in objects]
            assert row["difficult"].tolist() == [entry.get("difficult") == "1" for entry in objects]


def test_several_years_are_offered(year):
    shutil.copytree(year, year.with_name("VOC2007"))
    assert [len(data.split("train")) for data in refused(year.parent, "several years")] == [2, 2]


def test_a_size_of_zero_is_taken_from_the_image_and_a_pixel_too_far_is_cut(folder):
    (folder / "Annotations/0.xml").unlink()
    (folder / "Annotations/0.XML").write_text(annotation(element("disc", (0, 1, 65, 49)), size=(0, 0)), "utf-16")
    assert bw.open(folder, split="val")[0]["boxes"].tolist() == [[0, 1, 64, 48]]


@pytest.mark.parametrize("name", ["JPEGImages/2.png", "Annotations/2.xml"])
def test_a_listed_image_needs_both_its_files(folder, name):
    (folder / name).unlink()
    with pytest.raises(bw.DataError, match=r"train\.txt, line 2: .*missing='drop'"):
        bw.open(folder, split="train")
    with pytest.warns(bw.LayoutWarning, match="1 in all"):
        assert bw.open(folder, split="train", missing="drop")[:]["path"] == ["JPEGImages/1.png", "JPEGImages/3.png"]


@pytest.mark.parametrize(
    ("text", "match"),
    [
        (annotation(element("a", (1, 1, 5, 5)), element("a", (1, 1, 50, 5))), "object 2: .*outside its image"),
        (annotation(element("a", (1, 1, "nan", 5))), "object 1: .*not finite"),
        (annotation(element("a", (1, 1, 5))), "object 1: it needs a <bndbox>"),
        (annotation(element(" ", (1, 1, 5, 5))), "object 1: there is no <name>"),
        (annotation()[:-4], "cannot be parsed.*line 1"),
        ("<svg/>", "not VOC's <annotation>"),
        (f'<!DOCTYPE a [<!ENTITY b "c">]>{annotation()}', "declares entities"),
    ],
)
def test_a_bad_file_is_named(folder, text, match):
    (folder / "Annotations/2.xml").write_text(text)
    with pytest.raises(bw.DataError, match=rf"2\.xml.*{match}"):
        bw.open(folder, split="train")
