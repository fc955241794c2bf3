"""`column` reads a whole field, `filter` chooses rows by one, and `rename` renames them."""

import threading

import numpy as np
import pytest

import batchwell as bw
from tests.support import assert_same, numbered_images, write_hdf5

IMAGES, LABELS = numbered_images(300, (64, 64, 3)), np.arange(300) % 7


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("fields") / "images.h5"
    return bw.open(write_hdf5(path, {"image": IMAGES, "label": LABELS}, chunks=(10, 64, 64, 3), compression="gzip"))


def test_a_column_has_every_row_in_order(data):
    order = np.random.default_rng(0).permutation(300)
    assert_same(data.subset(order).column("image"), IMAGES[order])
    assert data.subset([]).column("label").shape == (0,)
    assert bw.from_arrays({"text": ["a", "bc"]}).column("text") == ["a", "bc"]
    with pytest.raises(ValueError, match="Did you mean 'label'"):
        data.column("labels")


def test_filter_sees_only_its_fields_on_the_calling_thread(data):
    calls = []

    def is_even(batch):
        calls.append((list(batch), threading.current_thread()))
        return batch["image"][:, 0, 0, 1] % 2 == 0

    tripled = bw.concat([data] * 3).subset(slice(None, None, -1))
    assert_same(tripled.filter(is_even, "image").column("label"), np.tile(LABELS[::2][::-1], 3))
    assert len(calls) > 1
    assert all(call == (["image"], threading.current_thread()) for call in calls)
    texts = bw.from_arrays({"text": ["a", "bcd", "ef"]})
    assert texts.filter(lambda batch: [len(text) > 1 for text in batch["text"]], ["text"]).column("text") == [
        "bcd",
        "ef",
    ]


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        (lambda batch: batch["label"], "one bool for each"),
        (lambda batch: True, "one bool for each"),
        (lambda batch: batch["label"] > 7, "none of the 300 rows"),
    ],
)
def test_filter_refuses(data, test, cause):
    with pytest.raises(ValueError, match=cause):
        data.filter(test, "label")


def test_renamed_fields_keep_their_places_and_can_be_mixed(data):
    swapped = data.rename({"image": "label", "label": "image"})
    assert_same(swapped[3], {"label": IMAGES[3], "image": LABELS[3]})
    own_source = bw.from_arrays({"source": np.arange(3)})
    assert list(bw.mix({"a": own_source.rename({"source": "site"})}).fields) == ["site", "source"]
    assert bw.from_arrays({"y": np.zeros((2, 4, 4))}).rename({"y": "mask"}).fields["mask"].kind == "mask"
    for mapping, cause in (({"image": "label"}, "called 'label'"), ({"x": "image"}, "Unknown field 'x'")):
        with pytest.raises(ValueError, match=cause):
            data.rename(mapping)
