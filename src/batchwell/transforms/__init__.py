"""Offers transforms of whole batches. They follow torchvision v2, but draw for each sample."""

from batchwell.transforms.augment import ColorJitter, RandAugment, RandomAffine, RandomErasing, TrivialAugmentWide
from batchwell.transforms.custom import PerBatch, PerSample
from batchwell.transforms.pixels import CenterCrop, RandomCrop, RandomHorizontalFlip, RandomVerticalFlip
from batchwell.transforms.resize import RandomResizedCrop, Resize
from batchwell.transforms.shapes import ChannelsFirst, ChannelsLast, PadToLongest, Reshape, Stack, Transpose
from batchwell.transforms.values import Cast, Grayscale, Normalize, OneHot, ToFloat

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
    "Stack",
    "ToFloat",
    "Transpose",
    "TrivialAugmentWide",
]
