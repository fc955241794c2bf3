"""Masks, boxes, keypoints and the rows of objects stay with their image, or the loader says why they cannot."""

import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same
from tests.transforms.references import noise, one_batch

IMAGES = noise((16, 12, 14, 3))
BOXES = np.float32([[0, 0, 2, 2], [5, 4, 9, 8], [12, 10, 14, 12]])
PAIR = {"photo": IMAGES, "parts": IMAGES[..., 0]}
KINDS = {"parts": "mask"}
FLIP, CROP, RESIZE = T.RandomHorizontalFlip(), T.RandomCrop(6), T.Resize((8, 9), "nearest")


def with_boxes(**more):
    return bw.from_arrays({**PAIR, "boxes": [BOXES] * 16, **more}, kinds={**KINDS, "boxes": "boxes"})


def unchanged(values):
    return values


@pytest.mark.parametrize(
    "transforms",
    [
        {"photo": [RESIZE, CROP, FLIP]},
        {"photo": [T.RandomRotation(40, fill={"photo": 9, "parts": 9})]},
        {"photo": [T.RandomApply([CROP, RESIZE]), RESIZE, T.RandomRotate90(), CROP]},
        {"photo": [T.PerSample(unchanged), CROP, T.PerBatch(unchanged), FLIP]},
        {"parts": [T.PerSample(unchanged)], "photo": [CROP]},
        [T.PerBatch(unchanged), {"photo": [CROP]}],
        [{("photo", "parts"): [CROP]}, {"photo": [FLIP]}],
        [{"photo": [RESIZE], "parts": [RESIZE]}, {"photo": [FLIP]}],
        [{"photo": [T.Pad(1)]}, {"parts": [T.Pad(1, fill=0)]}],
        {"photo": [T.RandomVerticalFlip(1)], "parts": [T.RandomVerticalFlip(1)]},
        {"parts": [RESIZE, CROP, FLIP], "photo": [RESIZE, T.Cast("uint8"), CROP, FLIP]},
    ],
)
def test_a_mask_moves_once_with_its_image_whose_draws_stay(transforms):
    batch = one_batch(PAIR, transforms, KINDS, seed=0)
    assert not np.array_equal(batch["photo"], IMAGES)
    assert_same(batch["parts"], batch["photo"][..., 0])
    assert_same(batch["photo"], one_batch(PAIR, transforms, {"parts": "image"}, seed=0)["photo"])
    assert_same(one_batch(PAIR, transforms, KINDS, seed=0, output="parts"), batch["parts"])


def test_a_mask_takes_only_the_geometry():
    invert = T.PerSample(np.invert)
    steps = [T.RandomApply([T.RandomVerticalFlip(1), invert], 1), invert, T.ToFloat(), T.ChannelsFirst()]
    assert_same(one_batch(PAIR, {"photo": steps}, KINDS)["parts"], PAIR["parts"][:, ::-1])


def test_a_mask_may_keep_a_size_of_its_own():
    batch = one_batch(PAIR, {"photo": [T.Resize((24, 28))], "parts": [T.Resize((6, 7))]}, KINDS)
    assert_same(batch["parts"], PAIR["parts"][:, ::2, ::2])


