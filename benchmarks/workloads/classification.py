"""Torchvision's recipe for classification on imagenet's JPEGs: RandAugment, erasing, and MixUp or CutMix."""

import batchwell as bw
from benchmarks.pasted import PastedTask, normalize, on_images, to_floats, torchvision_row
from benchmarks.peers import data_loader
from benchmarks.workloads import imagenet


def pipelines():
    """Return the pipeline for samples and the one for batches."""
    from torchvision.transforms import InterpolationMode, v2

    augment = v2.RandAugment(interpolation=InterpolationMode.BILINEAR)
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), augment, *to_floats(), normalize()]
    mixing = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=1000), v2.CutMix(alpha=1.0, num_classes=1000)])
    return v2.Compose([*steps, v2.RandomErasing(0.1), v2.ToPureTensor()]), mixing


def task(root):
    pipeline, mixing = pipelines()
    return PastedTask(bw.open(root), transforms=[{"image": pipeline}, {("image", "label"): mixing}])


def torch_peer(root, as_tensors):
    from torch.utils.data import default_collate
    from torchvision.datasets import ImageFolder

    pipeline, mixing = pipelines()
    dataset = ImageFolder(root, on_images(pipeline, as_tensors))
    return data_loader(dataset, shuffle=True, collate_fn=lambda samples: mixing(*default_collate(samples)))


ROWS = {"classification": torchvision_row(imagenet.data, task, torch_peer)}
