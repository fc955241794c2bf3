"""The same annotations open from the folders and zips of every tool, with no argument."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell.ext import Location
from batchwell.formats.detection import coco, folders, voc, yolo
from tests.formats.detection.test_voc import annotation, element
from tests.support import refused

CLASSES = ("ant", "bee", "wasp")
# Each image, of 40 by 30 pixels, has a label and a box for each object. The second split lacks the first class.
SPLITS = {
    "train": {"a": [(0, [4, 3, 20, 15]), (2, [0, 0, 40, 30])], "b": [], "c.rf.1": [(1, [10, 6, 30, 9])]},
    "valid": {"d": [(2, [8, 12, 16, 24]), (1, [2, 3, 4, 6])]},
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def images(folder, split):
    folder.mkdir(parents=True, exist_ok=True)
    for name in SPLITS[split]:
        Image.new("RGB", (40, 30)).save(folder / f"{name}.jpg")


def coco_file(path, split, categories=(), **changes):
    entries = [(image, *entry) for image, objects in enumerate(SPLITS[split].values()) for entry in objects]
    used = sorted({label for _, label, _ in entries})
    document = {
        "categories": [*categories, *({"id": n + 1, "name": CLASSES[n], "supercategory": "bee"} for n in used)],
        "images": [
            {"id": n, "file_name": f"{name}.jpg", "width": 40, "height": 30} for n, name in enumerate(SPLITS[split])
        ],
        "annotations": [
            {"image_id": image, "category_id": label + 1, "bbox": [x, y, right - x, bottom - y]}
            for image, label, (x, y, right, bottom) in entries
        ],
    }
    write(path, json.dumps(document | changes))


def yolo_files(folder, split):
    for name, objects in SPLITS[split].items():
        lines = [f"{n} {(x + r) / 80} {(y + b) / 60} {(r - x) / 40} {(b - y) / 30}" for n, (x, y, r, b) in objects]
        write(folder / f"{name}.txt", "\n".join(lines))


def voc_files(folder, split):
    for name, objects in SPLITS[split].items():
        write(folder / f"{name}.xml", annotation(*(element(CLASSES[label], box) for label, box in objects)))


def roboflow_coco(top, split):
    images(top / split, split)
    coco_file(top / split / "_annotations.coco.json", split, [{"id": 0, "name": "bee", "supercategory": "none"}])
    return split


def roboflow_yolo(top, split):
    images(top / split / "images", split)
    yolo_files(top / split / "labels", split)
    paths = "train: ../train/images\nvalid: ../valid/images\n"
    write(top / "data.yaml", f"{paths}nc: 3\nnames: {list(CLASSES)}\nroboflow:\n  version: 1\n")
    return split


def roboflow_darknet(top, split):
    images(top / split, split)
    yolo_files(top / split, split)
    write(top / split / "_darknet.labels", "\n".join(CLASSES))
    return split


def roboflow_voc(top, split):
    images(top / split, split)
    voc_files(top / split, split)
    return split


def cvat_coco(top, split):
    images(top / "images" / split, split)
    coco_file(top / f"annotations/instances_{split}.json", split)
    return f"images/{split}"


def cvat_darknet(top, split):
    images(top / f"obj_{split}_data", split)
    yolo_files(top / f"obj_{split}_data", split)
    write(top / f"{split}.txt", "".join(f"data/obj_{split}_data/{name}.jpg\n" for name in SPLITS[split]))
    write(top / "obj.names", "\n".join(CLASSES))
    write(top / "obj.data", "classes = 3\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n")
    return f"obj_{split}_data"


def cvat_ultralytics(top, split):
    images(top / "images" / split, split)
    yolo_files(top / "labels" / split, split)
    write(top / f"{split}.txt", "".join(f"data/images/{split}/{name}.jpg\n" for name in SPLITS[split]))
    write(top / "data.yaml", f"names: {dict(enumerate(CLASSES))}\npath: .\ntrain: train.txt\nvalid: valid.txt\n")
    return f"images/{split}"


def cvat_voc(top, split):
    images(top / "JPEGImages", split)
    voc_files(top / "Annotations", split)
    write(top / f"ImageSets/Main/{split}.txt", "\n".join(SPLITS[split]))
    names = "".join(f"{name}:0,0,0::\n" for name in ("background", *CLASSES))
    write(top / "labelmap.txt", f"# label:color_rgb:parts:actions\n{names}")


def assert_split(data, split):
    batch = data[:]
    assert [path.rpartition("/")[2] for path in batch["path"]] == [f"{name}.jpg" for name in SPLITS[split]]
    assert data.fields["labels"].classes == CLASSES
    for boxes, labels, objects in zip(batch["boxes"], batch["labels"], SPLITS[split].values(), strict=True):
        assert labels.tolist() == [label for label, _ in objects]
        np.testing.assert_allclose(boxes, np.reshape([box for _, box in objects], (-1, 4)), atol=1e-4)


@pytest.mark.parametrize(
    "export",
    [roboflow_coco, roboflow_yolo, roboflow_darknet, roboflow_voc, cvat_coco, cvat_darknet, cvat_ultralytics, cvat_voc],
)
def test_an_export_opens_by_its_folder_its_zip_or_the_folder_of_a_split(tmp_path, export):
    top = tmp_path / "export"
    own_folders = {split: export(top, split) for split in SPLITS}
    write(top / "README.roboflow.txt", "Insects - v1\n")
    flat = shutil.make_archive(tmp_path / "flat", "zip", top)
    wrapped = shutil.make_archive(tmp_path / "wrapped", "zip", tmp_path, "export")
    for split, own_folder in own_folders.items():
        for source in (top, flat, wrapped):
            assert_split(bw.open(source, split=split), split)
        if own_folder:
            assert_split(bw.open(top / own_folder), split)


@pytest.mark.parametrize("folder", ["images", "images/default"])
def test_a_cvat_task_has_no_splits(tmp_path, folder):
    images(tmp_path / folder, "train")
    coco_file(tmp_path / "annotations/instances_default.json", "train")
    data = bw.open(tmp_path)
    assert not data.splits
    assert_split(data, "train")


def test_the_official_coco_folder_gives_boxes_and_captions_or_keypoints(tmp_path):
    for split, name in (("train", "train2017"), ("valid", "val2017")):
        images(tmp_path / name, split)
        coco_file(tmp_path / f"annotations/instances_{name}.json", split)
        coco_file(tmp_path / f"annotations/captions_{name}.json", split, annotations=[{"image_id": 0, "caption": name}])
        person = {"image_id": 0, "category_id": 2, "bbox": [1, 1, 5, 5], "keypoints": [2, 3, 2]}
        coco_file(tmp_path / f"annotations/person_keypoints_{name}.json", split, annotations=[person])
    images(tmp_path / "test2017", "valid")
    data = bw.open(tmp_path)
    assert_split(data.split("val2017"), "valid")
    assert data.split("train2017")[:]["captions"] == [["train2017"], [], []]
    assert list(data.split("test2017").fields) == ["image", "path"]
    assert bw.open(tmp_path, split="val2017", fields=["keypoints"])[0]["keypoints"].tolist() == [[[2, 3, 2]]]
    shutil.rmtree(tmp_path / "train2017")
    assert len(bw.open(tmp_path, split="val2017")) == 1
    assert_split(bw.open(tmp_path / "annotations/instances_val2017.json", root=tmp_path / "val2017"), "valid")


@pytest.mark.parametrize("export", [roboflow_coco, roboflow_darknet, roboflow_voc])
def test_a_split_is_never_silently_without_its_boxes(tmp_path, export):
    export(tmp_path, "train")
    images(tmp_path / "valid", "valid")
    with pytest.raises(bw.DataError, match=r"split 'valid': .*no (COCO|\.txt|\.xml) file"):
        bw.open(tmp_path, split="valid")


@pytest.mark.parametrize("names", [("first", "second"), ("all", "train")])
def test_coco_files_that_are_not_splits_are_offered(tmp_path, names):
    images(tmp_path, "train")
    for name in names:
        coco_file(tmp_path / f"{name}.json", "train")
    for data in refused(tmp_path, "several COCO files"):
        assert_split(data, "train")


@pytest.mark.parametrize("folder", ["pets/{}", "pets/train/{}", "pets/images/{}", "pets", "pets/train"])
@pytest.mark.parametrize(
    ("suffix", "note"),
    [
        (".txt", "2021 3 14 9 26"),
        (".txt", "Car 0.00 0 1.55 614.24 181.78"),
        (".txt", ""),
        (".xml", "<annotation>asleep</annotation>"),
        (".json", '{"info": {"images": 1}}'),
    ],
)
def test_notes_beside_images_are_not_detection_data(tmp_path, folder, suffix, note):
    for name in ("cat", "dog"):
        images(tmp_path / folder.format(name), "train")
        for stem in SPLITS["train"]:
            write(tmp_path / folder.format(name) / f"{stem}{suffix}", note)
    write(tmp_path / "pets/README.txt", "0 0.5 0.5 0.5 0.5 is how YOLO would put it")
    if "{}" in folder:
        write(tmp_path / "pets/data.yaml", "train: train\nnames: [cat, dog]\n")
    write(tmp_path / "pets/labels.csv", "file,label\n")
    # This is how a plain folder of images refuses the files beside them.
    with pytest.raises(bw.DataError, match="named as the images are"):
        bw.open(tmp_path / "pets")


def test_a_folder_of_label_files_that_are_all_empty_is_detection_data(tmp_path):
    images(tmp_path / "images", "train")
    write(tmp_path / "labels/b.txt", "")
    assert [boxes.shape for boxes in bw.open(tmp_path)[:]["boxes"]] == [(0, 4)] * 3


def test_roboflows_paths_do_not_lead_to_other_data_beside_the_export(tmp_path):
    images(tmp_path / "train/images", "valid")
    roboflow_yolo(tmp_path / "export", "train")
    assert_split(bw.open(tmp_path / "export/data.yaml", split="train"), "train")


def test_class_folders_are_not_listed(tmp_path, monkeypatch):
    for name in ("train/cat", "train/dog", "val/cat"):
        images(tmp_path / name, "train")
    listed, list_folder = set(), folders.list_folder
    monkeypatch.setattr(folders, "list_folder", lambda path: listed.add(path) or list_folder(path))
    assert not any(module.recognises(Location(tmp_path)) for module in (coco, yolo, voc))
    assert listed == {str(tmp_path / name) for name in ("", "train", "val")}


@pytest.mark.parametrize("label_files", [yolo_files, voc_files])
@pytest.mark.parametrize(
    ("place", "line"),
    [
        ("ImageSets/Main/{}.txt", "{}"),
        ("ImageSets/{}.txt", "{}"),
        ("{}.txt", "./images/{}.jpg"),
        ("{}.txt", "C:\\another machine\\insects\\images\\{}.jpg"),
        ("{}_list.txt", "images/{0}.jpg labels/{0}.xml"),
    ],
)
def test_lists_are_the_splits_in_either_format(tmp_path, label_files, place, line):
    for split, names in SPLITS.items():
        images(tmp_path / "images", split)
        label_files(tmp_path / "labels", split)
        write(tmp_path / place.format(split), "\n".join(map(line.format, names)))
    write(tmp_path / "classes.txt", "\n".join(CLASSES))
    write(tmp_path / "train_log.txt", "epoch 1\n")
    for source in (tmp_path, tmp_path / "images"):
        data = bw.open(source)
        for split, name in zip(SPLITS, data.splits, strict=True):
            assert_split(data.split(name), split)


def test_a_list_never_takes_an_image_of_the_same_name_from_another_split(tmp_path):
    for split in ("train", "val"):
        images(tmp_path / "images" / split, "train")
        yolo_files(tmp_path / "labels" / split, "train")
        write(tmp_path / f"ImageSets/{split}.txt", "a\n")
    write(tmp_path / "ImageSets/test.txt", "images/test/a.jpg\n")
    assert bw.open(tmp_path, split="val")[:]["path"] == ["images/val/a.jpg"]
    with pytest.raises(bw.DataError, match=r"test\.txt, line 1: .*name no image"):
        bw.open(tmp_path, split="test")


def test_voc_that_was_converted_for_darknet_keeps_its_splits_and_names(tmp_path, batchwell):
    for split in SPLITS:
        cvat_voc(tmp_path, split)
        yolo_files(tmp_path / "labels", split)
    assert_split(bw.open(tmp_path, split="valid"), "valid")
    write(tmp_path / "classes.txt", "\n".join(CLASSES))
    assert_split(bw.open(tmp_path, split="valid"), "valid")
    shutil.rmtree(tmp_path / "Annotations")
    assert batchwell("info", tmp_path, "--json").json["format"] == "yolo"


def labelled_folder(folder, classes, labels="."):
    """Write an image with a wasp, as LabelImg does."""
    images(folder / ("images" if labels == "labels" else "."), "valid")
    write(folder / labels / "d.txt", f"{classes.index('wasp')} 0.5 0.5 0.5 0.5")
    write(folder / labels / "classes.txt", "\n".join(classes))


@pytest.mark.parametrize("labels", [".", "labels"])
def test_each_split_is_read_by_its_own_list_of_classes(tmp_path, labels):
    labelled_folder(tmp_path / "train", CLASSES, labels)
    labelled_folder(tmp_path / "val", ["wasp", "ant"], labels)
    for data in (bw.open(tmp_path, split="val"), bw.open(tmp_path / "val")):
        assert (data.fields["labels"].classes, data[0]["labels"].tolist()) == (CLASSES, [2])
    if labels == "labels":
        write(tmp_path / "data.yaml", f"train: train/images\nval: val/images\nnames: {list(CLASSES)}\n")
        assert bw.open(tmp_path, split="train")[0]["labels"].tolist() == [2]
        with pytest.raises(bw.DataError, match="gives 'wasp' the number 0"):
            bw.open(tmp_path, split="val")


def test_the_folders_of_one_split_are_joined_by_name(tmp_path):
    labelled_folder(tmp_path / "train", ["ant", "wasp"])
    labelled_folder(tmp_path / "train/later", ["wasp", "bee"])
    data = bw.open(tmp_path, split="train")
    assert data.fields["labels"].classes == ("ant", "wasp", "bee")
    assert [labels.tolist() for labels in data[:]["labels"]] == [[1], [1]]
    write(tmp_path / "train/later/d.txt", "2 0.5 0.5 0.5 0.5")
    with pytest.raises(bw.DataError, match=r"later/d\.txt, line 1: the category is not among"):
        bw.open(tmp_path)


@pytest.mark.parametrize(
    ("export", "folder", "split"),
    [(roboflow_yolo, "valid/images", None), (cvat_voc, "JPEGImages", "valid"), (cvat_coco, "images", "valid")],
)
def test_a_folder_of_images_opens_with_the_labels_beside_it(tmp_path, export, folder, split):
    for name in SPLITS:
        export(tmp_path, name)
    assert_split(bw.open(tmp_path / folder, split=split), "valid")
    assert (
        "boxes" not in bw.open(tmp_path / folder, format="folder", split=split if export is cvat_coco else None).fields
    )


def test_a_folder_that_the_yaml_does_not_name_is_a_split_or_is_listed_as_skipped(tmp_path, batchwell):
    for name in ("test", "val"):
        images(tmp_path / name / "images", "valid")
        yolo_files(tmp_path / name / "labels", "valid")
    for split in SPLITS:
        roboflow_yolo(tmp_path, split)
    for source in (tmp_path, tmp_path / "data.yaml"):
        assert_split(bw.open(source, split="test"), "valid")
    assert batchwell("info", tmp_path, "--json").json["skipped"] == ["val/images"]
    write(tmp_path / "data.yaml", f"train: train/images\nval: test/images\nnames: {list(CLASSES)}\n")
    assert list(bw.open(tmp_path).splits) == ["train", "val"]
