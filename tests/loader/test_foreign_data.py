"""Any object with a length and items, as data."""

from collections import namedtuple

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same, numbered_images

X = numbered_images(7)
Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    "sample",
    [
        lambda n, torch: (torch.from_numpy(X[n]), n),
        lambda n, torch: {"x": X[n], "meta": {"name": f"row {n}", "score": n / 2, "flag": n > 2}},
        lambda n, torch: Pair(np.float32(n), [n, torch.tensor(-n)]),
        lambda n, torch: X[n],
        lambda n, torch: f"row {n}",
    ],
)
def test_samples_are_collated_as_torch_would(sample):
    torch = pytest.importorskip("torch")
    data = [sample(n, torch) for n in range(7)]
    for found, expected in zip(bw.Loader(data, 3, to="torch"), torch.utils.data.DataLoader(data, 3), strict=True):
        assert type(found) is type(expected)
        assert_same(found, expected)


def test_transforms_and_output_name_parts_by_key_or_position():
    flip = [T.RandomHorizontalFlip(1)]
    assert_same(list(bw.Loader([(x, 1) for x in X], 7, transforms={0: flip})), [[X[:, :, ::-1], np.ones(7, int)]])
    assert_same(list(bw.Loader([{"x": x, "y": 1} for x in X], 7, transforms={"x": flip}, output="x")), [X[:, :, ::-1]])
    with pytest.raises(ValueError, match="Unknown field in transforms: 'z'"):
        list(bw.Loader([{"x": x} for x in X], 7, transforms={"z": flip}))


def test_padding_adds_valid_last():
    n, text, valid = list(bw.Loader([(n, str(n)) for n in range(3)], 2, pad_last=True))[-1]
    assert (n.tolist(), text, valid.tolist()) == ([2, 2], ["2", "2"], [True, False])


def test_shapes_that_vary_give_a_list():
    assert_same(list(bw.Loader([np.zeros(1), np.ones(2)], 2)), [[np.zeros(1), np.ones(2)]])


def test_resuming_reads_no_skipped_item():
    class Counting:
        def __init__(self):
            self.read = []

        def __len__(self):
            return 100

        def __getitem__(self, row):
            self.read.append(row)
            return row

    first = bw.Loader(Counting(), 90, shuffle=True)
    done, data = next(iter(first)), Counting()
    second = bw.Loader(data, 4, shuffle=True, num_workers=0)
    second.load_state_dict(first.state_dict())
    list(second)
    assert sorted([*done, *data.read]) == list(range(100))


def test_nested_values_pass_through_a_stage_whole():
    data = [{"items": [n, n + 1, 9], "meta": {"id": n}} for n in range(2)]
    assert_same(list(bw.Loader(data, 2, transforms=[T.PerSample(dict)])), list(bw.Loader(data, 2)))
    with pytest.raises(ValueError, match="one array"):
        list(bw.Loader(data, 2, transforms={"items": [T.PerSample(abs)]}))


@pytest.mark.parametrize("mode", ["L", "P", "1", "LA", "RGBA", "CMYK"])
def test_pil_images_of_different_modes_become_rgb(mode):
    colour = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8))
    images = [colour.convert(mode), colour]
    (batch,) = bw.Loader(images, 2, transforms={0: [T.Resize((8, 8))]})
    assert_same(batch, np.stack([np.asarray(image.convert("RGB")) for image in images]))


def test_pil_masks_keep_their_indices():
    indexed = Image.new("P", (2, 2), 1)
    indexed.putpalette([0, 0, 0, 128, 0, 0])
    (batch,) = bw.Loader([indexed, Image.new("L", (2, 2), 1)], 2)
    assert_same(batch, np.ones((2, 2, 2), np.uint8))


@pytest.mark.parametrize("grey", [np.zeros((8, 8), np.uint8), Image.new("I;16", (8, 8), 1000)])
def test_a_transform_says_that_samples_are_unlike(grey):
    with pytest.raises(ValueError, match="as grey and colour images do"):
        list(bw.Loader([grey, Image.new("RGB", (8, 8))], 2, transforms={0: [T.Resize(4)]}))
