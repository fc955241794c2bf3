"""`Foreground` draws the patches of a volume that hold its mask's classes."""

import pickle

import h5py
import nibabel
import numpy as np
import pytest
from scipy import stats

import batchwell as bw
from batchwell import transforms as T
from batchwell.order import foreground
from batchwell.samplers import Foreground
from tests.support import assert_same

BOX = (range(4),) * 3


def masks_with(*voxels, shape=(12, 13, 14), dtype="u1"):
    """Return a mask for each mapping of voxel to class."""
    masks = [np.zeros(shape, dtype) for _ in voxels]
    for mask, labels in zip(masks, voxels, strict=True):
        for voxel, label in labels.items():
            mask[voxel] = label
    return masks


def draws(patches, count, share=1.0, **options):
    """Return the episode and the anchor of each draw."""
    loader = bw.Loader(patches, count, sampler=Foreground("label", count, share), seed=0, **options)
    batch = next(iter(loader))
    return list(map(tuple, np.column_stack([batch["episode"], batch["step"]]).tolist()))


@pytest.mark.parametrize("dtype", ["u1", "i4", "f4"])
def test_rows_and_then_classes_are_drawn_evenly(dtype):
    line = {(6, 6, x): 1 for x in range(4, 9)}
    masks = masks_with({**line, (3, 9, 9): 40}, {(0, 12, 5): 2}, {}, dtype=dtype)
    patches = bw.from_arrays({"label": masks}).windows({"label": BOX})
    drawn = draws(patches, 6000)
    chances = {(0, 4, 4, x - 2): 1 / 30 for x in range(4, 9)} | {(0, 1, 7, 7): 1 / 6, (1, 0, 9, 3): 1 / 3}
    empty = [draw for draw in drawn if draw[0] == 2]
    counts = [*map(drawn.count, chances), len(empty)]
    assert sum(counts) == 6000
    assert stats.chisquare(counts, 6000 * np.array([*chances.values(), 1 / 3])).pvalue > 0.001
    assert len(set(empty)) > 800
    assert draws(patches, 6000, 0.25).count((1, 0, 9, 3)) == pytest.approx(500, abs=70)


@pytest.mark.parametrize("options", [{"stride": 3}, {"stride": 5, "cover": True}, {"pad": "all"}, {"pad": "fit"}])
def test_the_window_is_the_one_whose_centre_is_nearest(options):
    voxels = np.random.default_rng(0).integers((3 if options == {"pad": "fit"} else 12, 13, 14), size=(20, 3))
    masks = masks_with(*({tuple(voxel): 1} for voxel in voxels), shape=(voxels[:, 0].max() + 1, 13, 14))
    patches = bw.from_arrays({"label": masks}).windows({"label": (range(5), range(-2, 3), range(1, 4))}, **options)
    every = patches.select("episode", "step")[:]
    for episode, *anchor in set(draws(patches, 200)):
        distances = np.abs(every["step"][every["episode"] == episode] + (2, 0, 2) - voxels[episode])
        assert np.abs(np.add(anchor, (2, 0, 2)) - voxels[episode]).tolist() == distances.min(axis=0).tolist()


def test_slices_and_masks_with_channels():
    data = bw.from_arrays({"label": masks_with({(7, 2, 3, 1): 1}, shape=(12, 6, 6, 2))}, axes={"label": "dhwc"})
    assert set(draws(data.windows({"label": 0}), 20)) == {(0, 7)}
    assert set(draws(data.windows({"label": (range(2), range(2))}, along="wh"), 20)) == {(0, 2, 1)}


def test_views_of_patches_keep_whole_rows():
    masks = masks_with(*({(2 + row, 5, 5): 1} for row in range(6)))
    patches = bw.from_arrays({"label": masks}).windows({"label": BOX})
    train, val = patches.holdout(0.3)
    for view in (train, val, bw.concat([val, bw.from_arrays({"label": masks}).windows({"label": BOX})])):
        episodes = set(view.select("episode")[:]["episode"].tolist())
        assert set(draws(view, 300)) == {(episode, episode, 3, 3) for episode in episodes}
    with pytest.raises(ValueError, match=r"before windows\(\)"):
        draws(patches.subset(slice(5, None)), 4)


def test_bad_arguments_are_refused():
    data = bw.from_arrays({"label": masks_with({}), "name": ["a"]})
    patches = data.windows({"label": BOX, "name": None})
    for source, field, cause in [(data, "label", "not cut"), (patches, "lable", "'label'"), (patches, "name", "text")]:
        with pytest.raises(ValueError, match=cause):
            bw.Loader(source, 2, sampler=Foreground(field, 4))
    with pytest.raises(TypeError, match="Batchwell Dataset"):
        bw.Loader([1, 2], 2, sampler=Foreground("label", 4))
    with pytest.raises(ValueError, match="share"):
        Foreground("label", 4, 1.5)


@pytest.fixture
def scans(tmp_path):
    rng = np.random.default_rng(0)
    for case, shape in enumerate([(20, 18, 16), (17, 22, 7), (16, 16, 19)]):
        label = np.zeros(shape, "u1")
        label[2:5, 11:14, 1:4] = 1 + case % 2
        image = rng.integers(-100, 0, shape, "i2") + label * np.int16(200)
        scan, mask = (nibabel.Nifti1Image(values, np.diag([2, 2, 3, 1])) for values in (image, label))
        scan.to_filename(tmp_path / f"ct{case}.nii.gz")
        mask.as_reoriented([[1, -1], [0, 1], [2, 1]]).to_filename(tmp_path / f"label{case}.nii.gz")
    return {"image": "ct{id}.nii.gz", "label": "label{id}.nii.gz"}


