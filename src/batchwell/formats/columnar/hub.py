"""Finds the configurations, splits and features of a folder, by the rules of Hugging Face's `datasets`."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import glob
import itertools
import json
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from batchwell.errors import DataError, as_data_error, first_and_count, listing, unknown
from batchwell.formats.api import Location, paths_of
from batchwell.formats.layout.names import wrapper_in_archive
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.shards import (
    NUMBERED_SHARD,
    data_files,
    folder_of_given,
    named_split,
    only_files,
    splits_in_folder,
    splits_of_given,
)
from batchwell.io.documents import load_yaml
from batchwell.io.paths import is_file, is_folder, is_within, listed_once, read_small, scan
from batchwell.io.urls import normalised

_README, _SPLITS, _STATE, _INFO = "README.md", "dataset_dict.json", "state.json", "dataset_info.json"
_MOST_METADATA_BYTES = 1 << 26
_GLANCED_ENTRIES = 64
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)


@dataclass(frozen=True)
class HubLayout:
    """The files of each split, and what the folder says of their columns."""

    name: str
    # No image's path may lead outside this folder.
    root: str
    splits: dict[str, list[str]]
    features: dict[str, Any] = field(default_factory=dict)
    skipped: Sequence[str] = ()


def _parsing(path: str) -> contextlib.AbstractContextManager[None]:
    """Report whatever metadata of the wrong form makes the block raise."""
    return as_data_error(
        (ValueError, TypeError, KeyError, AttributeError, RecursionError),
        lambda error: (
            f"{path}: the metadata cannot be read ({error!r:.200}). Restore it, or open a glob of the data's files."
        ),
    )


def _json(path: str) -> Any:
    return json.loads(read_small(path, _MOST_METADATA_BYTES))


def _card(folder: str) -> dict[str, Any]:
    """Return the YAML at the top of a folder's README."""
    path = os.path.join(folder, _README)

    def parse() -> dict[str, Any]:
        text = read_small(path, _MOST_METADATA_BYTES).decode("utf-8-sig", "replace") if is_file(path) else ""
        front_matter = _FRONT_MATTER.match(text)
        with _parsing(path):
            return dict(load_yaml(front_matter[1], path) or {}) if front_matter else {}

    return listed_once((_card, path), parse)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _patterns(config: dict[str, Any]) -> dict[str, list[str]]:
    """Return the patterns of each split that a configuration lists, from the top of the folder."""
    entries = config.get("data_files")
    start = config.get("data_dir") or ""
    if isinstance(entries, dict):
        entries = [{"split": split, "path": path} for split, path in entries.items()]
    patterns: dict[str, list[str]] = {}
    for entry in _listed(entries):
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        joined = (posixpath.normpath(posixpath.join(start, path)) for path in _listed(paths))
        patterns.setdefault(str(split), []).extend(joined)
    return patterns


def _matches(pattern: str, name: str) -> bool:
    """Match a glob one folder at a time, which unlike a regular expression never backtracks."""
    segments, reached = name.split("/"), [0]
    for part in pattern.split("/"):
        if part == "**":
            reached = list(range(reached[0], len(segments) + 1))
        else:
            within = (depth for depth in reached if depth < len(segments))
            reached = [depth + 1 for depth in within if fnmatch.fnmatchcase(segments[depth], part)]
        if not reached:
            return False
    return reached[-1] == len(segments)


def _listed_splits(top: str, patterns: dict[str, list[str]], names: Sequence[str]) -> dict[str, list[str]]:
    """Return the paths of each split's files. One that is listed by name counts even if it is absent."""

    @functools.cache
    def matching(pattern: str) -> list[str]:
        if "://" in pattern or not is_within(top, os.path.join(top, pattern)):
            raise ValueError(f"{pattern} leads outside the folder")
        if any("**" in part and part != "**" for part in pattern.split("/")):
            raise ValueError(f"in {pattern}, ** must stand alone between slashes")
        return [name for name in names if _matches(pattern, name)] if glob.has_magic(pattern) else [pattern]

    splits: dict[str, dict[str, str]] = {split: {} for split in patterns}
    for split, paths in splits.items():
        for name in itertools.chain.from_iterable(map(matching, patterns[split])):
            if name in paths:
                raise ValueError(f"{name} is listed twice in the split {split}, which would repeat its rows")
            paths[name] = os.path.join(top, name)
    return {split: list(paths.values()) for split, paths in splits.items()}


