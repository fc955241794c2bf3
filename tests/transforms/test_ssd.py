"""The steps of SSD's augmentation become kernels, which give torchvision's results and draw as it does."""

import itertools

import numpy as np
import pytest

import batchwell as bw
from tests.support import assert_same
from tests.transforms.references import assert_same_distribution, copies, difference, noise

torch = pytest.importorskip("torch")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")

# Each pixel has its row and its column, counted from 1, so a result shows where it was cut or placed.
GRID = np.stack([*np.indices((37, 50)) + 1, np.full((37, 50), 200)]).astype(np.uint8)
BOXES = np.float32([[5, 5, 20, 15], [18, 10, 45, 33], [40.5, 2.25, 48, 9.75]])
FILL = {tv_tensors.Image: (0, 0, 7), tv_tensors.Mask: 255}


def run(steps, count, image=GRID, boxes=BOXES):
    """Return the samples that the steps make of copies of one, with only kernels."""
    arrays = {"image": copies(image, count), "mask": copies(image[0], count), "boxes": [boxes] * count}
    data = bw.from_arrays(
        {**arrays, "labels": [np.arange(len(boxes))] * count}, kinds={"mask": "mask", "boxes": "boxes"}
    )
    loader = bw.Loader(data, count, transforms=v2.Compose(steps), seed=0, num_workers=0)
    (batch,) = loader
    assert loader.stats()["unfused"] == []
    return [{name: values[row] for name, values in batch.items()} for row in range(count)]


def their_sample(image=GRID):
    boxes = tv_tensors.BoundingBoxes(BOXES.copy(), format="XYXY", canvas_size=image.shape[1:])
    return {"image": tv_tensors.Image(image), "mask": tv_tensors.Mask(image[0]), "boxes": boxes}


def their_samples(steps, count, image=GRID):
    torch.manual_seed(0)
    sample = {**their_sample(image), "labels": torch.arange(3)}
    # Earlier releases of SanitizeBoundingBoxes take every mask to have a row for each box.
    del sample["mask"]
    results = (v2.Compose(steps)(sample) for _ in range(count))
    return [{name: value.numpy() for name, value in result.items()} for result in results]


def assert_as_with(step, params, sample):
    for name, value in their_sample().items():
        assert_same(sample[name], step.transform(value, params).numpy())


def test_zooming_out_pads_as_torchvision_does():
    step = v2.RandomZoomOut(FILL, p=0.8)
    for sample in run([step], 20):
        (top, left), (height, width) = np.argwhere(sample["image"][0])[0].tolist(), sample["mask"].shape
        assert_as_with(step, {"padding": [left, top, width - 50 - left, height - 37 - top]}, sample)


def test_a_crop_cuts_and_empties_boxes_as_torchvision_does():
    step, centres = v2.RandomIoUCrop(sampler_options=[0.0, 0.3]), (BOXES[:, :2] + BOXES[:, 2:]) / 2
    for sample in run([step], 40):
        (top, left), (height, width) = (sample["image"][:2, 0, 0] - 1).tolist(), sample["mask"].shape
        is_within = ((centres > (left, top)) & (centres < (left + width, top + height))).all(axis=1)
        params = {"top": top, "left": left, "height": height, "width": width}
        assert_as_with(step, params | {"is_within_crop_area": torch.from_numpy(is_within)}, sample)


@pytest.mark.parametrize(
    "steps",
    [
        [v2.RandomZoomOut(FILL, (1.2, 3), 0.7)],
        [v2.RandomIoUCrop()],
        [v2.RandomIoUCrop(0.5, 0.9, 1, 3, [0.2, 0.6], trials=3)],
        [v2.RandomZoomOut(FILL), v2.RandomIoUCrop(), v2.RandomHorizontalFlip()],
        [v2.Resize(30), v2.RandomHorizontalFlip(), v2.RandomApply([v2.RandomIoUCrop()]), v2.RandomZoomOut(FILL)],
    ],
)
def test_geometry_draws_as_torchvision_does(steps):
    def figures(sample):
        image, boxes = sample["image"], sample["boxes"]
        return [*image.shape[1:], *image.mean(axis=(1, 2)), *boxes.sum(axis=0), sample["labels"].sum(), len(boxes)]

    steps = [*steps, v2.SanitizeBoundingBoxes()]
    assert_same_distribution(list(map(figures, run(steps, 1500))), list(map(figures, their_samples(steps, 400))))


