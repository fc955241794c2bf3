import pickle

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from tests.formats.images.samples import make_images, values
from tests.support import refused


def test_class_folders_give_image_label_and_path(tmp_path):
    make_images(tmp_path, "Zebra/a.PNG", "cat/2.jpg", "cat/10.JPEG", "cat/old/1.webp", "dog/x y.tif")
    (tmp_path / "cat" / "notes.txt").write_text("not an image")
    data = pickle.loads(pickle.dumps(bw.open(tmp_path)))
    assert list(data.fields) == ["image", "label", "path"]
    assert data.fields["label"] == bw.Field(np.dtype(np.int64), (), classes=("Zebra", "cat", "dog"))
    assert values(data, "path") == ["Zebra/a.PNG", "cat/2.jpg", "cat/10.JPEG", "cat/old/1.webp", "dog/x y.tif"]
    assert values(data, "label") == [0, 1, 1, 1, 2]
    assert values(data, "image") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "stems", [["1", "2", "10", "a1b10", "a10b1"], ["x10_a", "x0100_a", "x100_a", "x110_a", "x1000_a"]]
)
def test_a_flat_folder_is_in_natural_order(tmp_path, stems):
    data = bw.open(make_images(tmp_path, *[f"{stem}.png" for stem in stems]))
    assert list(data.fields) == ["image", "path"]
    assert values(data, "image") == [0, 1, 2, 3, 4]


def test_splits_share_one_class_list_without_hidden_entries(tmp_path):
    make_images(tmp_path, *[f"train/{name}/0.png" for name in "abc"], *[f"val/{name}/0.png" for name in "bcd"])
    make_images(tmp_path, "train/.ipynb_checkpoints/0.png", "train/a/._0.png", "__MACOSX/train/0.png")
    data = bw.open(tmp_path)
    assert data.splits == ("train", "val")
    assert {data.split(name).fields["label"].classes for name in data.splits} == {("a", "b", "c", "d")}
    assert values(data.split("val"), "label") == [1, 2, 3]
    assert values(data.split("all"), "image") == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("unlabelled", ["test/0.png", "test/images/0.png", "test/test/0.png"])
def test_a_split_without_class_folders_has_no_labels(tmp_path, unlabelled):
    data = bw.open(make_images(tmp_path, "train/a/0.png", "train/b/0.png", unlabelled))
    assert data.split("train").fields["label"].classes == ("a", "b")
    assert list(data.split("test").fields) == ["image", "path"]


@pytest.mark.parametrize("names", [("Testing", "Training"), ("train2017", "val2017"), ("seg_test", "seg_train")])
def test_other_spellings_of_splits(tmp_path, names):
    assert bw.open(make_images(tmp_path, *[f"{name}/a/0.png" for name in names])).splits == names


@pytest.mark.parametrize("names", [("bus", "train"), ("test_tube", "train_station"), ("mask", "no_mask")])
def test_classes_that_resemble_splits_or_masks(tmp_path, names):
    data = bw.open(make_images(tmp_path, *[f"{name}/0.png" for name in names]))
    assert data.fields["label"].classes == names


def test_splits_beside_other_folders_are_ambiguous(tmp_path):
    make_images(tmp_path, "train/0.png", "test/0.png", "other/0.png")
    with pytest.raises(bw.DataError, match=r"(?s)look like splits, but 'other' do not.*classes="):
        bw.open(tmp_path)
    assert values(bw.open(tmp_path, classes=["train", "test", "other"]), "label") == [2, 1, 0]


def test_integer_folder_names_keep_their_values(tmp_path):
    make_images(tmp_path, "0/a.png", "002/a.png", "100/a.png")
    (tmp_path / "scratch").mkdir()
    data = bw.open(tmp_path)
    assert (values(data, "label"), data.fields["label"].classes) == ([0, 2, 100], None)
    counted = bw.open(tmp_path, classes=101)
    assert (values(counted, "label"), counted.fields["label"].classes[100]) == ([0, 2, 100], "100")
    with pytest.raises(bw.DataError, match=r"'100'.*not one of the 10 classes"):
        bw.open(tmp_path, classes=10)
    with pytest.raises(bw.DataError, match="same number as"):
        bw.open(make_images(tmp_path, "2/a.png"))


