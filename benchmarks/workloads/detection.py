"""Torchvision's recipe for detection, on the COCO boxes of segmentation's objects."""

import batchwell as bw
from benchmarks.pasted import PastedTask, on_images, to_floats, torchvision_row
from benchmarks.peers import data_loader
from benchmarks.workloads import segmentation

BATCH = 16


def pipeline():
    from torchvision.transforms import v2

    resize = v2.RandomShortestSize(list(range(480, 801, 32)), max_size=1333)
    return v2.Compose([resize, v2.RandomHorizontalFlip(), *to_floats(), v2.SanitizeBoundingBoxes(), v2.ToPureTensor()])


def task(root):
    return PastedTask(bw.open(root / "instances.json"), batch_size=BATCH, transforms={("image", "boxes"): pipeline()})


def torch_peer(root, as_tensors):
    from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2

    coco = CocoDetection(root / "images", root / "instances.json", transforms=on_images(pipeline(), as_tensors))
    dataset = wrap_dataset_for_transforms_v2(coco)
    return data_loader(dataset, BATCH, shuffle=True, collate_fn=lambda samples: tuple(zip(*samples, strict=True)))


ROWS = {"detection": torchvision_row(segmentation.data, task, torch_peer)}
