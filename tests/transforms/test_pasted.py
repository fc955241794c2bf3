"""Torchvision's own transforms, pasted in or under PerSample, give torchvision's results."""

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same, run_python
from tests.transforms.references import assert_same_distribution, copies, difference, noise, one_batch

torch = pytest.importorskip("torch")
v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")
IMAGES = noise((4, 37, 50, 3))
MASKS = IMAGES[..., 0] // 64
MEAN, STD = (0.5, 0.4, 0.3), (0.5, 1, 2)


def run(transforms, arrays=None, kinds=None, **options):
    """Return the one batch of tensors, and the steps that were not fused."""
    data = bw.from_arrays(arrays or {"image": IMAGES}, kinds=kinds)
    loader = bw.Loader(data, len(data), transforms=transforms, to="torch", **{"seed": 0, **options})
    (batch,) = loader
    return batch, loader.stats()["unfused"]


def assert_close(found, expected, levels):
    """Compare shape and type, and values to within some grey levels."""
    assert found.dtype == expected.dtype
    errors = difference(found.numpy(), expected.numpy()) * (255 if found.dtype.is_floating_point else 1)
    assert errors.max() <= levels + 1e-3


def fixed_steps(module):
    """Return steps that leave nothing to chance, each with its tolerance in grey levels."""
    return [
        (module.Resize(20), 2),
        (module.Resize((60, 41), module.InterpolationMode.BICUBIC), 2),
        (module.Resize(24, module.InterpolationMode.NEAREST), 0),
        (module.CenterCrop(21), 0),
        (module.CenterCrop((40, 55)), 0),
        (module.RandomCrop((41, 56), (3, 2), fill=9), 0),
        (module.RandomResizedCrop(16, (1, 1), (1, 1)), 2),
        (module.Pad((1, 2, 3, 4), padding_mode="reflect"), 0),
        (module.RandomHorizontalFlip(1), 0),
        (module.RandomVerticalFlip(1), 0),
        (module.RandomRotation((180, 180)), 0),
        (module.ColorJitter(brightness=(0.7, 0.7)), 1),
        (module.ColorJitter(contrast=(1.4, 1.4)), 1),
        (module.ColorJitter(saturation=(0.3, 0.3)), 2),
        (module.Grayscale(), 1),
        (module.Grayscale(3), 1),
        (module.RandomGrayscale(1), 1),
        (module.GaussianBlur(5, 1.2), 1),
        (module.RandomSolarize(100, 1), 0),
        (module.RandomPosterize(3, 1), 0),
        (module.RandomInvert(1), 0),
        (module.RandomEqualize(1), 0),
        (module.RandomAutocontrast(1), 1),
        (module.RandomAdjustSharpness(1.6, 1), 2),
        (module.RandomApply([module.RandomHorizontalFlip(1), module.CenterCrop(9)], 1), 0),
    ]


@pytest.mark.parametrize("module", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("place", range(len(fixed_steps(v2))))
@pytest.mark.parametrize("of_pil", [False, True], ids=["tensors", "PIL"])
def test_a_known_step_is_fused_and_gives_torchvisions_result(module, place, of_pil):
    step, levels = fixed_steps(module)[place]
    pipeline = module.Compose([step, module.PILToTensor()] if of_pil else [module.PILToTensor(), step])
    batch, unfused = run({"image": pipeline})
    assert unfused == []
    for found, image in zip(batch["image"], IMAGES, strict=True):
        assert_close(found, pipeline(Image.fromarray(image)), levels)


@pytest.mark.parametrize(
    "keyed", [lambda steps: {"image": steps}, lambda steps: {"image": [steps]}, lambda steps: steps]
)
@pytest.mark.parametrize(
    "pipeline",
    [
        v1.Compose([v1.CenterCrop(30), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
        v1.Compose([v1.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.Normalize(MEAN, STD)]),
        v2.Compose([v2.ToImage(), v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])]),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float64), v2.ToPureTensor()]),
        v2.Compose([v2.ToImage(), torch.nn.Sequential(v2.CenterCrop(8), v2.RandomVerticalFlip(1))]),
    ],
)
def test_a_pipeline_gives_torchvisions_layout_and_type(pipeline, keyed):
    batch, unfused = run(keyed(pipeline), {"image": IMAGES, "label": np.arange(4)})
    assert (unfused, batch["label"].tolist()) == ([], [0, 1, 2, 3])
    assert_close(batch["image"], torch.stack([pipeline(Image.fromarray(image)) for image in IMAGES]), 0)


