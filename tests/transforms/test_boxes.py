"""Boxes and keypoints follow their images, as torchvision's `tv_tensors` do."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same
from tests.transforms.references import noise, one_batch

torch = pytest.importorskip("torch")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")

BOXES = np.array([[4, 6, 20, 30], [0, 0, 50, 37], [30.5, 2.25, 48, 9.75], [22, 15, 27, 21]], np.float32)
POINTS = np.array([[[10, 12], [25.5, 18]], [[30, 20], [20, 15.25]], [[40, 5], [33, 8]], [[24, 17], [25, 19]]], "f4")
KINDS = {"boxes": "boxes", "keypoints": "keypoints"}
FILL = {"mask": 0}
KEY = ("image", "boxes", "keypoints")


def moved(steps, **more):
    arrays = {"image": noise((1, 37, 50, 3)), "boxes": [BOXES], "keypoints": [POINTS], **more}
    return {name: values[0] for name, values in one_batch(arrays, {KEY: steps}, KINDS).items()}


def as_theirs(boxes=BOXES):
    if not hasattr(tv_tensors, "KeyPoints"):
        pytest.skip("This release of torchvision has no keypoints to compare with.")
    return (
        tv_tensors.Image(torch.zeros(3, 37, 50, dtype=torch.uint8)),
        tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(37, 50)),
        tv_tensors.KeyPoints(POINTS, canvas_size=(37, 50)),
    )


# None of these leaves anything to chance.
FIXED = [
    ("RandomHorizontalFlip", (1,), {}),
    ("RandomVerticalFlip", (1,), {}),
    ("CenterCrop", ((20, 31),), {}),
    ("Pad", ((1, 2, 3, 4),), {}),
    ("RandomCrop", ((41, 56), (3, 2)), {}),
    ("Resize", ((20, 90),), {}),
    ("Resize", (25,), {}),
    ("RandomResize", (60, 61), {}),
    ("ScaleJitter", ((80, 64), (0.7, 0.7)), {}),
    ("RandomResizedCrop", (16, (1, 1), (1, 1)), {}),
    ("RandomRotation", ((17, 17),), {}),
    ("RandomRotation", ((-70, -70),), {"center": (11, 30)}),
    ("RandomRotation", ((33, 33),), {"expand": True}),
    ("RandomAffine", ((21, 21), None, (0.8, 0.8), (9, 9, -14, -14)), {}),
]


@pytest.mark.parametrize(("name", "arguments", "options"), FIXED)
@pytest.mark.parametrize("module", [T, v2], ids=["ours", "pasted"])
def test_boxes_and_keypoints_match_tv_tensors(module, name, arguments, options):
    found = moved([getattr(module, name)(*arguments, **options)])
    _, boxes, points = getattr(v2, name)(*arguments, **options)(*as_theirs())
    assert found["boxes"].dtype == found["keypoints"].dtype == np.float32
    np.testing.assert_allclose(found["boxes"], boxes, atol=1e-3)
    np.testing.assert_allclose(found["keypoints"], points, atol=1e-3)


def test_a_chain_of_steps_matches_tv_tensors():
    rng = np.random.default_rng(0)
    # After an expanding rotation, torchvision's image and boxes may disagree on their size, and it then raises.
    firsts = [step for step in FIXED if "expand" not in step[2]]
    free = [step for step in firsts if "Crop" not in step[0]]
    for _ in range(40):
        chosen = [firsts[rng.integers(len(firsts))], *(free[at] for at in rng.integers(len(free), size=3))]
        ours, theirs = ([getattr(one, name)(*given, **more) for name, given, more in chosen] for one in (T, v2))
        np.testing.assert_allclose(moved(ours)["boxes"], v2.Compose(theirs)(*as_theirs())[1], atol=1e-2, err_msg=chosen)


def marked_images(count=200):
    """Return images of several sizes, each with a white rectangle, its box, and its middle as a keypoint."""
    rng, arrays = np.random.default_rng(0), {"image": [], "boxes": [], "keypoints": []}
    for height, width in rng.integers(60, 80, (count, 2)):
        top, left = rng.integers(22, 28, 2)
        arrays["image"].append(np.zeros((height, width, 3), np.uint8))
        arrays["image"][-1][top : top + 11, left : left + 15] = 255
        arrays["boxes"].append(np.array([[left, top, left + 15, top + 11]], np.float32))
        arrays["keypoints"].append(np.array([[left + 7, top + 5]], np.float32))
    return arrays


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomCrop(48, padding=4, fill=FILL), T.RandomHorizontalFlip(), T.RandomVerticalFlip()],
        [T.RandomResizedCrop(64, (0.6, 1)), T.RandomHorizontalFlip()],
        [T.ScaleJitter(64, (0.7, 1.4)), T.RandomCrop(80, pad_if_needed=True, fill=FILL), T.RandomHorizontalFlip()],
        [T.RandomAffine(30, (0.1, 0.1), (0.9, 1.2), 10, fill=FILL)],
        [T.RandomRotation(180, expand=True, fill=FILL)],
        [T.RandomRotate90(), T.RandomResize(60, 90)],
        [T.RandomApply([T.Pad(9, FILL), T.RandomRotate90()]), T.RandomChoice([T.Resize(70), T.RandomVerticalFlip(1)])],
        [T.RandAugment(2, 4, fill=FILL)],
    ],
    ids=repr,
)
@pytest.mark.parametrize("key", ["image", (*KEY, "mask")])
def test_boxes_and_keypoints_stay_on_their_object_whatever_is_drawn(key, steps):
    arrays = marked_images()
    arrays["mask"] = [image[..., 0] for image in arrays["image"]]
    batch = one_batch(arrays, {key: steps}, {**KINDS, "mask": "mask"})
    for mask, boxes, points in zip(batch["mask"], batch["boxes"], batch["keypoints"], strict=True):
        pixels = np.argwhere(mask)[:, ::-1]
        np.testing.assert_allclose(boxes[0], [*pixels.min(axis=0), *pixels.max(axis=0) + 1], atol=2.3)
        # A crop that cuts the object moves the middle of what is left.
        if not (mask[[0, -1]].any() or mask[:, [0, -1]].any()):
            np.testing.assert_allclose(points[0], pixels.mean(axis=0), atol=2)


def test_boxes_alone_are_those_of_the_whole_batch():
    data, steps = bw.from_arrays(marked_images(8), kinds=KINDS), {KEY: [T.RandomResizedCrop(32)]}
    whole, alone = (
        next(iter(bw.Loader(data, 8, transforms=steps, output=output, seed=0))) for output in (None, "boxes")
    )
    assert_same(alone, whole["boxes"])


def test_a_keypoint_that_is_not_there_stays_so():
    points = np.array([[[0, 0, 0], [5, 6, 2]]], np.float32)
    assert moved([T.Pad(3)], keypoints=[points])["keypoints"].tolist() == [[[0, 0, 0], [8, 9, 2]]]


@pytest.mark.parametrize("module", [T, v2], ids=["ours", "pasted"])
@pytest.mark.parametrize("options", [{}, {"min_size": 5.5}, {"min_area": 140}])
def test_sanitising_drops_what_torchvision_drops_and_labels_with_it(module, options):
    steps = [[one.CenterCrop(16), one.SanitizeBoundingBoxes(**options)] for one in (module, v2)]
    found = moved(steps[0], labels=[np.arange(4)], iscrowd=[np.arange(4) > 2])
    image, boxes, _ = as_theirs()
    expected = v2.Compose(steps[1])({"image": image, "boxes": boxes, "labels": torch.arange(4)})
    kept = expected["labels"].numpy()
    assert 0 < len(kept) < 4
    assert_same([found["boxes"], found["labels"], found["iscrowd"]], [expected["boxes"].numpy(), kept, kept > 2])
    assert_same(found["keypoints"], POINTS[kept] - np.float32([17, 10]))


def test_boxes_are_lists_in_every_batch_even_if_empty_or_alike():
    arrays = {"image": noise((3, 37, 50, 3)), "boxes": [BOXES, BOXES[:0], BOXES], "labels": [[1] * 4, [], [2] * 4]}
    steps = {("image", "boxes"): [T.RandomHorizontalFlip(), T.SanitizeBoundingBoxes()]}
    data = bw.from_arrays(arrays, kinds={"boxes": "boxes"})
    batches = list(bw.Loader(data, 1, transforms=steps, to="torch", output=("boxes", "labels")))
    assert [[type(values) for values in batch] for batch in batches] == [[list, list]] * 3
    assert [tuple(boxes[0].shape) for boxes, _ in batches] == [(4, 4), (0, 4), (4, 4)]
    assert type(one_batch({"boxes": BOXES[None]}, None, {"boxes": "boxes"})["boxes"]) is list


def test_labels_that_are_out_of_step_name_their_row():
    with pytest.raises(bw.DataError, match="Row 0: it has 4 boxes, but 3 of 'labels'"):
        moved([T.SanitizeBoundingBoxes()], labels=[np.arange(3)])


@pytest.mark.parametrize(
    ("transforms", "kinds", "match"),
    [
        ({("image", "boxes"): [T.Resize(8)]}, None, "'boxes' or 'keypoints'"),
        ({"boxes": [T.Resize(8)]}, {"boxes": "boxes"}, "can only follow one"),
        ({("image", "boxes"): [T.Pad(2, padding_mode="reflect")]}, {"boxes": "boxes"}, "padding_mode='constant'"),
        (None, {"image": "boxes"}, "left, top, right, bottom"),
    ],
)
def test_boxes_that_cannot_follow_are_refused(transforms, kinds, match):
    with pytest.raises(ValueError, match=match):
        one_batch({"image": noise((1, 37, 50, 3)), "boxes": [BOXES]}, transforms, kinds)


def test_a_packed_file_keeps_boxes(tmp_path):
    data = bw.from_arrays(marked_images(4), kinds=KINDS)
    bw.write(tmp_path / "packed.h5", data)
    with bw.open(tmp_path / "packed.h5") as packed:
        assert packed.fields == data.fields
        assert_same(packed[:], data[:])
