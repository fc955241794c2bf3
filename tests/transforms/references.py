"""Runs one transform on planar images in any layout, through `batchwell.ext`, and compares the results."""

import numpy as np
from scipy import stats

import batchwell as bw
from batchwell.ext import BatchContext, Field

LAYOUTS = ["chw", "hwc"]


def for_torchvision(options):
    """Return options with the interpolation as an enum, which is the only form that older releases take."""
    from torchvision.transforms import InterpolationMode

    return {name: InterpolationMode(one) if name == "interpolation" else one for name, one in options.items()}


class GivenDraws(BatchContext):
    def __init__(self, draws):
        rows = np.arange(len(draws))
        super().__init__(0, rows, rows)
        self._draws = np.array(draws, np.float64)

    def uniform(self, stream, count):
        assert count == self._draws.shape[1]
        return self._draws.copy()


def bind(transform, dtype, shape, axes, kind=None):
    """Bind a transform to the field "x". A mask shares it with an RGB image of its size."""
    fields = {"x": Field(np.dtype(dtype), shape, axes, kind)}
    if kind == "mask":
        fields = {"image": Field(np.dtype(np.uint8), (3, *shape[-2:]), "chw"), **fields}
    return transform.bind(fields, "stream")


def run_fused(transforms, values, field):
    """Return the result of the transforms fused, and the number of batch arrays that it took to get it."""

    class Counting(BatchContext):
        count = 0

        def empty(self, shape, dtype):
            self.count += 1
            return super().empty(shape, dtype)

    fused, fields = None, {"x": field}
    for index, transform in enumerate(transforms):
        op = transform.bind(fields, str(index))
        fused, fields = fused.fuse(op) if fused else op, op.outputs
    rows = np.arange(len(values))
    context = Counting(0, rows, rows)
    return fused({"x": values}, context)["x"], context.count


def apply(transform, images, axes="chw", *, kind=None, draws=None, positions=None):
    """Transform an array or a list of images whose channels are first, showing them to the transform in `axes`."""

    def arranged(image):
        return np.array(image[0] if axes == "hw" else image.transpose(["chw".index(a) for a in axes]), order="C")

    def planar(image):
        return image[None] if axes == "hw" else image.transpose([axes.index(a) for a in "chw"])

    values = [arranged(image) for image in images]
    shape = values[0].shape
    if isinstance(images, list):
        shape = tuple(size if letter == "c" else None for letter, size in zip(axes, shape, strict=True))
    else:
        values = np.stack(values)
    op = bind(transform, values[0].dtype, shape, axes, kind)
    rows = np.arange(len(images)) if positions is None else np.array(positions)
    batch = {"x": values}
    if kind == "mask":
        batch = {"image": np.zeros((len(images), 3, *shape[-2:]), np.uint8), **batch}
    results = op(batch, BatchContext(0, rows, rows) if draws is None else GivenDraws(draws))["x"]
    assert type(results) is type(values)
    for result in results:
        assert result.dtype == op.outputs["x"].dtype == images[0].dtype
        assert result.flags.c_contiguous
        assert all(size in (None, found) for size, found in zip(op.outputs["x"].shape, result.shape, strict=True))
    planes = [planar(result) for result in results]
    return planes if isinstance(images, list) else np.stack(planes)


def noise(shape, dtype=np.uint8, seed=0):
    """Return floats in 0..1, or integers over the whole range of up to 16 bits."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "fb":
        return rng.random(shape).astype(dtype) if dtype.kind == "f" else rng.random(shape) < 0.5
    limits = np.iinfo(dtype)
    return rng.integers(max(limits.min, -(2**15)), min(limits.max, 2**16 - 1), shape, dtype, endpoint=True)


def copies(image, count):
    return np.repeat(image[None], count, 0)


def difference(found, expected):
    assert found.shape == expected.shape
    return np.abs(found.astype(np.float64) - np.asarray(expected).astype(np.float64))


def assert_same_distribution(found, expected):
    """Compare each column of two samples. Rounding keeps float noise from splitting values that are drawn often."""
    for ours, theirs in zip(np.transpose(found), np.transpose(expected), strict=True):
        assert stats.ks_2samp(np.round(ours, 3), np.round(theirs, 3), method="asymp").pvalue > 1e-3


def assert_independent_of_the_batch(transform, axes):
    """Check that a sample gives the same alone, in an array and in a list among other sizes."""
    images = noise((24, 3, 13, 18))
    positions = np.arange(100, 124)
    together = apply(transform, images, axes, positions=positions)
    assert (together != images).any()
    others = [noise((3, 1 + index, 30 - index)) for index in range(24)]
    mixed = [image for pair in zip(others, images, strict=True) for image in pair]
    listed = apply(transform, mixed, axes, positions=np.repeat(positions, 2))
    for index, position in enumerate(positions):
        np.testing.assert_array_equal(listed[2 * index + 1], together[index])
        alone = apply(transform, others[index][None], axes, positions=[position])
        np.testing.assert_array_equal(listed[2 * index], alone[0])


def one_batch(arrays, transforms, kinds=None, **options):
    """Return all the rows of some arrays as a loader gives them."""
    data = bw.from_arrays(arrays, kinds=kinds)
    (batch,) = bw.Loader(data, len(data), transforms=transforms, num_workers=0, **{"seed": 0, **options})
    return batch


def batch_of(data, transforms, **options):
    return next(iter(bw.Loader(data, len(data), transforms=transforms, seed=0, num_workers=0, **options)))
