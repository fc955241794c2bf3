"""Defines the format: how one recognises a source, declares its options, and learns what the user asked for."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self, TypeAlias, TypeVar, cast

import numpy as np

from batchwell.dataset.table import Source
from batchwell.errors import DataError, unknown, whole_number
from batchwell.io import paths
from batchwell.io.store import File
from batchwell.io.urls import is_url

_MOST_RATE = 1_000_000

OptionsT = TypeVar("OptionsT", covariant=True)
# A file is "alone", or one of several. Their names show them to be "shards", say only that they are "likely shards"
# (as a folder called parts does, or several files in each split), or leave them "unnamed".
FileSetKind: TypeAlias = Literal["alone", "shards", "likely shards", "unnamed"]


@dataclass(frozen=True)
class Location:
    """One thing that was passed to `open`: a path that exists, or an object such as an h5py.File.

    A path may be a URL, or lead through an archive, so read it with these methods.
    """

    value: object

    @property
    def path(self) -> Path | None:
        """The absolute path, or None for an object."""
        return self.value if isinstance(self.value, Path) else None

    def required_path(self) -> Path:
        """Return the path, for a format that reads no object."""
        if self.path is None:
            raise TypeError(f"This format takes a path, not a {type(self.value).__name__}. Leave format= out.")
        return self.path

    def is_file(self) -> bool:
        """Tell whether this is an ordinary file."""
        path = self.path
        return path is not None and paths.listed_once(("is file", path), lambda: paths.is_file(path))

    def is_folder(self) -> bool:
        """Tell whether this is a folder, or an archive that opens as one."""
        path = self.path
        return path is not None and paths.listed_once(("is folder", path), lambda: paths.is_folder(path))

    def starts_with(self, signature: bytes) -> bool:
        """Tell whether this is a file that begins with `signature`."""
        if self.path is None or not self.is_file():
            return False
        if is_url(self.path) or not self.path.is_file():
            member = self.file()
            return member.read(0, min(len(signature), member.size)) == signature
        with self.path.open("rb") as file:
            return file.read(len(signature)) == signature

    def file(self) -> File:
        """Return the file as it is now, for columns to read."""
        path = self.required_path()
        if not self.is_file():
            raise DataError(f"{path}: not a file. Pass a file, or a glob of files.")
        return paths.file_at(path)

    def children(self) -> list[Location]:
        """Return what lies directly in this folder, by name. Anything but a folder has no children."""
        if self.path is None or not self.is_folder():
            return []
        return [Location(self.path / name) for name, _ in sorted(paths.scan(self.path))]


def paths_of(locations: Sequence[Location]) -> list[str]:
    """Return the path of each location, for a format that reads no object."""
    return [str(location.required_path()) for location in locations]


@dataclass(frozen=True)
class Request(Generic[OptionsT]):
    """What the user asked `open` for. Its names are the source's own, as the user spelt them.

    `open` renames and orders the fields afterwards.
    """

    # An instance of the format's `Options`.
    options: OptionsT
    # A format gives a column under each of these names that it has, and may leave out the rest. None asks for all.
    fields: tuple[str, ...] | None = None
    # Letters for each stored axis. A format acts on an "n"; `open` puts the other letters on the Field.
    axes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    kinds: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # What `fields` renames each of them to.
    new_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Whether `format=` named the format, which says to read the source as it lies.
    format_given: bool = False
    # What the names of the files that are opened together say of this one.
    file_set: FileSetKind = "alone"
    # Whether only the fields' classes and types are wanted, so that a format may leave out rows.
    only_schema: bool = False
    # By a field's new name, the separators that lie within its tags in the training data, and so divide none here.
    marks_in_tags: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def with_options(self, **changes: object) -> Request[OptionsT]:
        """Return the same request with some options changed."""
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))  # type: ignore[type-var]

    def wants(self, name: str) -> bool:
        """Tell whether the field `name` is asked for."""
        return self.fields is None or name in self.fields


class Format(Protocol):
    """Reads one kind of source. It is a module, or a class that takes no arguments."""

    @property
    def Options(self) -> Any:
        """A dataclass, whose fields are made by `option`. It gives `open`'s arguments, recipes' keys and the flags."""

    def recognises(self, location: Location) -> bool:
        """Tell quickly, by content, whether the format can read `location`."""

    def describe(self, location: Location, request: Request[Any]) -> Source:
        """Return the source's columns and splits, having read as little as possible."""


def option(help: str, *, default: Any = None, metavar: str | None = None) -> Any:
    """Declare a field of a format's `Options`. Its annotation says how recipes and flags spell its value."""
    return dataclasses.field(default=default, metadata={"help": help, "metavar": metavar})