def _top(location: Location) -> str:
    return wrapper_in_archive(str(location.path)) or str(location.path)


def is_saved(location: Location) -> bool:
    """Tell whether `save_to_disk` wrote this folder."""
    if not location.is_folder():
        return False
    top = _top(location)
    has_splits, has_state, has_info = (is_file(os.path.join(top, name)) for name in (_SPLITS, _STATE, _INFO))
    return has_splits or (has_state and has_info)


def holds_tables(location: Location, suffixes: tuple[str, ...]) -> bool:
    """Tell whether a folder's data is in files with these suffixes, whatever pictures its README may show."""
    if not location.is_folder():
        return False
    top, folders = _top(location), {"data"}
    with contextlib.suppress(DataError, OSError), _parsing(top):
        for config in _listed(_card(top).get("configs")):
            patterns = itertools.chain.from_iterable(_patterns(config).values())
            folders.add(posixpath.normpath(config.get("data_dir") or "."))
            folders.update(posixpath.dirname(re.split(r"[*?\[]", pattern)[0]) for pattern in patterns)
    with contextlib.suppress(OSError):
        for folder in (os.path.join(top, name) for name in folders):
            if is_within(top, folder) and is_folder(folder):
                entries = itertools.islice(scan(folder), _GLANCED_ENTRIES)
                if any(name.endswith(suffixes) and NUMBERED_SHARD.fullmatch(name) for name, _ in entries):
                    return True
    return bool(only_files(top, suffixes))


def _saved_layout(name: str, top: str) -> HubLayout:
    """Return the layout of a folder that `save_to_disk` wrote."""
    folders, features = {"train": top}, {}
    if is_file(path := os.path.join(top, _SPLITS)):
        with _parsing(path):
            folders = {split: os.path.join(top, split) for split in _json(path)["splits"]}
    splits = {}
    for split, folder in folders.items():
        with _parsing(path := os.path.join(folder, _STATE)):
            if not is_within(top, folder):
                raise ValueError(f"the split {split!r} leads outside the folder")
            state = _json(path)
            files = [os.path.join(folder, entry["filename"]) for entry in state["_data_files"]]
            if not all(is_within(folder, file) for file in files):
                raise ValueError("a file's name leads outside the folder")
            splits[str(state.get("_split") or split) if folder == top else split] = files
    if len(folders) == 1 and is_file(path := os.path.join(folder, _INFO)):
        with _parsing(path):
            features = dict(_json(path).get("features") or {})
    return HubLayout(name, top, splits, features)


def _card_feature(kind: Any) -> dict[str, Any] | None:
    """Return an image or a label that a README declares, in the form that a schema has it."""
    if kind == "image":
        return {"_type": "Image"}
    if not isinstance(kind, dict):
        return None
    if "image" in kind:
        return {**(kind["image"] or {}), "_type": "Image"}
    if not (names := (kind.get("class_label") or {}).get("names")):
        return None
    if isinstance(names, dict):
        by_number = {int(number): name for number, name in names.items()}
        names = [by_number[number] for number in range(len(names))]
    if len(set(names)) < len(names):
        raise ValueError("a class is named twice")
    return {"_type": "ClassLabel", "names": list(names)}


def _card_features(card: dict[str, Any], name: str, config: dict[str, Any]) -> dict[str, Any]:
    """Return the labels and images that a README declares for a configuration."""
    infos = [info for info in _listed(card.get("dataset_info")) if str(info.get("config_name", name)) == name]
    features: dict[str, Any] = {}
    for entry in _listed(config.get("features") or (infos[0].get("features") if infos else None)):
        items = entry.get("list") or entry.get("sequence")
        if feature := _card_feature(items or entry.get("dtype")):
            features[str(entry["name"])] = [feature] if items else feature
    return features