@pytest.mark.parametrize("before", [v2.Identity(), v2.RandomHorizontalFlip(), v2.Resize((74, 100), 0)], ids=repr)
def test_boxes_stay_on_their_objects_through_the_recipe(before):
    image = np.zeros((3, 37, 50), np.uint8)
    image[0, 5:15, 5:20] = image[1, 20:33, 28:45] = 255
    steps = [before, v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()]
    samples = run(steps, 40, image, np.float32([[5, 5, 20, 15], [28, 20, 45, 33]]))
    assert {len(sample["labels"]) for sample in samples} == {1, 2}
    for sample in samples:
        assert_same(sample["mask"], sample["image"][0])
        for box, label in zip(sample["boxes"].tolist(), sample["labels"], strict=True):
            pixels = np.argwhere(sample["image"][label])[:, ::-1]
            assert box == [*pixels.min(axis=0), *pixels.max(axis=0) + 1]


def test_the_recipe_is_the_same_in_any_batch_and_under_the_images_key():
    arrays = {"image": noise((8, 37, 50, 3)), "boxes": [BOXES.astype(np.int64)] * 8, "labels": [np.arange(3)] * 8}
    data = bw.from_arrays(arrays, kinds={"boxes": "boxes"})
    steps = [v2.RandomPhotometricDistort(), v2.RandomZoomOut((1, 2, 3)), v2.RandomIoUCrop(), v2.Resize((20, 20))]
    pipeline = v2.Compose([*steps, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    whole, singles = (bw.Loader(data, size, transforms={"image": pipeline}, seed=0) for size in (8, 1))
    (batch,) = whole
    assert (whole.stats()["unfused"], batch["boxes"][0].dtype) == ([], np.int64)
    for row, single in enumerate(singles):
        assert_same([values[0] for values in single.values()], [values[row] for values in batch.values()])


def test_a_crop_without_boxes_is_refused_as_by_torchvision():
    with pytest.raises(TypeError, match="bounding boxes"):
        list(bw.Loader(bw.from_arrays({"image": copies(GRID, 2)}), 2, transforms=v2.RandomIoUCrop(), seed=0))


def test_an_image_without_boxes_is_left_whole_or_refused():
    nothing = np.zeros((0, 4), np.float32)
    assert all(sample["image"].shape == GRID.shape for sample in run([v2.RandomIoUCrop()], 9, boxes=nothing))
    with pytest.raises(bw.DataError, match=r"'boxes', row 0: .*sampler_options"):
        run([v2.RandomIoUCrop(sampler_options=[0.5])], 2, boxes=nothing)


def test_a_huge_canvas_is_refused():
    with pytest.raises(bw.DataError, match=r"row 0: .*side_range"):
        run([v2.RandomZoomOut(side_range=(9000, 9000), p=1)], 2)


def test_distortion_gives_torchvisions_colours_in_each_order():
    image, amounts = noise((3, 9, 11)), {"brightness": 1.1, "contrast": 0.6, "saturation": 0.7, "hue": 0.04}
    step = v2.RandomPhotometricDistort(**{name: (amount, amount) for name, amount in amounts.items()}, p=1)
    params = {f"{name}_factor": amount for name, amount in amounts.items()}
    variants = [
        step.transform(torch.from_numpy(image), params | {"contrast_before": early, "channel_permutation": list(order)})
        for early, order in itertools.product((False, True), itertools.permutations(range(3)))
    ]
    errors = np.array(
        [[difference(ours["image"], theirs).mean() for theirs in variants] for ours in run([step], 99, image)]
    )
    assert max(errors.min(axis=0).max(), errors.min(axis=1).max()) < 0.05


def test_distortion_draws_as_torchvision_does():
    steps, image = [v2.RandomPhotometricDistort(hue=(-0.2, 0.1), p=0.6)], GRID * np.uint8([[[3]], [[2]], [[1]]])
    found, expected = run(steps, 1500, image), their_samples(steps, 600, image)
    assert_same_distribution(*([sample["image"][:, 30, 9] for sample in samples] for samples in (found, expected)))