def test_the_transforms_of_pretrained_weights_are_fused():
    from torchvision.models import ResNet18_Weights

    pipeline = ResNet18_Weights.DEFAULT.transforms()
    batch, unfused = run({"image": pipeline})
    assert unfused == []
    assert_close(batch["image"], torch.stack([pipeline(Image.fromarray(image)) for image in IMAGES]), 2 / 0.22)


class Flipping(v2.RandomHorizontalFlip):
    """A subclass may do anything, so it has no kernel."""


class Negated(v2.RandomHorizontalFlip):
    def transform(self, inpt, params):
        return 255 - inpt


@pytest.mark.parametrize(
    ("steps", "names"),
    [
        ([v1.CenterCrop(20), v1.Lambda(lambda image: image.rotate(90)), v1.ToTensor()], ["Lambda"]),
        ([v1.ToTensor(), lambda tensor: tensor[:2] * 2, v1.CenterCrop(9)], ["<lambda>"]),
        ([v2.ToImage(), v2.Grayscale(), v2.RandomApply([v2.RGB()], 1), v2.RandomVerticalFlip(1)], ["RGB"]),
        ([v2.ToImage(), Negated(1)], ["Negated"]),
        ([v1.RandomRotation((9, 9), v1.InterpolationMode.BICUBIC), v1.ToTensor()], ["RandomRotation"]),
        ([v2.ToImage(), v2.ToDtype(torch.int16, scale=True)], ["ToDtype"]),
        (
            [v1.FiveCrop(8), v1.Lambda(lambda crops: torch.stack([v1.ToTensor()(crop) for crop in crops]))],
            ["FiveCrop", "Lambda"],
        ),
    ],
)
def test_other_steps_get_what_they_expect_and_are_named(steps, names):
    pipeline = v1.Compose(steps)
    batch, unfused = run({"image": pipeline})
    assert unfused == names
    assert_close(batch["image"], torch.stack([pipeline(Image.fromarray(image)) for image in IMAGES]), 0)


def to_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def expects(kind):
    """Return a step that passes only an image of exactly this class."""

    def check(image):
        assert type(image) is kind
        return image

    return check


def assert_as_in_its_compose(steps, start=Image.fromarray, levels=0):
    """Compare a pasted Compose with the same one called on each image, and return the steps that were not fused."""
    pipeline = v2.Compose(steps)
    batch, unfused = run({"image": pipeline})
    assert_close(batch["image"], torch.stack([pipeline(start(image)) for image in IMAGES]), levels)
    return unfused


@pytest.mark.parametrize(
    "steps",
    [
        [v2.CenterCrop(9), to_tensor, v2.Normalize(MEAN, STD)],
        [v2.Resize(24, v2.InterpolationMode.NEAREST), to_tensor],
        [to_tensor, v1.CenterCrop(9), expects(torch.Tensor), v1.RandomVerticalFlip(1)],
        [lambda image: image.rotate(90), v2.CenterCrop(9), expects(Image.Image), to_tensor, v2.Normalize(MEAN, STD)],
        [v1.PILToTensor(), v2.functional.to_pil_image, v2.CenterCrop(9), expects(Image.Image), v1.ToTensor()],
        [v2.functional.to_image, v2.CenterCrop(9), expects(tv_tensors.Image), v2.ToPureTensor(), expects(torch.Tensor)],
        [lambda image: np.array(image)[::-1].copy(), v1.ToTensor(), v1.CenterCrop(9)],
        [v2.functional.pil_to_tensor, v2.Pad(2, {torch.Tensor: 7, "others": 1})],
    ],
)
def test_an_unknown_step_gets_what_the_one_before_returned_and_known_ones_stay_fused(steps):
    assert assert_as_in_its_compose(steps) == list(
        dict.fromkeys(step.__name__ for step in steps if hasattr(step, "__name__"))
    )


