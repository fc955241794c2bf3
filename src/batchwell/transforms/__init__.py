"""Transforms of whole batches. Names, arguments and meaning follow torchvision v2, with draws for each sample."""

from batchwell.transforms.affine import RandomAffine
from batchwell.transforms.auto_augment import RandAugment, TrivialAugmentWide
from batchwell.transforms.color import ColorJitter, Grayscale
from batchwell.transforms.custom import PerBatch, PerSample
from batchwell.transforms.erasing import RandomErasing
from batchwell.transforms.placement import CenterCrop, RandomCrop, RandomHorizontalFlip, RandomVerticalFlip
from batchwell.transforms.resize import RandomResizedCrop, Resize
from batchwell.transforms.shapes import ChannelsFirst, ChannelsLast, PadToLongest, Reshape
from batchwell.transforms.values import Cast, Normalize, OneHot, ToFloat

__all__ = [
    "Cast",
    "CenterCrop",
    "ChannelsFirst",
    "ChannelsLast",
    "ColorJitter",
    "Grayscale",
    "Normalize",
    "OneHot",
    "PadToLongest",
    "PerBatch",
    "PerSample",
    "RandAugment",
    "RandomAffine",
    "RandomCrop",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Reshape",
    "Resize",
    "ToFloat",
    "TrivialAugmentWide",
]
