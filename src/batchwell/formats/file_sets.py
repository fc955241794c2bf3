"""Turns what was passed to `open` into files, and joins what several files hold into one source."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from batchwell.dataset.doubts import Choice, Doubt, ambiguous
from batchwell.dataset.field import is_text
from batchwell.dataset.memory import LabelsWithBlanks, MemoryColumn
from batchwell.dataset.table import Source, Table, join_tables
from batchwell.dataset.views import unwrap
from batchwell.errors import DataError, listing
from batchwell.formats.layout.names import find_splits, natural_key
from batchwell.formats.layout.shards import data_files, is_array_file
from batchwell.io.paths import exists, matches, survey
from batchwell.io.urls import as_path, is_url, scrubbed

_SHARD_WORDS = re.compile(r"(?<![a-z])(shard|part|chunk|batch|block|train|val|valid|test)s?(?![a-z])")
# The sides of a picture or a volume are at least this long, and differ by at most this factor.
_SHORTEST_SIDE, _MOST_ASPECT = 16, 2.5
_FEWEST_VECTORS = 5
_NUMBER_RANGE, _MOST_NUMBERED = re.compile(r"\{([0-9]{1,18})\.\.([0-9]{1,18})\}"), 1 << 20


def _numbered(text: str) -> list[str]:
    """Return the paths that a list of shards stands for, such as `train-{000..127}.tar`. Others stand for none."""
    found = _NUMBER_RANGE.search(text)
    if found is None:
        return []
    first, last = int(found[1]), int(found[2])
    if not 0 <= last - first < _MOST_NUMBERED:
        raise ValueError(f"{text}: {found[0]} must count upwards, over at most {_MOST_NUMBERED:,} files.")
    return [f"{text[: found.start()]}{n:0{len(found[1])}}{text[found.end() :]}" for n in range(first, last + 1)]


def _in_order(items: list[object]) -> list[object]:
    are_paths = all(isinstance(item, Path) for item in items)
    return sorted(items, key=lambda path: natural_key(str(path))) if are_paths else items


def _expand(source: object) -> list[object]:
    if isinstance(source, list | tuple):
        if not source:
            raise ValueError("The list of sources is empty.")
        survey([entry for entry in source if is_url(entry) and not re.search("[*{]", entry)])
        return [item for entry in source for item in _expand(entry)]
    if not isinstance(source, str | os.PathLike):
        return [source]
    text = os.path.expanduser(os.fspath(source))
    if is_url(text):
        # A server without listings takes any name for a folder's, so a pattern has to come first.
        if numbered := _numbered(text):
            return _expand(numbered)
        if glob.has_magic(text) and ("*" in text or not exists(text)) and (found := matches(text)):
            return list(map(as_path, sorted(found, key=natural_key)))
        if not re.search(r"\{\w+\}|\*", text) and exists(text):
            return [as_path(text)]
    elif exists(text):
        return [Path(text).absolute()]
    elif found := matches(text):
        return [Path(match).absolute() for match in sorted(found, key=natural_key)]
    elif numbered := _numbered(text):
        return _expand(numbered)
    if re.search(r"\{\w+\}", text):
        raise ambiguous(text, "a pattern with names needs a field.", [({"source": {"image": text}}, "a row a file")])
    cause = "no file matches this pattern" if glob.has_magic(text) else "no such file or folder"
    fix = "Check the URL" if is_url(text) else f"Check the path; a relative one starts at {os.getcwd()}"
    raise DataError(f"{scrubbed(text)}: {cause}. {fix}.")


def expand(source: object, sort: bool | None) -> tuple[list[object], list[Doubt]]:
    """Return the paths or open objects that `source` stands for, and a doubt if a list's order was not kept."""
    if not isinstance(sort, bool | None):
        raise TypeError(f"sort must be True or False, not {sort!r}.")
    given = _expand(source)
    if sort is False or not isinstance(source, list | tuple):
        return given, []
    ordered = _in_order(given)
    moved = next(((one, other) for one, other in zip(ordered, given, strict=True) if one is not other), None)
    if sort or moved is None:
        return ordered, []
    cause = (
        f"the files were put in natural order, so {str(moved[0])!r} comes before {str(moved[1])!r}, unlike the list."
    )
    return ordered, [Doubt(cause, [({"sort": True}, "natural order, as now"), ({"sort": False}, "the order given")])]


