"""Padding, random sizes and rotations against torchvision, and `fill` by field."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same
from tests.transforms.references import (
    LAYOUTS,
    apply,
    assert_independent_of_the_batch,
    assert_same_distribution,
    copies,
    difference,
    noise,
    one_batch,
)

torch = pytest.importorskip("torch")
v2 = pytest.importorskip("torchvision.transforms.v2")

IMAGE = noise((3, 37, 50))
PAIR = {"image": noise((8, 12, 14, 3)), "mask": noise((8, 12, 14)) % 3 + 1}


def theirs(transform, count):
    torch.manual_seed(0)
    return [transform(torch.from_numpy(IMAGE)).numpy() for _ in range(count)]


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize("padding", [3, (2, 5), (1, 0, 4, 7)])
@pytest.mark.parametrize(
    "options",
    [{"fill": 9}, {"fill": (1, 2, 3)}, *({"padding_mode": mode} for mode in ("edge", "reflect", "symmetric"))],
)
def test_padding_equals_torchvisions(padding, options, axes):
    assert_same(apply(T.Pad(padding, **options), IMAGE[None], axes)[0], theirs(v2.Pad(padding, **options), 1)[0])


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize(("name", "arguments"), [("RandomResize", (10, 70)), ("ScaleJitter", ((64, 40), (0.3, 2)))])
def test_random_sizes_are_torchvisions(name, arguments, axes):
    found = apply(getattr(T, name)(*arguments), [IMAGE] * 600, axes)
    expected = theirs(getattr(v2, name)(*arguments), 600)
    assert_same_distribution([one.shape[1:] for one in found], [one.shape[1:] for one in expected])
    for image in found[:40]:
        assert difference(image, v2.functional.resize(torch.from_numpy(IMAGE), image.shape[1:])).max() <= 2


def test_each_size_has_torchvisions_other_side():
    for side in range(5, 90):
        assert (
            apply(T.RandomResize(side, side + 1), [IMAGE])[0].shape
            == theirs(v2.RandomResize(side, side + 1), 1)[0].shape
        )
        arguments = (side, 60), (1, 1)
        assert apply(T.ScaleJitter(*arguments), [IMAGE])[0].shape == theirs(v2.ScaleJitter(*arguments), 1)[0].shape


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize("angle", [0, 17.3, -61.9, 90, 180, 212.5])
@pytest.mark.parametrize(
    "options", [{}, {"expand": True}, {"center": (7.3, 11.9)}, {"expand": True, "fill": (9, 8, 7)}]
)
def test_a_rotation_matches_torchvision(angle, options, axes):
    def both(**more):
        arguments = {"degrees": (angle, angle), **options, **more}
        return apply(T.RandomRotation(**arguments), [IMAGE], axes)[0], theirs(v2.RandomRotation(**arguments), 1)[0]

    assert difference(*both(interpolation=2)).max() <= 1
    # A quarter turn within the same frame puts every pixel of this image half-way between two.
    if angle != 90 or options.get("expand"):
        assert (difference(*both()) > 0).mean() < 2e-3


@pytest.mark.parametrize("expand", [False, True])
def test_rotations_draw_as_torchvisions(expand):
    marked = np.zeros((1, 31, 31), np.uint8)
    marked[0, 14:17, 24:28] = 255

    def angles(images):
        offsets = [np.argwhere(image[0]).mean(axis=0) - (np.array(image.shape[1:]) - 1) / 2 for image in images]
        return [[np.arctan2(*offset)] for offset in offsets]

    torch.manual_seed(0)
    expected = [v2.RandomRotation((-20, 100), expand=expand)(torch.from_numpy(marked)).numpy() for _ in range(600)]
    found = apply(T.RandomRotation((-20, 100), expand=expand), [marked] * 600)
    assert_same_distribution(angles(found), angles(expected))


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize(("p", "shares"), [(1, [0.25] * 4), (0.4, [0.7, 0.1, 0.1, 0.1])])
@pytest.mark.parametrize("images", [copies(noise((3, 6, 6)), 2000), [noise((3, 5, 8), "float32")] * 2000])
def test_quarter_turns_are_exact_and_equally_likely(images, p, shares, axes):
    turned = [np.rot90(images[0], quarters, (1, 2)).tolist() for quarters in range(4)]
    quarters = [turned.index(image.tolist()) for image in apply(T.RandomRotate90(p), images, axes)]
    np.testing.assert_allclose(np.bincount(quarters) / 2000, shares, atol=0.035)


@pytest.mark.parametrize("transform", [T.RandomRotation(40), T.RandomRotation(40, "bilinear", fill=7)], ids=repr)
def test_a_rotation_is_the_same_in_any_batch(transform):
    assert_independent_of_the_batch(transform, "hwc")


FILLING = [
    lambda fill: T.Pad(2, fill),
    lambda fill: T.RandomCrop(20, pad_if_needed=True, fill=fill),
    lambda fill: T.RandomAffine((45, 45), fill=fill),
    lambda fill: T.RandomRotation((45, 45), fill=fill),
    lambda fill: T.RandomRotation((45, 45), expand=True, fill=fill),
]


@pytest.mark.parametrize("make", FILLING)
@pytest.mark.parametrize("fill", [{"image": (4, 5, 6), "mask": 255}, {"others": (4, 5, 6), "mask": 255}])
def test_each_field_has_its_own_fill(make, fill):
    batch = one_batch(PAIR, {("image", "mask"): [make(fill)]}, {"mask": "mask"})
    images, masks = np.stack(batch["image"]), np.stack(batch["mask"])
    assert set(np.unique(masks)) == {1, 2, 3, 255}
    assert (images[masks == 255] == (4, 5, 6)).all()


@pytest.mark.parametrize("make", [*FILLING, lambda fill: T.RandAugment(fill=fill)])
@pytest.mark.parametrize("key", ["image", ("image", "mask")])
@pytest.mark.parametrize("fill", [None, 128, {"image": 128}])
def test_padding_a_mask_needs_its_own_fill(make, key, fill):
    data = bw.from_arrays(PAIR, kinds={"mask": "mask"})
    with pytest.raises(ValueError, match=r"fill=\{'image': 0, 'mask': 255\}"):
        bw.Loader(data, 8, transforms={key: [make(fill)]})


def test_a_misspelt_field_in_a_fill_is_named():
    with pytest.raises(ValueError, match="Did you mean 'mask'"):
        one_batch(PAIR, {("image", "mask"): [T.Pad(1, {"masks": 255})]}, {"mask": "mask"})


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize("fill", [7, (1, 2, 3)])
def test_a_resize_fused_with_a_padded_crop_equals_the_steps_apart(fill, axes):
    images = [noise((3, 9 + row, 40 - row) if axes == "chw" else (9 + row, 40 - row, 3)) for row in range(24)]
    steps = [T.ScaleJitter((24, 24), (0.2, 2)), T.RandomCrop(24, 1, True, fill), T.RandomHorizontalFlip()]
    nothing = [T.Cast("uint8"), T.PerBatch(lambda batch: batch)]
    data = bw.from_arrays({"x": images}, axes={"x": axes})
    fused, apart = (
        next(iter(bw.Loader(data, 24, transforms={"x": [steps[0], one, *steps[1:]]}, seed=0))) for one in nothing
    )
    assert_same(fused, apart)


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda: T.Pad(-1), "padding"),
        (lambda: T.Pad((1, 2, 3)), "padding"),
        (lambda: T.Pad(1 << 20), "at most"),
        (lambda: T.RandomResize(8, 8), "max_size"),
        (lambda: T.ScaleJitter(8, (0, 1)), "scale_range"),
        (lambda: T.RandomRotation(5, expand=True, center=(1, 1)), "center"),
        (lambda: T.RandomRotate90(2), "p must"),
    ],
)
def test_bad_arguments_are_named(make, match):
    with pytest.raises(ValueError, match=match):
        make()
