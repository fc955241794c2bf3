"""Frames that are stored as image files, and transforms of the frames of a window."""

import io

import h5py
import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same, numbered_images


def jpeg(frame):
    Image.fromarray(frame).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def write_episodes(path, form, episodes):
    with h5py.File(path, "w") as file:
        for number, files in enumerate(episodes):
            name, padded = f"episode_{number}/frames", np.array(files, f"S{max(map(len, files), default=300)}")
            if form == "variable":
                array = file.create_dataset(name, (len(files),), h5py.vlen_dtype("u1"))
                for step, data in enumerate(files):
                    array[step] = np.frombuffer(data, "u1")
            else:
                file[name] = padded if form == "strings" else padded.view("u1").reshape(len(files), padded.itemsize)
    return path


@pytest.mark.filterwarnings("ignore:.*too short")
@pytest.mark.parametrize("form", ["variable", "padded", "strings"])
def test_frames_equal_pillows_and_only_those_asked_for_are_decoded(form, tmp_path):
    files = list(map(jpeg, numbered_images(11, (16, 24, 3))))
    frames = np.stack([Image.open(io.BytesIO(data)) for data in files])
    files[9] = files[9][:200]
    path = write_episodes(tmp_path / "d.h5", form, [files[:4], [], files[4:]])
    data = bw.open(path, records="*")
    assert (data.fields["frames"].shape, data.fields["frames"].axes) == ((None, 16, 24, 3), "thwc")
    assert_same(data[:2]["frames"], [frames[:4], frames[:0]])
    (batch,) = bw.Loader(data.windows({"frames": [0, 2]}, stride=2), 8)
    assert_same(batch["frames"], frames[[[0, 2], [4, 6], [6, 8], [8, 10]]])
    with pytest.raises(bw.DataError, match=r"episode_2/frames.*step 5"):
        data[2]
    if form != "strings":
        assert bw.open(path, records="*", decode=False)[0]["frames"][1].tobytes().startswith(files[1])


def test_episodes_may_differ_in_the_size_of_their_frames(tmp_path):
    episodes = [list(map(jpeg, numbered_images(3, (side, side, 3)))) for side in (16, 24)]
    windows = bw.open(write_episodes(tmp_path / "d.h5", "variable", episodes), records="*").windows({"frames": [0, 1]})
    assert [one.shape[1] for one in windows[:]["frames"]] == [16, 16, 24, 24]
    (batch,) = bw.Loader(windows, 4, transforms={"frames": [T.Resize((8, 8)), T.Transpose("tchw")]})
    assert batch["frames"].shape == (4, 2, 3, 8, 8)


def transformed(values, axes, steps):
    (batch,) = bw.Loader(bw.from_arrays({"x": values}, axes={"x": axes}), len(values), transforms={"x": steps}, seed=0)
    return batch["x"]


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomCrop(6, padding=2, fill=(1, 2, 3)), T.RandomHorizontalFlip(), T.ToFloat()],
        [T.RandomResizedCrop(5), T.RandomVerticalFlip()],
        [T.RandomAffine(30, interpolation="bilinear"), T.ColorJitter(0.5, 0.5), T.Grayscale()],
        [T.TrivialAugmentWide(), T.RandomErasing(1)],
    ],
)
def test_every_frame_changes_as_a_lone_image_would(steps):
    clips = numbered_images(12 * 4).reshape(12, 4, 8, 8, 3)
    alone = np.stack([transformed(clips[:, step], "hwc", steps) for step in range(4)], axis=1)
    assert_same(transformed(clips, "thwc", steps), alone)
    assert_same(transformed(clips, "thwc", [*steps, T.Transpose("tchw")]), alone.transpose(0, 1, 4, 2, 3))
    assert_same(transformed(clips, "thwc", [*steps, T.ChannelsFirst()]), alone.transpose(0, 4, 1, 2, 3))
    assert_same(transformed(clips, "thwc", [*steps, T.Transpose("wcth")]), alone.transpose(0, 3, 4, 1, 2))


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize(("axes", "shape"), [("hw", (8, 9)), ("chw", (5, 8, 9)), ("thwc", (2, 8, 9, 3))])
def test_crops_and_flips_take_complex_values(dtype, axes, shape):
    real, imaginary = np.random.default_rng(0).integers(99, size=(2, 6, *shape)).astype("f4")
    steps = [T.RandomCrop(7, padding=2), T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.CenterCrop(4)]
    steps += [T.Transpose(axes[::-1])]
    expected = transformed(real, axes, steps) + 1j * transformed(imaginary, axes, steps)
    assert_same(transformed((real + 1j * imaginary).astype(dtype), axes, steps), expected.astype(dtype))
    with pytest.raises(ValueError, match=r"Resize.*complex"):
        transformed(real.astype(dtype), axes, [T.Resize(4)])


def test_a_mask_is_transposed_with_its_frames():
    clips = numbered_images(4).reshape(2, 2, 8, 8, 3)
    data = bw.from_arrays({"x": clips, "m": clips[..., 0]}, axes={"x": "thwc", "m": "thw"}, kinds={"m": "mask"})
    (batch,) = bw.Loader(data, 2, transforms={("x", "m"): [T.RandomCrop(5), T.Transpose("cwth")]})
    assert_same(batch["m"], batch["x"][:, 0])
    with pytest.raises(ValueError, match="not an order of the axes"):
        bw.Loader(data, 2, transforms={"x": [T.Transpose("chw")]})


def test_stack_makes_one_field_that_later_stages_can_use():
    data = bw.from_arrays({"a": np.arange(4, dtype="f4"), "b": np.arange(4, dtype="u1") * 2, "y": np.arange(4)})
    stages = [T.Stack(["b", "a"], "x"), {"x": [T.Normalize([0, 1], [2, 1])]}]
    (batch,) = bw.Loader(data, 4, transforms=stages)
    assert_same(batch, {"y": np.arange(4), "x": np.array([[0, -1], [1, 0], [2, 1], [3, 2]], "f4")})
    assert_same(next(iter(bw.Loader(data, 4, transforms=stages, output="x"))), batch["x"])
    with pytest.raises(ValueError, match="already is one"):
        bw.Loader(data, 4, transforms=T.Stack(["a", "b"], "y"))
    with pytest.raises(ValueError, match="Unknown field"):
        bw.Loader(data, 4, transforms=T.Stack(["a", "c"], "x"))


def test_stack_of_shapes_that_vary_or_disagree():
    data = bw.from_arrays(
        {"a": [np.zeros(2), np.zeros(3)], "b": [np.ones(2), np.ones(3)], "c": [np.ones(2), np.ones(1)]}
    )
    (batch,) = bw.Loader(data, 2, transforms=T.Stack(["a", "b"], "a"), output="a")
    assert_same(batch, [np.tile([0.0, 1], (2, 1)), np.tile([0.0, 1], (3, 1))])
    with pytest.raises(bw.DataError, match="Row 1: Stack needs fields of one shape"):
        list(bw.Loader(data, 2, transforms=T.Stack(["a", "c"], "x")))
