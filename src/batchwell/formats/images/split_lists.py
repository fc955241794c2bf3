"""Divides class folders by the lists, such as `testing_list.txt`, that name the files of each split."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from batchwell.formats.images.layout import UNCHECKED, ClassFolder, FolderLayout
from batchwell.formats.layout import words
from batchwell.formats.layout.names import PLURALS, in_natural_order, in_split_order, is_media_name, split_words
from batchwell.formats.layout.refusal import MOST_CHOICES, Choice, Refusal
from batchwell.io.paths import open_binary, read_small

_HEAD_BYTES, _LARGEST_LIST = 1 << 14, 1 << 30
# More text files than this are taken for annotations of the samples, not for lists.
_MOST_LISTS = 256
_PATH_AND_LABEL = re.compile(r"(.+?\.\w{2,4}|\S+)[\s,;]+(\S*)")


class SplitList(NamedTuple):
    """A file that names the samples of one split."""

    path: str
    split: str
    # The folder at which its paths start.
    root: str
    # The label, or "", of each sample's path without its extension.
    labels: dict[str, str]


def _key(path: str) -> str:
    return path.rpartition(".")[0] if is_media_name(path) else path


def _labels_in(content: bytes, prefix: str) -> dict[str, str]:
    """Return what each line gives after its path, which may start at the folder that was opened or at `prefix`."""
    labels = {}
    for line in filter(None, map(str.strip, content.decode("utf-8-sig", "replace").replace("\\", "/").splitlines())):
        match = None if is_media_name(line) else _PATH_AND_LABEL.fullmatch(line)
        path, label = match.groups() if match else (line, "")
        labels[prefix + _key(path.removeprefix("./").removeprefix(prefix))] = label
    return labels


def _split_of(path: str) -> str | None:
    """Return the split of a text file such as `val.txt` or `trainlist01.txt`."""
    name = os.path.basename(path).lower()
    names = split_words(name.replace("list", "_")) if words.LIST_FILE.fullmatch(name) else set()
    return words.HUB_SPLITS.get(min(names), min(names)) if len(names) == 1 else None


def find_lists(root: str, layout: FolderLayout, others: Sequence[str]) -> list[SplitList]:
    """Return those of `others` that are named for a split, and name files in the class folders."""
    if layout.has_splits or not layout.top.folders:
        return []
    splits = {path: split for path in others if (split := _split_of(path))}
    if not 0 < len(splits) <= _MOST_LISTS:
        return []
    lists = []
    prefix = layout.top.prefix
    keys = set(map(_key, layout.files()))
    for path in in_natural_order(list(splits)):
        with open_binary(f"{root}/{path}") as file:
            head = file.read(_HEAD_BYTES)
        # The first lines may name classes that the user has deleted.
        if any("/" in key.removeprefix(prefix) for key in _labels_in(head, prefix)):
            labels = _labels_in(read_small(f"{root}/{path}", _LARGEST_LIST), prefix)
            if not keys.isdisjoint(labels):
                start = root if os.fsencode(prefix) in head else layout.top.path
                lists.append(SplitList(path, splits[path], start, labels))
    return lists


def _refuse_unclear(root: str, layout: FolderLayout, lists: Sequence[SplitList]) -> None:
    """Refuse lists that contradict each other, or whose labels are not those of the folders."""

    def refusal(cause: str) -> Refusal:
        order = in_split_order({listed.split for listed in lists})
        choices: list[Choice] = []
        for listed in sorted(lists, key=lambda listed: order.index(listed.split))[: MOST_CHOICES - 1]:
            choices.append(({"source": f"{root}/{listed.path}", "root": listed.root}, "the rows of this list"))
        return Refusal(root, cause, [*choices, (UNCHECKED, "all the files, with no splits")])

    for place, listed in enumerate(lists):
        for earlier in lists[:place]:
            if earlier.split == listed.split or not earlier.labels.keys().isdisjoint(listed.labels):
                raise refusal(f"{earlier.path!r} and {listed.path!r} divide the files into splits in different ways.")
        pairs = {(key.removeprefix(layout.top.prefix).partition("/")[0], label) for key, label in listed.labels.items()}
        if len(pairs) > len(dict(pairs)):
            raise refusal(f"{listed.path!r} gives several labels to the files of one folder, so that is no class.")


def by_lists(root: str, layout: FolderLayout, lists: Sequence[SplitList]) -> tuple[FolderLayout, dict[str, str]]:
    """Return the layout with the splits of `lists`, and a sentence on the absent files of each split that has any.

    Files that no list names are the training split or, if that has a list, the split "unlisted". A folder such as
    `_background_noise_`, which is set apart by its name and by every list, is a split without labels.
    """
    _refuse_unclear(root, layout, lists)
    split_of = {key: listed.split for listed in lists for key in listed.labels}
    rest = "unlisted" if "train" in split_of.values() else "train"
    named_folders = {key[: key.rfind("/") + 1] for key in split_of}
    extras = {
        name.strip("_"): folder
        for name, folder in layout.top.folders.items()
        if name.startswith("_") and name.strip("_") and folder.prefix not in named_folders
    }
    split_of |= {_key(path): split for split, folder in extras.items() for path in folder.files()}
    groups: dict[str, list[ClassFolder]] = {}
    for folder in layout.groups[""]:
        files_of: dict[str, list[str]] = {}
        for path in folder.files:
            files_of.setdefault(split_of.get(_key(path), rest), []).append(path)
        # An empty folder holds its class's place among those of training.
        for split, files in (files_of or {"train": []}).items():
            name = "" if split in extras else folder.name
            groups.setdefault(split, []).append(ClassFolder(folder.prefix, name, files))
    keys, absent = set(map(_key, layout.files())), {}
    for listed in lists:
        if lacking := listed.labels.keys() - keys:
            what = f"{len(lacking):,} of the {PLURALS[layout.top.kind]} that {listed.path!r} names"
            absent[listed.split] = f"there is no file for {what} (first: {min(lacking)!r})."
    names = in_split_order(groups)
    return FolderLayout(layout.top, dict.fromkeys(names, layout.top), {name: groups[name] for name in names}), absent
