"""Notices when a folder of images can be read in a second way, and spells each way as a call that works.

Only a sample of the names is looked at until a second reading is likely, so that plain folders open no slower.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from batchwell.dataset.doubts import Choice, Doubt, ambiguous
from batchwell.errors import DataError
from batchwell.formats.columns.labels import Classes
from batchwell.formats.images.layout import Folder, Layout, Unclear, is_split, is_wrapper, read_layout
from batchwell.formats.images.left_out import AS_IT_LIES
from batchwell.formats.images.pairing import class_pattern, pair_patterns, sample, stem
from batchwell.formats.layout.names import split_affix

_MASK_WORDS = frozenset({
    "mask", "seg", "segmentation", "label", "labelid", "ann", "anno", "annotation", "trimap", "gt", "gtfine",
    "gtcoarse", "groundtruth", "truth", "matte"
})  # fmt: skip
# These mark what goes with another image. They seldom name a class.
_PARTNER_WORDS = _MASK_WORDS | {"target", "output", "depth", "disparity", "hr", "highres"}
# These could as well be two classes, so they count only if nearly every file has a partner.
_OPPOSITES = (
    ("noisy", "clean"), ("noise", "clean"), ("blur", "sharp"), ("blurry", "sharp"), ("blurred", "sharp"),
    ("low", "high"), ("hazy", "clear"), ("haze", "clear"), ("rain", "norain"), ("rainy", "clean"),
    ("before", "after"), ("lq", "hq"), ("degraded", "clean"), ("raw", "reference")
)  # fmt: skip
_NEGATIONS = frozenset({"no", "non", "not", "without", "nomask", "unmasked"})
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LAST_WORDS = re.compile(r"(?:[-_. ]|(?<=[0-9]))[A-Za-z]+$")
_FIRST_WORD = re.compile(r"[A-Za-z]+(?:[-_. ]|(?=[0-9]))")
_SAMPLED_NAMES, _SAMPLED_FOLDERS, _MOST_FORMS, _MOST_SIBLINGS, _DEEPEST = 256, 6, 8, 8, 4
_NEARLY_ALL = 0.8


def _words(text: str) -> set[str]:
    """Return the words of a name in lower case, each also without a plural's s."""
    words = {word.lower() for word in _WORD.findall(text)} | set(re.findall("[a-z]+", text.lower()))
    return words | {word.removesuffix("s") for word in words}


def _are_roles(first: str, second: str) -> bool:
    """Tell whether `second` names something that goes with `first`, unlike "mask" beside "no_mask"."""
    own, theirs = _words(first), _words(second)
    return bool(theirs & _PARTNER_WORDS - own) and not own & _MASK_WORDS and not (own | theirs) & _NEGATIONS


def _are_opposites(first: str, second: str) -> bool:
    own, theirs = _words(first), _words(second)
    is_lettered = re.fullmatch(r"(.*[-_ ])?A", first) and second == first[:-1] + "B"
    return bool(is_lettered) or any(one in own and other in theirs for one, other in _OPPOSITES)


def _are_distinctive(stems: Sequence[str]) -> bool:
    """Tell whether names are unlikely to recur in two classes by chance, as those that only count files would."""
    templates = {re.sub(r"[0-9]+|\b[a-z]\b", "#", text) for text in stems}
    numbers = [re.findall("[0-9]{1,18}", text) for text in stems]
    if len(templates) > 2 or len(stems) < 8 or any(len(found) != 1 for found in numbers):
        return len(templates) > 2
    values = [int(found[0]) for found in numbers]
    return len({later - earlier for earlier, later in itertools.pairwise(sorted(values))}) > len(values) // 2


class _Form(NamedTuple):
    """This is how some files are named: what comes before and after the part that they may share with a partner."""

    start: str
    end: str
    extension: str

    @property
    def words(self) -> str:
        return self.start + self.end

    def path(self, folder: str, shared: str) -> str:
        return f"{folder}{self.start}{shared}{self.end}{self.extension}"

    def fits(self, path: str) -> bool:
        return path.endswith(self.end + self.extension) and path.startswith(self.start, path.rfind("/") + 1)


def _forms(path: str) -> Iterator[tuple[_Form, str]]:
    """Yield each way to see a file's name as a form, with the part that is left."""
    text, extension = stem(path), path[path.rfind(".") :]
    yield _Form("", "", extension), text
    if last := _LAST_WORDS.search(text):
        yield _Form("", last[0], extension), text[: last.start()]
    if first := _FIRST_WORD.match(text):
        yield _Form(first[0], "", extension), text[first.end() :]
    if text.isalpha():
        yield _Form("", text, extension), ""


