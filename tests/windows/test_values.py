"""Windows equal a plain NumPy twin from every store, and the original loaders on their own files."""

import pickle
import warnings

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import DATA, assert_same
from tests.windows.twin import EVEN_STORES, STORES, expected_windows, stored

FIXTURES = DATA / "sequences"


def random_offsets(rng):
    low, count = int(rng.integers(-3, 3)), int(rng.integers(1, 5))
    return [range(low, low + count), range(low, low + 2 * count, 2), low, rng.integers(-3, 4, count).tolist()][
        rng.choice(4, p=[0.5, 0.15, 0.15, 0.2])
    ]


def random_case(rng, even):
    lengths = [int(rng.integers(9, 14))] * 3 if even else [*rng.integers(1, 16, 4).tolist(), 14]
    shape = tuple(rng.integers(8, 11, 2).tolist())
    episodes = [
        {"a": rng.integers(99, size=(length, *shape), dtype="i2"), "b": rng.integers(99, size=length, dtype="i4")}
        for length in lengths
    ]
    rank = int(rng.choice([1, 1, 2, 3]))
    patch = [random_offsets(rng) for _ in range(rank)]
    fields = {"x": ("a", patch), "b": ("b", [random_offsets(rng)]), "goal": ("a", ["last"]), "all": ("b", [])}
    spans = [
        np.ptp(np.concatenate([np.ravel(one[a]) for _, one in list(fields.values())[:2] if len(one) > a]))
        for a in range(rank)
    ]
    sides = [[0, "all", int(rng.integers(min(spans) + 1))][rng.integers(3)] for _ in range(2)]
    fill = ["edge", "reflect", "wrap", 7][rng.integers(4)]
    options = {
        "stride": int(rng.integers(1, 4)) + 2 * (rank - 1),
        "pad": tuple(sides),
        "fill": fill,
        "cover": rng.random() < 0.5,
    }
    return episodes, fields, options