@pytest.mark.parametrize(
    "steps",
    [
        [lambda image: image.convert("HSV"), v2.CenterCrop(9), lambda image: image.convert("RGB"), v1.ToTensor()],
        [v1.ToTensor(), lambda tensor: tensor.permute(1, 2, 0).numpy(), v1.ToTensor()],
        [lambda image: [image, image.rotate(90)], v2.PILToTensor(), torch.stack],
        [lambda image: image if np.array_equal(image, IMAGES[0]) else v2.functional.to_image(image), v2.ToImage()],
        [v2.RandomChoice([v2.Lambda(to_tensor), v2.Lambda(to_tensor)]), v2.CenterCrop(9), expects(torch.Tensor)],
    ],
)
def test_what_no_field_can_hold_goes_on_through_torchvision(steps):
    assert assert_as_in_its_compose(steps)


def as_image(pixels):
    return tv_tensors.Image(torch.from_numpy(pixels).permute(2, 0, 1))


@pytest.mark.parametrize("step", [lambda tensor: tensor.flip(-1), Flipping(1)])
def test_a_pipeline_that_never_converts_pil_images_gets_tensors(step):
    steps = [v2.Pad(1, {tv_tensors.Image: 9}), step, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    assert len(assert_as_in_its_compose(steps, as_image)) == 1


def test_a_step_that_fails_in_any_form_raises_its_own_error():
    with pytest.raises(ZeroDivisionError):
        run({"image": v2.Compose([lambda image: 1 / 0, v2.Normalize(MEAN, STD)])})


def test_an_unknown_step_changes_no_draws_of_the_steps_after_it():
    def after(first):
        return run({"image": [v2.Compose([first, v2.RandomCrop(20), v2.ToImage()]), T.RandomCrop(5)]}, seed=1)[0]

    assert torch.equal(after(lambda image: image)["image"], after(v2.Identity())["image"])


@pytest.mark.parametrize(
    ("steps", "start"),
    [
        ([v2.Pad(1, {Image.Image: 9, torch.Tensor: 5}), v2.ToImage()], Image.fromarray),
        ([v2.ToImage(), v2.Pad(1, {torch.Tensor: 9, tv_tensors.Video: 7, "others": 5})], Image.fromarray),
        ([v2.ToImage(), v2.ToPureTensor(), v2.Pad(1, {tv_tensors.Image: 9, torch.Tensor: 5})], Image.fromarray),
        ([v2.PILToTensor(), v2.ToDtype({torch.Tensor: torch.float64, "others": None})], Image.fromarray),
        ([v2.Pad(1, {torch.Tensor: 9})], lambda pixels: as_image(pixels).as_subclass(torch.Tensor)),
    ],
)
def test_an_argument_that_is_keyed_by_class_follows_the_images_class(steps, start):
    assert assert_as_in_its_compose(steps, start) == []


def test_a_video_takes_the_argument_for_videos():
    data = bw.from_arrays({"clip": IMAGES[None]}, axes={"clip": "thwc"})
    (batch,) = bw.Loader(data, 1, transforms={"clip": v2.Pad(1, {tv_tensors.Video: 7, tv_tensors.Image: 9})})
    assert batch["clip"][0, :, :, 0, 0].tolist() == [[7] * 3] * 4


@pytest.mark.parametrize(
    "steps",
    [
        [v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True), v2.Normalize(MEAN, STD), v2.CenterCrop(9)],
        [v2.ToImage(), v2.ToDtype(torch.bfloat16), v2.RandomApply([v2.RandomVerticalFlip(1)], 1)],
        [v1.ToTensor(), torch.Tensor.bfloat16, v1.RandomHorizontalFlip(1), lambda tensor: tensor / 3],
        [v2.ToImage(), v2.ToDtype(torch.bfloat16), v2.ToDtype(torch.float32)],
    ],
)
def test_bfloat16_is_kept(steps):
    pipeline = v2.Compose(steps)
    expected = torch.stack([pipeline(Image.fromarray(image)) for image in IMAGES])
    torch.testing.assert_close(run({"image": pipeline})[0]["image"], expected, rtol=0, atol=0)


