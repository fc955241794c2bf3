"""Tells a tar of samples from a tar that was made of a folder."""

from __future__ import annotations

import os
import re
from collections import Counter

from batchwell.errors import listing
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.shards import named_split
from batchwell.formats.layout.words import SHARD, has_word
from batchwell.formats.webdataset.samples import INTEGER_EXTENSIONS, key_and_field, kind_of_field
from batchwell.io.paths import file_at
from batchwell.io.tar_index import FOLDER, is_tar, tar_members

_SHARD_NAME = re.compile(r"(.*[-_.])?[0-9]{3,}\.tar")
# Files of these kinds may each be one sample, and no format reads a folder of them.
_LONE_SAMPLE = re.compile(r"(txt|text|transcript|caption|json|jsn|pkl|pyd|pth)(\.gz)?")


def _usual_fields(members: set[tuple[str, str]], key_count: int) -> list[str]:
    """Return the fields that most keys have, given the key and the field of each member."""
    # The images cat.1.jpg and cat.2.jpg are of one kind.
    counts = Counter(field for _, field in {(key, field.lstrip("0123456789.")) for key, field in members})
    usual = [field for field, count in counts.items() if 2 * count > key_count]
    media_count = sum(count for field, count in counts.items() if kind_of_field(field))
    if 2 * media_count > key_count and not any(map(kind_of_field, usual)):
        usual.append("media")
    return usual


def _is_numbered_sample(key: str) -> bool:
    stem = key.rpartition("/")[2]
    return any(map(str.isdigit, stem)) and not named_split(stem) and not has_word(stem, SHARD)


def is_shard(path: str) -> bool:
    """Tell whether a file is a tar of samples. Raise Refusal if they lie in folders that may be classes or splits."""
    file = file_at(path)
    if not is_tar(file):
        return False
    names, kinds, _, _ = tar_members(file)
    # A tar that was made of a folder has an entry for it, which the writers of shards leave out.
    if _SHARD_NAME.fullmatch(os.path.basename(path)) and FOLDER not in kinds:
        return True
    members = set(filter(None, map(key_and_field, names)))
    key_count = len({key for key, _ in members})
    usual = _usual_fields(members, key_count)
    has_label = not INTEGER_EXTENSIONS.isdisjoint(usual)
    has_media = any(kind_of_field(field) for _, field in members)
    is_lone_kind = len(usual) == 1 and not has_media and _LONE_SAMPLE.fullmatch(usual[0])
    if not (has_label or (key_count > 1 and (len(usual) > 1 or is_lone_kind))):
        return False
    choices: list[Choice] = [({"format": "tar"}, "a sample for each key, and a field for each extension")]
    if is_lone_kind and not any(_is_numbered_sample(key) for key, field in members if field in usual):
        cause = f"each .{usual[0]} member may be one sample or hold many. To read one file, add its name to the path."
        raise Refusal(path, cause, choices)
    folders = sorted({key.rpartition("/")[0] for key, field in members if field in usual or kind_of_field(field)})
    if len(folders) > 1 and (not has_label or len(set(map(named_split, folders))) > 1):
        if has_media:
            choices.append(({"format": "folder"}, "the images, sounds or videos, by their folders"))
        cause = (
            f"the members form samples by their names, but the folders {listing(folders, 3)} may be classes or splits."
        )
        raise Refusal(path, cause, choices)
    return True