def windows_of(data, fields, **options):
    asked = {
        name: (source, None if not one else one[0] if len(one) == 1 else tuple(one))
        for name, (source, one) in fields.items()
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(too short for a window|mixes only)")
        return data.windows(asked, **options)


def in_order(loader):
    samples = [dict(zip(batch, one, strict=True)) for batch in loader for one in zip(*batch.values(), strict=True)]
    return sorted(samples, key=lambda sample: (sample["episode"], *np.atleast_1d(sample["step"])))


@pytest.mark.filterwarnings("ignore:.*mixes only")
@pytest.mark.parametrize("store", STORES + EVEN_STORES)
def test_windows_equal_the_twin(store, tmp_path):
    for seed in range(6):
        rng = np.random.default_rng([seed, *store.encode()])
        episodes, fields, options = random_case(rng, store in EVEN_STORES)
        (folder := tmp_path / str(seed)).mkdir()
        data = stored(store, episodes, folder, rng)
        if all(isinstance(one, int) for one in fields["x"][1]):
            fields["x"][1][0] = [fields["x"][1][0]]
        windows, expected = windows_of(data, fields, **options), expected_windows(episodes, fields, **options)
        assert_same(list(pickle.loads(pickle.dumps(windows))), expected)
        for memory in ("1GiB", 3000):
            assert_same(in_order(bw.Loader(windows, 16, shuffle=True, memory=memory, num_workers=2)), expected)


@pytest.mark.parametrize("store", ["memory", "flat", "flat gzip", "shards", "groups", "groups gzip"])
@pytest.mark.parametrize("fill", ["edge", "reflect", -1])
def test_long_windows_of_small_steps(store, fill, tmp_path):
    rng = np.random.default_rng(0)
    episodes = [{"token": rng.integers(999, size=length, dtype="i2")} for length in (290, 40, 285)]
    fields, options = {"x": ("token", [range(-5, 270)])}, {"pad": ("all", 9), "fill": fill}
    windows = windows_of(stored(store, episodes, tmp_path, rng), fields, **options)
    expected = expected_windows(episodes, fields, **options)
    assert_same(list(windows), expected)
    assert_same(in_order(bw.Loader(windows, 7, shuffle=True)), expected)


@pytest.mark.parametrize("store", ["memory", "groups", "groups gzip", "files h5py", "npy patterns", "packed"])
def test_the_axes_that_are_not_cut_may_vary(store, tmp_path):
    rng = np.random.default_rng(0)
    episodes = [{"k": rng.integers(99, size=shape, dtype="i2")} for shape in [(4, 2, 5), (3, 3, 5), (5, 2, 6)]]
    fields = {"slice": ("k", [0]), "near": ("k", [[-1, 1]])}
    windows = windows_of(stored(store, episodes, tmp_path, rng), fields, pad=("all", "all"))
    assert windows.fields["near"].shape == (2, None, None)
    assert_same(in_order(bw.Loader(windows, 5, shuffle=True)), expected_windows(episodes, fields, pad=("all", "all")))


def test_along_names_the_axes_to_cut():
    images = np.arange(2 * 3 * 6 * 8).reshape(2, 3, 6, 8)
    data = bw.from_arrays({"x": images, "m": images[:, 0].transpose(0, 2, 1)}, axes={"x": "chw", "m": "wh"})
    patches = data.windows({"x": (range(4), range(2)), "m": (1, 0)}, along="hw", stride=(2, 3))
    assert (len(patches), patches.fields["x"].axes) == (12, "chw")
    assert_same(patches[11], {"x": images[1, :, 2:6, 6:8], "m": images[1, 0, 3, 6], "episode": 1, "step": [2, 6]})


def test_text_and_image_files_are_steps_too(tmp_path):
    from PIL import Image

    frames = np.random.default_rng(0).integers(256, size=(5, 6, 4, 3), dtype="u1")
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"clip{number // 3}_{number}.png")
    clips = bw.open({"image": "{clip}_{id}.png"}, root=tmp_path).episodes("clip")
    assert_same(clips[1], {"image": frames[3:], "clip": [1, 1], "id": ["3", "4"]})
    windows = clips.windows({"image": [-1, 0], "id": [0, 1], "now": ("id", 0)}, pad="all")
    (batch,) = bw.Loader(windows, 5, transforms={"image": [T.CenterCrop(4)]})
    assert_same(batch["image"], frames[[[0, 0], [0, 1], [1, 2], [3, 3], [3, 4]], 1:5])
    assert (batch["id"][1:3], batch["now"]) == ([["1", "2"], ["2", "2"]], list("01234"))


def test_windows_of_windows_and_joins_of_them():
    steps = bw.from_arrays({"x": np.arange(10)})
    parts = [steps.subset(slice(0, 6)).episodes(), steps.subset(slice(6, 10)).episodes()]
    threes = bw.concat(parts).windows({"x": range(3)})
    assert threes[:]["x"][:, 0].tolist() == [0, 1, 2, 3, 6, 7]
    assert_same(bw.concat([part.windows({"x": range(3)}) for part in parts])[:]["x"], threes[:]["x"])
    assert threes.windows({"x": range(2)})[:]["x"][-3:].tolist() == [[7, 8], [7, 8], [8, 9]]


def original(name, case):
    with np.load(FIXTURES / f"{name}.expected.npz") as arrays:
        return {key.removeprefix(f"{case}/"): arrays[key] for key in arrays if key.startswith(f"{case}/")}


