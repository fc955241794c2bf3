"""Defines the Recipe, which makes datasets and loaders from checked settings."""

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
from batchwell.recipe.document import blaming
from batchwell.recipe.settings import CHOOSING_ROWS, DataSettings, Division, MixSettings, Section, read_recipe
from batchwell.recipe.views import AFTER_DIVISION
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


def _implied_val(train: Section) -> dict[str, Section]:
    """Return a val section that loads as `train` does, but in order, or none if `train` has random transforms."""
    chains = parse_stages(train.arguments.get("transforms"))
    if any(chain.names is None or chain.random_transforms for chain in chains):
        return {}
    arguments = {name: value for name, value in train.arguments.items() if name not in _ONLY_FOR_TRAINING}
    return {"val": dataclasses.replace(train, arguments=arguments)}


def _part(section: Section, data: DataSettings) -> Section:
    """Return the section for one source of its mix."""
    split, views = data.arguments.get("split", section.split), {**section.views, **data.views}
    return dataclasses.replace(section, place=data.place, data=data, split=split, views=views)


def _parts(section: Section) -> list[Section]:
    """Return a section for each source of a mix, or else the section itself."""
    return [section] if section.mix is None else [_part(section, data) for data in section.mix.all_data()]


def _is_same(first: object, second: object) -> bool:
    """Compare two settings. A source may be a DataFrame, which has no plain equality."""
    is_plain = isinstance(first, str | tuple) and isinstance(second, str | tuple)
    return first == second if is_plain else first is second


def _share_a_field(first: DataSettings, second: DataSettings) -> bool:
    """Tell whether two choices of fields from one source overlap. Others, such as x_train and x_test, may not."""
    given = [data.arguments.get("fields") for data in (first, second)]
    stored = [set(names.values() if isinstance(names, Mapping) else names) for names in given if names]
    return len(stored) < 2 or bool(stored[0] & stored[1])


def _viewed(rows: Dataset, section: Section, methods: Iterable[str]) -> Dataset:
    """Call those of some methods of Dataset for which a section has settings."""
    for method in methods:
        if settings := section.views[method]:
            with blaming(settings.place):
                rows = getattr(rows, method)(**settings.arguments)
    return rows


class Recipe:
    """A recipe holds the data, splits, folds, loaders and transforms of one YAML file. `Recipe.load` makes one."""

    def __init__(self, name: str, folder: Path, root: document.RecipeNode) -> None:
        self._name, self._folder = name, folder
        sections, self.division = read_recipe(root, folder)
        if self.division and "val" not in sections:
            sections = sections | _implied_val(sections["train"])
        self.section_settings = sections
        # These are keyed by their settings and place, so that sections share one listing of the files.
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

    def _chosen(self, data: DataSettings, split: str | None, place: str) -> Dataset:
        dataset = self._open(data)
        with blaming(place):
            dataset = dataset if split is None else dataset.split(split)
            len(dataset)  # raises if a split has yet to be chosen
        return dataset

    def _joined(self, section: Section) -> Dataset:
        dataset = self._chosen(section.data, section.split, section.place)
        if section.join is None:
            return dataset
        settings = section.join.table
        table = self._chosen(settings, settings.arguments.get("split"), settings.place)
        with blaming(settings.place):
            return dataset.join(table, **section.join.arguments)

    def _like_training(self, section: Section) -> Dataset:
        """Return a section's rows, with the classes and types that the same fields have in train."""
        dataset, train = self._joined(section), self.section_settings.get("train")
        parts = _parts(train) if train else []
        columns, has_classes = table_of(dataset).columns.items(), "classes" in section.data.arguments
        # The splits of one source have one schema already.
        is_training = not parts or any(part.data is section.data and part.join is section.join for part in parts)
        if is_training or not any(needs_training_schema(name, column, has_classes) for name, column in columns):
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
            keys = CHOOSING_ROWS - {"split"}
            is_same_data = all(_is_same(part.data.arguments.get(key), section.data.arguments.get(key)) for key in keys)
            is_same_data = is_same_data and _share_a_field(part.data, section.data)
            if is_same_data and share_data(table_of(self._joined(part)), table_of(self._joined(section))):
                raise DataError(
                    f"{section.place}: {name} names no rows of its own, so it would evaluate on those of train. Give "
                    f"it a split or data{', or divide train with holdout: 0.1' if name == 'val' else ''}. If that is "
                    f"meant, write split: {section.split or 'all'} in it."
                )

    def _rows(self, section: Section) -> Dataset:
        dataset = _viewed(self._like_training(section), section, ("rename", "map", "cache"))
        if (episodes := section.views["episodes"]) is None:
            return dataset
        arguments = dict(episodes.arguments)
        ends = arguments.get("ends")
        names = [end for end in (ends if isinstance(ends, tuple) else [ends]) if isinstance(end, str)]
        with blaming(episodes.place):
            if names:
                arguments["ends"], are_flags = self._stored_ends(section, names)
                end = int(arguments["ends"].max(initial=0))
                if are_flags and 0 < end < len(dataset):
                    count = f"the last {len(dataset) - end:,} rows lie after the last flag, and are left out."
                    warnings.warn(f"{episodes.place}: {count}", LayoutWarning, stacklevel=3)
                    dataset = dataset.subset(slice(end))
            return dataset.episodes(**arguments)

    def _stored_ends(self, section: Section, names: list[str]) -> tuple[Array, bool]:
        """Return the ends that the source holds, and whether it has them as flags that mark each last row."""
        shared = {key: value for key, value in section.data.arguments.items() if key not in ("axes", "kinds")}
        stored = self._open(dataclasses.replace(section.data, arguments=shared | {"fields": names}))
        are_flags = len(names) > 1 or stored.fields[names[0]].dtype.kind in "bf"
        if not are_flags and (values := np.ravel(stored[:][names[0]])).max(initial=0) > 1:
            return values, False
        flags = (stored if section.split is None else stored.split(section.split))[:]
        return np.flatnonzero(np.any([np.ravel(marks) for marks in flags.values()], axis=0)) + 1, True

    def _divide(self, division: Division) -> tuple[Dataset, Dataset]:
        train, arguments = self._rows(self.section_settings["train"]), division.arguments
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
        if self.division is None or section not in ("train", "val"):
            settings = self._section(section)
            if settings.mix:
                return rows_of(self._mix(settings, settings.mix))
            self._refuse_training_rows(section, settings)
            rows = self._rows(settings)
        else:
            self._divided = self._divided or self._divide(self.division)
            settings, rows = (
                self.section_settings.get(section, self.section_settings["train"]),
                self._divided[section == "val"],
            )
        return _viewed(rows, settings, AFTER_DIVISION)

    def _mix(self, section: Section, settings: MixSettings) -> Mix:
        sources: dict[str, Dataset | Mix] = {}
        for name, part in settings.sources.items():
            if isinstance(part, MixSettings):
                sources[name] = self._mix(section, part)
            else:
                own_section = _part(section, part)
                sources[name] = _viewed(self._rows(own_section), own_section, AFTER_DIVISION)
        with blaming(settings.place):
            return mix(sources, **settings.arguments)

    def loader(self, section: str, **overrides: Any) -> Loader:
        """Return a new Loader for a section. `overrides` are Loader's arguments, and replace the recipe's."""
        settings, known = self._section(section), list(inspect.signature(Loader).parameters)[1:]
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
