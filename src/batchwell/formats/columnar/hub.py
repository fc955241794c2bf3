"""Finds the configurations, splits and features of a folder, by the rules of Hugging Face's `datasets`."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from batchwell.dataset.doubts import Choice, Doubt, ambiguous
from batchwell.errors import DataError, as_data_error, listing, unknown
from batchwell.formats.api import Location
from batchwell.formats.layout.names import wrapper_in_archive
from batchwell.formats.layout.shards import (
    data_files,
    folder_of_given,
    named_split,
    only_files,
    splits_in_folder,
    splits_of_given,
)
from batchwell.io.paths import is_file, is_folder, is_within, read_small, scan
from batchwell.io.urls import normalised

_README, _SPLITS, _STATE, _INFO = "README.md", "dataset_dict.json", "state.json", "dataset_info.json"
_MOST_METADATA_BYTES = 1 << 26
_GLANCED_ENTRIES = 64
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_COUNTED_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})[^/]*")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class Layout:
    """A layout has the files of each split, and what the folder says of their columns."""

    name: str
    # No image's path may lead outside this folder.
    root: str
    splits: dict[str, list[str]]
    features: dict[str, Any] = field(default_factory=dict)
    doubts: Sequence[Doubt] = ()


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
    """Return the YAML at the top of a folder's README, with every scalar as text, since a class may be named "no"."""
    path = os.path.join(folder, _README)
    text = read_small(path, _MOST_METADATA_BYTES).decode("utf-8-sig", "replace") if is_file(path) else ""
    if (found := _FRONT_MATTER.match(text)) is None:
        return {}
    import yaml

    with _parsing(path):
        try:
            return dict(yaml.load(found[1], yaml.BaseLoader) or {})
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _patterns(config: dict[str, Any]) -> dict[str | None, list[str]]:
    """Return the patterns of each split of a configuration. Under None, the files' names are to give the splits."""
    given = config.get("data_files")
    if isinstance(given, dict):
        given = [{"split": split, "path": path} for split, path in given.items()]
    found: dict[str | None, list[str]] = {} if given else {None: ["**"]}
    for entry in _listed(given) if given else ():
        split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        found.setdefault(split, []).extend(_listed(patterns))
    start = config.get("data_dir", "")
    return {split: [posixpath.normpath(posixpath.join(start, one)) for one in own] for split, own in found.items()}


def _matching(pattern: str, names: Sequence[str]) -> list[str]:
    parts = re.split(r"(\*\*/|\*\*|\*|\?|\[[-\w]+\])", pattern)
    expression = "".join(_WILDCARDS.get(part, part) if odd % 2 else re.escape(part) for odd, part in enumerate(parts))
    with contextlib.suppress(re.error):
        return list(filter(re.compile(expression).fullmatch, names))
    return []


def _top(location: Location) -> str:
    return wrapper_in_archive(str(location.path)) or str(location.path)


def is_saved(location: Location) -> bool:
    """Tell whether `save_to_disk` wrote this folder."""
    if not location.is_folder():
        return False
    top = _top(location)
    has = {name: is_file(os.path.join(top, name)) for name in (_SPLITS, _STATE, _INFO)}
    return has[_SPLITS] or (has[_STATE] and has[_INFO])


def holds_tables(location: Location, suffixes: tuple[str, ...]) -> bool:
    """Tell whether a folder's data is in files with these suffixes, whatever pictures its README may show."""
    if not location.is_folder():
        return False
    top, folders = _top(location), {"data"}
    with contextlib.suppress(DataError, OSError), _parsing(top):
        for config in _card(top).get("configs", ()):
            patterns = itertools.chain.from_iterable(_patterns(config).values())
            folders.update(posixpath.dirname(re.split(r"[*?\[]", pattern)[0]) for pattern in patterns)
    with contextlib.suppress(OSError):
        for folder in (os.path.join(top, name) for name in folders):
            names = (
                itertools.islice(scan(folder), _GLANCED_ENTRIES) if is_within(top, folder) and is_folder(folder) else ()
            )
            if any(name.endswith(suffixes) and _COUNTED_SHARD.fullmatch(name) for name, _ in names):
                return True
    return bool(only_files(top, suffixes))


def _saved_layout(name: str, top: str) -> Layout:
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
    return Layout(name, top, splits, features)


def _card_features(card: dict[str, Any], config: str) -> dict[str, Any]:
    """Return the labels and images that a README declares, in the form that a schema has them."""
    features: dict[str, Any] = {}
    infos = [one for one in _listed(card.get("dataset_info") or []) if one.get("config_name", config) == config]
    for entry in infos[0].get("features", ()) if infos else ():
        inner = entry.get("list") or entry.get("sequence")
        kind = inner or entry.get("dtype")
        if kind == "image":
            features[entry["name"]] = [{"_type": "Image"}] if inner else {"_type": "Image"}
        elif isinstance(kind, dict) and "names" in kind.get("class_label", ()):
            names = kind["class_label"]["names"]
            label = {"_type": "ClassLabel", "names": names}
            if isinstance(names, dict):
                label["names"] = [names[str(number)] for number in range(len(names))]
            features[entry["name"]] = [label] if inner else label
    return features


