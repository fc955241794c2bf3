"""YOLO's folders give the rows of the COCO file that annotates the same images."""

import shutil

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from tests.support import DATA, assert_same

SPLITS = "train: images/train\nval: images/val\n"
NAMES = "names: [square, disc]\n"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "detection", tmp_path / "shapes")


def assert_as_coco(data, split="train", classes=("square", "disc")):
    actual, expected = data[:], bw.open(DATA / f"detection/annotations/instances_{split}.json")[:]
    assert list(actual) == ["image", "boxes", "labels", "path"]
    assert (data.fields["labels"].classes, data.fields["boxes"].kind) == (classes, "boxes")
    assert_same([actual["image"], actual["labels"]], [expected["image"], expected["labels"]])
    for boxes, wanted in zip(actual["boxes"], expected["boxes"], strict=True):
        np.testing.assert_allclose(boxes, wanted, atol=1e-3, strict=True)


@pytest.mark.parametrize("name", ["data.yaml", "."])
def test_each_split_has_its_images_with_or_without_objects(folder, name):
    data = bw.open(folder / name)
    assert list(data.splits) == ["train", "val"]
    for split in data.splits:
        assert_as_coco(data.split(split), split)
    assert data.split("train")[3]["path"] == "images/train/3.png"


@pytest.mark.parametrize(
    "text",
    [
        f"path: /another/machine\n{SPLITS}test:  # optional\nnames:\n  0: square\n  1: disc\ndownload: rm x\n",
        f"path: ../datasets/shapes\n{SPLITS}test: not/fetched.txt\nnc: 2\n{NAMES}",
        f"train: ../images/train\n{NAMES}",
        f"train: [images\\train]\r{NAMES}",
        f"\ufefftrain: train.txt\n{NAMES}",
    ],
)
def test_the_usual_ways_to_write_the_paths_give_the_same(folder, text):
    (folder / "train.txt").write_text("".join(f"./images/train/{row}.png\n" for row in range(6)) + "\n")
    (folder / "data.yaml").write_text(text)
    assert_as_coco(bw.open(folder / "data.yaml", split="train"))


def test_only_a_test_set_may_lack_labels_and_a_split_at_fault_keeps_no_other_shut(folder):
    (folder / "data.yaml").write_text(f"{SPLITS}test: images/test\n{NAMES}")
    (folder / "labels/val").rename(folder / "labels/testing")
    data = bw.open(folder / "data.yaml")
    assert_as_coco(data.split("train"))
    for split, match in (("val", r"no \.txt file in .*labels/val"), ("test", "images/test does not exist")):
        with pytest.raises(bw.DataError, match=match):
            data.split(split)
    shutil.copytree(folder / "images/val", folder / "images/test")
    with pytest.raises(bw.DataError, match=r"no \.txt file in .*labels/test"):
        bw.open(folder, split="test")
    shutil.rmtree(folder / "labels/testing")
    assert list(bw.open(folder, split="test").fields) == ["image", "path"]


def test_outlines_overhangs_and_repeats_are_read_as_by_ultralytics(folder):
    lines = ["1 0.25 0.5 0.75 0.25 0.5 1", "0 0.875 0.5 0.5 0.5", "1 0.5 0.625 0.5 0.75", "0 .875 .50 .5 .5"]
    (folder / "labels/val/0.txt").unlink()
    (folder / "labels/val/0.TXT").write_text("\n".join(lines))
    row = bw.open(folder, split="val")[0]
    assert (row["boxes"].tolist(), row["labels"].tolist()) == ([[16, 12, 48, 48], [40, 12, 64, 36]], [1, 0])


def test_a_folder_opens_although_the_paths_in_its_yaml_are_of_another_machine(folder):
    (folder / "data.yaml").write_text(f"train: /content/shapes/images/train\n{NAMES}")
    assert_as_coco(bw.open(folder, split="train"))


def test_a_listed_image_that_is_absent_is_named_or_left_out(folder):
    (folder / "train.txt").write_text("".join(f"images/train/{row}.png\n" for row in range(8)))
    (folder / "data.yaml").write_text(f"train: train.txt\n{NAMES}")
    with pytest.raises(bw.DataError, match=r"train\.txt, line 7: .*missing='drop'"):
        bw.open(folder, split="train")
    with pytest.warns(bw.LayoutWarning, match="2 in all"):
        assert_as_coco(bw.open(folder, split="train", missing="drop"))