def _configs_by_folder(names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return a configuration for each folder, if there are several that each hold splits of their own."""
    divided = [name.partition("/") for name in names]
    folders = list(dict.fromkeys(folder for folder, _, _ in divided))
    are_parts = len({re.sub("[0-9]+", "", folder) for folder in folders}) == 1 or "=" in "".join(folders)
    if are_parts or any(map(named_split, folders)) or not all(named_split(rest) for _, _, rest in divided):
        return {}
    return {folder: {"data_dir": folder} for folder in folders}


def _chosen_config(where: str, configs: dict[str, dict[str, Any]], asked: str | None) -> str:
    if asked is not None:
        if asked not in configs:
            raise DataError(f"{where}: {unknown('configuration', asked, configs)}")
        return asked
    defaults = [name for name, config in configs.items() if name == "default" or config.get("default")]
    candidates = defaults or list(configs)
    if len(candidates) > 1:
        cause = f"there are {len(configs):,} configurations, which are never joined: {listing(configs, 40)}."
        raise Refusal(where, cause, [({"config": name}, "only this one") for name in candidates])
    return candidates[0]


def _folder_layout(name: str, top: str, suffixes: tuple[str, ...], asked: str | None) -> HubLayout:
    """Return the layout of the configuration that is `asked` for, or else of the default one."""
    # `datasets` keeps the results of `map` beside the data.
    files = [file for file in data_files(top, despite_images=True) if file.lower().endswith(suffixes)]
    files = [file for file in files if not re.fullmatch(r"cache-\w+\.arrow", os.path.basename(file))]
    if not files:
        raise DataError(f"{name}: no file here ends in {listing(suffixes)}. Pass the files themselves.")
    card = _card(top)
    with _parsing(os.path.join(top, _README)):
        configs = {str(config.get("config_name", "default")): config for config in _listed(card.get("configs"))}
        configs = configs or _configs_by_folder(files) or {"default": {}}
        chosen = _chosen_config(name, configs, asked)
        config = configs[chosen]
        features = _card_features(card, chosen, config)
        if patterns := _patterns(config):
            splits = _listed_splits(top, patterns, files)
        else:
            start = normalised(os.path.join(top, config.get("data_dir") or ""))
            paths = [path for file in files if is_within(start, path := os.path.join(top, file))]
            splits = splits_in_folder(start, [os.path.relpath(path, start) for path in paths]) if paths else {}
    if not any(splits.values()):
        raise DataError(f"{name}: none of the files of the configuration {chosen!r} is here. Fetch them.")
    if config.get("filters"):
        choices: list[Choice] = [({"source": paths}, f"every row of {split}") for split, paths in splits.items()]
        raise Refusal(name, f"the configuration {chosen!r} has filters, which Batchwell does not apply.", choices)
    used = set(itertools.chain.from_iterable(splits.values()))
    skipped = [f"the configuration {other}" for other in configs if other != chosen]
    skipped += [file for file in files if os.path.join(top, file) not in used]
    return HubLayout(name, top, splits, features, skipped)


def read_layout(locations: Sequence[Location], suffixes: tuple[str, ...], config: str | None) -> HubLayout:
    """Return the layout of one folder, or of some files."""
    first = locations[0]
    paths = paths_of(locations)
    name = paths[0]
    is_one_folder = len(locations) == 1 and first.is_folder()
    if is_one_folder and not is_saved(first):
        return _folder_layout(name, _top(first), suffixes, config)
    if config is not None:
        raise ValueError(f"{name}: config= chooses among the configurations of a folder that has some. Leave it out.")
    if is_one_folder:
        return _saved_layout(name, _top(first))
    return HubLayout(first_and_count(name, len(paths)), folder_of_given(paths), splits_of_given(paths))