@pytest.mark.filterwarnings("ignore:.*too short")
@pytest.mark.parametrize(
    ("case", "split", "stack", "length", "pad"),
    [
        ("padded", "train", 2, 4, "all"),
        ("valid", "valid", 2, 4, "all"),
        ("unpadded", "all", 2, 2, 0),
        ("pad_start_goal", "all", 2, 3, ("all", 0)),
        ("pad_end_goal", "all", 3, 2, (0, "all")),
    ],
)
def test_robomimic(case, split, stack, length, pad):
    expected, demos = original("robomimic", case), bw.open(FIXTURES / "robomimic.hdf5", split=split)
    goals = {f"goal_obs/{name}": (f"next_obs/{name}", "last") for name in ("eef_pos", "agentview_image")}
    # Without padding at the end, the original's goal is not the last step.
    fields = dict.fromkeys(demos.fields, range(1 - stack, length)) | (goals if case == "pad_end_goal" else {})
    found = demos.windows(fields, pad=pad)[:]
    for name in fields:
        assert_same(found[name], expected[name])
    assert_same(found.get("actions_valid", np.ones(found["dones"].shape, bool)), expected["pad_mask"][..., 0])


def test_robomimics_statistics():
    demos = bw.open(FIXTURES / "robomimic.hdf5", split="train", axes={"actions": "tc", "obs/eef_pos": "tc"})
    expected = {name: values.squeeze() for name, values in original("robomimic", "stats").items()}
    mean, std = demos.mean_std("obs/eef_pos")
    np.testing.assert_allclose([mean, std + 0.001], [expected["eef_pos/offset"], expected["eef_pos/scale"]], rtol=1e-5)
    np.testing.assert_allclose(demos.min_max("actions"), [expected["actions/min"], expected["actions/max"]], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*too short")
@pytest.mark.parametrize("path", [FIXTURES / "diffusion_policy.h5", DATA / "zarr" / "diffusion_policy.zarr.zip"])
@pytest.mark.parametrize(
    ("case", "length", "pad"),
    [("padded", 6, (1, 3)), ("unpadded", 4, 0), ("overpadded", 3, 2), ("train", 6, (1, 3)), ("val", 6, (1, 3))],
)
def test_diffusion_policy(path, case, length, pad):
    ends = bw.open(path, fields=["episode_ends"])[:]["episode_ends"]
    runs = bw.open(path, fields=["img", "action", "state"]).episodes(ends=ends)
    with np.load(FIXTURES / "diffusion_policy.expected.npz") as arrays:
        runs = runs.subset({"train": ~arrays["val_mask"], "val": arrays["val_mask"]}.get(case, slice(None)))
    found, expected = (
        runs.windows(dict.fromkeys(runs.fields, range(length)), pad=pad)[:],
        original("diffusion_policy", case),
    )
    for name in runs.fields:
        assert_same(found[name], expected[name])


@pytest.mark.parametrize(
    ("case", "inputs", "outputs", "every"),
    [("one_step", 1, 1, 1), ("in3_out2", 3, 2, 1), ("stride2", 2, 1, 2), ("full", 2, 5, 1)],
)
def test_the_well(case, inputs, outputs, every):
    paths = sorted(map(str, (FIXTURES / "the_well").iterdir()))
    runs = bw.open(paths, sort=False, fields=["pressure", "velocity", "density"])
    past, future = range(0, inputs * every, every), range(inputs * every, (inputs + outputs) * every, every)
    fields = {
        f"{name}_{side}": (name, steps)
        for name in ("pressure", "velocity")
        for side, steps in (("x", past), ("y", future))
    }
    windows = runs.windows({**fields, "density": None}, stride=100 if case == "full" else 1)
    stages = [T.Stack([f"pressure_{side}", f"velocity_{side}"], side) for side in "xy"]
    (batch,), expected = bw.Loader(windows, 100, transforms=stages), original("the_well", case)
    assert_same([batch["x"], batch["y"]], [expected["input_fields"], expected["output_fields"]])
    assert_same(batch["density"], expected["constant_fields"][..., 0])
    numbers = bw.open(paths, sort=False, records="/", fields=["scalars/Re"])[:]["scalars/Re"]
    assert_same(numbers[runs.with_source()[batch["episode"]]["file"]], expected["constant_scalars"][:, 0])