def test_followers_do_not_break_fusion():
    photos = noise((16, 200, 200, 3))
    arrays = {"photo": photos, "parts": photos[..., 0].astype(np.int32), "boxes": [BOXES] * 16}
    data = bw.from_arrays(arrays, kinds={**KINDS, "boxes": "boxes"})
    steps = [T.RandomCrop(200, 2, fill={"mask": 255}), FLIP, T.ToFloat(), T.Normalize(0.5, 2), T.ChannelsFirst()]
    # The first batch loads the kernels.
    list(bw.Loader(data, 16, transforms={"photo": steps}, num_workers=0))
    tracemalloc.start()
    try:
        (batch,) = bw.Loader(data, 16, transforms={"photo": steps}, num_workers=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    read, delivered = (values["photo"].nbytes + values["parts"].nbytes for values in (arrays, batch))
    # A second pass over the photos or the masks would need another array, at least as large as the photos.
    assert peak < read + delivered + 0.75 * photos.nbytes


@pytest.mark.parametrize(
    ("output", "expected"), [("photo", {"photo"}), ("parts", {"parts"}), ("boxes", {"photo", "boxes"})]
)
def test_only_what_the_output_needs_is_read(output, expected):
    data, read = with_boxes(), set()

    def watch(name):
        return data.select(name).map({name: T.PerBatch(lambda values: read.add(name) or values)})

    watched = bw.zip(*map(watch, data.fields))
    assert watched.fields == data.fields
    read.clear()
    list(bw.Loader(watched, 16, transforms={"photo": [CROP, T.ToFloat()]}, output=output, seed=0))
    assert read == expected


@pytest.mark.parametrize(
    ("transforms", "match"),
    [
        ({"photo": [T.Pad(1)]}, "no fill"),
        ({"photo": [RESIZE, FLIP], "parts": [RESIZE]}, "other geometry"),
        ({"photo": [CROP], "parts": [T.RandomCrop(5)]}, "other geometry"),
        ({"photo": [RESIZE, CROP], "parts": [CROP]}, "other geometry"),
        ({"photo": [RESIZE], "parts": [T.PerSample(unchanged)]}, "your function"),
        ({"parts": [T.OneHot(256)], "photo": [FLIP]}, "converted"),
        ([T.Views("photo", {"view": [CROP]}), T.Stack(["view"], "photo")], "several views"),
    ],
)
def test_a_mask_that_cannot_follow_is_refused_only_if_it_is_read(transforms, match):
    data = bw.from_arrays(PAIR, kinds=KINDS)
    with pytest.raises(ValueError, match=match):
        bw.Loader(data, 16, transforms=transforms)
    assert len(next(iter(bw.Loader(data, 16, transforms=transforms, output="photo")))) == 16


def test_among_several_images_a_key_says_whose_the_mask_is():
    arrays = {**PAIR, "other": IMAGES}
    with pytest.raises(ValueError, match=r"may belong to 'other'.*\{\('other', 'parts'\): \[\]\}"):
        one_batch(arrays, {"photo": [FLIP]}, KINDS)
    assert_same(one_batch(arrays, {"photo": [FLIP], ("other", "parts"): []}, KINDS)["parts"], PAIR["parts"])
    batch = one_batch(arrays, {("photo", "other"): [FLIP]}, {**KINDS, "other": "image"})
    assert_same(batch["parts"], batch["other"][..., 0])


def test_a_mask_is_refused_beside_mixed_images():
    with pytest.raises(ValueError, match="cannot mix 'parts', whose kind is 'mask'"):
        one_batch({**PAIR, "label": np.arange(16)}, {("photo", "label"): [T.CutMix(num_classes=16)]}, KINDS)


def test_a_mask_that_is_not_padded_needs_no_fill():
    steps = [T.RandomCrop(6, pad_if_needed=True), T.Pad(1, padding_mode="edge"), T.PadToLongest()]
    batch = one_batch(PAIR, {("photo", "parts"): steps}, KINDS)
    assert_same(batch["parts"], batch["photo"][..., 0])


@pytest.mark.parametrize("key", ["parts", ("photo", "parts")])
def test_padding_masks_to_the_longest_needs_a_value(key):
    arrays = {name: [values[0], values[1, :5]] for name, values in PAIR.items()}
    with pytest.raises(ValueError, match=r"value=\{'image': 0, 'mask': 255\}"):
        one_batch(arrays, {key: [T.PadToLongest()]}, KINDS)
    assert (one_batch(arrays, {key: [T.PadToLongest({"mask": 255})]}, KINDS)["parts"][1, 5:] == 255).all()


@pytest.mark.parametrize("name", ["RandomHorizontalFlip", "RandomPerspective", "RandomRotation", "RandAugment"])
def test_a_mask_follows_pasted_steps_with_their_fill(name):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    step = getattr(v2, name)(*[30] * (name == "RandomRotation"))
    alone, keyed = (one_batch(PAIR, {key: step}, KINDS, seed=0) for key in ("photo", ("photo", "parts")))
    assert not np.array_equal(alone["parts"], PAIR["parts"])
    assert_same(alone, keyed)


def test_a_mask_is_never_left_behind_by_steps_without_a_kernel():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    flips = v2.RandomOrder([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()])
    batch = one_batch(PAIR, {"photo": flips}, KINDS)
    assert_same(batch["parts"], batch["photo"][:, 0])
    with pytest.raises(TypeError, match="Mask"):
        one_batch(PAIR, {"photo": v2.AutoAugment()}, KINDS)
    wrapped, elastic = T.PerSample(flips), v2.ElasticTransform()
    for steps in ({"photo": wrapped}, {"photo": wrapped, "parts": wrapped}, {"photo": elastic, "parts": elastic}):
        with pytest.raises(ValueError, match="moves the pixels of 'photo'"):
            one_batch(PAIR, steps, KINDS)


def test_fixed_geometry_in_a_per_sample_must_be_repeated_for_the_mask():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    crop = T.PerSample(v2.CenterCrop(6))
    with pytest.raises(ValueError, match=r"\('photo', 'parts'\), without PerSample"):
        one_batch(PAIR, {"photo": crop}, KINDS)
    for own_crop in (crop, T.CenterCrop(6)):
        batch = one_batch(PAIR, {"photo": crop, "parts": own_crop}, KINDS)
        assert_same(batch["parts"], batch["photo"][..., 0])
    sometimes = T.RandomApply([T.PerSample(v2.RandomVerticalFlip())])
    with pytest.raises(ValueError, match="without PerSample"):
        one_batch(PAIR, {"photo": sometimes, "parts": sometimes}, KINDS)


def test_pasted_code_of_the_users_is_not_given_the_mask():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    steps = [v2.Lambda(unchanged), v2.CenterCrop(6)]
    with pytest.raises(ValueError, match="meant for the image"):
        one_batch(PAIR, {"photo": steps}, KINDS)
    batch = one_batch(PAIR, {"photo": steps, "parts": [T.CenterCrop(6)]}, KINDS)
    assert_same(batch["parts"], batch["photo"][:, 0])


@pytest.mark.parametrize("size", [1, 16])
def test_every_row_of_an_object_is_dropped_with_its_box(size):
    # One image has as many words as boxes.
    words = [np.arange(3 + row) for row in range(16)]
    data = with_boxes(track=np.tile([7, 8, 9], (16, 1)), pose=[np.eye(3)] * 16, words=words, size=np.ones((16, 2)))
    steps = {"photo": [T.CenterCrop(6), T.SanitizeBoundingBoxes()]}
    cached = data.cache(transforms=steps)[:size]
    for batch in (next(iter(bw.Loader(data, size, transforms=steps))), cached):
        assert_same([batch["boxes"][0], batch["track"][0]], [np.float32([[1, 1, 5, 5]]), np.array([8])])
        assert_same(batch["pose"][0], np.eye(3)[1:2])
        assert_same([batch["words"], batch["size"]], [words[:size], np.ones((size, 2))])


def test_boxes_of_widths_and_heights_are_refused_and_the_advice_works():
    arrays = {"photo": IMAGES[:2], "boxes": [BOXES[:0], np.float32([[9, 2, 3, 4]])]}
    with pytest.raises(bw.DataError, match=r"row 1: .*width and height"):
        one_batch(arrays, {"photo": [FLIP]}, {"boxes": "boxes"})
    convert = T.PerSample(lambda boxes: np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]))
    stages = [{"boxes": [convert]}, {("photo", "boxes"): [T.Pad(1)]}]
    assert one_batch(arrays, stages, {"boxes": "boxes"})["boxes"][1].tolist() == [[10, 3, 13, 7]]


