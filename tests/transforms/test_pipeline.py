"""Tests stages, shared draws, and users' own functions."""

import random

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same, numbered_images

X = numbered_images(12, (8, 10, 3))
PAIRS = bw.from_arrays({"image": X, "mask": X[..., 2], "y": np.arange(12)}, kinds={"mask": "mask"})


def batch_of(transforms, data=PAIRS, **options):
    return next(iter(bw.Loader(data, 12, transforms=transforms, **{"seed": 0, **options})))


def test_a_mask_shares_draws_and_keeps_its_values():
    moves = [T.RandomCrop(6, 2, fill={"mask": 0}), T.RandomHorizontalFlip()]
    batch = batch_of({("image", "mask"): [*moves, T.ToFloat(), T.Normalize(0, 1 / 255)]})
    assert_same(batch["image"][..., 2].round().astype("u1"), batch["mask"])
    assert_same(batch_of({"image": moves})["image"][..., 2], batch["mask"])


def test_sharing_needs_a_kind_and_equal_sizes():
    with pytest.raises(ValueError, match=r"kinds=\{'other': 'mask'\}"):
        bw.Loader(bw.from_arrays({"image": X, "other": X}), 2, transforms={("image", "other"): [T.RandomCrop(4)]})
    halved = bw.from_arrays({"image": X, "mask": X[:, ::2, ::2, 0]}, kinds={"mask": "mask"})
    for first in (T.RandomCrop(4), T.Resize(4)):
        with pytest.raises(bw.DataError, match="aligned"):
            bw.Loader(halved, 2, transforms={("image", "mask"): [first]})
    ragged = bw.from_arrays({"image": X[:2], "mask": [X[0, ..., 0], X[1, 1:, :, 0]]}, kinds={"mask": "mask"})
    for before in ([], [T.ToFloat()], [T.PadToLongest({"mask": 0})]):
        with pytest.raises(bw.DataError, match=r"Row 1.*aligned"):
            batch_of({("image", "mask"): [*before, T.RandomCrop(4)]}, ragged)
    assert batch_of({("image", "mask"): [T.Resize((6, 6)), T.RandomCrop(4)]}, halved)["mask"].shape == (12, 4, 4)


def test_stages_run_in_order_and_may_change_the_fields():
    stages = [
        {"image": [T.CenterCrop(6)]},
        T.PerSample(lambda sample: {"left": sample["image"][:, :2], "name": f"row {sample['y']}"}),
        {"left": [T.ChannelsFirst()]},
        T.PerBatch(lambda batch: {**batch, "total": batch["left"].sum()}),
    ]
    left = X[:, 1:7, 2:4].transpose(0, 3, 1, 2)
    assert_same(batch_of(stages), {"left": left, "name": [f"row {n}" for n in range(12)], "total": left.sum()})


def test_the_layout_that_a_function_leaves_is_found_again():
    data = bw.from_arrays({"image": X}, axes={"image": "hwc"})
    chain = [T.PerSample(lambda x: x.transpose(2, 0, 1)), T.RandomHorizontalFlip(1)]
    assert_same(batch_of({"image": chain}, data)["image"], X.transpose(0, 3, 1, 2)[..., ::-1])


@pytest.mark.parametrize("first", [False, True])
def test_pil_functions_keep_the_layout(first):
    chain = [T.ChannelsFirst()] * first + [T.PerSample(lambda image: image.transpose(Image.FLIP_TOP_BOTTOM), "pil")]
    assert_same(batch_of({"image": chain})["image"], X[:, ::-1].transpose(0, 3, 1, 2) if first else X[:, ::-1])


