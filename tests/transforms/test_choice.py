"""`RandomApply` and `RandomChoice` draw which of their transforms each sample gets."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same
from tests.transforms.references import copies, noise, one_batch

v2 = pytest.importorskip("torchvision.transforms.v2")

IMAGE = noise((10, 12, 3))
MIRROR, UPEND = T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)
FORMS = [one.tolist() for one in (IMAGE, IMAGE[:, ::-1], IMAGE[::-1], IMAGE[::-1, ::-1])]


def whole_epoch(data, transforms, size, **options):
    batches = list(bw.Loader(data, size, shuffle=True, transforms=transforms, seed=0, **options))
    return {name: [sample for batch in batches for sample in batch[name]] for name in batches[0]}


@pytest.mark.parametrize(
    ("transform", "shares"),
    [
        (T.RandomApply([MIRROR, UPEND], 0.3), [0.7, 0, 0, 0.3]),
        (T.RandomChoice([MIRROR, UPEND]), [0, 0.5, 0.5, 0]),
        (T.RandomChoice([MIRROR, UPEND, [MIRROR, UPEND]], p=[1, 0, 3]), [0, 0.25, 0, 0.75]),
        (T.RandomApply([T.RandomApply([MIRROR]), T.RandomVerticalFlip()]), [0.625, 0.125, 0.125, 0.125]),
        (v2.RandomChoice([v2.RandomHorizontalFlip(1), v2.Identity()], p=[1, 4]), [0.8, 0.2, 0, 0]),
    ],
    ids=repr,
)
def test_each_sample_draws_its_choice_and_its_mask_follows(transform, shares):
    arrays = {"image": copies(IMAGE, 3000), "mask": copies(IMAGE[..., 0], 3000)}
    batch = one_batch(arrays, [{("image", "mask"): [transform]}, {"image": [T.ChannelsLast()]}], {"mask": "mask"})
    counts = np.bincount([FORMS.index(image.tolist()) for image in batch["image"]], minlength=4)
    np.testing.assert_allclose(counts / 3000, shares, atol=0.03)
    assert_same(batch["mask"], batch["image"][..., 0])


@pytest.mark.parametrize(
    "transforms",
    [
        {"x": [T.RandomApply([T.ColorJitter(0.4, 0.4), T.GaussianBlur(3)]), T.ToFloat()]},
        {"x": [T.RandomChoice([T.RandomCrop(4), T.Resize(6), T.PerSample(lambda x, rng: x[rng.integers(3) :])])]},
        T.Views("x", {"a": [T.RandomCrop(8)], "b": [T.RandomResizedCrop(4), T.RandomGrayscale(0.5)]}, {"b": 3}),
    ],
)
def test_a_sample_does_not_depend_on_the_batch_or_the_workers(transforms):
    data = bw.from_arrays({"x": noise((50, 10, 12, 3))})
    assert_same(whole_epoch(data, transforms, 7, num_workers=2), whole_epoch(data, transforms, 1, num_workers=0))


def test_choices_of_different_sizes_give_a_list_even_if_all_chose_alike():
    data = bw.from_arrays({"x": copies(IMAGE, 20)})
    batches = list(bw.Loader(data, 1, transforms={"x": [T.RandomApply([T.CenterCrop(4)])]}, output="x"))
    assert {(type(batch), batch[0].shape) for batch in batches} == {(list, (4, 4, 3)), (list, IMAGE.shape)}


def test_choices_must_agree_in_type():
    with pytest.raises(ValueError, match="Change the type and the layout before or after it"):
        one_batch({"x": copies(IMAGE, 2)}, {"x": [T.RandomApply([T.ToFloat()])]})
