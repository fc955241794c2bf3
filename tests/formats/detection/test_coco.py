"""COCO JSON gives what pycocotools reads from it."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageOps

import batchwell as bw
from batchwell import transforms as T
from tests.support import DATA, assert_same, refused

SAMPLE = "annotations/instances_train.json"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "detection", tmp_path / "coco")


@pytest.fixture
def edited(folder):
    """Return a function that changes the annotations, and returns their path."""

    def edit(change, **writing):
        document = json.loads((DATA / "detection" / SAMPLE).read_text())
        change(document)
        (folder / SAMPLE).write_text(json.dumps(document), **writing)
        return folder / SAMPLE

    return edit


def setting(key, place, **values):
    return lambda document: document[key][place].update(values)


def original():
    return bw.open(DATA / "detection" / SAMPLE)[:]


def test_rows_equal_those_of_pycocotools(edited):
    COCO = pytest.importorskip("pycocotools.coco").COCO
    path = edited(lambda document: np.random.default_rng(0).shuffle(document["annotations"]))
    reference = COCO(path)
    assert list(bw.open(path).fields) == ["image", "boxes", "labels", "iscrowd", "path"]
    data = bw.open(path, fields=["image", "boxes", "labels", "iscrowd", "area", "image_id"])
    assert [data[row]["image_id"] for row in range(len(data))] == reference.getImgIds()
    assert {len(boxes) for boxes in data[:]["boxes"]} == {0, 1, 2, 3}
    for row in map(data.__getitem__, range(len(data))):
        entries = reference.imgToAnns[row["image_id"]]
        boxes = np.array([annotation["bbox"] for annotation in entries], np.float32).reshape(-1, 4)
        assert_same(row["boxes"], np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]))
        names = [reference.cats[annotation["category_id"]]["name"] for annotation in entries]
        assert [data.fields["labels"].classes[label] for label in row["labels"]] == names
        assert_same(row["iscrowd"], np.array([annotation["iscrowd"] for annotation in entries], bool))
        assert row["area"].tolist() == [annotation["area"] for annotation in entries]
        with Image.open(path.parent.parent / "images/train" / reference.imgs[row["image_id"]]["file_name"]) as image:
            assert_same(row["image"], np.asarray(image))


def as_other_tools_write(document):
    for entry in document["images"]:
        entry.update(id=str(entry["id"]), width=float(entry["width"]))
    for entry in document["annotations"]:
        entry.update(bbox=list(map(str, entry["bbox"])), iscrowd=bool(entry["iscrowd"]), segmentation=[[1, 2]])
        del entry["id"], entry["area"]
    document["categories"].reverse()


def test_a_category_with_no_name_goes_by_its_id(edited):
    assert bw.open(edited(setting("categories", 0, name=None))).fields["labels"].classes == ("3", "disc")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("change", [as_other_tools_write, lambda document: document["images"][1].pop("width")])
def test_other_spellings_give_the_same_rows_and_again_from_the_cache(edited, change, encoding):
    path = edited(change, encoding=encoding)
    for _ in range(2):
        assert_same(bw.open(path)[:], original())


def test_classes_set_the_order_or_keep_the_files_numbers(folder):
    labels = np.concatenate(original()["labels"])
    named, numbered = (bw.open(folder / SAMPLE, classes=classes) for classes in (["nothing", "disc", "square"], 9))
    assert_same(np.concatenate(named[:]["labels"]), 2 - labels)
    assert_same(np.concatenate(numbered[:]["labels"]), np.array([3, 7])[labels])
    assert numbered.fields["labels"].classes[2:4] == ("2", "square")
    for classes, match in ((["disc"], "'square' is not one of"), (5, "7 is not a number below classes=5")):
        with pytest.raises(bw.DataError, match=rf"annotations\[\d\] \(id \d\): the category {match}"):
            bw.open(folder / SAMPLE, classes=classes)


def test_keypoints_follow_the_image_and_those_that_are_lacking_are_not_visible(edited):
    data = bw.open(edited(setting("annotations", 1, keypoints=[5, 6, 2, 0, 0, 0])))
    assert data.fields["keypoints"] == bw.Field(np.dtype(np.float32), (None, 2, 3), kind="keypoints")
    (batch,) = bw.Loader(data, 6, transforms={("image", "boxes", "keypoints"): [T.Pad(1)]})
    assert batch["keypoints"][1].tolist() == [[[6, 7, 2], [0, 0, 0]], [[0, 0, 0], [0, 0, 0]]]


def test_a_file_without_annotations_gives_the_images(edited):
    assert list(bw.open(edited(lambda document: document.pop("annotations"))).fields) == ["image", "path"]
    data = bw.open(edited(lambda document: document["annotations"].clear()))
    assert [boxes.shape for boxes in data[:]["boxes"]] == [(0, 4)] * 6


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (
            setting("annotations", 4, image_id=9),
            r"annotations\[4\] \(id 5\): this is the first of the annotations whose image",
        ),
        (setting("annotations", 4, category_id=4), r"annotations\[4\] \(id 5\): the category 4 is not among .*3, 7"),
        (setting("annotations", 4, bbox=[70, 2, 15, 5]), r"annotations\[4\].*outside its image, which is 80 wide"),
        (setting("annotations", 4, bbox=[-3, 2, 15, 5]), r"annotations\[4\].*outside its image"),
        (setting("annotations", 4, bbox=[9, 9, 5, -5]), r"annotations\[4\].*negative width or height"),
        (setting("annotations", 4, bbox=[9, 9, 5, float("nan")]), r"annotations\[4\].*not finite"),
        (setting("annotations", 4, bbox=[9, 9, 5]), r"annotations\[4\].*has 3 numbers"),
        (setting("annotations", 4, bbox=[9, 9, 5, None]), r"annotations\[4\].*only numbers"),
        (setting("annotations", 4, keypoints=[9, 9]), r"annotations\[4\].*keypoints has 2 numbers"),
        (setting("annotations", 4, keypoints=[9, 1e60, 2]), r"annotations\[4\].*keypoint is not finite"),
        (lambda document: document.update(annotations=[{"image_id": 100}]), "no 'bbox' or 'caption'"),
        (lambda document: document["annotations"][4].pop("bbox"), r"annotations\[4\].*there is no 'bbox'"),
        (lambda document: document["annotations"].append(5), r"annotations\[9\]: 5 is not an object"),
        (setting("images", 2, id=100), r"images\[2\] \(id 100\): images\[0\] has the same id"),
        (setting("images", 2, file_name="../../../x.png"), r"images\[2\]: .* leads out of"),
        (setting("categories", 1, id=3), r"categories\[1\].*the same id"),
        (lambda document: document["images"].clear(), "no list of 'images'"),
    ],
)
def test_bad_input_names_the_file_and_the_entry(edited, change, match):
    with pytest.raises(bw.DataError, match=rf"instances_train\.json.*{match}"):
        bw.open(edited(change))


def test_the_fixes_work_and_a_pixel_too_far_needs_none(edited):
    with pytest.warns(bw.LayoutWarning, match=r"left out the annotations .*\(1 in all"):
        assert sum(map(len, bw.open(edited(setting("annotations", 4, image_id=9)), missing="drop")[:]["boxes"])) == 8
    for box, options in (([70, -0.5, 10.7, 5.5], {}), ([70, -9, 25, 14], {"clip_boxes": True})):
        assert bw.open(edited(setting("annotations", 4, bbox=box)), **options)[2]["boxes"][1].tolist() == [70, 0, 80, 5]


def test_a_file_that_is_cut_short_is_named(folder):
    (folder / SAMPLE).write_bytes((folder / SAMPLE).read_bytes()[:-40])
    with pytest.raises(bw.DataError, match=r"instances_train\.json: this is not JSON: .*line 1"):
        bw.open(folder / SAMPLE)


def test_an_image_of_another_size_than_its_boxes_are_for_is_refused(folder):
    Image.new("RGB", (32, 24)).save(folder / "images/train/0.png")
    data = bw.open(folder / SAMPLE)
    with pytest.raises(bw.DataError, match=r"0\.png, row 0: the image is 32 wide and 24 high, but .* 64 and 48"):
        data[0]
    assert_same(data[1]["image"], original()["image"][1])


def test_the_images_are_found_but_not_guessed_among_several(folder, tmp_path):
    shutil.copytree(folder / "images/train", folder / "train")
    assert [len(data) for data in refused(folder / SAMPLE, "is in several folders")] == [6, 6]
    shutil.copy(folder / SAMPLE, folder / "train/_annotations.coco.json")
    assert_same(bw.open(folder / "train/_annotations.coco.json")[:], original())
    alone = shutil.copy(folder / SAMPLE, tmp_path)
    with pytest.raises(bw.DataError, match=r"images\[0\]: '0\.png' is not in .* as root="):
        bw.open(alone)
    assert_same(bw.open(alone, root=folder / "train")[:], original())


def test_json_lines_with_a_list_of_images_stay_a_table(tmp_path):
    (tmp_path / "rows.json").write_text('{"images": [{"n": 1}], "y": 2}\n{"images": [{"n": 3}], "y": 4}\n')
    assert bw.open(tmp_path / "rows.json")[:]["y"].tolist() == [2, 4]


def test_the_rows_go_through_processes_and_into_a_packed_file(folder):
    data = bw.open(folder / SAMPLE)
    with bw.Loader(data, 6, processes=True, num_workers=1) as loader:
        assert_same(next(iter(loader)), original())
    bw.write(folder / "packed.h5", data)
    with bw.open(folder / "packed.h5") as packed:
        assert packed.fields == data.fields
        assert_same(packed[:], original())


def test_captions_equal_those_of_pycocotools_and_can_be_packed(edited, tmp_path):
    COCO = pytest.importorskip("pycocotools.coco").COCO
    captions = [{"id": n, "image_id": 100 + n % 4, "caption": f"forme n° {n}"} for n in range(7)]
    path = edited(lambda document: document.update(annotations=captions) or document.pop("categories"))
    reference, data = COCO(path), bw.open(path)
    expected = [[entry["caption"] for entry in reference.imgToAnns[image]] for image in reference.getImgIds()]
    assert list(data.fields) == ["image", "captions", "path"]
    assert next(iter(bw.Loader(data, 6)))["captions"] == expected
    bw.write(tmp_path / "packed.h5", data)
    with bw.open(tmp_path / "packed.h5") as packed:
        assert packed[:]["captions"] == expected


def test_long_sections_before_the_images_do_not_hide_the_file(folder):
    document = {"info": {"description": "words " * 100_000}, **json.loads((folder / SAMPLE).read_text())}
    (folder / SAMPLE).write_text(json.dumps(document, indent=1))
    assert_same(bw.open(folder / SAMPLE)[:], original())


def test_one_long_text_costs_only_its_own_memory(edited):
    def lengthen(document):
        document["annotations"] = [document["annotations"][0] | {"id": number} for number in range(3000)]
        document["annotations"][7]["id"] = "x" * 50_000

    path = edited(lengthen)
    original()
    tracemalloc.start()
    bw.open(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20


def test_labels_alone_need_no_images(folder, tmp_path):
    alone = shutil.copy(folder / SAMPLE, tmp_path)
    assert_same(bw.open(alone, fields=["labels"], root=folder / "labels")[:]["labels"], original()["labels"])


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_boxes_land_on_their_objects_in_turned_images(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.new("L", (48, 32))
    stored.paste(255, (0, 0, 16, 8))
    stored.save(tmp_path / "a.png", exif=exif)

    def annotate(name, picture):
        left, top, right, bottom = picture.getbbox()
        image = {"id": 1, "file_name": "a.png", "width": picture.width, "height": picture.height}
        box = {"image_id": 1, "category_id": 1, "bbox": [left, top, right - left, bottom - top]}
        (tmp_path / name).write_text(json.dumps({"images": [image], "annotations": [box]}))
        return tmp_path / name

    with Image.open(tmp_path / "a.png") as image:
        upright, as_stored = annotate("a.json", ImageOps.exif_transpose(image)), annotate("b.json", stored)
    for row in (bw.open(upright)[0], bw.open(as_stored, exif=False)[0]):
        assert list(Image.fromarray(row["image"]).getbbox()) == row["boxes"][0].tolist()
    if orientation != 3:
        with pytest.raises(bw.DataError, match=r"a\.png, row 0: .*exif=False"):
            bw.open(as_stored)[0]
