"""Turns what was passed to `open` into files, and joins what several files hold into one source."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from batchwell.dataset.table import Source, Table, join_tables
from batchwell.errors import DataError, first_and_count, listing
from batchwell.formats.api import FileSetKind
from batchwell.formats.layout.names import (
    distinguishing_letters,
    in_natural_order,
    in_split_order,
    is_media_name,
    without_split_words,
)
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.shards import folder_files, folder_of_given, names_of_given, split_of_each
from batchwell.formats.layout.signatures import refuse_versioned_table
from batchwell.formats.layout.words import (
    ANNOTATION,
    FIELD,
    LABEL,
    LIKELY_SHARD_FOLDER,
    SHARD,
    SHARD_FOLDER,
    TEXT_FILE,
    has_word,
)
from batchwell.io.paths import exists, matches, scan, survey
from batchwell.io.store import Unlisted
from batchwell.io.urls import as_path, is_url, scrubbed

_NUMBER_RANGE = re.compile(r"\{([0-9]{1,18})\.\.([0-9]{1,18})\}")
_MOST_NUMBERED = 1 << 20
_SHARD_OF_COUNT = re.compile("[0-9][-_]of[-_][0-9]")
_SAME_TYPE = {".hdf5": ".h5", ".hdf": ".h5", ".he5": ".h5", ".nc4": ".nc", ".parq": ".parquet", ".pq": ".parquet"}


def _numbered(text: str) -> list[str]:
    """Return the paths that a list of shards stands for, such as `train-{000..127}.tar`. Others stand for none."""
    numbers = _NUMBER_RANGE.search(text)
    if numbers is None:
        return []
    first, last = int(numbers[1]), int(numbers[2])
    if not 0 <= last - first < _MOST_NUMBERED:
        raise ValueError(f"{text}: {numbers[0]} must count upwards, over at most {_MOST_NUMBERED:,} files.")
    start, end = text[: numbers.start()], text[numbers.end() :]
    return [f"{start}{number:0{len(numbers[1])}}{end}" for number in range(first, last + 1)]


def _matching(pattern: str) -> list[object]:
    paths = in_natural_order(matches(pattern))
    if paths and paths[0].endswith(".parquet"):
        folder = re.sub("(/[^/]*=[^/]*)+$", "", os.path.dirname(paths[0]))  # above any partitions
        with contextlib.suppress(OSError, Unlisted):
            for name, _ in scan(folder or "."):
                refuse_versioned_table(folder, name)
    # To parse a whole path takes several times as long as to add a name to its folder's.
    folder_path = functools.cache(lambda folder: as_path(folder).absolute())
    return [folder_path(folder) / name for folder, name in map(os.path.split, paths)]


def globbed_images(source: object) -> list[str]:
    """Return the matches of a local glob such as `*/*.jpg` as absolute text, and none for any other source.

    There may be millions, and to make a Path of each takes longer than all else that opening them does.
    """
    if not isinstance(source, str | os.PathLike) or is_url(source):
        return []
    pattern = os.path.expanduser(os.fspath(source))
    if not (glob.has_magic(pattern) and is_media_name(pattern)) or exists(pattern):
        return []
    paths = in_natural_order(matches(str(Path(pattern))))
    start = "" if os.path.isabs(pattern) else os.path.join(os.getcwd(), "")
    return [(start + path.removeprefix("./")).replace(os.sep, "/") for path in paths]


def expand(source: object) -> list[object]:
    """Return the paths or open objects that `source` stands for. A glob is in natural order, and a list in its own."""
    if isinstance(source, list | tuple):
        if not source:
            raise ValueError("The list of sources is empty.")
        survey([entry for entry in source if is_url(entry) and not re.search("[*{]", entry)])
        return [item for entry in source for item in expand(entry)]
    if not isinstance(source, str | os.PathLike):
        return [source]
    text = os.path.expanduser(os.fspath(source))
    if is_url(text):
        # A server without listings takes any name for a folder's, so a pattern has to come first.
        if numbered := _numbered(text):
            return expand(numbered)
        if glob.has_magic(text) and ("*" in text or not exists(text)) and (paths := _matching(text)):
            return paths
        if not re.search(r"\{\w+\}|\*", text) and exists(text):
            return [as_path(text)]
    elif exists(text):
        return [Path(text).absolute()]
    elif paths := _matching(text):
        return paths
    elif numbered := _numbered(text):
        return expand(numbered)
    # Megatron names a pair of files by what their names start with.
    if not re.search(r"\{\w+\}|\*", text) and exists(text + ".idx"):
        return expand(text + ".idx")
    if re.search(r"\{\w+\}", text):
        raise Refusal(text, "a pattern with names needs a field.", [({"source": {"image": text}}, "a row a file")])
    cause = "no file matches this pattern" if glob.has_magic(text) else "no such file or folder"
    fix = "Check the URL" if is_url(text) else f"Check the path; a relative one starts at {os.getcwd()}"
    raise DataError(f"{scrubbed(text)}: {cause}. {fix}.")


def names_each_file(source: object) -> bool:
    """Tell whether the user listed the files, so that neither their order nor their number is ours to judge."""
    if isinstance(source, str | os.PathLike):
        return bool(_NUMBER_RANGE.search(str(source)))
    return isinstance(source, list | tuple)


def _type_of(name: str) -> str:
    suffix = os.path.splitext(name)[1].lower()
    return _SAME_TYPE.get(suffix, suffix)


def _glob_of(folder: Path, name: str, base: str) -> str:
    """Return a glob for the files that lie as deep as `name`, and whose own names match `base`."""
    return os.path.join(glob.escape(str(folder)), "*/" * name.count("/") + base)


def require_one_type(folder: Path) -> None:
    """Refuse a folder whose data files are of several types, as it is unclear which hold the samples."""
    examples = {_type_of(name): name for name in reversed(folder_files(str(folder)).data)}
    if len(examples) > 1:
        raise Refusal(
            str(folder),
            f"its data files are of several types ({listing(sorted(examples))}), so it is unclear which hold the "
            "samples. Open each type by itself; zip and join then put their fields side by side.",
            [
                ({"source": _glob_of(folder, name, f"*{os.path.splitext(name)[1]}")}, f"the {suffix} files")
                for suffix, name in sorted(examples.items())
            ],
        )


def require_one_field(paths: Sequence[Path]) -> None:
    """Refuse files that are named for different fields, as `train_input.h5` and `train_target.h5` are."""
    if all(path.suffix == ".h5ad" for path in paths):  # each has all its fields, whatever it is called
        return
    names = names_of_given(list(map(str, paths)))
    kinds = {tuple(re.findall("[a-z]+", without_split_words(name))): name for name in reversed(names)}
    shared = set.intersection(*map(set, kinds))
    rests = {"_".join(word for word in words if word not in shared): name for words, name in kinds.items()}
    fields = sorted(name for rest, name in rests.items() if has_word(rest, FIELD) or has_word(rest, ANNOTATION))
    if len(fields) > 1:
        raise Refusal(
            folder_of_given(list(map(str, paths))),
            f"{listing(fields, 4)} seem to hold different fields of the same rows. Open each kind by itself, under a "
            "name as in fields={'x': 'data'}, and pair them with batchwell.zip. If they hold more rows, use concat.",
        )


def refuse_unread_labels(folder: Path, names: Sequence[str], others: Sequence[str], source: Source) -> None:
    """Refuse the files of a folder if their subfolders, or a table beside them, may be their labels."""
    columns = [name for table in source.tables() for name in table.columns]
    subfolders = {distinguishing_letters(os.path.dirname(name)): name for name in names}
    tables = [name for name in others if TEXT_FILE.fullmatch(name) and has_word(name, ANNOTATION)]
    is_labelled = any(has_word(name, LABEL) or name.lower() == "y" for name in columns)
    if not is_labelled and (tables or len(subfolders) > 1):
        what = listing(tables) if tables else f"the folders of {listing(sorted(subfolders.values()), 3)}"
        raise Refusal(
            str(folder),
            f"{what} may be the labels of the rows. zip adds a table's fields, and with_source() each row's file.",
            [({"source": _glob_of(folder, names[0], f"*{os.path.splitext(names[0])[1]}")}, "the rows as they are")],
        )


def require_one_name(paths: Sequence[Path]) -> None:
    """Refuse .npy files whose names differ by more than numbers and splits. A name may be a field's or a class's."""
    if any(path.suffix != ".npy" for path in paths):
        return
    folder = folder_of_given(list(map(str, paths)))
    names = names_of_given(list(map(str, paths)))
    examples = {distinguishing_letters(name): name for name in reversed(names)}
    if len(examples) == 1:
        return
    choices: list[Choice] = [({"records": "/"}, "each file is one sample, with no label")]
    if all(name.count("/") == 1 for name in names):
        by_class: dict[str, object] = {"source": {"data": "{label}/{id}.npy"}, "root": folder}
        choices.insert(0, (by_class, "each file is one sample of its folder's class"))
    raise Refusal(
        folder,
        f"the files are named in several ways ({listing(sorted(examples.values()), 4)}), so they may be samples, "
        "shards or fields. For shards, pass along=0. For fields, open each by itself, under a name as in "
        "fields={'x': 'data'}, and pair them with batchwell.zip.",
        choices,
    )


def _is_named_as_shard(path: Path) -> bool:
    is_counted = _SHARD_OF_COUNT.search(path.name) is not None
    return is_counted or has_word(path.name, SHARD) or has_word(path.parent.name, SHARD_FOLDER)


def file_set_kind(paths: Sequence[Path]) -> FileSetKind:
    """Say what the names of some files tell of whether each holds many rows."""
    if len(paths) == 1:
        return "alone"
    if all(map(_is_named_as_shard, paths)):
        return "shards"
    splits = split_of_each([path.name for path in paths], by_hub_names=False)
    if splits and max(Counter(splits).values()) == 1:
        return "shards"
    are_parts = all(has_word(path.parent.name, LIKELY_SHARD_FOLDER) for path in paths)
    return "likely shards" if splits or are_parts else "unnamed"


def in_time_order(sources: Sequence[Source]) -> list[Source]:
    """Sort files by the time of their first rows, if each has one."""
    have_times = all(source.start is not None for source in sources)
    return sorted(sources, key=lambda source: source.start or 0) if have_times else list(sources)


def _with_splits_by_name(sources: Sequence[Source]) -> Sequence[Source]:
    """Put files that have no splits of their own in those that their paths name, if they name several."""
    if any(source.splits for source in sources):
        return sources
    splits = split_of_each(names_of_given([source.name for source in sources]), by_hub_names=False)
    if splits is None or len(set(splits)) == 1:
        return sources
    return [
        dataclasses.replace(source, table=None, splits={split: source.tables()[0]})
        for source, split in zip(sources, splits, strict=True)
    ]


def join_sources(sources: Sequence[Source]) -> Source:
    """Join several files into one source, split by split."""
    if len(sources) == 1:
        return sources[0]
    split_names = list(dict.fromkeys(split for source in sources for split in source.splits))
    sources = _with_splits_by_name(sources)
    first = sources[0]
    for source in sources:
        if (source.table is None) != (first.table is None):
            raise DataError(
                f"{source.name} has the splits {listing(source.splits)}, but {first.name} has {listing(first.splits)}. "
                "Open them one by one, and join them with batchwell.concat."
            )
    whole = None
    if first.table is not None:
        whole = join_tables([source.tables()[0] for source in sources], [source.name for source in sources])
    splits = {}
    for split in split_names or in_split_order({split for source in sources for split in source.splits}):
        having = [source for source in sources if split in source.splits]
        try:
            joined = join_tables([source.splits[split] for source in having], [source.name for source in having])
            splits[split] = dataclasses.replace(joined, origin=None)
        except DataError as error:
            splits[split] = Table(having[0].splits[split].columns, problem=str(error))
    return Source(
        first_and_count(first.name, len(sources)),
        first.format,
        whole,
        splits,
        skipped=list(dict.fromkeys(name for source in sources for name in source.skipped)),
        dropped=[sentence for source in sources for sentence in source.dropped],
    )
