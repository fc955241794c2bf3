"""RandomApply, RandomChoice and Views, which run other transforms, and MixUp and CutMix."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same
from tests.transforms.references import assert_same_distribution, copies, noise, one_batch

torch = pytest.importorskip("torch")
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


def test_views_draw_apart_and_leave_each_other_alone():
    views = {"dark": [T.ColorJitter((0, 0))], "same": [], "one": [T.RandomCrop(3)], "many": [T.RandomCrop(3)]}
    batch = one_batch({"x": copies(IMAGE, 40), "y": np.arange(40)}, T.Views("x", views, repeat={"many": 5}))
    assert set(batch) == {"y", *views}
    assert not batch["dark"].any()
    assert_same(batch["same"], copies(IMAGE, 40))
    assert batch["many"].shape == (40, 5, 3, 3, 3)
    windows = [IMAGE[top : top + 3, left : left + 3].tolist() for top in range(8) for left in range(10)]
    crops = np.concatenate([batch["one"][:, None], batch["many"]], axis=1)
    places = np.array([[windows.index(crop.tolist()) for crop in own] for own in crops])
    assert max((places[:, a] == places[:, b]).mean() for a in range(6) for b in range(a)) < 0.2


def test_views_decode_each_image_once(tmp_path):
    from PIL import Image

    for row in range(4):
        Image.fromarray(noise((30, 40, 3), seed=row)).save(tmp_path / f"{row}.jpg")
    stage = T.Views("image", {"a": [T.RandomResizedCrop(8)], "b": [T.RandomResizedCrop(4)]}, repeat={"b": 8})
    loader = bw.Loader(bw.open(tmp_path), 4, transforms=[stage, {"b": [T.ToFloat()]}], num_workers=0)
    (batch,) = loader
    assert (batch["b"].shape, batch["b"].dtype) == ((4, 8, 4, 4, 3), np.float32)
    assert loader.stats()["bytes_decoded"] == 4 * 30 * 40 * 3


def mixed(transform, batches, size=2):
    """Return batches in which sample `i` was an image full of `i`, with the label `i`."""
    labels = np.arange(batches * size) % size
    data = bw.from_arrays(
        {"image": np.ones((1, 3, 20, 30), "f4") * labels.astype("f4")[:, None, None, None], "label": labels}
    )
    return list(bw.Loader(data, size, transforms={("image", "label"): [transform]}, output=("image", "label"), seed=0))


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
@pytest.mark.parametrize("alpha", [0.2, 1.0])
def test_mixing_draws_as_torchvision_does_and_labels_tell_the_shares(name, alpha):
    found = mixed(getattr(T, name)(alpha, num_classes=2), 600)
    images, labels = torch.arange(2.0)[:, None, None, None].expand(2, 3, 20, 30), torch.arange(2)
    torch.manual_seed(0)
    expected = [getattr(v2, name)(alpha=alpha, num_classes=2)(images, labels) for _ in range(600)]

    def figures(batches):
        return [[float(y[0, 0]), float(x[0, 0, 0, 0]), float(x[0, 0, 10, 15])] for x, y in batches]

    assert_same_distribution(figures(found), figures(expected))
    for x, y in found:
        assert y.dtype == np.float32
        np.testing.assert_allclose(y, np.stack([1 - x.mean(axis=(1, 2, 3)), x.mean(axis=(1, 2, 3))], axis=1), atol=1e-5)


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_mixing_equals_torchvisions_for_the_same_draw(name, monkeypatch):
    arrays = {"image": noise((5, 3, 20, 30), "float32"), "label": np.arange(5)}
    batch = one_batch(arrays, {("image", "label"): [getattr(T, name)(4, num_classes=6)]})
    share = float(batch["label"][0, 0])
    assert 0 < share < 1
    changed = np.argwhere(batch["image"][0, 0] != arrays["image"][0, 0])
    box = (*changed.min(axis=0)[::-1], *changed.max(axis=0)[::-1] + 1)
    transform = getattr(v2, name)(num_classes=6)
    monkeypatch.setattr(transform, "make_params", lambda _: {"lam": share, "lam_adjusted": share, "box": box})
    for found, expected in zip(batch.values(), transform(*map(torch.from_numpy, arrays.values())), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    "transform",
    [
        T.RandomChoice([T.MixUp(9, 4), T.CutMix(9, 4)]),
        v2.RandomChoice([v2.MixUp(alpha=9, num_classes=4), v2.CutMix(alpha=9, num_classes=4)]),
    ],
)
def test_a_choice_of_mixing_is_drawn_for_the_whole_batch(transform):
    are_cut = np.array([[(image % 1 == 0).all() for image in images] for images, _ in mixed(transform, 200, 4)])
    assert (are_cut == are_cut[:, :1]).all()
    assert 0.35 < are_cut.mean() < 0.65


def test_labels_are_shares_in_a_batch_that_is_not_mixed_too():
    batches = mixed(T.RandomApply([T.MixUp(9, 2)]), 20)
    assert {(y.shape, y.dtype.name) for _, y in batches} == {((2, 2), "float32")}
    assert {bool(y[0, 0] == 1) for _, y in batches} == {False, True}


@pytest.mark.parametrize(
    ("arrays", "match"),
    [
        ({"x": noise((2, 8, 8, 3)), "y": np.arange(2)}, r"Put ToFloat\(\) before it"),
        ({"x": [noise((8, 8), "f4"), noise((9, 8), "f4")], "y": np.arange(2)}, "Resize or crop them"),
        ({"x": noise((2, 8, 8), "f4"), "y": np.array([0, 7])}, "7"),
    ],
)
def test_what_cannot_be_mixed_is_named(arrays, match):
    with pytest.raises(ValueError, match=match):
        one_batch(arrays, {("x", "y"): [T.MixUp(num_classes=2)]})