def test_a_cast_to_float32_ends_bfloat16():
    assert run({"image": [v2.ToDtype(torch.bfloat16), T.Cast("float32")]})[0]["image"].dtype == torch.float32


def sanitized(steps):
    boxes = [np.float32([[0, 0, 3, 3], [20, 15, 30, 22]])] * 4
    arrays = {"image": IMAGES, "boxes": boxes, "labels": [np.array([1, 2])] * 4, "track": [np.array([3, 4])] * 4}
    batch, _ = run(v2.Compose([v2.ToImage(), v2.CenterCrop(16), *steps]), arrays, {"boxes": "boxes"})
    assert len(batch["boxes"][0]) == 1
    return batch["labels"][0].tolist(), batch["track"][0].tolist()


@pytest.mark.parametrize("before", [v2.Identity(), v2.ConvertBoundingBoxFormat("XYWH"), Flipping(0)], ids=repr)
@pytest.mark.parametrize(
    ("getter", "expected"),
    [
        ("default", ([2], [3, 4])),
        (None, ([1, 2], [3, 4])),
        (lambda sample: sample["track"], ([1, 2], [4])),
        (lambda sample: (sample[1]["labels"], sample["target"]["track"]), ([2], [4])),
        (lambda sample: sample[2], ([2], [3, 4])),
    ],
)
def test_sanitising_drops_the_rows_that_its_labels_getter_names(before, getter, expected):
    assert sanitized([before, v2.SanitizeBoundingBoxes(labels_getter=getter)]) == expected


def test_a_labels_getter_that_names_no_field_is_refused():
    with pytest.raises(ValueError, match="labels_getter"):
        sanitized([v2.SanitizeBoundingBoxes(labels_getter=lambda sample: sample["tracks"])])


def test_mixing_takes_the_labels_that_its_labels_getter_names():
    arrays = {"image": IMAGES, "label": np.arange(4), "coarse": np.arange(4) % 2}
    batch, _ = run(v2.CutMix(num_classes=2, labels_getter=lambda batch: batch["coarse"]), arrays)
    assert (batch["label"].shape, batch["coarse"].shape) == ((4,), (4, 2))


def test_an_unfused_step_repeats_with_the_seed_on_any_workers():
    steps = {"image": v2.Compose([v2.RandomPerspective(p=1), v2.RandomChannelPermutation(), v2.ToImage()])}
    data = bw.from_arrays({"image": copies(IMAGES[0], 12)})
    before = torch.get_rng_state()
    inline, threads, other = (
        np.concatenate(list(bw.Loader(data, size, transforms=steps, output="image", num_workers=workers, seed=seed)))
        for size, workers, seed in ((12, 0, 0), (2, 2, 0), (12, 0, 1))
    )
    assert_same(threads, inline)
    assert len({image.tobytes() for image in [*inline, *other]}) == 24
    assert torch.equal(torch.get_rng_state(), before)


