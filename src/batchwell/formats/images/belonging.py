"""Refuses a folder in which files that belong to the samples would be left out, or be mistaken for samples."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from batchwell.errors import listing
from batchwell.formats.columns.labels import Classes
from batchwell.formats.columns.media import SIGNATURE_BYTES, kind_by_signature
from batchwell.formats.images.layout import UNCHECKED, Folder, FolderLayout, is_split, is_wrapper
from batchwell.formats.layout import words
from batchwell.formats.layout.names import PLURALS, is_media_name, split_affix, template_of, without_split_words
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.words import has_word
from batchwell.io.paths import open_binary

# Pairs are looked for in this many folders at each depth, and among this many names in each.
_PROBED_FOLDERS, _PROBED_NAMES = 4, 2048
_STRAY_SHARE, _MOST_STRAY_FILES = 0.02, 64
# A refusal offers at most so many patterns, and reads the start of so many tables.
_MOST_PATTERNS, _PROBED_TABLES, _TABLE_HEAD_BYTES = 16, 8, 1 << 16
_LAST_WORD = re.compile(r"[-_. ][0-9]*[A-Za-z]+$")
_ONLY_IMAGES: Choice = UNCHECKED, "leaves those files out"
_EACH_IMAGE: Choice = UNCHECKED, "each file is a sample"


def _name(path: str) -> str:
    return path[path.rfind("/") + 1 :]


def _stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _folder_pattern(tree: Folder, prefix: str) -> str:
    """Return a pattern for the folder at `prefix` and those like it. The last level that varies is the label."""
    parts, level = [], [tree]
    for name in prefix.split("/")[:-1]:
        if is_split(name) and "{split}" not in parts:
            parts.append("{split}")
        else:
            parts.append("*" if any(folder.folders.keys() - {name} for folder in level) else _escaped(name))
        level = [inner for folder in level for inner in folder.folders.values()]
    before, star, after = "".join(f"{part}/" for part in parts).rpartition("*")
    return before + "{label}" + after if star else after


def _file_pattern(name: str, shared: str) -> str:
    start, _, end = _stem(name).rpartition(shared)
    return f"{_escaped(start)}{{id}}{_escaped(end + name[name.rfind('.') :])}"


def _with_split_mark(name: str) -> str:
    """Return a folder's name as a pattern that fits it in every split."""
    if is_split(name):
        return "{split}"
    affix = split_affix(name)
    return _escaped(name).replace(affix[1], "{split}", 1) if affix else _escaped(name)


def _by_patterns(tree: Folder, patterns: dict[str, str], outcome: str) -> Choice:
    return {"source": patterns, "root": tree.path}, outcome


def _numbers_in(path: str) -> list[str]:
    return re.findall("[0-9]+", _stem(path))


def _without_counts(stem: str) -> str:
    return re.sub(r"[0-9]+|\b[a-z]\b", "", stem)


def _shared_part(*stems: str) -> str:
    """Return what stands for the id in the stems of partners: one of them whole, or else their last number."""
    shorter, longer = sorted(stems, key=len)
    return shorter if shorter in longer else "".join(re.findall("[0-9]+", shorter)[-1:])


def _pairs_refusal(tree: Folder, folder: Folder, firsts: Iterable[str], second: str, cause: str) -> Refusal:
    """Refuse files that pair, and offer the patterns of one pair. Its paths start at `folder`."""
    firsts = list(itertools.islice(firsts, _PROBED_NAMES))
    first = next((path for path in firsts if _numbers_in(path)[:1] == _numbers_in(second)[:1]), firsts[0])
    start = _folder_pattern(tree, folder.prefix)
    shared = _shared_part(_stem(first), _stem(second))
    in_both = [name for name in first.split("/")[1:-1] if name in second.split("/") and not is_split(name)]
    marks = {name: f"{{folder{depth}}}" for depth, name in enumerate(in_both, 1)}

    def pattern(path: str) -> str:
        *folders, name = path.split("/")
        if not shared or shared not in name:  # each pair has a folder of its own
            return start.replace("{label}", "{id}") + _escaped(path)
        parents = "".join(f"{marks.get(part) or _with_split_mark(part)}/" for part in folders)
        return start + parents + _file_pattern(name, shared)

    is_mask = tree.kind == "image" and has_word(second, words.ANNOTATION) and "target" not in second.lower()
    patterns = {tree.kind: pattern(first), "mask" if is_mask else "target": pattern(second)}
    pairs = _by_patterns(tree, patterns, "a row for each pair")
    # Images that lie beside a folder have no class.
    each = tree.unlabelled() if folder.images and folder.folders else _EACH_IMAGE
    choices = [pairs, each] if all("{id}" in text for text in patterns.values()) else [each]
    return Refusal(folder.path, f"{cause} Path patterns, such as {{'mask': '{{id}}_mask.png'}}, pair files.", choices)


