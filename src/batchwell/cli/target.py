"""What a command works on: a source with `open`'s arguments, or a recipe."""

from __future__ import annotations

import glob
import inspect
import os
import re
from typing import Any

from batchwell.dataset.dataset import Dataset
from batchwell.formats.opening import open as open_dataset
from batchwell.loader.budget import parse_memory
from batchwell.loader.loader import Loader
from batchwell.recipe import Recipe
from batchwell.recipe.recipe import arguments_of, divides_train, sections_of
from batchwell.tools.parts import ALL, named_splits
from batchwell.tools.timing import usual_batch_size

_DEFAULT_MEMORY = inspect.signature(Loader).parameters["memory"].default


def first_choice(names: list[str]) -> str:
    return "train" if "train" in names else names[0]


class Target:
    def __init__(self, sources: list[str], split: str | None, arguments: dict[str, Any]) -> None:
        self.sources, self.split, self.arguments = sources, split, arguments
        self.recipe = None
        if len(sources) == 1 and sources[0].lower().endswith((".yaml", ".yml")):
            if arguments:
                raise ValueError(f"{sources[0]}: a recipe opens its own data. Set {', '.join(arguments)} under data.")
            self.recipe = Recipe.load(sources[0])

    @property
    def source(self) -> str | list[str]:
        return self.sources[0] if len(self.sources) == 1 else self.sources

    def files(self) -> list[str]:
        """The files and folders that the command line names."""
        paths = map(os.path.expanduser, self.sources)
        return [
            file for path in paths for file in ([path] if os.path.exists(path) else glob.glob(path, recursive=True))
        ]

    def _sections(self, recipe: Recipe) -> list[str]:
        divided = ["val"] if divides_train(recipe) else []
        return [self.split] if self.split is not None else list(dict.fromkeys([*sections_of(recipe), *divided]))

    def datasets(self) -> dict[str, Dataset]:
        """The split or section that was asked for, or else all of them, by name."""
        if self.recipe:
            return {section: self.recipe.dataset(section) for section in self._sections(self.recipe)}
        dataset = open_dataset(self.source, split=self.split, **self.arguments)
        if self.split is None or self.split in dataset.splits:
            return named_splits(dataset)
        # Slices of one split keep its name.
        names = {term.strip() for term in re.sub(r"\[.*?\]", "", self.split).split("+")}
        return {names.pop() if len(names) == 1 else ALL: dataset}

    def dataset(self) -> tuple[str, Dataset]:
        """The one that was asked for, or else train, or else the first."""
        if self.recipe:
            section = first_choice(self._sections(self.recipe))
            return section, self.recipe.dataset(section)
        datasets = self.datasets()
        name = first_choice(list(datasets))
        return name, datasets[name].split(name) if len(datasets) > 1 else datasets[name]

    def _settings(self, section: str) -> dict[str, Any]:
        return arguments_of(self.recipe, section) if self.recipe and section in sections_of(self.recipe) else {}

    def memory(self, name: str, override: str | None) -> int:
        return parse_memory(self._settings(name).get("memory", _DEFAULT_MEMORY) if override is None else override)

    def loader(self, name: str, dataset: Dataset, **overrides: Any) -> Loader:
        """The recipe's loader, or a shuffled one."""
        if "batch_size" not in self._settings(name):
            overrides.setdefault("batch_size", usual_batch_size(dataset))
        return self.recipe.loader(name, **overrides) if self.recipe else Loader(dataset, shuffle=True, **overrides)
