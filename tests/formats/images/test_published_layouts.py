"""Folders, tables and lists in the shapes that public datasets have."""

import pytest

import batchwell as bw
from tests.formats.images.samples import make_images, open_text, values


def folders(root, *names):
    return make_images(root, *(f"{name}/1.png" for name in names))


@pytest.mark.parametrize(
    ("splits", "unlabelled"),
    [
        (["seg_train", "seg_test"], ["seg_pred"]),
        (["train", "extra"], []),
        (["train", "val_images", "test_images"], []),
        (["trainA", "trainB"], ["testA", "testB"]),
    ],
)
def test_split_folders_never_become_classes(tmp_path, splits, unlabelled):
    data = bw.open(folders(tmp_path, *(f"{split}/{name}" for split in splits for name in "ab"), *unlabelled))
    assert set(data.splits) == {*splits, *unlabelled}
    for split in splits:
        assert data.split(split).fields["label"].classes == ("a", "b")


def test_the_classes_of_a_part_of_the_training_split_come_first(tmp_path):
    data = bw.open(folders(tmp_path, "trainA/b", "trainA/c", "testA/a", "testA/b"))
    assert data.split("testA").fields["label"].classes == ("b", "c", "a")


def test_affixed_splits_beside_a_stranger_are_refused(tmp_path):
    with pytest.raises(bw.DataError, match="look like splits, but 'figures'"):
        bw.open(folders(tmp_path, "set_train/a", "set_test/a", "figures"))


def test_classes_that_only_resemble_splits_stay_classes(tmp_path):
    names = ("bus_station", "test_tube", "train_station")
    assert bw.open(folders(tmp_path, *names)).fields["label"].classes == names


def test_the_folder_of_an_unpacked_archive_is_no_class(tmp_path):
    flowers = folders(tmp_path / "one", "flowers/rose", "flowers/tulip")
    assert bw.open(flowers).fields["label"].classes == ("rose", "tulip")
    assert bw.open(flowers, classes=["flowers"]).fields["label"].classes == ("flowers",)
    scans = folders(tmp_path / "two", "archive/scans/train/a", "archive/scans/test/b")
    assert values(bw.open(scans, split="test"), "path") == ["archive/scans/test/b/1.png"]
    assert bw.open(folders(tmp_path / "three", "cat/indoors")).fields["label"].classes == ("cat",)


@pytest.mark.parametrize("name", ["test_images", "unsorted"])
def test_a_folder_of_unlabelled_images_leaves_the_classes_alone(tmp_path, name):
    data = bw.open(folders(tmp_path, "train/2", "train/10", f"test/{name}"))
    assert values(data.split("train"), "label") == [2, 10]
    assert "label" not in data.split("test").fields


def test_negative_folder_names_keep_their_values(tmp_path):
    data = bw.open(folders(tmp_path, "-1", "1"))
    assert dict(zip(values(data, "path"), values(data, "label"), strict=True)) == {"-1/1.png": -1, "1/1.png": 1}


def test_flags_of_one_and_minus_one(tmp_path):
    make_images(tmp_path, "a.png", "b.png")
    options = {"multilabel": {"looks": ["Bald", "Young"]}}
    data = open_text(tmp_path, "2\nBald Young\na.png -1  1\nb.png  1 -1\n", **options)
    assert values(data, "looks") == [[0, 1], [1, 0]]
    with pytest.raises(bw.DataError, match="neither 0 nor 1"):
        open_text(tmp_path, "2\nBald Young\na.png -1  1\nb.png  1  0\n", **options)


def test_a_count_of_classes_makes_labels_of_the_floats_that_pandas_wrote(tmp_path):
    make_images(tmp_path, "a.png", "b.png", "c.png")
    data = open_text(tmp_path, "id,label,weight\na,3.0,1.0\nb,,2.0\nc,0.0,3.0\n", classes=4)
    assert values(data, "label") == [3, -1, 0]
    assert (data.fields["label"].dtype, data.fields["weight"].dtype) == ("int64", "float64")


def test_a_list_of_image_pairs_gives_no_classes(tmp_path):
    make_images(tmp_path, "a.png", "b.png", "masks/a.png", "masks/b.png")
    text = "a.png masks/a.png\nb.png masks/b.png\n"
    with pytest.raises(bw.DataError, match="all name images"):
        open_text(tmp_path, text)
    assert values(open_text(tmp_path, text, kinds={"label": "mask"}), "label") == [2, 3]
    assert values(open_text(tmp_path, text, text="label"), "label") == ["masks/a.png", "masks/b.png"]


def test_a_split_with_a_year_is_no_label_in_a_list(tmp_path):
    make_images(tmp_path, "train2017/a.png")
    assert "label" not in open_text(tmp_path, "train2017/a.png\n").fields