def _probed(tree: Folder) -> Iterator[Folder]:
    """Yield the first few folders at each depth."""
    level = [tree]
    while level:
        yield from level
        level = [inner for folder in level for inner in folder.folders.values()][:_PROBED_FOLDERS]


def _partner_files(names: Sequence[str]) -> tuple[str, str] | None:
    """Return an image and its partner if many of a folder's files have one, as x.png has in x_mask.png."""
    if len(names) > _PROBED_NAMES:
        # Partners are neighbours if they differ by their ends, and far apart if by their starts.
        names = [*names[: _PROBED_NAMES // 2], *names[-_PROBED_NAMES // 2 :]]
    stems = list(map(_stem, names))
    templates = Counter(template_of("/".join(stems)).split("/") if stems else ())
    marks = {template for template in templates if has_word(template, words.ANNOTATION)}
    if marks and len(names) <= 4 * sum(templates[template] for template in marks) <= 3 * len(names):
        marked = [template_of(stem) in marks for stem in stems]
        second = names[marked.index(True)]
        firsts = [name for name, is_marked in zip(names, marked, strict=True) if not is_marked]
        return next((name for name in firsts if _numbers_in(name) == _numbers_in(second)), firsts[0]), second
    first_of = dict(zip(reversed(stems), reversed(names), strict=True))
    if len(first_of) == len(stems) and not any(map(_LAST_WORD.search, stems)):
        return None
    pairs = [
        (first, name)
        for name, whole in zip(names, stems, strict=True)
        for stem in dict.fromkeys([whole, _LAST_WORD.sub("", whole)])
        if (first := first_of.get(stem, name)) != name
    ]
    return pairs[0] if 3 * len(pairs) >= len(names) and len(pairs) > 1 else None


def _partner_folders(folder: Folder, classes: Classes) -> tuple[str, str] | None:
    """Return the names of two folders that hold the halves of pairs, as images and masks do, and not two classes."""
    names = [name for name in folder.folders if name not in classes and not is_split(name)]
    for name in names:
        # CamVid has train and train_labels.
        if (affix := split_affix(name)) and affix[1] in folder.folders and has_word(name, words.ANNOTATION):
            return affix[1], name
    if len(names) < 2 or any(has_word(name, words.NEGATION) for name in names):
        return None
    annotations = [name for name in names if has_word(name, words.ANNOTATION)]
    inputs = [name for name in names if has_word(name, words.INPUT) and name not in annotations]
    if annotations and inputs:
        return inputs[0], annotations[0]
    if without_split_words(names[0]) == without_split_words(names[1]):
        return None
    second = next(iter(annotations or [name for name in names if has_word(name, words.TARGET)]), names[1])
    first = next(name for name in names if name != second)
    files = [list(folder.folders[name].files()) for name in (first, second)]
    if len(files[0]) != len(files[1]):
        return None
    are_numbered_alike = (_numbers_in(a)[:1] == _numbers_in(b)[:1] for a, b in zip(*files, strict=True))
    if len(names) <= 3 and (annotations or has_word(second, words.TARGET)) and all(are_numbered_alike):
        return first, second
    stems = [list(map(_stem, paths)) for paths in files]
    # Names that only count files recur in classes by chance.
    are_distinctive = stems[0] == stems[1] and len(set(map(_without_counts, stems[0]))) > 2
    return (first, second) if are_distinctive else None


def _refuse_grid(tree: Folder, folder: Folder, classes: Classes) -> None:
    """Refuse folders that all hold files of the same few names, as each song has its vocals.wav and drums.wav."""
    inner = [inner for name, inner in folder.folders.items() if name not in classes and not is_split(name)]
    if len(inner) < 3 or any(other.images != inner[0].images for other in inner):
        return
    names, start = inner[0].images, _folder_pattern(tree, folder.prefix)
    # Names that only count files recur in classes by chance, and so may a picture's front.jpg and back.jpg.
    if len({_without_counts(_stem(name)) for name in names}) <= (2 if tree.kind == "image" else 1):
        return
    by_folder = {_stem(name): f"{start}{{id}}/{_escaped(name)}" for name in names}
    file_pattern = _file_pattern(names[0], _stem(names[0]))
    by_name = {name: f"{start}{_escaped(name)}/{file_pattern}" for name in folder.folders}
    choices = [
        _by_patterns(tree, patterns, f"a row for each {what}")
        for patterns, what in ((by_folder, "folder"), (by_name, "file's name"))
        if len(patterns) <= _MOST_PATTERNS
    ]
    cause = f"{listing(folder.folders, 3)} each hold {listing(names, 3)}, so they seem to be no classes."
    raise Refusal(folder.path, f"{cause} Path patterns join files in one row.", [*choices, _EACH_IMAGE])


def refuse_pairs(tree: Folder, classes: Classes) -> None:
    """Refuse images that belong to other images, each of which would be read as a sample of its own."""
    for folder in _probed(tree):
        if files := _partner_files(folder.images):
            cause = f"{files[1]!r} seems to belong to {files[0]!r}, and so do other files to their neighbours."
            raise _pairs_refusal(tree, folder, files[:1], files[1], cause)
        if folder.images and (annotations := [name for name in folder.folders if has_word(name, words.ANNOTATION)]):
            second = next(folder.folders[annotations[0]].files()).removeprefix(folder.prefix)
            cause = f"{annotations[0]!r} seems to belong to the images beside it."
            raise _pairs_refusal(tree, folder, folder.images, second, cause)
        _refuse_grid(tree, folder, classes)
        if names := _partner_folders(folder, classes):
            firsts, seconds = ((path[len(folder.prefix) :] for path in folder.folders[name].files()) for name in names)
            cause = f"{names[0]!r} and {names[1]!r} seem to hold the two halves of each sample, not two classes."
            raise _pairs_refusal(tree, folder, firsts, next(seconds), cause)


def nested_class(layout: FolderLayout) -> Folder | None:
    """Return a folder within a class folder, if those hold only further folders, which may be the real classes."""
    outer = [inner for folder in layout.folders.values() for inner in folder.folders.values()]
    nesting = [folder for folder in outer if not folder.images and not all(map(is_wrapper, folder.folders))]
    inner_names = {name for folder in nesting for name in folder.folders}
    is_nested = len(inner_names) > 1 and 2 * len(nesting) > len(outer)
    return next(iter(nesting[0].folders.values())) if is_nested else None


def refuse_nested(tree: Folder, layout: FolderLayout) -> None:
    """Refuse class folders that hold only further folders."""
    if inner := nested_class(layout):
        folders, _, name = next(inner.files()).rpartition("/")
        pattern = _folder_pattern(tree, f"{folders}/") + _file_pattern(name, _stem(name))
        by_inner = _by_patterns(tree, {tree.kind: pattern}, "the inner folders are the classes or the splits")
        cause = f"the files lie in folders within folders, such as {inner.prefix!r}, and either could be the classes."
        raise Refusal(tree.path, cause, [by_inner, (UNCHECKED, "the outer folders are the classes")])


def _left_out(where: str, paths: Sequence[str], cause: str, choices: Sequence[Choice] = ()) -> Refusal:
    return Refusal(where, f"{listing(paths, 3)} {cause}", [*choices, _ONLY_IMAGES])


def _is_of_kind(path: str, kind: str) -> bool:
    with contextlib.suppress(OSError), open_binary(path) as file:
        head = file.read(SIGNATURE_BYTES)
        return kind == ("image" if head[128:132] == b"DICM" else kind_by_signature(np.frombuffer(head, np.uint8)))
    return False


def refuse_unread_samples(where: str, others: Sequence[str], top_depth: int, image_count: int, kind: str) -> None:
    """Refuse files that lie among the images and may be samples, but are of a type that is not read.

    Lists, weights and archives often lie beside the class folders, so down to `top_depth` only files named as pictures
    count. If the deeper files are few, only those with a signature of `kind` do.
    """
    files = [path for path in others if not words.NOTE_FILE.fullmatch(_name(path))]
    unknown = [path for path in files if path.count("/") > top_depth and not words.TEXT_FILE.fullmatch(path)]
    if len(unknown) <= min(_STRAY_SHARE * image_count, _MOST_STRAY_FILES):
        unknown = [path for path in unknown if _is_of_kind(f"{where}/{path}", kind)]
    if unread := list(dict.fromkeys([*filter(words.UNREAD_PICTURE.fullmatch, files), *unknown])):
        usual = {"image": "PNG or TIFF", "audio": "WAV or FLAC", "video": "MP4"}[kind]
        cause = f"may be samples, but cannot be read as {PLURALS[kind]}. Save them as {usual}, or move them away."
        raise _left_out(where, unread, cause)


def unread_labels(layout: FolderLayout, others: Sequence[str]) -> dict[str, str]:
    """Return the problem of each split that has no class folders, but holds a file that may be its labels."""
    files = [path for path in others if words.TEXT_FILE.fullmatch(path) and not words.NOTE_FILE.fullmatch(_name(path))]
    what = PLURALS[layout.top.kind]
    return {
        split: f"{listing(inside, 3)} may hold the labels of its {what}. Open that file, with root= for their folder, "
        f"or pass format='folder' for only the {what}."
        for split in layout.groups
        if not layout.is_labelled(split)
        and (inside := [path for path in files if path.startswith(f"{layout.top.prefix}{split}/")])
    }


def _with_texts(tree: Folder, images: Sequence[str], partners: Sequence[str]) -> list[Choice]:
    """Return the choice to pair each sample with the text that lies beside it, if its partners are that."""
    path_of = {path.rpartition(".")[0]: path for path in images}
    text = next(filter(words.PROSE_FILE.fullmatch, partners), "")
    if (sample := path_of.get(text.rpartition(".")[0])) is None:
        return []
    start = _folder_pattern(tree, text.removesuffix(_name(text)))
    files = {tree.kind: sample, "text": text}
    patterns = {field: start + _file_pattern(_name(path), _stem(path)) for field, path in files.items()}
    return [_by_patterns(tree, patterns, "a row for each pair")]


def _table_choices(tree: Folder, layout: FolderLayout, paths: Sequence[str]) -> list[Choice]:
    root = next(iter(layout.folders.values())).path
    return [
        ({"source": f"{tree.path}/{path}", "root": root}, f"if it names the {PLURALS[tree.kind]}")
        for path in [path for path in paths if words.TEXT_FILE.fullmatch(path)][:3]
    ]


def _mixes_labels(table: str, layout: FolderLayout) -> bool:
    """Tell whether the first rows of a CSV file give several labels to the files of one class folder."""
    try:
        with open_binary(table) as file:
            lines = file.read(_TABLE_HEAD_BYTES).decode("utf-8-sig", "replace").split("\n")[:-1]
        header, *rows = csv.reader(lines, delimiter="\t" if table.endswith(".tsv") else ",")
    except (OSError, ValueError, csv.Error):
        return False
    places = [place for place, heading in enumerate(header) if words.LABEL.fullmatch(heading)]
    named = {_name(cell): row for row in rows if len(row) == len(header) for cell in row if is_media_name(cell)}
    if not (places and named):
        return False
    files = [(group.name, name) for group in layout.every_group() for name in map(_name, group.files) if name in named]
    # A name that recurs does not say which file a row is about.
    repeats = Counter(name for _, name in files)
    rows_in = [(folder, named[name]) for folder, name in files if folder and repeats[name] == 1]
    return all(len({(folder, row[place]) for folder, row in rows_in}) > len(dict(rows_in)) for place in places)


def refuse_false_classes(tree: Folder, layout: FolderLayout, others: Sequence[str]) -> None:
    """Refuse to take folders for classes if they are numbered as folds are, or if a table gives other labels."""
    names = sorted(layout.class_names())
    tables = [path for path in others if path.endswith((".csv", ".tsv"))][:_PROBED_TABLES] if names else []
    if names and all(map(words.PART_FOLDER.fullmatch, names)):
        cause = f"{listing(names, 3)} seem to be parts of the data, and no classes."
    elif tables := [path for path in tables if _mixes_labels(f"{tree.path}/{path}", layout)]:
        cause = f"{tables[0]!r} gives several labels to the files of one folder, so the folders are no classes."
    else:
        return
    choices = [*_table_choices(tree, layout, tables), tree.unlabelled(), (UNCHECKED, "the folders are the classes")]
    raise Refusal(tree.path, cause, choices)


def refuse_left_out(tree: Folder, layout: FolderLayout, others: Sequence[str]) -> None:
    """Refuse to leave out files that are of the samples' kind, are there for each, or may be their only labels."""
    top, what = layout.top, PLURALS[tree.kind]
    if layout.has_splits and top.images:
        raise _left_out(top.path, top.images, f"lie beside the split folders, and are {what} of no split.")
    files = [path for path in others if not words.NOTE_FILE.fullmatch(_name(path))]
    images = layout.files() if files else []
    stems = set(map(_stem, images))
    partners = [path for path in files if _stem(path) in stems and not words.UNREAD_PICTURE.fullmatch(path)]
    if 2 * len(partners) >= len(images) > 0:
        cause = f"are named as the {what} are, so they belong to them. Path patterns pair files of any kind."
        raise _left_out(tree.path, partners, cause, _with_texts(tree, images, partners))
    inside = [path for path in files if path.startswith(top.prefix) or words.UNREAD_PICTURE.fullmatch(path)]
    refuse_unread_samples(tree.path, inside, top.prefix.count("/") if top.folders else -1, len(images), tree.kind)
    files = [path for path in files if _stem(path) not in stems]
    labels = [path for path in files if words.TEXT_FILE.fullmatch(path) or words.ARRAY_FILE.fullmatch(path)]
    if labels and len(layout.class_names()) < 2:
        choices = _table_choices(tree, layout, labels)
        raise _left_out(tree.path, labels, f"may hold the labels of the {what}, which have no class folders.", choices)