def test_folders_open_without_a_yaml_in_each_arrangement(folder, tmp_path):
    (folder / "data.yaml").unlink()
    assert_as_coco(bw.open(folder, split="train"), classes=None)
    assert_as_coco(bw.open(folder, split="train", classes=["a", "b"]), classes=("a", "b"))
    for kind in ("images", "labels"):
        for target in (f"by_split/train/{kind}", "flat"):
            shutil.copytree(folder / kind / "train", tmp_path / target, dirs_exist_ok=True)
    for place in ("by_split/train/labels", "flat"):
        (tmp_path / place / "classes.txt").write_text("square\r\ndisc\r\n\r\n")
    assert_as_coco(bw.open(tmp_path / "by_split", split="train"))
    assert_as_coco(bw.open(tmp_path / "by_split/train"))
    assert_as_coco(bw.open(tmp_path / "flat", format="yolo"))
    assert_as_coco(bw.open(shutil.make_archive(tmp_path / "all", "zip", tmp_path, "by_split"), split="train"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_label_files_may_be_saved_and_spaced_in_any_usual_way(folder, encoding):
    for path in folder.glob("labels/*/*.txt"):
        lines = [line.replace(" ", ".0\t", 1) + " " for line in path.read_text().splitlines()]
        path.write_text("\r\n\r\n".join(lines), encoding)
    (folder / "labels/train/3.txt").touch()
    assert_as_coco(bw.open(folder, split="train"))


def test_a_class_is_text_whatever_it_looks_like(folder):
    (folder / "data.yaml").write_text(f"{SPLITS}names: [no, 007]\n")
    assert_as_coco(bw.open(folder, split="train"), classes=("no", "007"))


def test_keypoints_are_in_pixels(folder):
    (folder / "data.yaml").write_text(f"train: images/val\n{NAMES}kpt_shape: [2, 3]\n")
    (folder / "labels/val/0.txt").write_text("1 0.5 0.5 0.5 0.5 0.25 0.5 2 0 0 0\n")
    (folder / "labels/val/1.txt").unlink()
    points = bw.open(folder, split="train")[:]["keypoints"]
    assert_same(points, [np.float32([[[16, 24, 2], [0, 0, 0]]]), np.zeros((0, 2, 3), np.float32)])
    (folder / "labels/val/0.txt").write_text("1 0.5 0.5 0.5 0.5 nan 0.5 2 0 0 0\n")
    with pytest.raises(bw.DataError, match=r"0\.txt, line 1: a keypoint is not finite"):
        bw.open(folder)


def test_flip_idx_describes_the_keypoints(folder):
    (folder / "data.yaml").write_text(f"train: images/val\n{NAMES}kpt_shape: [2, 2]\nflip_idx: [1, 0]\n")
    (folder / "labels/val/0.txt").write_text("1 0.5 0.5 0.5 0.5 0.25 0.5 0.75 0.5\n")
    (folder / "labels/val/1.txt").unlink()
    assert bw.open(folder, split="train").fields["keypoints"].flip_idx == (1, 0)


def test_boxes_are_for_the_upright_image(folder):
    (folder / "images/val/0.png").unlink()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (80, 20)).save(folder / "images/val/0.jpg", exif=exif)
    (folder / "labels/val/0.txt").write_text("0 0.5 0.25 1 0.5\n")
    row = bw.open(folder, split="val")[0]
    assert (row["image"].shape, row["boxes"].tolist()) == ((80, 20, 3), [[0, 0, 20, 40]])


def test_a_replaced_image_is_measured_again_and_a_damaged_one_spoils_only_its_row(folder):
    before = bw.open(folder, split="val")[:]["boxes"]
    Image.new("RGB", (128, 96)).save(folder / "images/val/0.png")
    (folder / "images/val/1.png").write_bytes(b"damaged")
    data = bw.open(folder, split="val", fields=["boxes"])
    assert_same(data[0]["boxes"], 2 * before[0])
    with pytest.raises(bw.DataError, match=r"1\.png, row 1: the image's size cannot be read"):
        data[1]


@pytest.mark.parametrize(
    ("line", "match"),
    [
        ("0 0.5 0.5 0.2", "has 4 values, but needs 5"),
        ("0 0.5 0.5 0.2 0.2 0.9", "has 6 values, but needs 5"),
        ("0 0.5 0.5 0.2 0.2 0.5 0.5 2", "set kpt_shape"),
        ("0 0.1 0.1 nan 0.1 0.5 0.5", "outline is not finite"),
        ("0 0,5 0,5 0,2 0,2", "a point for decimals"),
        ("1.5 0.5 0.5 0.2 0.2", "the class is 1.5"),
        ("2 0.5 0.5 0.2 0.2", "the category 2 is not among"),
        ("0 1.1 0.5 0.4 0.2", "outside its image"),
        ("0 20 20 10 10", "outside its image"),
        ("0 0.5 0.5 -0.2 0.2", "negative width or height"),
        ("0 0.5 inf 0.2 inf", "not finite"),
    ],
)
def test_a_bad_line_names_its_file_and_number(folder, line, match):
    (folder / "labels/train/4.txt").write_text(f"0 0.5 0.5 0.2 0.2\n\n{line}\n")
    with pytest.raises(bw.DataError, match=rf"labels/train/4\.txt, line 3: .*{match}"):
        bw.open(folder, split="train")


def test_labels_without_an_image_are_named_or_left_out(folder):
    (folder / "labels/train/lost.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(bw.DataError, match=r"lost\.txt: .*label files with no image.*missing='drop'"):
        bw.open(folder, split="train")
    with pytest.warns(bw.LayoutWarning, match="1 in all"):
        assert_as_coco(bw.open(folder, split="train", missing="drop"))


@pytest.mark.parametrize(
    ("text", "match"),
    [
        (f"{SPLITS}nc: 3\n{NAMES}", "is 3, but there are 2 names"),
        (f"{SPLITS}names: {{1: a, 2: b}}\n", "each number from 0"),
        (f"{SPLITS}{NAMES}kpt_shape: [2]\n", "kpt_shape must be"),
        (f"{SPLITS}{NAMES}kpt_shape: [2, 3]\nflip_idx: [1, 1]\n", "flip_idx must list"),
        (f"train: elsewhere\n{NAMES}", "none of 'elsewhere' is in .* as root="),
        (f"{SPLITS}names: [a, b\n", "not valid YAML.*line 3"),
        (f"{SPLITS}names: &all [*all]\n", "alias refers to itself"),
    ],
)
def test_a_bad_yaml_is_named(folder, text, match):
    (folder / "data.yaml").write_text(text)
    with pytest.raises(bw.DataError, match=rf"data\.yaml: .*{match}"):
        bw.open(folder / "data.yaml")