def _source_for(folder: Path, names: Sequence[str], others: Sequence[str]) -> object:
    """Return a path, a glob or a list that stands for `names`, and for none of the `others` in the folder."""
    if len(names) == 1:
        return str(folder / names[0])
    head = os.path.commonprefix(list(names)).rstrip("0123456789")  # noqa: RUF071 (characters are what is wanted)
    tail = os.path.commonprefix([name[len(head) :].rpartition("/")[2][::-1] for name in names])[::-1]  # noqa: RUF071
    depths = {name[len(head) :].count("/") for name in names}
    is_exact = not any(name.startswith(head) and name.endswith(tail) for name in set(others) - set(names))
    if is_exact and len(depths) == 1:
        return os.path.join(glob.escape(str(folder)), glob.escape(head) + "*/" * depths.pop() + "*" + glob.escape(tail))
    return [str(folder / name) for name in names]


def _groups(names: Sequence[str]) -> tuple[str, dict[str, list[str]]]:
    """Divide a folder's files into those that belong together, and say how the groups differ."""
    paths = {name: tuple(re.sub(r"[-_ .]*[0-9]+", "", os.path.splitext(name)[0]).split("/")) for name in names}
    splits = find_splits(set(paths.values()))
    kinds = {name: os.path.splitext(name)[1].lower() for name in names}
    keys = {
        "of several types": kinds,
        "named for several splits": {name: splits[path][0] if path in splits else "" for name, path in paths.items()},
        # Nothing in a .npy file says what it holds, so its name may be that of a field or of a class.
        "named in several ways": {name: "/".join(path) * (kinds[name] == ".npy") for name, path in paths.items()},
    }
    difference = next((words for words, key in keys.items() if len(set(key.values())) > 1), "")
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(keys[difference][name] if difference else "", []).append(name)
    return difference, groups


def files_in_folder(folder: Path, each_is_a_record: bool) -> list[object]:
    """Return the HDF5 or NumPy files of a folder that holds no images. Refuse any that may not belong together."""
    names = [name for name in data_files(str(folder)) if is_array_file(name)]
    difference, groups = _groups(names)
    if not difference or (each_is_a_record and difference == "named in several ways"):
        return [folder / name for name in names]
    choices: list[Choice] = []
    depths = Counter(name.count("/") for name in names)
    if {name[-4:] for name in names} == {".npy"} and len(depths) == 1:
        levels = ["{split}"] * (difference == "named for several splits") + ["{label}"]
        parts = [*levels, *["*"] * max(depths)][: max(depths)]
        pattern = {"data": "/".join([*parts, "{id}.npy"])}
        choices += [({"source": pattern, "root": str(folder)}, "each file is one sample")] * bool(parts)
    for group in groups.values():
        record = {"records": "/"} if each_is_a_record else {}
        result = f"only {listing(group, 2)}"
        choices.append(({"source": _source_for(folder, group, names), **record}, result))
    if difference == "named in several ways":
        choices.insert(len(choices) - len(groups), ({"records": "/"}, "each file is one sample, with no label"))
    raise ambiguous(
        str(folder),
        f"the files are {difference} ({listing((group[0] for group in groups.values()), 4)}), so they may not be rows "
        "of one dataset. Open each part by itself; bw.zip then puts fields side by side, and bw.concat joins rows.",
        choices,
    )


