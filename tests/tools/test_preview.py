import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from batchwell.tools.depiction import Style, depict
from tests.tools.samples import FIXTURES, OPTIONS, drawn_text, fixture_id, noise, splits_of

COLOUR = (200, 120, 40)


def pixels(data, **options):
    picture = bw.preview(data, **options)
    assert isinstance(picture, Image.Image)
    return np.asarray(picture).astype(int)


def area(picture, colour):
    return int((picture == colour).all(axis=2).sum())


def view(samples, **description):
    first = np.asarray(samples[0])
    return depict("x", bw.Field(first.dtype, first.shape, **description), list(samples))


def test_an_image_shows_its_own_colours_in_any_layout():
    images = noise(4, 10, 16, 3)
    images[0] = COLOUR
    expected = pixels(bw.from_arrays({"x": images}))
    assert area(expected, COLOUR) == 240 * 150
    for stored, axes in [((0, 3, 1, 2), None), ((0, 2, 1, 3), {"x": "whc"})]:
        np.testing.assert_array_equal(pixels(bw.from_arrays({"x": images.transpose(stored)}, axes=axes)), expected)


@pytest.mark.parametrize("layout", [[], [T.ChannelsFirst()]])
def test_normalisation_is_undone(layout):
    data = bw.from_arrays({"x": noise(6, 10, 12, 3) // 2 + 40, "y": np.arange(6)})
    transforms = {"x": [T.ToFloat(), T.Normalize([0.1, 0.5, 0.9], [0.1, 0.2, 0.7]), *layout, T.Normalize(1, 2)]}
    np.testing.assert_array_equal(pixels(bw.Loader(data, 4, transforms=transforms)), pixels(data))


@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": [5, 5, 1, 0]}])
def test_a_loader_shows_its_next_batch_and_keeps_its_place(order):
    data = bw.from_arrays({"x": noise(20, 10, 12, 3)})
    loader = bw.Loader(
        data, 4, transforms={"x": [T.RandomCrop(8), T.RandomHorizontalFlip()]}, output="x", seed=0, **order
    )
    loader.set_epoch(3)
    state = loader.state_dict()
    shown = pixels(loader, count=4)
    assert loader.state_dict() == state
    expected = pixels(bw.from_arrays({"x": next(iter(loader))}))
    # Only the row numbers differ, and they are grey.
    differing = (shown != expected).any(axis=2)
    assert (shown[differing] == shown[differing][:, :1]).all()
    assert differing.mean() < 0.01


def test_a_mask_tints_only_its_own_pixels():
    images, masks = np.full((1, 8, 8, 3), COLOUR, np.uint8), np.zeros((1, 8, 8), np.uint8)
    masks[0, :2], masks[0, 2:4] = 1, 2
    shown = pixels(bw.from_arrays({"x": images, "m": masks}, kinds={"m": "mask"}))
    colours, counts = np.unique(shown.reshape(-1, 3), axis=0, return_counts=True)
    assert area(shown, COLOUR) == 160 * 80
    assert len(colours[counts == 160 * 40]) == 2


@pytest.mark.parametrize(("dtype", "low", "high"), [("u2", 1000, 4000), ("f4", -3, 7), ("u1", 0, 16), ("?", 0, 1)])
def test_other_ranges_are_stretched(dtype, low, high):
    image = np.full((1, 8, 8, 1), high, dtype)
    image[0, :4] = low
    shown = pixels(bw.from_arrays({"x": image}))
    assert area(shown, (0, 0, 0)) == 160 * 80
    assert (shown[110:180, 10:160] == 255).all()


@pytest.mark.parametrize(
    ("shape", "dtype", "style", "shown"),
    [
        ((300,), "f4", Style.PLOT, (1, 300)),
        ((8, 300), "f4", Style.PLOT, (8, 300)),
        ((300, 3), "i2", Style.PLOT, (3, 300)),
        ((1, 8, 300), "f4", Style.IMAGE, (8, 300, 1)),
        ((1, 2, 300), "f4", Style.PLOT, (2, 300)),
        ((40, 100), "f4", Style.HEAT_MAP, (40, 100)),
        ((28, 28), "u1", Style.IMAGE, (28, 28, 1)),
        ((13, 64, 64), "u2", Style.IMAGE, (64, 64, 3)),
        ((5, 20, 30, 3), "u1", Style.IMAGE, (20, 30, 3)),
        ((4,), "f4", Style.CAPTION, (4,)),
    ],
)
def test_the_shape_decides_how_a_field_is_drawn(shape, dtype, style, shown):
    found = view(noise(2, *shape).astype(dtype))
    assert (found.style, found.samples[0].shape) == (style, shown)


@pytest.mark.parametrize(
    ("labels", "classes", "captions"),
    [
        ([1, -1], ["cat", "dog", "owl"], ["x: dog", "x: (blank)"]),
        ([1, 7], ["cat", "dog", "owl"], ["x: dog", "x: 7"]),
        ([[1.0, 0, 1], [0, 0, 0]], ["cat", "dog", "owl"], ["x: cat, owl", "x: (none)"]),
        (np.eye(30)[[17]], None, ["x: 17"]),
        ([[0.5, 2.0]], None, ["x: 0.5, 2"]),
    ],
)
def test_captions_name_classes_and_tags(monkeypatch, tmp_path, labels, classes, captions):
    lines, labels = drawn_text(monkeypatch), np.array(labels)
    (tmp_path / "a.csv").write_text("x,y\n" + "cat,1\n" * len(labels))
    data = bw.open(tmp_path / "a.csv", classes=classes and {"x": classes}).select("x")
    bw.preview(bw.Loader(data, 2, transforms={"x": T.PerBatch(lambda _: labels)}))
    assert lines[1::2] == captions


def test_labels_are_drawn():
    def labelled(labels):
        return pixels(bw.from_arrays({"x": noise(2, 8, 8), "y": labels}))

    assert (labelled([1, 2]) != labelled([1, 3])).any()


@pytest.mark.parametrize("shape", [(8, 8, 3), (30, 30), (100,)])
def test_values_that_are_not_finite_stand_out(shape):
    values = noise(2, *shape) / 255
    assert not area(pixels(bw.from_arrays({"x": values})), (255, 0, 255))
    values[0, 2:7], values[1] = np.inf, np.nan
    assert area(pixels(bw.from_arrays({"x": values})), (255, 0, 255))


def test_awkward_samples_are_drawn():
    awkward = {
        "empty": [np.zeros((0, 5)), np.ones((20, 5))],
        "complex": noise(2, 50) * 1j,
        "text": ["\x1b[2J\né漢\udcff" * 100, ""],
        "none": np.zeros((2, 0)),
        "wide": np.zeros((2, 1, 5000, 3), np.uint8),
        "record": np.zeros(2, "i4,f4"),
        "time": np.zeros((2, 20), "M8[s]"),
    }
    for name, values in awkward.items():
        assert pixels(bw.from_arrays({name: values})).std() > 0


def test_any_object_under_a_loader_is_drawn():
    items = [(np.full((8, 8, 3), COLOUR, np.uint8), label) for label in range(3)]
    assert area(pixels(bw.Loader(items, 2)), COLOUR) == 3 * 160 * 160


@pytest.mark.parametrize("source", [path for path in FIXTURES if "blosc" not in path.name], ids=fixture_id)
def test_every_fixture_is_drawn(source):
    dataset = next(iter(splits_of(bw.open(source, **OPTIONS.get(source.name, {}))).values()))
    assert pixels(dataset, count=2).std() > 0


def test_bad_arguments_are_refused():
    data = bw.from_arrays({"x": noise(2, 8, 8)})
    with pytest.raises(ValueError, match="no rows"):
        bw.preview(data.subset([]))
    with pytest.raises(ValueError, match="count"):
        bw.preview(data, count=0)
    with pytest.raises(TypeError, match="Dataset or a Loader"):
        bw.preview("data.h5")


def test_boxes_are_drawn_where_their_objects_are_with_their_labels():
    arrays = {"image": np.zeros((1, 40, 40, 3), np.uint8), "boxes": [np.float32([[5, 10, 25, 30]])], "labels": [[1]]}
    arrays["image"][0, 10:30, 5:25] = COLOUR
    flip = {("image", "boxes"): [T.RandomHorizontalFlip(1), T.ChannelsFirst()]}
    data = bw.from_arrays(arrays, kinds={"boxes": "boxes"})
    named, bare = (pixels(bw.Loader(one, 1, transforms=flip)) for one in (data, data.select("image", "boxes")))
    inside, outline = (np.argwhere((bare == colour).all(axis=2)) for colour in (COLOUR, (230, 25, 75)))
    np.testing.assert_allclose([inside.min(0), inside.max(0)], [outline.min(0), outline.max(0)], atol=3)
    assert area(named, (230, 25, 75)) > area(bare, (230, 25, 75))


def test_preview_plots_a_window_of_vectors_over_its_steps():
    windows = bw.from_arrays({"x": np.random.default_rng(0).normal(size=(9, 7))}).episodes().windows({"x": range(4)})
    shown = depict("x", windows.fields["x"], list(windows[:]["x"]))
    assert (shown.style, shown.samples[0].shape) == (Style.PLOT, (7, 4))