def loader_of(scans, root, **options):
    box = (range(8),) * 3
    patches = bw.open(scans, root=root).windows({"image": box, "label": box}, pad="fit", fill={"label": 0})
    steps = [T.RandomFlip("dhw"), T.ToFloat(max=1), T.Clip(0, 100, to=(0, 1)), T.ChannelsFirst()]
    options = {"batch_size": 4, "seed": 3, "output": ("image", "label"), **options}
    return bw.Loader(patches, sampler=Foreground("label", 24, 1), transforms={("image", "label"): steps}, **options)


def test_draws_resume_and_divide_among_ranks(scans, tmp_path):
    whole = list(loader := loader_of(scans, tmp_path))
    for image, label in whole:
        assert label.any(axis=(1, 2, 3, 4)).all()
        assert_same(image, (label > 0).astype("f4"))
    assert any((first[1] != second[1]).any() for first, second in zip(whole, loader, strict=True))
    next(iter(loader := loader_of(scans, tmp_path)))
    resumed = loader_of(scans, tmp_path, num_workers=0)
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), whole[1:])
    assert_same(list(pickle.loads(pickle.dumps(loader_of(scans, tmp_path)))), whole)
    ranks = [label for rank in range(2) for _, label in loader_of(scans, tmp_path, batch_size=2, shard=(rank, 2))]
    assert sorted(map(bytes, np.concatenate(ranks))) == sorted(bytes(mask) for _, label in whole for mask in label)


def test_the_scan_is_kept_privately_until_a_mask_changes(scans, tmp_path, saved_indexes):
    first, saved = list(loader_of(scans, tmp_path)), saved_indexes()
    assert_same(list(loader_of(scans, tmp_path)), first)
    assert saved_indexes() == saved
    assert [entry.stat().st_mode & 0o77 for entry in saved] == [0]
    nibabel.Nifti1Image(np.ones((20, 18, 16), "u1"), np.eye(4)).to_filename(tmp_path / "label0.nii.gz")
    with pytest.raises(bw.DataError, match=r"label0\.nii\.gz.*row 0.*grid of its image"):
        loader_of(scans, tmp_path)


def test_a_large_mask_is_scanned_in_slabs_with_the_same_result(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("label", data=np.random.default_rng(0).integers(3, size=(40, 40, 40)), chunks=(3, 9, 9))
    patches, results = bw.open(tmp_path / "a.h5", records="/").windows({"label": BOX}), []
    for size in (1 << 30, 1 << 16):
        monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / str(size)))
        monkeypatch.setattr(foreground, "_SLAB_BYTES", size)
        results.append(draws(patches, 200))
    assert results[0] == results[1]


def test_a_recipe_and_the_commands(scans, tmp_path, batchwell):
    (recipe := tmp_path / "r.yaml").write_text(f"""
data: {{source: {scans}}}
train:
  windows: {{fields: {{image: ['0:8', '0:8', '0:8'], label: ['0:8', '0:8', '0:8']}}, pad: fit, fill: {{label: 0}}}}
  batch_size: 4
  seed: 3
  output: [image, label]
  sampler: {{Foreground: {{field: label, num_samples: 24, share: 1}}}}
  transforms:
    image, label: [{{RandomFlip: dhw}}, {{ToFloat: 1}}, {{Clip: {{low: 0, high: 100, to: [0, 1]}}}}, ChannelsFirst]
""")
    assert_same(list(bw.Recipe.load(recipe).loader("train")), list(loader_of(scans, tmp_path)))
    assert "dhw mask" in batchwell("info", "r.yaml").out
    batchwell("check", "r.yaml")
    batchwell("preview", "r.yaml", "-o", "p.png")
    assert (tmp_path / "p.png").exists()


def test_packed_volumes_give_the_same_patches(scans, tmp_path):
    data = bw.open(scans, root=tmp_path, fields=["image", "label", "image_affine"])
    bw.write(tmp_path / "packed.h5", data)
    packed = bw.open(tmp_path / "packed.h5")
    assert packed.fields == data.fields
    assert_same(packed[:], data[:])
    assert draws(packed.windows({"label": BOX}), 50) == draws(data.windows({"label": BOX}), 50)


def test_whole_volumes_take_the_steps_of_their_patches(scans, tmp_path):
    steps = [T.RandomFlip("dhw"), T.ToFloat(max=1), T.Clip(0, 100, to=(0, 1)), T.ChannelsFirst()]
    (batch,) = bw.Loader(bw.open(scans, root=tmp_path), 3, transforms={("image", "label"): steps})
    assert batch["image"][1].shape == (1, 17, 22, 7)
    assert_same(batch["image"], [(label > 0).astype("f4") for label in batch["label"]])


def test_a_preview_slices_a_volume_through_its_mask(scans, tmp_path):
    pixels = np.asarray(bw.preview(bw.open(scans, root=tmp_path).subset([0])), int)
    is_red = (pixels[..., 0] - pixels[..., 1] > 60).any(axis=0)
    # The mask lies away from the middle, and shows once in each of three slices.
    assert np.count_nonzero(np.diff(is_red.astype(int)) == 1) == 3
