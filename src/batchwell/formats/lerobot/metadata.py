"""Reads the `meta` folder of a LeRobot dataset: its features, its splits, its tasks, and where each episode lies."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchwell.errors import DataError, as_data_error
from batchwell.io import paths

INFO = "meta/info.json"
_MOST_BYTES = 1 << 28
# A template may only put in names and padded numbers.
_TEMPLATE = re.compile(r"([^{}]|\{[a-z_]+(:0?\d?d)?\})+")


class Take(NamedTuple):
    """Where one camera's frames of an episode lie: between two times of a file, or else in all of it."""

    path: str
    seconds: tuple[float, float] | None = None


class Episode(NamedTuple):
    number: int
    length: int
    data_path: str
    takes: Mapping[str, Take]


@dataclass(frozen=True)
class Metadata:
    fps: float
    features: list[str]
    # The declared shapes of the features that are numbers.
    array_shapes: dict[str, tuple[int, ...]]
    # The features that lie in video files.
    cameras: list[str]
    episodes: list[Episode]
    # The numbers of each split's episodes.
    splits: dict[str, range]
    # For "task" and "subtask", the text of each number.
    texts: dict[str, dict[int, str]]


def _parsing(path: str) -> contextlib.AbstractContextManager[None]:
    """Report whatever metadata of the wrong form makes the block raise. pyarrow's errors are among these."""
    return as_data_error(
        (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError),
        lambda error: f"{path}: LeRobot's metadata cannot be read ({error!r:.200}). Restore it from its source.",
    )


def _records(path: str, prefixes: tuple[str, ...] = ("",)) -> list[dict[str, Any]]:
    """Return the lines of a file of JSON Lines, or the rows of a Parquet file in the columns that start so."""
    with _parsing(path):
        if path.endswith(".jsonl"):
            return [json.loads(line) for line in paths.read_small(path, _MOST_BYTES).splitlines() if line.strip()]
        import pyarrow.parquet

        with paths.open_binary(path) as file:
            table = pyarrow.parquet.ParquetFile(file)
            return list(
                table.read([name for name in table.schema_arrow.names if name.startswith(prefixes)]).to_pylist()
            )


def _filled(root: str, template: str, **values: object) -> str:
    if not _TEMPLATE.fullmatch(template):
        raise ValueError(f"{template} is not a template of a path")
    path = os.path.join(root, template.format(**values))
    if not paths.is_within(root, path):
        raise ValueError(f"{template} leads outside the folder")
    return path


def _episodes_in_own_files(root: str, info: Mapping[str, Any], cameras: list[str]) -> list[Episode]:
    """Return the episodes of version 2."""
    episodes = []
    for record in _records(os.path.join(root, "meta/episodes.jsonl")):
        number = int(record["episode_index"])
        place = {"episode_chunk": number // info["chunks_size"], "episode_index": number}
        takes = {name: Take(_filled(root, info["video_path"], video_key=name, **place)) for name in cameras}
        episodes.append(Episode(number, int(record["length"]), _filled(root, info["data_path"], **place), takes))
    return episodes


def _episodes_in_shared_files(root: str, info: Mapping[str, Any], cameras: list[str]) -> list[Episode]:
    """Return the episodes of version 3. Each camera fills its files at its own pace."""

    def path_of(record: Mapping[str, Any], template: str, prefix: str, **values: object) -> str:
        place = {key: int(record[f"{prefix}/{key}"]) for key in ("chunk_index", "file_index")}
        return _filled(root, template, **place, **values)

    def take(record: Mapping[str, Any], name: str) -> Take:
        start, end = (float(record[f"videos/{name}/{side}_timestamp"]) for side in ("from", "to"))
        return Take(path_of(record, info["video_path"], f"videos/{name}", video_key=name), (start, end))

    folder = os.path.join(root, "meta/episodes")
    chunks = [os.path.join(folder, name) for name, is_folder in paths.scan(folder) if is_folder]
    files = [os.path.join(chunk, name) for chunk in chunks for name, _ in paths.scan(chunk)]
    return [
        Episode(
            int(record["episode_index"]),
            int(record["length"]),
            path_of(record, info["data_path"], "data"),
            {name: take(record, name) for name in cameras},
        )
        for path in files
        if path.endswith(".parquet") and not os.path.basename(path).startswith(".")
        for record in _records(path, ("episode_index", "length", "data/", "videos/"))
    ]


def _texts(path: str, name: str) -> dict[int, str]:
    """Return the texts of tasks or subtasks by number. Version 3 keeps them as a pandas index, named or not."""
    return {
        int(record[f"{name}_index"]): str(record[name if name in record else "__index_level_0__"])
        for record in _records(path)
    }


def read_metadata(root: str) -> Metadata:
    """Read the metadata of the dataset in the folder `root`."""
    with _parsing(os.path.join(root, "meta")):
        info = json.loads(paths.read_small(os.path.join(root, INFO), _MOST_BYTES))
        version, features, fps = str(info["codebase_version"]), info["features"], float(info["fps"])
        if not version.startswith(("v2.", "v3.")):
            raise DataError(f"{root}: it is LeRobot {version}, and versions 2 and 3 are read. Convert it with LeRobot.")
        if not fps > 0:
            raise ValueError(f"fps is {fps}")
        is_joined = version.startswith("v3.")
        cameras = [name for name, feature in features.items() if feature["dtype"] == "video"]
        episodes = (_episodes_in_shared_files if is_joined else _episodes_in_own_files)(root, info, cameras)
        episodes.sort(key=lambda episode: episode.number)
        if (count := len({episode.number for episode in episodes})) < max(len(episodes), info["total_episodes"], 1):
            raise ValueError(f"it lists {count:,} distinct episodes, and info.json counts {info['total_episodes']:,}")
        splits = {name: range(*map(int, span.split(":"))) for name, span in (info.get("splits") or {}).items()}
        files = {
            name: os.path.join(root, f"meta/{name}s.{'parquet' if is_joined else 'jsonl'}")
            for name in ("task", "subtask")
        }
        texts = {name: _texts(path, name) for name, path in files.items() if name == "task" or paths.is_file(path)}
        shapes = {
            name: tuple(map(int, feature.get("shape") or ()))
            for name, feature in features.items()
            if feature["dtype"].startswith(("float", "int", "uint", "bool"))
        }
        return Metadata(fps, list(features), shapes, cameras, episodes, splits, texts)
