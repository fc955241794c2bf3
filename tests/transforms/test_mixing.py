"""`MixUp` and `CutMix` against torchvision's."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.transforms.references import assert_same_distribution, noise, one_batch

torch = pytest.importorskip("torch")
v2 = pytest.importorskip("torchvision.transforms.v2")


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