def _role(name: str) -> str:
    """Return a folder's name without any split in it."""
    return affix[0] if (affix := split_affix(name)) else name


def _field(name: str) -> str:
    """Return the name of the field for a folder, or for the words that mark some files."""
    if _words(name) & _MASK_WORDS:
        return "mask"
    word = "_".join(re.findall("[a-z0-9]+", name.lower()))
    return word if word.isidentifier() and word not in ("image", "id", "split", "folder") else "target"


class Readings:
    """This finds the other readings of a tree. If it is not whole, the folders hold more files than the tree has."""

    def __init__(self, tree: Folder, others: Sequence[str], classes: Classes, is_whole: bool = True) -> None:
        self._tree, self._others, self._classes, self._is_whole = tree, others, classes, is_whole
        self._paths = list(tree.files())

    @functools.cached_property
    def _known(self) -> set[str]:
        return set(self._paths)

    def _pairs(self, first: list[str], second: list[str], name: str, share: float = 0) -> list[Choice]:
        """Offer the patterns that pair two lists, if they pair more than `share` of the second."""
        choices: list[Choice] = []
        for one in pair_patterns(first, second, self._paths, self._others) if first and second else ():
            call: dict[str, object] = {"source": {"image": one.first, name: one.second}, "root": self._tree.path}
            call |= {"kinds": {name: "mask"}} if name in ("mask", "depth") else {}
            call |= {} if one.is_complete and self._is_whole else {"missing": "drop"}
            rest = "" if one.is_complete else ", without the files that have no partner"
            choices += [(call, f"a row for each pair: {one.rows:,}{rest}")] * (one.rows > share * len(second))
        return choices

    def _doubt(self, cause: str, choices: list[Choice], present: str) -> Doubt:
        return Doubt(cause, [*choices[:8], (AS_IT_LIES, f"{present}, as now")])

    def companions(self) -> Doubt | None:
        """Return a doubt if files lie beside their partners, as x_mask.png does beside x.png."""
        seen: dict[_Form, list[tuple[str, str]]] = {}
        for path in (some := sample(self._paths, _SAMPLED_NAMES)):
            for form, shared in _forms(path):
                seen.setdefault(form, []).append((path[: path.rfind("/") + 1], shared))
        forms = sorted(seen, key=lambda form: (not _words(form.words) & _PARTNER_WORDS, -len(seen[form])))
        for second, first in itertools.permutations(forms[:_MOST_FORMS], 2):
            is_role = _are_roles(first.words, second.words)
            # Other words, as in cat.1.jpg beside dog.1.jpg, are as likely to be classes.
            is_added = not first.words or (bool(first.end and second.end) and first.extension != second.extension)
            is_marked = bool(second.words) or first.extension.lower() != ".png"
            if not (is_role or (is_added and is_marked and len(seen[second]) >= max(2, len(some) // 10))):
                continue
            found = [pair for pair in seen[second] if first.path(*pair) in self._known]
            if len(found) < (0.3 if is_role else _NEARLY_ALL) * len(seen[second]):
                continue
            partners = list(filter(second.fits, self._paths))
            is_bare = not second.words
            images = [path for path in self._paths if first.fits(path) and not second.fits(path)]
            name = "mask" if is_bare and second.extension.lower() == ".png" else _field(second.words)
            if choices := self._pairs(images, partners, name):
                cause = (
                    f"{second.path(*found[0])!r} seems to belong to {first.path(*found[0])!r}, but each file named "
                    "like it is read as a sample of its own."
                )
                return self._doubt(cause, choices, f"a row for each of the {len(self._paths):,} files")
        return None

    def _siblings(self) -> Iterator[tuple[Folder, str, str]]:
        """Yield the pairs of folders that lie together, from a few of the folders at each depth."""
        level = [self._tree]
        for _ in range(_DEEPEST):
            for folder in level:
                names = [name for name in folder.folders if name not in self._classes]
                for first, second in itertools.permutations(names if len(names) <= _MOST_SIBLINGS else (), 2):
                    if _role(first) != _role(second) and not (is_split(first) and is_split(second)):
                        yield folder, first, second
            inner = (one for folder in level for one in folder.folders.values() if one.folders)
            level = list(itertools.islice(inner, _SAMPLED_FOLDERS))

    def _level_of(self, folder: Folder) -> list[Folder]:
        """Return all the folders that are as deep as `folder`."""
        level = [self._tree]
        for _ in range(folder.prefix.count("/")):
            level = [inner for one in level for inner in one.folders.values()]
        return level

    def _under(self, folder: Folder, name: str) -> list[str]:
        """Return the files in a folder, and in those like it in other splits and classes."""
        level = self._level_of(folder)
        alike = (inner for one in level for own, inner in one.folders.items() if _role(own) == _role(name))
        return [path for inner in alike for path in inner.files()]

    def _share_needed(self, folder: Folder, first: str, second: str) -> float | None:
        """Return how many of the second folder's files must have partners, or None if these seem to be classes."""
        if _are_roles(first, second) and not _words(" ".join(folder.folders)) & _NEGATIONS:
            return 0 if _words(second) & _MASK_WORDS else 0.2
        if _are_opposites(first, second) and len(set(map(_role, folder.folders))) == 2:
            return _NEARLY_ALL
        # Files are in natural order, so folders with the same names start alike.
        one, other = (list(map(stem, itertools.islice(folder.folders[name].files(), 32))) for name in (first, second))
        is_in_order = first < second and not _are_roles(second, first) and not _are_opposites(second, first)
        return _NEARLY_ALL if is_in_order and one == other and _are_distinctive(one) else None

    def _folder_pairs(self) -> tuple[str, list[Choice]]:
        """Return the first folders whose files pair by name, in words, and the calls for all such folders."""
        names, choices, tried = "", [], set()
        for folder, first, second in self._siblings():
            key = folder.prefix.count("/"), _role(first), _role(second)
            if key in tried or (share := self._share_needed(folder, first, second)) is None:
                continue
            tried.add(key)
            found = self._pairs(self._under(folder, first), self._under(folder, second), _field(_role(second)), share)
            names = names or (f"{folder.prefix + first!r} and {folder.prefix + second!r}" if found else "")
            choices += [choice for choice in found if choice not in choices]
            if len(choices) >= 4:
                break
        return names, choices

    def paired_folders(self) -> Doubt | None:
        """Return a doubt if two folders, such as input and target, hold the two halves of each sample."""
        names, choices = self._folder_pairs()
        cause = f"the files in {names} pair by name, but each is read as a sample of its own."
        return self._doubt(cause, choices, f"a row for each of the {len(self._paths):,} files") if choices else None

    def nested(self, layout: Layout) -> Doubt | None:
        """Return a doubt if the class folders hold only further folders, which may be the real classes."""
        outer = [inner for folder in layout.folders.values() for inner in folder.folders.values()]
        nesting = [one for one in outer if not one.images and not all(map(is_wrapper, one.folders))]
        inner = {name for one in nesting for name in one.folders}
        if self._classes or len(inner) < 2 or 2 * len(nesting) <= len(outer):
            return None
        pattern, count = class_pattern([path for one in nesting for path in one.files()], self._others)
        example = next(iter(nesting[0].folders.values())).prefix
        meaning = "splits" if all(map(is_split, inner)) else "classes"
        result = f"the inner folders are the {meaning}: {count:,} of the {len(self._paths):,} files"
        return self._doubt(
            f"the images lie in folders within folders, such as {example!r}, and the inner ones may be the {meaning}.",
            [({"source": {"image": pattern}, "root": self._tree.path}, result)],
            "the outer folders are the classes" if self._is_whole else "no labels",
        )

    def _opens(self, classes: Classes, with_labels: bool) -> bool:
        try:
            read_layout(self._tree, classes, with_labels)
        except Unclear:
            return False
        return True

    def refusal(self, error: Unclear, with_labels: bool) -> DataError:
        """Return the error for folders that have no plain reading, with each reading that does open."""
        folder, choices = error.folder, self._folder_pairs()[1]
        loose = [folder.prefix + name for name in folder.images]
        for name, inner in folder.folders.items() if loose else ():
            if _are_roles("", name):
                choices += self._pairs(loose, list(inner.files()), _field(name))
        # Naming the format keeps the files from being doubted as pairs again.
        plainly = AS_IT_LIES if choices else {}
        if len(error.parts) != 1 or not choices:
            wanted = error.parts or folder.folders.values()
            pattern, count = class_pattern([path for one in wanted for path in one.files()], self._others)
            # A name in a pattern would match the other folders too, if they are as deep.
            depths = {path.count("/") for one in folder.folders.values() if one not in wanted for path in one.files()}
            if pattern.count("/") not in depths or len(wanted) == 1:
                choices.append(({"source": {"image": pattern}, "root": self._tree.path}, f"only these {count:,} files"))
        choices = choices[:5]
        if len(error.parts) > 1:
            choices += [({"source": one.path}, "only this split") for one in error.parts[:3]]
        if with_labels and self._opens(self._classes, False):
            choices.append(({"fields": ["image", "path"], **plainly}, "every image, without labels"))
        names = tuple(sorted({name for one in self._level_of(folder) for name in one.folders}))
        if self._opens(names, with_labels):
            choices.append(({"classes": list(names), **plainly}, "the folders are classes"))
        return ambiguous(folder.path, error.cause, choices)