def _could_be_one_sample(table: Table, file_count: int) -> bool:
    """Tell whether every array of a file, rows included, is shaped like a picture, a volume or an embedding."""
    for column in table.columns.values():
        shape = [len(column), *(size or 0 for size in column.field.shape)]
        if is_text(column.field) or column.encoded or len(shape) > 4:
            return False
        if len(shape) == 1:
            if len(table.columns) > 1 or column.field.dtype.kind != "f" or file_count < _FEWEST_VECTORS:
                return False
        elif len(shape) > 2 and shape[0] in (1, 2, 3, 4) and min(shape[1:]) >= _SHORTEST_SIDE:
            shape = shape[1:]
        elif len(shape) == 3 and shape[-1] <= 4:
            shape = shape[:-1]
        if len(shape) > 3 or min(shape) < _SHORTEST_SIDE or max(shape) > _MOST_ASPECT * min(shape):
            return False
    return True


def one_sample_doubt(sources: Sequence[Source], axes: object) -> Doubt | None:
    """Return a doubt if each of the files, whose rows are about to be joined, may be a single sample."""
    tables = [source.table for source in sources if source.table and source.table.columns]
    is_shard = any(_SHARD_WORDS.search(os.path.basename(source.name).lower()) for source in sources)
    if len(tables) < max(2, len(sources)) or is_shard or not all(_could_be_one_sample(t, len(tables)) for t in tables):
        return None
    name, column = next(iter(tables[0].columns.items()))
    marked = (dict(axes) if isinstance(axes, dict) else {}) | {
        name: "n" + (column.field.axes or "abd"[: len(column.field.shape)])
    }
    return Doubt(
        f"each file may be one sample: in the first, {name!r} has the shape {(len(column), *column.field.shape)}, "
        "whose first axis need not be rows.",
        [
            ({"records": "/"}, f"each file is one sample: {len(tables):,} rows"),
            ({"axes": marked}, f"the first axis holds the rows: {sum(map(len, tables)):,} rows"),
        ],
    )


def blank_doubt(sources: Sequence[Source]) -> Doubt | None:
    """Return a doubt if -1 is a blank in one of the files, and a value of the same field in another."""
    blank: dict[str, str] = {}
    valued: dict[str, str] = {}
    for source in sources if len(sources) > 1 else ():
        for name, column in (item for table in source.tables() for item in table.columns.items()):
            base = unwrap(column)[0]
            is_numbers = isinstance(base, MemoryColumn) and base.field.dtype.kind == "i" and not base.field.classes
            if isinstance(base, MemoryColumn) and is_numbers and (np.asarray(base.values) == -1).any():
                (blank if isinstance(base, LabelsWithBlanks) else valued).setdefault(name, source.name)
    names = [name for name in blank if name in valued]
    if not names:
        return None
    cause = f"the blanks of {names[0]!r} in {blank[names[0]]} are read as -1, which is a value in {valued[names[0]]}."
    return Doubt(cause, [({"text": names}, "keeps the cells as written")])


def join_sources(sources: Sequence[Source]) -> Source:
    """Join several files into one source, split by split."""
    first = sources[0]
    if len(sources) == 1:
        return first
    for source in sources:
        if (source.table is None) != (first.table is None):
            raise DataError(
                f"{source.name} has the splits {listing(source.splits)}, but {first.name} has {listing(first.splits)}. "
                "Open them one by one, and join them with batchwell.concat."
            )
    name = f"{first.name} and {len(sources) - 1:,} more"
    whole = None if first.table is None else join_tables([s.tables()[0] for s in sources], [s.name for s in sources])
    splits = {}
    for split in dict.fromkeys(split for source in sources for split in source.splits):
        having = [source for source in sources if split in source.splits]
        try:
            joined = join_tables([source.splits[split] for source in having], [source.name for source in having])
            splits[split] = dataclasses.replace(joined, origin=None)
        except DataError as error:
            splits[split] = Table(having[0].splits[split].columns, problem=str(error))
    return Source(name, first.format, whole, splits)
