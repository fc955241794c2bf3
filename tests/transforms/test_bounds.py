"""Kernels have no bounds checks, so neither a changed argument nor a misdescribed batch may reach one."""

import copy
import inspect

import numpy as np
import pytest

import batchwell as bw
from batchwell import ext
from batchwell import transforms as T
from tests.support import assert_same

X = np.random.default_rng(0).integers(0, 256, (4, 12, 12, 3), np.uint8)
KERNELS = [T.Resize(8), T.RandomResizedCrop(8), T.RandomCrop(8), T.RandomAffine(30), T.RandomErasing(1), T.Grayscale()]
KERNELS += [T.Pad(2), T.GaussianBlur(5), T.RandomRotate90(), T.RandomGrayscale(1)]


def loader_of(*steps, x=X):
    data = bw.from_arrays({"x": x}, axes={"x": "hwc"})
    return bw.Loader(data, 4, transforms={"x": steps}, output="x", seed=0, num_workers=0)


def batch_of(*steps, x=X):
    return next(iter(loader_of(*steps, x=x)))


@pytest.mark.parametrize(
    ("kind", "first", "name", "value"),
    [
        (T.Resize, {"size": 8}, "size", 4),
        (T.Resize, {"size": 8}, "interpolation", 0),
        (T.RandomResizedCrop, {"size": 8}, "size", [6]),
        (T.RandomCrop, {"size": 8}, "padding", 3),
        (T.RandomAffine, {"degrees": 5}, "center", np.array([1, 2])),
        (T.ColorJitter, {}, "hue", 0.2),
        (T.RandAugment, {}, "magnitude", 20),
        (T.PerSample, {"fn": abs}, "fn", lambda x, rng: x + rng.random()),
    ],
)
def test_an_argument_cannot_be_assigned(kind, first, name, value):
    transform = kind(**first)
    for same in (transform, copy.deepcopy(transform)):
        with pytest.raises(AttributeError, match=f"immutable, so its {name}"):
            setattr(same, name, value)
    assert_same(batch_of(transform), batch_of(kind(**first)))