class Declared(NamedTuple):
    """One option. `kinds` has the alternatives of its annotation, without None."""

    kinds: tuple[Any, ...]
    help: str
    metavar: str | None


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """Return the members of a union other than None, or else the annotation alone."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return tuple(kind for kind in (typing.get_args(annotation) if is_union else [annotation]) if kind is not type(None))


@functools.cache
def declared_options(options: Any) -> dict[str, Declared]:
    """Return the fields of a format's `Options`, by name."""
    hints = typing.get_type_hints(options)
    declared = {}
    for field in dataclasses.fields(options):
        kinds = alternatives(hints[field.name])
        declared[field.name] = Declared(kinds, field.metadata.get("help", ""), field.metadata.get("metavar"))
    return declared


def make_options(format_name: str, options: type[OptionsT], given: Mapping[str, object]) -> OptionsT:
    """Check the names of options, and the values of those that are flags or choices. None stands for the default."""
    declared = declared_options(cast(Hashable, options))
    for name, value in given.items():
        if name not in declared:
            raise TypeError(unknown(f"option for the format {format_name!r}:", name, sorted(declared)))
        kind, *others = declared[name].kinds
        if value is None or others:
            continue
        if kind is bool and not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {value!r}.")
        if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
            raise ValueError(unknown(f"{name}:", value, typing.get_args(kind)))
    return options(**{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True)
class MediaOptions:
    """The options of every format that can hold images, sounds or videos."""

    mode: Literal["RGB", "L", "unchanged"] | None = option("Images: RGB, L or unchanged.", metavar="MODE")
    exif: bool | None = option("Images: apply the EXIF orientation.")
    jpeg: Literal["exact", "fast"] | None = option(
        "Images: exact, or fast to decode less before a resize.", metavar="QUALITY"
    )
    decode: bool | None = option("Images, sounds and videos: decode them, or give their bytes.")
    max_pixels: int | None = option("Images: the most pixels that one may have.", metavar="N")
    sample_rate: int | None = option("Sounds: resample to this many samples a second.", metavar="HZ")
    channels: int | Literal["unchanged"] | None = option(
        "Sounds: 1 for the mean of the channels, 2 for stereo, or unchanged.", metavar="N"
    )
    fps: float | None = option("Videos: give this many frames a second.", metavar="RATE")

    def __post_init__(self) -> None:
        if self.max_pixels is not None:
            whole_number("max_pixels", self.max_pixels, 1)
        if self.sample_rate is not None and whole_number("sample_rate", self.sample_rate, 1) > _MOST_RATE:
            raise ValueError(f"sample_rate must be at most {_MOST_RATE:,}, not {self.sample_rate:,}.")
        if isinstance(self.channels, bool) or self.channels not in (None, 1, 2, "unchanged"):
            raise ValueError(f"channels must be 1, 2 or 'unchanged', not {self.channels!r}.")
        if self.fps is not None and (isinstance(self.fps, bool) or not isinstance(self.fps, Real)):
            raise TypeError(f"fps must be a number, not {self.fps!r}.")
        if self.fps is not None and not 0 < self.fps <= _MOST_RATE:
            raise ValueError(f"fps must be above 0 and at most {_MOST_RATE:,}, not {self.fps}.")

    @property
    def decodes(self) -> bool:
        return self.decode is None or bool(self.decode)


@dataclass(frozen=True)
class LabelOptions(MediaOptions):
    """The options of every format that gives labels for image files."""

    classes: int | Sequence[str] | Mapping[str, int | Sequence[str]] | None = option(
        "The classes of a label in order, or their number.", metavar="NAMES"
    )


@dataclass(frozen=True)
class FieldLabelOptions(LabelOptions):
    """Options in which `classes` may name a field as `fields` renames it."""

    def _in_source_names(self, names: Mapping[str, str]) -> Self:
        """Return the options with each renamed field in `classes` under its name in the source."""
        if not isinstance(self.classes, Mapping):
            return self
        by_source_name = {names.get(name, name): classes for name, classes in self.classes.items()}
        return dataclasses.replace(self, classes=by_source_name)


_Columns: TypeAlias = Sequence[str | int] | Literal["shared", "all"]


@dataclass(frozen=True)
class MatrixOptions:
    """The options of every format that can hold a sparse matrix, or an array of samples that vary in length."""

    columns: _Columns | Mapping[str, _Columns] | None = option(
        "Matrices: the columns to keep, by name or number; or those that are shared by the files, or all.",
        metavar="NAMES",
    )
    sparse: bool | None = option("Matrices: give each row's stored values and their columns, not a dense row.")
    offsets: Mapping[str, str] | None = option(
        "Arrays: for a field that holds samples end to end, the array of their offsets or ends.", metavar="FIELD=NAME"
    )


@dataclass(frozen=True)
class VariableOptions(MediaOptions):
    """The options of every format whose arrays may be the variables of netCDF or xarray."""

    unpack: bool | None = option("netCDF and Zarr: mask, scale and give times as xarray does, or read as stored.")
    along: str | Literal[0] | None = option(
        "Arrays: the named dimension that holds the rows, or 0 for each array's first axis.", metavar="DIMENSION"
    )