def test_a_pasted_recipe_draws_as_torchvision_does():
    steps = [v2.RandomResizedCrop(12), v2.RandomHorizontalFlip(), v2.RandomApply([v2.ColorJitter(0.4, 0.4)], 0.8)]
    pipeline = v2.Compose([*steps, v2.RandAugment(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    image = np.asarray(Image.fromarray(noise((3, 4, 3))).resize((50, 37)))
    found = run({"image": pipeline}, {"image": copies(image, 800)})[0]["image"]
    torch.manual_seed(0)
    expected = torch.stack([pipeline(Image.fromarray(image)) for _ in range(800)])
    assert_same_distribution(
        *(torch.cat([x.mean((2, 3)), x.std((2, 3)), x[:, :, 6, 2]], 1).numpy() for x in (found, expected))
    )


@pytest.mark.parametrize(
    "fill", [9, {tv_tensors.Image: (1, 2, 3), tv_tensors.Mask: 255}, {tv_tensors.Mask: 255, "others": 4}]
)
@pytest.mark.parametrize("keyed", [lambda steps: {("image", "mask"): steps}, lambda steps: steps])
def test_a_mask_is_treated_as_torchvisions(fill, keyed):
    types = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    steps = [
        v2.Resize(20),
        v2.Pad(2, fill),
        v2.RandomInvert(1),
        v2.ToDtype(types, scale=True),
        v2.Normalize(MEAN, (1,) * 3),
    ]
    pipeline = v2.Compose([v2.ToImage(), *steps])
    batch, unfused = run(keyed(pipeline), {"image": IMAGES, "mask": MASKS}, {"mask": "mask"})
    assert unfused == []
    for row in range(4):
        image, mask = pipeline(Image.fromarray(IMAGES[row]), tv_tensors.Mask(MASKS[row]))
        assert_close(batch["image"][row], image, 2)
        assert_close(batch["mask"][row], mask, 0)


@pytest.mark.parametrize(
    "stage",
    [
        {("image", "mask", "boxes"): [Flipping(), T.ChannelsLast()]},
        T.PerSample(v2.RandomHorizontalFlip()),
        T.PerSample(v2.RandomHorizontalFlip(), input="torch"),
        T.PerSample(v2.Compose([v2.RandomHorizontalFlip()]), input="pil"),
    ],
)
def test_code_that_runs_for_each_sample_moves_masks_and_boxes_with_the_image(stage):
    arrays = {"image": copies(IMAGES[0], 30), "mask": copies(MASKS[0], 30), "boxes": [np.float32([[1, 2, 9, 8]])] * 30}
    batch = one_batch(arrays, stage, {"image": "image", "mask": "mask", "boxes": "boxes"})
    flipped = np.array([(image != IMAGES[0]).any() for image in batch["image"]])
    assert 5 < flipped.sum() < 25
    assert_same(batch["mask"].reshape(30, 37, 50), batch["image"][..., 0] // 64)
    assert [box.tolist() for box in batch["boxes"]] == [[[41, 2, 49, 8]] if one else [[1, 2, 9, 8]] for one in flipped]


@pytest.mark.parametrize("module", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("input", ["numpy", "torch", "pil"])
def test_a_transform_under_per_sample_acts_on_the_image_in_its_layout(module, input):
    batch = one_batch({"image": IMAGES}, {"image": [T.PerSample(module.RandomHorizontalFlip(1), input=input)]})
    assert_same(batch["image"], IMAGES[:, :, ::-1])


@pytest.mark.parametrize("step", [T.PerSample(lambda x: x[::-1]), v2.Lambda(lambda x: x), Flipping()])
def test_a_field_whose_shapes_vary_is_a_list_in_every_batch(step):
    data = bw.from_arrays({"x": [IMAGES[0], IMAGES[1], IMAGES[2, :20], IMAGES[3]]})
    assert [type(batch) for batch in bw.Loader(data, 2, transforms={"x": [step]}, output="x")] == [list, list]


def test_a_first_version_step_that_cannot_keep_fields_in_step_is_refused():
    with pytest.raises(ValueError, match=r"Import it from torchvision\.transforms\.v2"):
        run({("image", "mask"): v1.RandomPerspective()}, {"image": IMAGES, "mask": MASKS}, {"mask": "mask"})


def test_a_pipeline_with_no_key_does_not_guess_among_fields():
    with pytest.raises(ValueError, match="Say which fields"):
        run(v2.RandomHorizontalFlip(), {"image": IMAGES, "other": MASKS})


def test_a_cache_tells_pasted_pipelines_apart(tmp_path):
    data = bw.from_arrays({"image": IMAGES})
    for size in (8, 12):
        with data.cache(tmp_path / "cache.h5", transforms={"image": v2.Compose([v2.CenterCrop(size)])}) as cached:
            assert cached[0]["image"].shape == (3, size, size)


def test_our_transforms_work_without_torchvision():
    code = """
        import sys
        sys.modules["torch"] = sys.modules["torchvision"] = None
        import numpy as np, batchwell as bw
        T = bw.transforms
        steps = [T.RandomApply([T.PerSample(lambda x: x + 1)], 1)]
        print(*next(iter(bw.Loader(bw.from_arrays({"x": np.arange(2)}), 2, transforms={"x": steps}, output="x"))))
    """
    assert run_python(code).split() == ["1", "2"]