def test_given_classes_keep_their_order_and_refuse_others(tmp_path):
    make_images(tmp_path, "cat/0.png", "dog/0.png")
    assert values(bw.open(tmp_path, classes=["emu", "dog", "cat"]), "label") == [2, 1]
    assert values(bw.open(tmp_path, classes={"label": ["dog", "cat"]}), "label") == [1, 0]
    with pytest.raises(bw.DataError, match=r"folder dog/: 'dog'.*Add it to classes="):
        bw.open(tmp_path, classes=["cat"])


def test_an_empty_folder_keeps_its_class_but_one_of_other_files_is_none(tmp_path):
    make_images(tmp_path, "a/0.png", "c/0.png", "annotations/notes.xml")
    (tmp_path / "b").mkdir()
    data = bw.open(tmp_path)
    assert (values(data, "label"), data.fields["label"].classes) == ([0, 2], ("a", "b", "c"))


@pytest.mark.parametrize("inside", ["cat/0.png", "test/0.png"])
def test_images_beside_class_folders_are_refused_unless_labels_are_left_out(tmp_path, inside):
    make_images(tmp_path, "loose.png", inside)
    with pytest.raises(bw.DataError, match=r"(?s)'loose.png'.*fields=\['image', 'path'\]"):
        bw.open(tmp_path)
    assert values(bw.open(tmp_path, fields=["image", "path"]), "path") == ["loose.png", inside]


def test_the_advice_for_images_and_masks_pairs_them_by_stem(tmp_path):
    make_images(tmp_path, "images/a.jpg", "images/a-1.jpg", "images/b.jpg")
    (tmp_path / "masks").mkdir()
    for index, name in enumerate(["a.png", "a-1.png", "b.png"]):
        mask = Image.new("P", (2, 2), index + 1)
        mask.putpalette([200, 100, 50] + [90, 80, 70] * 255)
        mask.save(tmp_path / "masks" / name, bits=8)
    data = refused(tmp_path, "not two classes")[0]
    assert sorted(zip(values(data, "image"), values(data, "mask"), strict=True)) == [(0, 1), (1, 2), (2, 3)]
    assert len(bw.open(tmp_path, classes=["images", "masks"])) == 6


def test_class_folders_pair_with_flat_or_class_folders(tmp_path):
    make_images(tmp_path, "x/cat/b.png", "x/dog/a.png", "y/a.png", "y/b.png")
    masks = {"fields": {"mask": "image"}, "kinds": {"mask": "mask"}}
    assert values(bw.zip(bw.open(tmp_path / "x"), bw.open(tmp_path / "y", **masks)), "mask") == [3, 2]
    make_images(tmp_path, "p/cat/0.png", "p/dog/0.png", "q/cat/0.png", "q/emu/0.png")
    with pytest.raises(bw.DataError, match=r"no partner.*dog/0"):
        bw.zip(bw.open(tmp_path / "p"), bw.open(tmp_path / "q", **masks))


def test_links_are_followed_but_not_round_a_loop(tmp_path):
    make_images(tmp_path, "store/0.png", "data/a/0.png")
    (tmp_path / "data/b").symlink_to(tmp_path / "store")
    assert values(bw.open(tmp_path / "data"), "image") == [1, 0]
    (tmp_path / "store/back").symlink_to(tmp_path / "data")
    with pytest.raises(bw.DataError, match="loop"):
        bw.open(tmp_path / "data")


def test_a_folder_without_images_and_a_wrong_option(tmp_path):
    with pytest.raises(bw.DataError, match="holds no images"):
        bw.open(tmp_path)
    with pytest.raises(TypeError, match="'multilabel'"):
        bw.open(make_images(tmp_path, "0.png"), multilabel="tags")
