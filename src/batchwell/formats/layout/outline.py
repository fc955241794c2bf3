"""Outlines a source for a refusal: its folders, arrays or first lines, with counts, shapes and a few real names."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence

from batchwell.errors import DataError, listing, printable
from batchwell.formats.layout.names import NodePath, in_natural_order, is_left_by_tools, natural_key, template_of
from batchwell.formats.layout.refusal import Refusal
from batchwell.formats.layout.trees import Tree
from batchwell.io.paths import is_folder, open_binary, scan, shared_folder

_MOST_LINES = 30
_MOST_FOLDERS, _MOST_NODES, _MOST_ALIKE = 4, 12, 2
_DEEPEST = 4
_FIRST_LINES, _HEAD_BYTES, _WIDEST = 5, 4096, 110


def _bounded(lines: Iterator[str]) -> list[str]:
    """Return the first lines. An outline only illustrates an error, so it ends where the source cannot be read."""
    shown: list[str] = []
    with contextlib.suppress(OSError, DataError):
        for line in itertools.islice(lines, _MOST_LINES + 1):
            shown.append(printable(line) if len(shown) < _MOST_LINES else "...")
    return shown


def _files_by_type(names: Sequence[str]) -> Iterator[str]:
    by_type: dict[str, list[str]] = {}
    for name in names:
        by_type.setdefault(os.path.splitext(name)[1].lower(), []).append(name)
    for alike in by_type.values():
        yield listing(alike, 3)


def _folder_lines(folder: str, depth: int) -> Iterator[str]:
    entries = [entry for entry in scan(folder) if not is_left_by_tools(entry[0])]
    files = [name for name, has_entries in entries if not has_entries]
    folders = [name for name, has_entries in entries if has_entries]
    indent = "  " * depth
    yield from (indent + line for line in _files_by_type(in_natural_order(files)))
    shown = in_natural_order(folders)[: max(1, _MOST_FOLDERS - depth)]
    for name in shown:
        yield f"{indent}{name}/"
        if depth < _DEEPEST:
            yield from _folder_lines(os.path.join(folder, name), depth + 1)
    if len(folders) > len(shown):
        yield f"{indent}and {len(folders) - len(shown):,} more folders"


def _path_lines(path: str) -> Iterator[str]:
    if is_folder(path):
        yield from _folder_lines(path, 0)
        return
    with open_binary(path) as file:
        head = file.read(_HEAD_BYTES)
    if b"\0" not in head:
        for number, line in enumerate(head.splitlines()[:_FIRST_LINES], 1):
            yield f"line {number}: {line.decode(errors='replace'):.{_WIDEST}}"


def outline_of_paths(paths: Sequence[str]) -> list[str]:
    """Outline a folder, the first lines of a text file, or the names of several files."""
    if len(paths) == 1:
        return _bounded(_path_lines(paths[0]))
    start = len(shared_folder(paths))
    return _bounded(_files_by_type([path[start:] for path in paths]))


def _tree_lines(tree: Tree, path: NodePath) -> Iterator[str]:
    group, indent = tree.find(path), "  " * len(path)
    names = sorted(tree.child_names(group), key=natural_key)
    numbered_alike = itertools.groupby(names, template_of)
    shown = [name for _, alike in numbered_alike for name in itertools.islice(alike, _MOST_ALIKE)][:_MOST_NODES]
    for name in shown:
        node = tree.below(group, (name,))
        if tree.is_array(node):
            yield f"{indent}{name}: {tree.type_name(node)} {node.shape or 'scalar'}"
        elif tree.is_group(node):
            yield f"{indent}{name}/"
            if len(path) < _DEEPEST and tree.is_hard_link(group, name):
                yield from _tree_lines(tree, (*path, name))
    if len(names) > len(shown):
        yield f"{indent}and {len(names) - len(shown):,} more, up to {names[-1]}"


@contextlib.contextmanager
def outlining(tree: Tree) -> Iterator[None]:
    """Give any refusal within the block the outline of the groups and arrays of `tree`."""
    try:
        yield
    except Refusal as refusal:
        refusal.outline = _bounded(_tree_lines(tree, ()))
        raise
