"""Transforms of whole batches. They follow torchvision v2, but draw for each sample.

A `Transform` binds to the fields under its key and gives an operation. A `Chain` fuses the operations of one key, and a
`Pipeline` runs the chains. This package may import `dataset`, `codecs` and what lies below them, but not the loader.
"""

from batchwell.transforms.augment import RandAugment, RandomErasing, TrivialAugmentWide
from batchwell.transforms.boxes import SanitizeBoundingBoxes
from batchwell.transforms.choice import RandomApply, RandomChoice
from batchwell.transforms.clipping import Clip
from batchwell.transforms.clips import CenterClip, RandomClip, SampleFrames
from batchwell.transforms.colors import ColorJitter, GaussianBlur, RandomGrayscale, RandomSolarize
from batchwell.transforms.concatenation import Concatenate
from batchwell.transforms.counts import Log1p
from batchwell.transforms.custom import PerBatch, PerSample
from batchwell.transforms.decode import Decode
from batchwell.transforms.flips import RandomFlip
from batchwell.transforms.masking import FrequencyMasking, TimeMasking
from batchwell.transforms.mixing import CutMix, MixUp
from batchwell.transforms.next_token import NextToken
from batchwell.transforms.padding import PadToLongest
from batchwell.transforms.pixels import CenterCrop, Pad, RandomCrop, RandomHorizontalFlip, RandomVerticalFlip
from batchwell.transforms.resize import RandomResize, RandomResizedCrop, Resize, ScaleJitter
from batchwell.transforms.shapes import ChannelsFirst, ChannelsLast, Reshape, Stack, Transpose
from batchwell.transforms.spectrograms import MelSpectrogram, WhisperLogMel
from batchwell.transforms.tokenizing import Tokenize
from batchwell.transforms.values import Cast, Grayscale, Normalize, OneHot, ToFloat
from batchwell.transforms.views import Views
from batchwell.transforms.warps import RandomAffine, RandomRotate90, RandomRotation

__all__ = [
    "Cast",
    "CenterClip",
    "CenterCrop",
    "ChannelsFirst",
    "ChannelsLast",
    "Clip",
    "ColorJitter",
    "Concatenate",
    "CutMix",
    "Decode",
    "FrequencyMasking",
    "GaussianBlur",
    "Grayscale",
    "Log1p",
    "MelSpectrogram",
    "MixUp",
    "NextToken",
    "Normalize",
    "OneHot",
    "Pad",
    "PadToLongest",
    "PerBatch",
    "PerSample",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomClip",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotate90",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Reshape",
    "Resize",
    "SampleFrames",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "Stack",
    "TimeMasking",
    "ToFloat",
    "Tokenize",
    "Transpose",
    "TrivialAugmentWide",
    "Views",
    "WhisperLogMel",
]
