"""Says what each column of a table is to become, by the options, the headings and a few cells."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from batchwell.dataset.field import PICTURE_KINDS, TIMED_KINDS
from batchwell.errors import DataError, listing
from batchwell.formats.api import Request
from batchwell.formats.columns.labels import Classes, column_named, columns_named, parse_classes
from batchwell.formats.layout.names import (
    MEDIA_EXTENSIONS,
    PLURALS,
    is_image_name,
    is_media_name,
    is_split_name,
    media_kind,
)
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.words import (
    GENERAL_HEADING,
    LABEL,
    QUALIFIED_LABEL,
    RECORDING_HEADING,
    TEXT_HEADING,
    is_path_heading,
)
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.options import TableOptions
from batchwell.formats.tables.sound_corpora import NEMO_PATH, NEMO_TIMES

# Beyond these, a column of images needs a usual heading.
_JUDGED_COLUMNS = 64
_TRIED_CELLS = 10
_OTHER_FILE = re.compile(r".*\.[a-zA-Z][a-zA-Z0-9]{0,4}")
# The column of a conversation, whose row may have no image.
_CHAT_HEADING = re.compile("conversations?|messages|dialog(ue)?s?|chats?|turns", re.IGNORECASE)


def _is_sentence(cell: str) -> bool:
    word_count = len(cell.split())
    return word_count > 3 or (word_count > 1 and cell.endswith(tuple(".!?"))) or cell.endswith(tuple("。\uff01\uff1f"))


def has_label_heading(name: str) -> bool:
    """Tell whether a column is headed as `label`, `meta/class` and `noisy_labels_5` are."""
    return bool(LABEL.fullmatch(name.rpartition("/")[2]) or QUALIFIED_LABEL.fullmatch(name))


def _seems_to_name_files(heading: str, cells: Sequence[str]) -> bool:
    """Tell whether a column names media, even if its files are not found.

    Tables often just mention sounds and videos, by URL for example, so those need a usual heading.
    """
    if any(map(is_image_name, cells)):
        return True
    is_headed = is_path_heading(heading) or RECORDING_HEADING.fullmatch(heading)
    # That is also the extension of TypeScript.
    return bool(is_headed) and all(is_media_name(cell) and not re.search(r"://|\.m?ts$", cell) for cell in cells)


def _kind_of(cells: Sequence[str], finder: ImageFinder) -> str | None:
    """Return the kind of the first file that some cells name, with or without its extension."""
    names = (name for cell in cells for name in ([cell] if is_media_name(cell) else finder.matches(cell)))
    return next(filter(None, map(media_kind, names)), None)


class Roles:
    """The role of each of a table's `names`. No role depends on `fields=`.

    `sample` gives a few filled cells of a column as text, or none unless it holds text or whole numbers.
    """

    def __init__(
        self, where: str, names: Sequence[str], sample: Callable[[str], list[str]], request: Request[TableOptions]
    ) -> None:
        self.where = where
        self.names = dict.fromkeys(names)
        self.sample = sample
        self._request = request
        options, multilabel = request.options, request.options.multilabel
        named = functools.partial(columns_named, choices=self.names, source=where)
        self.path = next(iter(named(options.path_column, "path_column")), None)
        self.split = next(iter(named(options.split_column, "split_column")), None)
        if self.split is None:
            headed = [name for name in names if name.lower() == "split"]
            self.split = next((name for name in headed if any(map(is_split_name, sample(name)))), None)
        # The columns that seem to name images as much as the path column does.
        self.seeming: list[str] = []
        # The nested values that can be read whole, as `messages` can where there is `messages/role`.
        self.parents = {name[: slash.start()]: None for name in names for slash in re.finditer("/", name)}
        self.text = columns_named(options.text, "text", self.names | self.parents, where)
        self.tags = [] if isinstance(multilabel, Mapping) else named(multilabel, "multilabel")
        flags = multilabel if isinstance(multilabel, Mapping) else {}
        # The columns of 0 and 1 that make each new multi-hot field.
        self.flags = {name: named(columns, "multilabel") for name, columns in flags.items()}
        # Further columns of files, such as masks.
        media = [name for name, kind in request.kinds.items() if kind in PICTURE_KINDS + TIMED_KINDS]
        media = [name for name in media if name in self.names and name not in ("image", self.path)]
        self.files = [name for name in media if any(map(str.strip, sample(name)))]
        # What the files of the path column are, which is also the name of their field.
        self.kind = next(iter(self._kinds_asked_for()), "image")
        # None asks for the classes that the column holds.
        self.classes: dict[str, Classes | None] = {}
        if isinstance(options.classes, Mapping):
            for name, classes in options.classes.items():
                column = column_named(name, "classes", self.names, where)
                self.classes[column] = None if classes is None else parse_classes(classes)
        self.labels = list(filter(has_label_heading, names))
        self._check_multilabel()

    def _check_multilabel(self) -> None:
        for name, columns in self.flags.items():
            if not isinstance(name, str) or not columns or len(set(columns)) < len(columns):
                raise ValueError(f"multilabel must map a new name to different columns, not {name!r} to {columns!r}.")
            if name in self.names or name in MEDIA_EXTENSIONS:
                raise ValueError(f"{self.where}: there is already a field {name!r}. Choose a new name in multilabel=.")
        if both := [name for name in self.tags if name in self.text or name == self.path]:
            raise ValueError(f"The column {both[0]!r} cannot be both text and tags. Leave it out of one option.")

    def _kinds_asked_for(self) -> list[str]:
        """Return the fields such as `image` that the arguments name, and that are no columns."""
        named = (*(self._request.fields or ()), *self._request.kinds)
        return [kind for kind in MEDIA_EXTENSIONS if kind in named and kind not in self.names | self.parents]

    @property
    def as_written(self) -> set[str]:
        """The columns whose cells are read as text, whatever they spell."""
        return {name for name in (self.path, self.split, *self.text, *self.tags, *self.files) if name is not None}

    @property
    def has_chats(self) -> bool:
        """Whether a column is headed as conversations are."""
        return any(map(_CHAT_HEADING.fullmatch, self.names | self.parents))

    def is_label(self, name: str) -> bool:
        """Tell whether a column of text holds the names of classes.

        In pairs for translation or summaries, `target` is the text to be written.
        """
        if name not in self.labels or name in self.as_written:
            return False
        cells = self.sample(name) if name.lower() == "target" else []
        return not cells or 2 * sum(map(_is_sentence, cells)) < len(cells)

    @property
    def asks_for_images(self) -> bool:
        """Whether the arguments say that the table has a path column."""
        options = self._request.options
        kinds = {self._request.kinds[name] for name in self.files}
        # Masks need an image. Columns of recordings may be all the files that there are.
        has_root = options.root is not None and not kinds
        return bool(has_root or options.path_column is not None or self._kinds_asked_for() or kinds - {*TIMED_KINDS})

    def find_images(self, finder: ImageFinder, candidates: Collection[str], must_exist: bool = False) -> None:
        """Find the path column among `candidates`. With `must_exist`, one that only seems to name images is text."""
        if self.path is None:
            self._find_path_column(finder, candidates, must_exist)
        if self.path is not None:
            self.kind = _kind_of(self.sample(self.path)[:_TRIED_CELLS], finder) or self.kind

    def _find_path_column(self, finder: ImageFinder, candidates: Collection[str], must_exist: bool) -> None:
        taken = {*self.files, *self.tags, *self.classes, self.split}
        names = [name for place, name in enumerate(candidates) if place < _JUDGED_COLUMNS or is_path_heading(name)]
        samples = {name: sample for name in names if name not in taken and (sample := self.sample(name))}
        samples = {name: sample[:: 1 + len(sample) // _TRIED_CELLS] for name, sample in samples.items()}
        image_columns = self._columns_of_images(finder, samples, must_exist and not self.asks_for_images)
        image_columns = [name for name in image_columns if name not in self.text] or image_columns
        kinds = {name: _kind_of(samples[name], finder) or self.kind for name in image_columns}
        # Frames are often listed with the video that they came from.
        image_columns = [name for name in image_columns if kinds.get(name) == self.kind] or image_columns
        if len(image_columns) > 1 and any(map(finder.has, samples[image_columns[0]])):
            others = {name: kinds[name].replace("image", "mask") for name in image_columns[1:]}
            choices: list[Choice] = [
                ({"path_column": name}, f"reads {samples[name][0]!r} first") for name in image_columns
            ]
            choices.append(({"kinds": {**self._request.kinds, **others}}, "reads the others too"))
            raise Refusal(
                self.where,
                f"the columns {listing(image_columns)} all name {PLURALS[kinds[image_columns[0]]]}.",
                choices,
            )
        if not image_columns and self.asks_for_images and self._request.wants(self.kind):
            raise DataError(
                f"{self.where}: none of the columns {listing(self.names)} names {PLURALS[self.kind]} under "
                f"{finder.root}. Pass their folder as root=, and their column as path_column=."
            )
        # Without the field `image`, a table opens even if its images are elsewhere.
        self.path = next(iter(image_columns or (samples if self.asks_for_images else ())), None)
        self.seeming = image_columns

    def _columns_of_images(self, finder: ImageFinder, samples: dict[str, list[str]], must_exist: bool) -> list[str]:
        """Return the columns for which the strongest evidence speaks."""
        is_asked = self.asks_for_images
        headed = [name for name in samples if is_path_heading(name)]
        shares = {name: sum(map(finder.has, cells)) / len(cells) for name, cells in samples.items()}
        names = [name for name in samples if is_asked or shares[name] > 0.5 or not (must_exist or name in self.text)]
        with_extension = [name for name in names if any(map(is_media_name, samples[name]))]
        headed = [name for name in headed if name in names]
        mostly_found = [name for name in names if shares[name] > (0 if is_asked else 0.49)]
        specific = [name for name in headed if not GENERAL_HEADING.fullmatch(name)]
        return (
            [name for name in with_extension if shares[name]]
            or [name for name in headed if shares[name]]
            # The labels 0 and 1 are not the images 0.png and 1.png, however many of the real ones are missing.
            or [name for name in mostly_found if not all(map(str.isdigit, samples[name]))]
            or [name for name in with_extension if is_asked or _seems_to_name_files(name, samples[name])]
            or [name for name in specific if not _OTHER_FILE.fullmatch(samples[name][0])]
            or [name for name in headed if is_asked or finder.roots_with(samples[name])]
            or [name for name in mostly_found if not headed and len(set(samples[name])) == len(samples[name])]
        )

    def find_lone_label(self, incidental: Collection[str] = ()) -> None:
        """Take the only column beside the images' names for their label, unless it is headed as text."""
        others = [name for name in self.names if name not in (self.path, self.split, *self.files, *incidental)]
        if self.path is not None and len(others) == 1 and not TEXT_HEADING.fullmatch(others[0]):
            self.labels = list(dict.fromkeys([*self.labels, *others]))

    def field_name(self, name: str) -> str:
        """Return what a column is called as a field. The files take the name of their kind, such as `image`."""
        return "path" if name == self.path and re.fullmatch(f"{self.kind}|column_[0-9]+", name) else name

    def needed(self) -> tuple[str, ...] | None:
        """Return the columns from which the fields asked for are made, or None for all."""
        if (asked := self._request.fields) is None:
            return None
        # A name that is not here is passed on, to be reported with all the choices.
        made = {*self.flags, *((self.kind, self.field_name(self.path)) if self.path is not None else ())}
        members = [member for columns in self.flags.values() for member in columns]
        members += [name for name in NEMO_TIMES if self.path == NEMO_PATH and name in self.names]
        names = [*(self.path if name in made else name for name in asked), *members, self.path, self.split]
        return tuple(name for name in dict.fromkeys(names) if name is not None)
