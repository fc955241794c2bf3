"""The Recipe, which makes datasets and loaders from checked settings."""

from __future__ import annotations

import dataclasses
import glob
import inspect
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchwell._native.arrays import Array
from batchwell._native.hashing import digest
from batchwell._native.secrets import WITHHELD
from batchwell.dataset.dataset import Dataset, source_of, table_of
from batchwell.dataset.lineage import share_data
from batchwell.dataset.mix import Mix, mix, rows_of
from batchwell.dataset.table import Source, like_training, with_one_schema
from batchwell.errors import DataError, LayoutWarning, UnknownField, unknown
from batchwell.formats import opening
from batchwell.formats.layout.siblings import needs_training_schema
from batchwell.io.paths import exists
from batchwell.io.urls import is_url
from batchwell.loader.loader import Loader
from batchwell.recipe import document
from batchwell.recipe.nodes import RecipeNode, blaming
from batchwell.recipe.settings import CHOOSING_ROWS, DataSettings, Division, MixSettings, Section, read_recipe
from batchwell.recipe.views import AFTER_DIVISION, BEFORE_EPISODES, ViewSettings
from batchwell.transforms.pipeline import parse_stages

_ONLY_FOR_TRAINING = ("shuffle", "sampler", "drop_last")


def _locate(source: object, folder: Path) -> object:
    """Make paths and globs start at the recipe's folder."""
    if isinstance(source, tuple):
        return [_locate(item, folder) for item in source]
    if not isinstance(source, str | os.PathLike) or is_url(source):
        return source
    text = os.path.expanduser(source)
    # What does not exist is taken for a pattern, in which the folder's own name must be literal.
    return os.path.join(folder if exists(folder / text) else glob.escape(str(folder)), text)


def _implied_val(train: Section) -> Section | None:
    """Return a val section that loads as `train` does, but in order, or None if `train` has random transforms."""
    chains = parse_stages(train.arguments.get("transforms"))
    if any(chain.names is None or chain.random_transforms for chain in chains):
        return None
    arguments = {name: value for name, value in train.arguments.items() if name not in _ONLY_FOR_TRAINING}
    return dataclasses.replace(train, arguments=arguments)


def _part(section: Section, data: DataSettings) -> Section:
    """Return the section for one source of its mix."""
    split = data.arguments.get("split", section.split)
    views = {**section.views, **data.views}
    return dataclasses.replace(section, place=data.place, data=data, split=split, views=views)


def _parts(section: Section) -> list[Section]:
    """Return a section for each source of a mix, or else the section itself."""
    return [section] if section.mix is None else [_part(section, data) for data in section.mix.all_data()]


def _is_same(first: object, second: object) -> bool:
    """Compare two settings. A source may be a DataFrame, which has no plain equality."""
    is_plain = isinstance(first, str | tuple) and isinstance(second, str | tuple)
    return first == second if is_plain else first is second


def _stored_names(data: DataSettings) -> set[str]:
    """Return the source's names for the fields that are chosen. It is empty if all are."""
    fields = data.arguments.get("fields") or ()
    return set(fields.values() if isinstance(fields, Mapping) else fields)


def _open_same_data(first: DataSettings, second: DataSettings) -> bool:
    """Tell whether two settings open one source, and a field of it in common. x_train and x_test are unrelated."""
    if not all(_is_same(first.arguments.get(key), second.arguments.get(key)) for key in CHOOSING_ROWS - {"split"}):
        return False
    first_names, second_names = _stored_names(first), _stored_names(second)
    return not first_names or not second_names or not first_names.isdisjoint(second_names)


def _with_views(rows: Dataset, section: Section, methods: Iterable[str]) -> Dataset:
    """Call each of some methods of Dataset in turn, if the section has settings for it."""
    for method in methods:
        if settings := section.views[method]:
            with blaming(settings.place):
                rows = getattr(rows, method)(**settings.arguments)
    return rows