def _configs_by_folder(names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return a configuration for each folder, if there are several that each hold splits of their own."""
    divided = [name.partition("/") for name in names]
    folders = list(dict.fromkeys(folder for folder, _, _ in divided))
    are_parts = len({re.sub("[0-9]+", "", folder) for folder in folders}) == 1 or any("=" in one for one in folders)
    if are_parts or any(map(named_split, folders)) or not all(named_split(rest) for _, _, rest in divided):
        return {}
    return {folder: {"data_dir": folder} for folder in folders}


def _chosen_config(where: str, configs: dict[str, dict[str, Any]], asked: str | None) -> tuple[str, list[Doubt]]:
    if asked is not None and asked not in configs:
        raise DataError(f"{where}: {unknown('configuration', asked, configs)}")
    if asked is not None or len(configs) == 1:
        return asked or next(iter(configs)), []
    marked = [name for name, config in configs.items() if str(config.get("default")).lower() == "true"]
    default = next(iter(marked), "default" if "default" in configs else None)
    names = sorted(configs, key=lambda name: name != default)
    choices: list[Choice] = [({"config": name}, "as now" if name == default else "only this one") for name in names]
    if default is None:
        raise ambiguous(where, f"there are {len(configs):,} configurations, which are never joined.", choices)
    return default, [Doubt(f"the configurations {listing(names[1:], 5)} are left out.", choices, left_out=True)]


def _absent_shards(splits: dict[str, list[str]]) -> list[Doubt]:
    """Return a doubt if the files' names count more shards than there are."""
    paths = [path for own in splits.values() for path in own]
    counts = Counter((found[1], int(found[2])) for found in map(_COUNTED_SHARD.fullmatch, set(paths)) if found)
    for (stem, total), count in sorted(counts.items()):
        if count < total:
            cause = f"only {count:,} of the {total:,} shards {os.path.basename(stem)}-* are here. Fetch the others."
            return [Doubt(cause, [({"source": paths, "sort": False}, "the shards that are here")], left_out=True)]
    return []


def _folder_layout(name: str, top: str, suffixes: tuple[str, ...], asked: str | None) -> Layout:
    # `datasets` keeps the results of `map` beside the data.
    names = [one for one in data_files(top, despite_images=True) if one.lower().endswith(suffixes)]
    names = [one for one in names if not re.fullmatch(r"cache-\w+\.arrow", os.path.basename(one))]
    if not names:
        raise DataError(f"{name}: no file here ends in {listing(suffixes)}. Pass the files themselves.")
    card, splits = _card(top), dict[str, list[str]]()
    with _parsing(os.path.join(top, _README)):
        configs = {one.get("config_name", "default"): one for one in card.get("configs", ())}
        configs = configs or _configs_by_folder(names) or {"default": {}}
        config, doubts = _chosen_config(name, configs, asked)
        features = _card_features(card, config)
        for split, patterns in _patterns(configs[config]).items():
            own = list(dict.fromkeys(one for pattern in patterns for one in _matching(pattern, names)))
            if split is not None:
                splits[split] = [os.path.join(top, one) for one in own]
                continue
            start = normalised(os.path.join(top, configs[config].get("data_dir", "")))
            splits |= splits_in_folder(start, [os.path.relpath(os.path.join(top, one), start) for one in own])
    if not any(splits.values()):
        raise DataError(f"{name}: none of the files of the configuration {config!r} is here. Fetch them.")
    return Layout(name, top, splits, features, doubts + _absent_shards(splits))


def read_layout(locations: Sequence[Location], suffixes: tuple[str, ...], config: str | None) -> Layout:
    """Return the layout of one folder, or of some files."""
    first = locations[0]
    if first.path is None:
        raise TypeError(f"This format takes a path, not a {type(first.value).__name__}. Leave format= out.")
    name, is_one_folder = str(first.path), len(locations) == 1 and first.is_folder()
    if is_one_folder and not is_saved(first):
        return _folder_layout(name, _top(first), suffixes, config)
    if config is not None:
        raise ValueError(f"{name}: config= chooses among the configurations of a folder that has some. Leave it out.")
    if is_one_folder:
        return _saved_layout(name, _top(first))
    paths = [str(location.path) for location in locations]
    return Layout(
        name + f" and {len(paths) - 1:,} more" * (len(paths) > 1), folder_of_given(paths), splits_of_given(paths)
    )
