"""The words from which `open` takes a meaning. Every such list is here, and all match in any case."""

from __future__ import annotations

import re

from batchwell.dataset.field import MASK_WORDS
from batchwell.dataset.splits import VALIDATION_NAMES


def _any_of(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


# Splits are listed in this order.
SPLIT_STAGES = (
    "training|train_?val|train",
    "|".join(VALIDATION_NAMES),
    "evaluation|eval|testing|test|holdout|unlabell?ed",
)
_TRAINING = _any_of("train(ing)?(set|data)?")
HUB_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(VALIDATION_NAMES, "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
# A file whose name has one of these words holds many rows.
SHARD = _any_of("(shard|part|chunk|batch|block)s?")
# So does each file in a folder of the first name, and in one of the second unless it is shaped like a picture. A folder
# called "chunks" or "blocks" as often holds clips or patches.
SHARD_FOLDER = _any_of("shards?")
LIKELY_SHARD_FOLDER = _any_of("parts?")
# A numbered group or array with one of these words is one sample.
SAMPLE = _any_of(
    "(sample|example|item|record|rec|row|id|entry|event|instance|image|img|frame|video|clip|utt|doc|patient|subject|"
    "case|scan|slice|volume|seq|sequence|mol|graph|demo|episode|ep|traj|trajectory|trial|run|sim|scene|patch|tile)s?"
)
# An array with one of these words in its name is a field, with a row for each sample.
FIELD = _any_of(
    "[xyz]|[xy]?data|anchor|(image|img|mask|label|target|input|output|feature|embedding|weight|action|state|observation|"
    "reward|token|id|value|signal)s?|obs|class|classes"
)
LABEL = _any_of("labels?|class|cls|target|category")
MASK = _any_of(MASK_WORDS)
# An array with one of these names, and a picture's shape, is one picture.
PICTURE = _any_of("image|img|picture|photo|rgb|depth|mask|seg")
# An array or a group with one of these words describes the samples, and is none of theirs.
DESCRIPTION = _any_of(
    "mean|std|min|max|scale|stats|statistics|meta|metadata|info|config|version|names|classes|categories|vocab"
)
# An array with one of these names says what the numbers or the columns of the others stand for.
NAME_LIST = _any_of("(list_)?classes|(class|label|target|feature|column|channel)_?names")

# A folder with one of these names holds the samples, and is no class.
IMAGE_FOLDER = _any_of("images?|imgs?|jpegimages|audios?|sounds|wavs?|clips|videos?|unknown|unlabell?ed|unsorted")
# Folders with such names divide the samples, and are no classes either.
PART_FOLDER = _any_of("(fold|part|shard|chunk)[-_ ]?[0-9]+")
# A folder or a file with one of these words holds the inputs of pairs, and with one of the next their annotations.
INPUT = _any_of("(image|img|input|frame|photo)s?|jpegimages|rgb|leftimg8bit")
ANNOTATION = _any_of(f"{MASK.pattern}|(label|ann|annotation|target)s?|gtfine|depth")
# These mark the target of a pair as often as a class, so they count only where the files pair too.
TARGET = _any_of("outputs?|h[rq]|clean|clear|sharp|after|(?-i:^B$)")
NEGATION = _any_of("no|non|not|without")
# Files of these types may hold labels, and files of the last hold only notes.
TEXT_FILE = _any_of(r".*\.(txt|csv|tsv|jsonl?|geojson|xml|xlsx?|ods|lst|list|labels|pts)(\.gz)?")
LIST_FILE = _any_of(r".*\.(txt|lst|list)")
# Beside a sample of the same name, such a file is its transcript or its caption.
PROSE_FILE = _any_of(r".*\.(txt|text|lab|caption)")
ARRAY_FILE = _any_of(r".*\.(parquet|arrow|mat|np[yz]|h5|hdf5|pkl|tar)")
NOTE_FILE = _any_of(
    r"(readme|licen[sc]e|copying|copyright|notice|notes|authors|citation|change(s|log)|version|requirements|makefile|"
    r"dockerfile|manifest|_success|(md5|sha[0-9]*|check)sums?|mean|std|dataset[-_]\w+)(?![a-z]).*|"
    r"(cover|folder|albumart.*)\.(jpe?g|png)|"
    r".*\.(md|rst|pdf|docx?|rtf|html?|bib|cff|tex|log|ya?ml|toml|ini|cfg|conf|names|idx|cache|lock|db|url|lnk|md5|"
    r"sha[0-9]+|sfv|sig|asc|torrent|dvc|pyc?|ipynb|sh|bat|m|r|js|css|zip|7z|rar|xmp|aae|[tjp]?[fg]w|wld|prj|ovr|"
    r"aux\.xml|bak|\w+:zone\.identifier)"
)
UNREAD_PICTURE = _any_of(
    r".*\.(hei[cf]|hif|dng|cr[23w]|nef|arw|orf|raf|rw2|pef|srw|raw|dcm|dicom|exr|hdr|pfm|jx[lr]|jp[xf]|psd|xcf|tga|dds|"
    r"pcx|qoi|apng|mpo|pam|fits?|svs|ndpi|czi|nd2|nii|nii\.gz|nrrd|mh[ad])"
)

# These head a table's columns: of images, of images or as often of something else, of labels, and of prose.
_PATH_HEADING = _any_of(
    "(# ?)?(((image|img|file|photo|picture|pic|frame)s?[-_. ]?){1,2}(name|id|path)?|(rel(ative)?|full)?[-_ ]?path|"
    "f?name|id)s?"
)
# These head sounds or videos, but as often mere ids, so they count only together with the cells.
RECORDING_HEADING = _any_of("(audio|sound|wav|video|clip)s?([-_. ]?(file[-_. ]?)?(name|id|path)?)s?")
GENERAL_HEADING = _any_of("(id|name|frame|frame[-_. ]?id)s?")
QUALIFIED_LABEL = _any_of("(.*[-_ ])?labels?[-_ ]?[0-9]*")
TEXT_HEADING = _any_of(
    "(.*[-_ /])?(text|caption|sentence|prompt|content|question|answer|description|transcript(ion)?)s?[-_ ]?[0-9]?"
)

# The first of these that a column of tags has divides them.
TAG_SEPARATORS = "|;, "

TIME_DIMENSION = _any_of("t|times?|dates?|steps?|frames?")
SAMPLE_DIMENSION = _any_of("(n_?|num_?)?(n|sample|example|record|row|obs|observation|batch|index|event|profile)s?")
SPACE_DIMENSION = _any_of(
    "[xyzc]|n[xyz]|r?lat(itude)?|r?lon(gitude)?|height|width|depth|p?lev(el)?|channels?|band|south_north|west_east"
)

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def has_word(name: str, words: re.Pattern[str]) -> bool:
    """Tell whether one of the words of a name, or two neighbours as in "Ground Truth", is among `words`."""
    parts = _WORD.findall(name)
    return any(map(words.fullmatch, [name, *parts, *map(str.__add__, parts, parts[1:])]))


def is_training(split: str) -> bool:
    """Tell whether a split's name, such as "train-clean-100", "TrainSet" or "trainA", marks it for training."""
    return has_word(split, _TRAINING)


def is_path_heading(cell: str) -> bool:
    """Tell whether `cell` is a usual name for a column of images, such as "image_name", "Filename" or "id"."""
    return _PATH_HEADING.fullmatch(cell.strip()) is not None