class Recipe:
    """The data, splits, folds, loaders and transforms of one YAML file. `Recipe.load` makes one."""

    def __init__(self, name: str, folder: Path, root: RecipeNode) -> None:
        self._name, self._folder = name, folder
        sections, self.division = read_recipe(root, folder)
        if self.division and "val" not in sections and (val := _implied_val(sections["train"])):
            sections["val"] = val
        self.section_settings = sections
        # Keyed by their settings and place, so that sections share one listing of the files.
        self._opened: dict[str, Dataset] = {}
        self._divided: tuple[Dataset, Dataset] | None = None

    @classmethod
    def load(cls, source: str | os.PathLike[str] | Mapping[str, Any]) -> Recipe:
        """Read and check a YAML file or a mapping, without opening the data. A recipe never runs code.

        Paths start at the file's folder; in a mapping, at the working folder.

        Raises:
            DataError: A setting is misspelt or wrong. The message gives its place.
        """
        if isinstance(source, Mapping):
            return cls("recipe", Path.cwd(), document.from_mapping(source))
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"A recipe is the path of a YAML file, or a mapping, not {source!r:.80}.")
        path = Path(source).expanduser()
        return cls(str(path), path.absolute().parent, document.from_file(path))

    def _section(self, name: str) -> Section:
        if name in self.section_settings:
            return self.section_settings[name]
        if name == "val" and self.division:
            raise ValueError(f"{self._name}: train has random transforms, so add a val section with those for val.")
        raise ValueError(f"{self._name}: {unknown('section', name, self.section_settings)}")

    def _open(self, data: DataSettings) -> Dataset:
        if data.lacks_secrets:
            raise DataError(f"{data.place}: {WITHHELD}.")
        key = digest(data.place, repr(list(data.arguments.items())))
        if key not in self._opened:
            arguments = {name: value for name, value in data.arguments.items() if name != "split"}
            arguments["source"] = _locate(arguments["source"], self._folder)
            if isinstance(arguments["source"], dict):
                arguments.setdefault("root", self._folder)
            with blaming(data.place):
                self._opened[key] = opening.open(**arguments)
        return self._opened[key]

    def _open_split(self, data: DataSettings, split: str | None, place: str) -> Dataset:
        dataset = self._open(data)
        with blaming(place):
            dataset = dataset if split is None else dataset.split(split)
            len(dataset)  # raises if a split has yet to be chosen
        return dataset

    def _joined(self, section: Section) -> Dataset:
        dataset = self._open_split(section.data, section.split, section.place)
        if section.join is None:
            return dataset
        settings = section.join.table
        table = self._open_split(settings, settings.arguments.get("split"), settings.place)
        with blaming(settings.place):
            return dataset.join(table, **section.join.arguments)

    def _like_training(self, section: Section) -> Dataset:
        """Return a section's rows, with the classes and types that the same fields have in train."""
        dataset = self._joined(section)
        if "train" not in self.section_settings:
            return dataset
        parts = _parts(self.section_settings["train"])
        # The splits of one source have one schema already.
        if any(part.data is section.data and part.join is section.join for part in parts):
            return dataset
        columns = table_of(dataset).columns
        if not any(needs_training_schema(name, column, section.data.arguments) for name, column in columns.items()):
            return dataset
        places = [part.place for part in parts]
        training = with_one_schema([table_of(self._joined(part)) for part in parts], places)[0]
        table = like_training(table_of(dataset), training, (section.place, f"train ({places[0]})"))
        return Dataset(Source(source_of(dataset).name, source_of(dataset).format, table))

    def _refuse_training_rows(self, name: str, section: Section) -> None:
        """Refuse a section for evaluation that has inherited rows which train has too."""
        train = self.section_settings.get("train")
        if name not in ("val", "test") or section.names_rows or train is None:
            return
        for part in _parts(train):
            if not _open_same_data(part.data, section.data):
                continue
            if share_data(table_of(self._joined(part)), table_of(self._joined(section))):
                or_holdout = ", or divide train with holdout: 0.1" if name == "val" else ""
                raise DataError(
                    f"{section.place}: {name} names no rows of its own, so it would evaluate on those of train. Give "
                    f"it a split or data{or_holdout}. If that is meant, write split: {section.split or 'all'} in it."
                )

    def _rows(self, section: Section) -> Dataset:
        """Return a section's rows as they are before any division."""
        dataset = _with_views(self._like_training(section), section, BEFORE_EPISODES)
        if episodes := section.views["episodes"]:
            with blaming(episodes.place):
                return self._episodes(dataset, section, episodes)
        return dataset

    def _episodes(self, dataset: Dataset, section: Section, settings: ViewSettings) -> Dataset:
        """Group rows into episodes. Unlike in Python, `ends` may name arrays of the source."""
        ends = settings.arguments.get("ends")
        listed_ends = ends if isinstance(ends, tuple) else [ends]
        names = [end for end in listed_ends if isinstance(end, str)]
        if not names:
            return dataset.episodes(**settings.arguments)
        ends, are_flags = self._stored_ends(section, names)
        last_end = int(ends.max(initial=0))
        if are_flags and 0 < last_end < len(dataset):
            message = f"the last {len(dataset) - last_end:,} rows lie after the last flag, and are left out."
            warnings.warn(f"{settings.place}: {message}", LayoutWarning, stacklevel=5)
            dataset = dataset.subset(slice(last_end))
        arguments: dict[str, Any] = {**settings.arguments, "ends": ends}
        return dataset.episodes(**arguments)

    def _stored_ends(self, section: Section, names: list[str]) -> tuple[Array, bool]:
        """Return the ends that the source holds, and whether it has them as flags that mark each last row."""
        shared = {key: value for key, value in section.data.arguments.items() if key not in ("axes", "kinds")}
        stored = self._open(dataclasses.replace(section.data, arguments=shared | {"fields": names}))
        if len(names) == 1 and stored.fields[names[0]].dtype.kind not in "bf":
            values = np.ravel(stored[:][names[0]])
            # Integers that are all 0 or 1 are flags too.
            if values.max(initial=0) > 1:
                return values, False
        if section.split is not None:
            stored = stored.split(section.split)
        is_last_row = np.any([np.ravel(flags) for flags in stored[:].values()], axis=0)
        return np.flatnonzero(is_last_row) + 1, True

    def _divide(self, division: Division) -> tuple[Dataset, Dataset]:
        train = self._rows(self.section_settings["train"])
        arguments = division.arguments
        if division.method == "folds" and arguments["source"] not in train.fields:
            arguments = {"source": _locate(arguments["source"], self._folder)}
        with blaming(division.place):
            if division.method == "holdout":
                return train.holdout(**arguments)
            folds = train.kfold(**arguments) if division.method == "kfold" else train.folds(**arguments)
            if division.fold >= len(folds):
                raise ValueError(f"fold {division.fold} is out of range: the folds are 0 to {len(folds) - 1}.")
        return folds[division.fold]

    def dataset(self, section: str) -> Dataset:
        """Return the samples of "train", "val", "test" or "predict", before transforms.

        The split is chosen, joined with any table, renamed, mapped, cached, grouped into episodes, divided by any
        holdout or fold, and cut into windows or sequences. A mix gives the rows of all its sources, end to end.
        """
        if self.division and section in ("train", "val"):
            if self._divided is None:
                self._divided = self._divide(self.division)
            train, val = self._divided
            settings = self.section_settings.get(section, self.section_settings["train"])
            return _with_views(train if section == "train" else val, settings, AFTER_DIVISION)
        settings = self._section(section)
        if settings.mix:
            return rows_of(self._mix(settings, settings.mix))
        self._refuse_training_rows(section, settings)
        return self._undivided(settings)

    def _undivided(self, section: Section) -> Dataset:
        return _with_views(self._rows(section), section, AFTER_DIVISION)

    def _mix(self, section: Section, settings: MixSettings) -> Mix:
        sources: dict[str, Dataset | Mix] = {}
        for name, source in settings.sources.items():
            if isinstance(source, MixSettings):
                sources[name] = self._mix(section, source)
            else:
                sources[name] = self._undivided(_part(section, source))
        with blaming(settings.place):
            return mix(sources, **settings.arguments)

    def loader(self, section: str, **overrides: Any) -> Loader:
        """Return a new Loader for a section. `overrides` are Loader's arguments, and replace the recipe's."""
        settings = self._section(section)
        known = list(inspect.signature(Loader).parameters)[1:]  # all but the data
        for name in overrides:
            if name not in known:
                raise TypeError(unknown("argument of Loader:", name, known))
        arguments = {**settings.arguments, **overrides}
        has_order = settings.mix or any(arguments.get(key) is not None for key in ("sampler", "batch_sampler"))
        if section == "train" and not has_order:
            arguments.setdefault("shuffle", True)
        if arguments.keys().isdisjoint(["batch_size", "batch_sampler"]):
            raise DataError(f"{settings.place}: {section} needs a batch_size.")
        dataset = self._mix(settings, settings.mix) if settings.mix else self.dataset(section)
        try:
            return Loader(dataset, **arguments)
        except ValueError as error:
            mention = settings.mentions.get(str(error.name)) if isinstance(error, UnknownField) else None
            raise DataError(f"{mention or settings.place}: {error}") from error

    def __repr__(self) -> str:
        return f"Recipe({self._name!r}, sections: {', '.join(self.section_settings)})"