def test_torchvision_code_runs_unchanged():
    torch, v2 = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2")
    pipeline = v2.Compose([v2.Resize(4), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    expected = np.stack([pipeline(Image.fromarray(image)).numpy() for image in X])
    assert_same(batch_of({"image": [T.PerSample(pipeline, "pil")]}, output="image"), expected)
    steps = [T.ChannelsFirst(), T.PerSample(v2.RandomHorizontalFlip(1), "torch")]
    assert_same(batch_of({"image": steps}, output="image", num_workers=0), X.transpose(0, 3, 1, 2)[..., ::-1])
    both = batch_of([T.PerSample(v2.RandomVerticalFlip(1), "pil")], num_workers=0)
    assert_same(both, {"image": X[:, ::-1], "mask": X[:, ::-1, :, 2], "y": np.arange(12)})


def test_rng_is_keyed_by_position():
    noise = {"y": [T.PerSample(lambda y, rng: rng.random())]}
    whole = batch_of(noise)["y"]
    assert len(set(whole)) == 12
    assert_same(np.concatenate(list(bw.Loader(PAIRS, 5, transforms=noise, output="y", seed=0))), whole)
    assert not np.isin(batch_of(noise, seed=1)["y"], whole).any()
    shifted = bw.Loader(
        PAIRS, 6, transforms={"y": [T.PerBatch(lambda y, rng: y * 0 + rng.random())]}, output="y", seed=0
    )
    assert len({batch[0] for _ in range(2) for batch in shifted}) == 4


def test_inline_work_seeds_the_global_generators_and_restores_them():
    noise = {"y": [T.PerSample(lambda y: random.random() + np.random.random())]}
    before = random.getstate()
    assert_same(batch_of(noise, num_workers=0)["y"], batch_of(noise, num_workers=0)["y"])
    assert random.getstate() == before


def test_a_function_cannot_share_its_memory_with_the_caller():
    scratch = np.zeros(4, np.int64)

    def into_scratch(y):
        scratch[:] = y
        return scratch

    batches = list(bw.Loader(PAIRS, 4, transforms={"y": [T.PerBatch(into_scratch)]}, output="y", num_workers=0))
    assert_same(np.concatenate(batches), np.arange(12))


@pytest.mark.parametrize(
    ("transforms", "error", "message"),
    [
        ({"image": [lambda x: x]}, TypeError, "PerSample.*PerBatch"),
        (lambda x: x, TypeError, "PerSample.*PerBatch"),
        ({"image": [T.ToFloat]}, TypeError, r"ToFloat\(\.\.\.\)"),
        ([T.ToFloat()], TypeError, "which field"),
        ({"imag": [T.ToFloat()]}, ValueError, "Did you mean 'image'"),
        ({("image", "mask"): [T.PerSample(abs)]}, ValueError, "stage of its own"),
        ({"image": [T.ToFloat(), T.PerSample(abs, "pil")]}, ValueError, "Pillow cannot hold"),
    ],
)
def test_mistakes_are_refused_when_the_loader_is_made(transforms, error, message):
    with pytest.raises(error, match=message):
        bw.Loader(PAIRS, 2, transforms=transforms)


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ({"y": [T.PerSample(lambda y: None)]}, "returned None"),
        ({"y": [T.PerBatch(lambda y: y[:2])]}, "each of the 12"),
        ([T.PerBatch(lambda batch: {"image": batch["image"][:1]}), {"image": [T.CenterCrop(2)]}], "last stage"),
        ([T.PerSample(lambda sample: sample["y"])], "takes and returns a dict"),
    ],
)
def test_wrong_results_are_errors(transforms, message):
    with pytest.raises((TypeError, ValueError), match=message):
        batch_of(transforms)


def test_nested_results_belong_to_the_caller():
    scratch = np.zeros(4, np.int64)

    def nest(batch):
        scratch[:] = batch["y"]
        return {"nested": {"y": (scratch[::-1],)}}

    found = [batch["nested"]["y"][0] for batch in bw.Loader(PAIRS, 4, transforms=T.PerBatch(nest), num_workers=0)]
    assert_same(np.stack(found), np.arange(12).reshape(3, 4)[:, ::-1])
    assert found[0].flags.c_contiguous


def test_axes_survive_a_change_of_channels():
    data = bw.from_arrays({"image": X}, axes={"image": "hwc"})
    assert batch_of({"image": [T.PerSample(lambda x: x[..., :2]), T.CenterCrop(4)]}, data)["image"].shape == (
        12,
        4,
        4,
        2,
    )


@pytest.mark.parametrize("texts", [["a bb", "", "ccc a dddd"], ["a bb", "bb a", "ccc a"]])
@pytest.mark.parametrize("is_stage", [False, True])
def test_lists_of_numbers_from_a_batch_function_can_be_padded(texts, is_stage):
    def tokenize(batch):
        return [[len(word) for word in text.split()] for text in batch]

    first = T.PerBatch(lambda batch: {"x": tokenize(batch["x"])}) if is_stage else {"x": [T.PerBatch(tokenize)]}
    (batch,) = bw.Loader(bw.from_arrays({"x": texts}), 3, transforms=[first, {"x": [T.PadToLongest(-1)]}])
    assert batch["x"].dtype == np.int64
    assert [row[row >= 0].tolist() for row in batch["x"]] == tokenize(texts)


def test_lists_of_words_from_a_batch_function_stay_lists():
    split = T.PerBatch(lambda texts: [text.split() for text in texts])
    (batch,) = bw.Loader(bw.from_arrays({"x": ["a b", ""]}), 2, transforms={"x": [split]})
    assert batch["x"] == [["a", "b"], []]


def test_a_bad_row_is_named_with_the_file_of_its_field(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((2, 4)))
    np.save(tmp_path / "y.npy", np.array([1, 3]))
    data = bw.zip(*(bw.open(tmp_path / f"{name}.npy").rename({"data": name}) for name in "xy"))
    with pytest.raises(bw.DataError, match=r"Row 1: .*label 3.* stored at .*y\.npy"):
        list(bw.Loader(data, 2, transforms={"y": T.OneHot(3)}))
