"""The words from which `open` takes a meaning. Every such list is here, and all match in any case."""

from __future__ import annotations

import re


def _any_of(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


# Splits are listed in this order. Hugging Face calls the three stages train, validation and test.
SPLIT_STAGES = (
    "training|train_?val|train",
    "validation|valid|val|dev",
    "evaluation|eval|testing|test|holdout|unlabell?ed",
)
# A file whose name has one of these words holds many rows.
SHARD = _any_of("(shard|part|chunk|batch|block)s?")
# A numbered group or array with one of these words is one sample.
SAMPLE = _any_of(
    "(sample|example|item|record|rec|row|id|entry|event|instance|image|img|frame|video|clip|utt|doc|patient|subject|"
    "case|scan|slice|volume|seq|sequence|mol|graph|demo|episode|ep|traj|trajectory|trial|run|sim|scene|patch|tile)s?"
)
# An array with one of these words in its name is a field, with a row for each sample.
FIELD = _any_of(
    "[xyz]|[xy]?data|(image|img|mask|label|target|input|output|feature|embedding|weight|action|state|observation|"
    "reward|token|id|value|signal)s?|obs|class|classes"
)
LABEL = _any_of("labels?|class|cls|target|category")
MASK = _any_of("(mask|seg|segmentation|trimap)s?|gt|ground_?truth")
# A folder with one of these names holds the samples, and is no class.
IMAGE_FOLDER = _any_of("images?|imgs?|jpegimages|unknown|unlabell?ed|unsorted")
# An array with one of these names describes the samples, whatever its length.
CLASS_LIST = _any_of("(.*_)?(classes|categories|(class|label|category|target)_?(names|list))")
TIME_DIMENSION = _any_of("t|time|times|valid_time|date|step|steps|frame|frames")
SAMPLE_DIMENSION = _any_of("(n_?|num_?)?(n|sample|example|record|row|obs|observation|batch|index|event|profile)s?")
SPACE_DIMENSION = _any_of(
    "[xyzc]|n[xyz]|r?lat(itude)?|r?lon(gitude)?|height|width|depth|p?lev(el)?|channels?|band|south_north|west_east"
)

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def has_word(name: str, words: re.Pattern[str]) -> bool:
    """Tell whether one of the words of a name, such as "left_mask" or "trainImages", is among `words`."""
    return any(map(words.fullmatch, [name, *_WORD.findall(name)]))