@pytest.mark.parametrize(
    ("kind", "first", "name", "value"),
    [
        (T.Resize, {}, "size", (0, -1)),
        (T.RandomCrop, {"size": 8}, "padding", (-9, 0, 0, 0)),
        (T.RandomResizedCrop, {"size": 8}, "ratio", (-1, 1)),
        (T.RandomAffine, {"degrees": 5}, "center", (1,)),
        (T.RandomAffine, {"degrees": 5}, "fill", ()),
        (T.RandAugment, {}, "magnitude", 31),
        (T.Grayscale, {}, "num_output_channels", 0),
        (T.Normalize, {"std": 1}, "mean", [0, 0]),
        (T.PerSample, {"fn": abs}, "input", "jax"),
    ],
)
def test_a_bad_argument_is_refused(kind, first, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        loader_of(T.ToFloat(), kind(**first, **{name: value}))


@pytest.mark.parametrize("huge", [2**31, 2**63, 10**400], ids=["2**31", "2**63", "10**400"])
@pytest.mark.parametrize(
    ("kind", "others", "name"),
    [
        *((kind, {}, "size") for kind in (T.Resize, T.RandomResizedCrop, T.RandomCrop, T.CenterCrop)),
        (T.Resize, {"size": None}, "max_size"),
        (T.RandomResize, {"min_size": 4}, "max_size"),
        (T.ScaleJitter, {}, "target_size"),
        (T.Pad, {}, "padding"),
        (T.RandomCrop, {"size": 8}, "padding"),
        (T.GaussianBlur, {}, "kernel_size"),
        (T.GaussianBlur, {"kernel_size": 3}, "sigma"),
        (T.RandomAffine, {}, "degrees"),
        (T.ColorJitter, {}, "contrast"),
        (T.RandAugment, {}, "num_ops"),
        (T.RandAugment, {}, "num_magnitude_bins"),
        (T.OneHot, {}, "num_classes"),
        (T.MixUp, {}, "num_classes"),
    ],
)
def test_a_huge_argument_is_refused_by_name(kind, others, name, huge):
    with pytest.raises(ValueError, match=f"{name} must be .*at most"):
        kind(**others, **{name: huge})


def test_a_size_is_bounded_by_its_pixels():
    with pytest.raises(ValueError, match="pixels in size"):
        T.RandomCrop((2**16, 2**16), pad_if_needed=True)
    assert T.CenterCrop((1, 2**22)).size == (1, 2**22)


def test_no_argument_of_any_transform_can_change():
    required = {
        "size": 8,
        "degrees": 5,
        "mean": 1,
        "std": 2,
        "dtype": "f4",
        "shape": -1,
        "fn": abs,
        "length": 4,
        "count": 4,
    }
    required |= {"axes": "chw", "names": ["a", "b"], "into": "x", "field": "x", "views": {"a": []}}
    required |= {"kernel_size": 3, "padding": 2, "threshold": 0.5, "target_size": 6, "transforms": [T.ToFloat()]}
    required |= {"time_mask_param": 3, "freq_mask_param": 3, "low": 0, "high": 1}
    tokenizers = pytest.importorskip("tokenizers")
    required["tokenizer"] = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    for kind in (getattr(T, name) for name in T.__all__):
        parameters = inspect.signature(kind).parameters
        arguments = {name: value for name, value in required.items() if name in parameters}
        transform = kind(4, 9) if kind is T.RandomResize else kind(**arguments)
        before = repr(transform)
        bw.Loader([0], 1, transforms={0: [transform]})
        for name in parameters.keys() - {"inplace"}:  # It is accepted for torchvision, and ignored.
            with pytest.raises(AttributeError, match="immutable"):
                setattr(transform, name, None)
        assert repr(transform) == before


def test_a_list_is_taken_by_value():
    size = [6, 6]
    loader = loader_of(T.RandomResizedCrop(size))
    size[:] = 50, 50
    assert_same(next(iter(loader)), batch_of(T.RandomResizedCrop(6)))


def test_a_subclass_keeps_its_own_constructor():
    class Thumbnail(T.Resize):
        def __init__(self, halvings):
            super().__init__(16 >> halvings)

    assert_same(batch_of(Thumbnail(2)), batch_of(T.Resize(4)))


class First(ext.Transform):
    def __init__(self, choices):
        self.choices = choices

    def bind(self, fields, stream):
        return self.choices[0].bind(fields, stream)


def test_a_transform_of_another_package_cannot_change_once_used():
    first = First([T.Resize(4)])
    first.choices = [T.Resize(8)]
    batch_of(first)
    with pytest.raises(AttributeError, match="immutable"):
        first.choices = [T.Resize(50)]
    assert_same(batch_of(first), batch_of(T.Resize(8)))


class Undeclared(ext.Transform, ext.Op):
    """It says that it leaves the field as it is."""

    def __init__(self, change):
        self.change = change

    def bind(self, fields, stream):
        self._outputs = fields
        return self

    outputs = property(lambda self: self._outputs)

    def __call__(self, batch, context):
        return {"x": self.change(batch["x"])}


@pytest.mark.parametrize("transform", KERNELS, ids=repr)
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:1],
        lambda x: np.concatenate([x, x]),
        lambda x: list(x[:2]),
        lambda x: x[..., :2],
        lambda x: x[..., 0],
        lambda x: [*x[:3], x[3, :5]],
        lambda x: x.astype(np.float32),
    ],
)
def test_a_batch_that_is_not_as_declared_is_refused(change, transform):
    with pytest.raises(ValueError, match="must declare what it returns"):
        batch_of(Undeclared(change), transform)


@pytest.mark.parametrize("transform", KERNELS, ids=repr)
@pytest.mark.parametrize(
    "change",
    [
        np.asfortranarray,
        lambda x: x[:, ::-1].copy()[:, ::-1],
        lambda x: list(np.asfortranarray(x)),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: x.astype(x.dtype.newbyteorder()),
    ],
)
@pytest.mark.parametrize("wrap", [Undeclared, T.PerBatch])
def test_the_layout_in_memory_makes_no_difference(wrap, change, transform):
    x = X.astype(np.float32) / 255
    assert_same(np.stack(batch_of(wrap(change), transform, x=x)), batch_of(wrap(lambda x: x), transform, x=x))


@pytest.mark.parametrize("staged", [False, True])
def test_a_large_batch_is_the_same_on_any_processor(staged, monkeypatch):
    monkeypatch.setattr("batchwell.transforms.kernels.pixel_kernels.STAGING_PAYS", staged)
    images = np.random.default_rng(0).integers(256, size=(700, 31, 33, 3), dtype="u1")
    steps = [T.RandomHorizontalFlip(1), T.ToFloat(1), T.ChannelsFirst()]
    (batch,) = bw.Loader(bw.from_arrays({"x": images}), len(images), transforms={"x": steps}, output="x")
    np.testing.assert_array_equal(batch, images[:, :, ::-1].transpose(0, 3, 1, 2))
