"""Cases about transforms, beside torchvision's on each sample."""

import torch
from torchvision.transforms import v2

import batchwell as bw
from batchwell import transforms as T
from benchmarks.survey.cases import case, epoch, plain_epoch, smooth


def transformed_epoch(values, ours, theirs):
    tensors = torch.from_numpy(values)
    plain = plain_epoch(lambda row: theirs(tensors[row]), len(values), 16, torch.stack)
    return epoch(bw.from_arrays({"x": values}, axes={"x": "chw"}), 16, transforms={"x": [ours]}), plain


@case
def resize_float_bands(root, rng):
    return transformed_epoch(smooth(rng, 64, 13, 120, 120), T.RandomResizedCrop(224), v2.RandomResizedCrop(224))


@case
def rotate_float(root, rng):
    steps = T.RandomRotation(30, interpolation="bilinear"), v2.RandomRotation(30, v2.InterpolationMode.BILINEAR)
    return transformed_epoch(smooth(rng, 64, 3, 224, 224), *steps)


@case
def bicubic_crop(root, rng):
    crop = v2.RandomResizedCrop(224, interpolation=v2.InterpolationMode.BICUBIC)
    return transformed_epoch(rng.integers(0, 255, (96, 3, 375, 500), "u1"), crop, crop)


@case
def auto_augment(root, rng):
    return transformed_epoch(rng.integers(0, 255, (1000, 3, 32, 32), "u1"), v2.AutoAugment(), v2.AutoAugment())
