"""Tells when a file has an array for each sample, not for each field, and reads such arrays as rows."""

from __future__ import annotations

import fnmatch
import glob
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from batchwell._native.arrays import DType
from batchwell.dataset.column import Column
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.table import Table
from batchwell.dataset.views import concatenate
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.layout.names import NodePath, find_splits, in_split_order, is_split_name, natural_key

# Up to this many numbered nodes may as well be folds, cameras or layers as samples.
FEW_SAMPLES = 10

_SAMPLE_WORDS = re.compile(
    "|(sample|example|item|record|rec|row|id|entry|event|instance|image|img|im|photo|picture|frame|video|vid|clip|utt|"
    "utterance|doc|document|sentence|patient|subject|sub|case|scan|slice|volume|user|protein|seq|sequence|mol|molecule|"
    "graph|file|emb|embedding|demo|episode|ep|traj|trajectory|trial|run|sim|scene|patch|tile|shot)s?"
)
_COLUMN_WORDS = re.compile(
    "(c|col|column|f|feat|feature|field|x|y|v|var|variable|attr|attribute|d|dim|ch|chan|channel|band|sensor|signal|"
    "pixel|pc|gene|value|measurement|metric|param|label|target|layer|cam|camera)s?"
)
# These are a long number other than a year, a hash, an accession such as Q9Y6K9, and a file's name.
_IDENTIFIER = re.compile(
    r"(?<![0-9])(?!(19|20)[0-9]{2}(?![0-9]))[0-9]{4}|^(?=.*[0-9])([0-9a-f-]{8,}|[A-Z0-9]{6,})$|\.[a-z][a-z0-9]{2,3}$"
)
_EMBEDDING_SIZES = frozenset({64, 128, 256, 300, 384, 512, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096})

_Form = tuple[tuple[int, ...], DType | None]


def _stem(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def is_sample_name(name: str) -> bool:
    """Tell whether this is a number, alone or with a usual word for a sample, as in "demo_3"."""
    words = [word for word in re.findall("[a-z]+", name.lower()) if not is_split_name(word)]
    return any(map(str.isdigit, name)) and _SAMPLE_WORDS.fullmatch("".join(words[-1:])) is not None


def _are_samples(names: Sequence[str], form: _Form, alone: bool) -> bool:
    """Tell whether like nodes are samples. They are `alone` if nothing of another kind, such as a label, is there."""

    def most(test: Callable[[str], object]) -> bool:
        return 2 * sum(bool(test(name)) for name in names) > len(names)

    shape, dtype = form
    if len(names) < 3 or most(lambda name: _COLUMN_WORDS.fullmatch(_stem(name))):
        return False
    if dtype == np.uint8 and len(shape) == 3 and shape[2] in (3, 4) and min(shape[:2]) > 4:
        return True
    if most(_IDENTIFIER.search):
        return True
    if len(names) <= FEW_SAMPLES:
        # Three such names are as often the members of a triplet.
        several = len(names) > 3 or len(shape) == 2
        return alone and several and most(lambda name: _stem(name) and is_sample_name(name))
    if most(is_sample_name) or (len(shape) > 1 and len(set(map(_stem, names))) == 1):
        return True
    return alone and dtype is not None and dtype.kind == "f" and len(shape) == 1 and shape[0] in _EMBEDDING_SIZES


def _glob_of(names: Sequence[str], others: Collection[str]) -> str:
    """Return a simple glob that matches `names`, and if possible none of `others`."""
    starts = "".join(sorted({name[0] for name in names if name[0].isalnum()}))
    for one in ("*", re.sub("[0-9]+", "[0-9]*", glob.escape(names[0])), f"[{starts}]*", "?" * len(names[0])):
        if all(fnmatch.fnmatchcase(n, one) for n in names) and not any(fnmatch.fnmatchcase(n, one) for n in others):
            return one
    return "*"


def sample_patterns(forms: Mapping[NodePath, _Form]) -> Iterator[tuple[str, list[str]]]:
    """Yield a pattern for `records`, and the names that it matches, for each group whose children look like samples."""
    groups: dict[NodePath, dict[str, dict[NodePath, _Form]]] = {}
    for path, form in forms.items():
        parts = tuple("*" if is_split_name(part) else glob.escape(part) for part in path[:-1])
        for depth, name in enumerate(path):
            groups.setdefault(parts[:depth], {}).setdefault(name, {})[path[depth + 1 :]] = form
    for parent, children in groups.items():
        if len(children) < 3:
            continue
        kinds = {
            name: frozenset((rest, len(shape), dtype) for rest, (shape, dtype) in arrays.items())
            for name, arrays in children.items()
        }
        usual = Counter(kinds.values()).most_common(1)[0][0]
        names = [name for name, kind in kinds.items() if kind == usual]
        others = children.keys() - names
        if _are_samples(names, next(iter(children[names[0]].values())), not others):
            yield "/".join([*parent, _glob_of(names, others)]), names


def matched_tables(
    where: str,
    paths: Collection[NodePath],
    pattern: str,
    wanted: Sequence[str] | None,
    row: Callable[[NodePath], Column],
) -> dict[str | None, Table]:
    """Return a row for each array, or group of arrays, that `pattern` matches. `row` gives an array as one row."""
    parts = tuple(filter(None, pattern.split("/")))
    records: dict[NodePath, list[NodePath]] = {}
    for path in sorted(paths, key=lambda path: natural_key("/".join(path))):
        if len(path) >= len(parts) and all(map(fnmatch.fnmatchcase, path, parts)):
            records.setdefault(path[: len(parts)], []).append(path[len(parts) :])
    if not records:
        raise DataError(
            f"{where}: records={pattern!r} matches nothing. The arrays are {listing(map('/'.join, paths))}."
        )
    fields = {"/".join(rest) or "data": rest for arrays in records.values() for rest in arrays}
    found = find_splits(records)
    by_split: dict[str, list[NodePath]] = {}
    for record in records:
        by_split.setdefault(found[record][0] if len(found) == len(records) else "", []).append(record)

    def column(name: str, own: list[NodePath]) -> Column:
        if name == "@":
            shared = len({record[:-1] for record in own}) == 1
            return TextColumn(record[-1] if shared else "/".join(record) for record in own)
        if name not in fields:
            raise ValueError(f"{where}: {unknown('field', name, [*fields, '@'])}")
        for record in own:
            if fields[name] not in records[record]:
                raise DataError(f"{where}: {'/'.join(record)!r} lacks {name!r}. Narrow records=, or fields=.")
        places = [f"{where}, array {'/'.join(record)!r}" for record in own]
        return concatenate(name, [row(record + fields[name]) for record in own], places)

    return {
        split or None: Table({name: column(name, by_split[split]) for name in wanted or fields})
        for split in in_split_order(by_split)
    }
