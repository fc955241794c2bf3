import numpy as np
import pytest

import batchwell as bw
from tests.formats.images.samples import make_images, open_text, values
from tests.support import DATA, assert_same


@pytest.fixture
def folder(tmp_path):
    return make_images(tmp_path, "cat/a.png", "dog/b.jpg", "dog/my dog, 2.png", "train/c.png", "d.png")


def opened(folder, text, /, **options):
    data = open_text(folder, text, "list.txt", **options)
    return values(data, "image"), values(data, "label"), data.fields["label"].classes


@pytest.mark.parametrize("separator", ",;\t")
def test_a_commented_header_keeps_its_names(folder, separator):
    data = open_text(folder, "# file,age\ncat/a.png,7\ndog/b.jpg,3\n".replace(",", separator), "list.txt")
    assert (list(data.fields), values(data, "age")) == (["image", "file", "age"], [7, 3])


@pytest.mark.parametrize("comment", ["# image list", "# file, then its label", "# made today, by a script"])
def test_a_comment_above_a_list_is_no_header(folder, comment):
    assert opened(folder, f"{comment}\ncat/a.png 7\ndog/b.jpg 3\n") == ([0, 1], [7, 3], None)


def test_the_recorded_list_gives_the_recorded_values_in_rgb():
    data = bw.open(DATA / "csv/cifar/split/train3", root=DATA / "csv/cifar/image")
    assert list(data.fields) == ["image", "path", "label"]
    with np.load(DATA / "csv/expected.npz") as expected:
        assert_same(np.stack(data[:]["image"]), expected["cifar_images_bgr"][..., ::-1])
        assert_same(data[:]["label"], expected["cifar_labels"])


@pytest.mark.parametrize(
    "text",
    [
        "cat/a.png 7\ndog/b.jpg 3\n",
        "cat/a.png\t7\r\n\r\n dog/b.jpg\t3 \r\n",
        "cat/a.png,7\ndog/b.jpg,3",
        '"cat/a.png"; "7";\n"dog/b.jpg"; "3";\n;;\n',
        "cat\\a.png   07\ndog\\b.jpg   03\n",
        "/cat/a.png 7\n./dog/b.jpg 3\n",
        "cat/a 7\ndog/b 3\n",
        "cat/a,7\ndog/b,3\n",
        "2\ncat/a.png 7\ndog/b.jpg 3\n",
        "# made by a script\ncat/a.png 7\n# dog/b.jpg 4\ndog/b.jpg 3\n",
        "cat/a.png 7\ndog/b.jpg 3\n".encode("utf-16"),
    ],
)
def test_forms_of_a_list(folder, text):
    assert opened(folder, text) == ([0, 1], [7, 3], None)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("dog/my dog, 2.png 1\ncat/a.png\n", {}, ([2, 0], [1.0, np.nan], None)),
        ("d.png sea lion\ncat/a.png NA\n", {}, ([4, 0], [1, 0], ("NA", "sea lion"))),
        ("d.png 1 0 0\ncat/a.png 0  1 1\nd.png 1 0 0\n", {}, ([4, 0, 4], [[1, 0, 0], [0, 1, 1], [1, 0, 0]], None)),
        ("d.png;0,5;-2\n", {}, ([4], [[0.5, -2]], None)),
        ("d.png,1,0\n", {"classes": ["x", "y"]}, ([4], [[1, 0]], ("x", "y"))),
        ("d.png 2 0\nd.png 1\n", {"multilabel": "label"}, ([4, 4], [[1, 0, 1], [0, 1, 0]], tuple("012"))),
        ("d.png 007\n", {"text": "label"}, ([4], ["007"], None)),
        ("dog/my dog, 2.png\ncat/a.png\ntrain/c.png\nd.png\n", {}, ([2, 0, 3, 4], [1, 0, -1, -1], ("cat", "dog"))),
        ("dog/b\ncat/a\n", {"classes": ["dog", "cat"]}, ([1, 0], [0, 1], ("dog", "cat"))),
    ],
)
def test_labels_of_a_list(folder, text, options, expected):
    np.testing.assert_equal(opened(folder, text, **options), expected)


def test_paths_with_no_class_folder_have_no_label(folder):
    data = open_text(folder, f"{folder}/train/c.png\n/d.png\n", "list.txt")
    assert (list(data.fields), values(data, "image")) == (["image", "path"], [3, 4])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("d.png 1\nd.png 1 2\n", r"line 1: '1' .* does not have 2 numbers.*multilabel="),
        ("d.png 1 2\nd.png 1 2\nd.png 1 x\n", r"line 3: '1 x' .* not a number"),
        ("d.png 1\ne.png 2\n", r"1 of 2 images are missing .*'e.png', line 2"),
    ],
)
def test_faults_of_a_list(folder, text, message):
    with pytest.raises(bw.DataError, match=message):
        opened(folder, text)


@pytest.mark.parametrize("format", ["list", "table", "folder"])
def test_forcing_a_format_on_something_else(folder, format):
    path = (folder / "d.png").rename(folder / "d.bin")
    with pytest.raises(bw.DataError, match="Leave format= out"):
        bw.open(path, format=format)