def test_a_keypoint_that_was_cut_off_stays_invisible():
    arrays = {"photo": IMAGES[:1], "joints": [np.float32([[4, 3, 1], [10, 5, 2], [9, 8, 2]])]}
    joints = one_batch(arrays, {"photo": [T.CenterCrop(6), T.Pad(4)]}, {"joints": "keypoints"})["joints"][0]
    assert joints[:, 2].tolist() == [1, 0, 2]


def poses(folder, *skeletons):
    """Return a COCO image with an object of each skeleton, whose keypoints have a y of 0, 1 and 2."""
    Image.fromarray(IMAGES[0]).save(folder / "a.png")
    entry = {"image_id": 1, "bbox": [0, 0, 9, 9], "keypoints": [5, 0, 2, 5, 1, 2, 5, 2, 2]}
    document = {
        "images": [{"id": 1, "file_name": "a.png", "height": 12, "width": 14}],
        "categories": [{"id": number, "keypoints": names} for number, names in enumerate(skeletons)],
        "annotations": [{**entry, "id": number, "category_id": number} for number in range(len(skeletons))],
    }
    (folder / "poses.json").write_text(json.dumps(document))
    return bw.open(folder / "poses.json")


def heights(data, *steps):
    return next(iter(bw.Loader(data, 1, transforms={"image": steps})))["keypoints"][0][0, :, 1].tolist()


