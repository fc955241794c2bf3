"""Foreground patches of 64 voxels a side from 24 CT scans in NIfTI, flipped on each axis and windowed."""

import functools

import numpy as np

import batchwell as bw
from batchwell import transforms as T
from benchmarks.ours import CACHE, FIRST_EPOCH, Task, first_epoch, from_cache
from benchmarks.peers import data_loader, peer
from benchmarks.rows import Row, Target, generated

CASES, SHAPE, SIDE = 24, (144, 144, 100), 64
BATCH, PATCHES, SHARE, WINDOW = 4, 960, 1 / 3, (-57, 164)
NAMES = ("image", "label")


@generated("patches")
def data(out, rng):
    """Give each scan an organ, which is class 1, with a lesion in it, which is class 2."""
    import nibabel

    voxels = np.moveaxis(np.indices(SHAPE), 0, -1)
    for case in range(CASES):
        distances = np.linalg.norm(voxels - rng.uniform(0.3, 0.7, 3) * SHAPE, axis=-1)
        label = (distances < rng.uniform(15, 28)).astype("u1") + (distances < 6)
        image = (rng.normal(0, 40, SHAPE) + 60 * label).astype("i2")
        for name, values in zip(NAMES, (image, label), strict=True):
            nibabel.Nifti1Image(values, np.diag([1.5, 1.5, 2, 1])).to_filename(out / f"{name}_{case}.nii.gz")


def task(root):
    cases = bw.open({name: f"{name}_{{id}}.nii.gz" for name in NAMES}, root=root)
    patches = cases.windows(dict.fromkeys(NAMES, (range(SIDE),) * 3), pad="fit", fill={"image": "edge", "label": 0})
    steps = [T.RandomFlip("dhw"), T.ToFloat(max=1), T.Clip(*WINDOW, to=(0, 1)), T.ChannelsFirst()]
    sampler = bw.samplers.Foreground("label", PATCHES, SHARE)
    return Task(patches, batch_size=BATCH, shuffle=False, sampler=sampler, transforms={NAMES: steps}, output=NAMES)


def monai_cache(root, is_tuned=False):
    """CacheDataset, as in MONAI's tutorial on the spleen, with all the patches of a batch from one scan.

    Tuned, it also holds the indices of the foreground, keeps no metadata, and does not copy a scan before cropping it.
    """
    import monai.data
    from monai import transforms

    monai.data.set_track_meta(not is_tuned)
    indices = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"} if is_tuned else {}
    steps = [
        transforms.LoadImaged(NAMES, dtype=None),
        transforms.EnsureChannelFirstd(NAMES, channel_dim="no_channel"),
        transforms.ScaleIntensityRanged("image", *WINDOW, 0, 1, clip=True),
        *([transforms.FgBgToIndicesd("label")] if is_tuned else []),
        transforms.RandCropByPosNegLabeld(NAMES, "label", (SIDE,) * 3, SHARE, 1 - SHARE, BATCH, **indices),
        *(transforms.RandFlipd(NAMES, 0.5, axis) for axis in range(3)),
        transforms.SelectItemsd(NAMES),
    ]
    files = [{name: root / f"{name}_{case}.nii.gz" for name in NAMES} for case in range(CASES)]
    cases = monai.data.CacheDataset(files, transforms.Compose(steps), progress=False, copy_cache=not is_tuned)
    rows = np.random.default_rng(0).integers(CASES, size=PATCHES // BATCH).tolist()
    return data_loader(cases, 1, "image", sampler=rows, collate_fn=monai.data.list_data_collate)


MONAI, TUNED = "MONAI, CacheDataset", "MONAI, tuned"
CONTENDERS = {
    CACHE: from_cache(task, "nibabel"),
    FIRST_EPOCH: first_epoch(task),
    MONAI: peer(monai_cache, "monai"),
    TUNED: peer(functools.partial(monai_cache, is_tuned=True), "monai"),
}
ROWS = {"patches": Row(data, CONTENDERS, (Target(CACHE, 15, MONAI), Target(CACHE, None, TUNED)))}