@pytest.mark.parametrize(
    "names", [("left_ear", "right_ear"), ("LElbow", "RElbow"), ("paw.l", "paw.r"), ("EAR_LEFT", "EAR_RIGHT")]
)
def test_a_flip_exchanges_the_keypoints_that_coco_names(tmp_path, names):
    data, mirror = poses(tmp_path, [names[0], "tail", names[1]]), T.RandomHorizontalFlip(1)
    assert heights(data, mirror) == [2, 1, 0]
    assert heights(data, mirror, mirror) == heights(data, T.RandomHorizontalFlip(0)) == [0, 1, 2]


def test_the_sides_of_keypoints_survive_packing_and_caching(tmp_path):
    data = poses(tmp_path, ["nose", "left_eye", "right_eye"])
    bw.write(tmp_path / "packed.h5", data)
    with bw.open(tmp_path / "packed.h5") as packed:
        for copy in (packed, data.cache(), data.cache(tmp_path / "cache"), bw.concat([data, data])):
            assert heights(copy, T.RandomHorizontalFlip(1)) == [0, 2, 1]


def test_skeletons_that_differ_cannot_be_flipped(tmp_path):
    data = poses(tmp_path, ["left", "right", "top"], ["top", "left", "right"])
    assert heights(data, T.Pad(1)) == [1, 2, 3]
    with pytest.raises(ValueError, match="objects differ"):
        heights(data, T.RandomHorizontalFlip(1))


def test_joined_datasets_whose_skeletons_differ_cannot_be_flipped(tmp_path):
    parts = [poses(tmp_path, names) for names in (["left", "right", "top"], ["nose", "left_eye", "right_eye"])]
    with pytest.raises(ValueError, match="objects differ"):
        heights(bw.concat(parts), T.RandomHorizontalFlip(1))


@pytest.mark.parametrize("step", [T.ColorJitter(hue=0.1), T.RandomSolarize(0.5), T.TrivialAugmentWide()])
def test_a_change_of_colour_refuses_floats_of_another_range(step):
    with pytest.raises(bw.DataError, match=r"row 0: .*floats in 0\.\.1"):
        one_batch({"photo": IMAGES}, {"photo": [T.ToFloat(), T.Normalize(0.5, 0.25), step]})
    overshooting = [T.ToFloat(), T.Resize(30, "bicubic"), step]
    assert one_batch({"photo": IMAGES}, {"photo": overshooting})["photo"].std() > 0.1
