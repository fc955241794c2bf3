"""Advises on how to make batches of arrays from a dataset's rows, with code that runs as it is printed."""

from __future__ import annotations

from collections.abc import Mapping

from batchwell.dataset.dataset import Dataset
from batchwell.dataset.field import PICTURE_KINDS, Field, channel_axis, is_text
from batchwell.errors import DataError, listing
from batchwell.tools.advice import Advice
from batchwell.tools.inspection import EpisodeFacts, RowKind, has_steps
from batchwell.tools.roles import SHORTEST_VOLUME_SIDE, VOLUME_AXES, holds_edges, holds_tokens, is_volume
from batchwell.transforms.next_token import IGNORED

_MOST_NAMES = 5
# The sizes in the examples.
_BATCH_SIZE, _TOKENS, _STEPS, _PATCH_SIDE, _IMAGE_SIDE = 8, 1024, 16, 64, 224
_T = "bw.transforms"

_Fields = Mapping[str, Field]


def _loader(data: str, transforms: str) -> str:
    return f"bw.Loader({data}, {_BATCH_SIZE}, transforms={transforms})"


def _mapping(expressions: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{name!r}: {expression}" for name, expression in expressions.items()) + "}"


def _is_a_list(fields: _Fields) -> str:
    subject = "it" if len(fields) == 1 else "each"
    return f"The shape of {listing(fields, _MOST_NAMES)} may vary, so a batch of {subject} is a list."


def _pack_tokens(data: str, fields: _Fields, row_count: int, row_kind: RowKind) -> Advice:
    name = next(name for name, field in fields.items() if holds_tokens(name, field))
    if row_kind is RowKind.TOKEN:
        text = (
            "The tokens are one stream. episodes() joins them, and sequences() cuts that into rows of one length. "
            "If a token closes or opens each document, pass it to episodes() as end= or start=."
        )
        rows = f"{data}.episodes().sequences({name!r}, {min(_TOKENS, row_count)})"
    else:
        text = "The documents vary in length. sequences() packs them into rows of one length."
        rows = f"{data}.sequences({name!r}, {_TOKENS}, whole=True)"
    return Advice(text, code=_loader(rows, f"{_T}.NextToken({name!r})"))


def _concatenate(data: str, fields: _Fields) -> Advice:
    """Join each field by itself, since only reading every row would tell which of them agree in length."""
    edges = [name for name, field in fields.items() if holds_edges(name, field)]
    nodes = next((name for name in fields if name not in edges and "edge" not in name), None)
    stages = []
    for name in fields:
        if name == nodes and edges:
            stages.append(f"{_T}.Concatenate([{name!r}], indices={dict.fromkeys(edges, nodes)})")
        elif name not in edges or nodes is None:
            stages.append(f"{_T}.Concatenate([{name!r}])")
    text = f"{_is_a_list(fields)} Concatenate joins the samples end to end, and marks where each starts."
    return Advice(text, code=_loader(data, f"[{', '.join(stages)}]"))


def _cut_patches(data: str, volumes: _Fields) -> Advice:
    patches = dict.fromkeys(volumes, f"(range({_PATCH_SIDE}),) * 3")
    fills = {name: 0 if field.kind == "mask" else "edge" for name, field in volumes.items()}
    options = f"stride={_PATCH_SIDE}, cover=True, pad='fit', fill={fills}, along={VOLUME_AXES!r}"
    text = f"{_is_a_list(volumes)} To cut the volumes into patches of one shape, use windows()."
    return Advice(text, code=f"{data}.windows({_mapping(patches)}, {options})")


def _cut_windows(data: str, fields: _Fields, episodes: EpisodeFacts) -> Advice:
    windows = {name: f"range({max(1, min(_STEPS, episodes.shortest))})" for name in fields}
    text = "The rows look like episodes. To cut them into samples of one shape, use windows()."
    return Advice(text, code=f"{data}.windows({_mapping(windows)})")


def _remedy(name: str, field: Field, fields: _Fields) -> tuple[str, str]:
    """Return the transforms that give a field one shape, in words and as code."""
    resize = f"{_T}.Resize(({_IMAGE_SIDE}, {_IMAGE_SIDE}))"
    if field.kind == "video":
        clip = f"{_T}.SampleFrames({_STEPS})"
        if None in field.shape[1:]:
            return "RandomClip or SampleFrames, and then a resize,", f"[{clip}, {resize}]"
        return "RandomClip or SampleFrames", clip
    if field.kind in PICTURE_KINDS and (field.axes or len(field.shape) == 2):
        return "Resize or RandomResizedCrop", resize
    if field.kind == "mask":
        return "PadToLongest", f"{_T}.PadToLongest({{'mask': 0}})"
    is_labels = name == "labels" and field.dtype.kind == "i" and any(map(holds_tokens, fields, fields.values()))
    return "PadToLongest", f"{_T}.PadToLongest({IGNORED if is_labels else ''})"


def _transform_each(data: str, varying: _Fields, fields: _Fields) -> Advice:
    names_by_remedy: dict[str, dict[str, Field]] = {}
    transforms = {}
    has_image = any(field.kind == "image" for field in varying.values())
    for name, field in varying.items():
        # A mask follows its image.
        if not (field.kind == "mask" and has_image):
            remedy, transforms[name] = _remedy(name, field, fields)
            names_by_remedy.setdefault(remedy, {})[name] = field
    sentences = (f"{_is_a_list(named)} {remedy} makes it an array." for remedy, named in names_by_remedy.items())
    return Advice(" ".join(sentences), code=_loader(data, _mapping(transforms)))


def _is_nested(dataset: Dataset, name: str) -> bool:
    """Tell whether a field's samples are lists of arrays, which no transform takes. Only reading one shows that."""
    field = dataset.fields[name]
    is_one_array = field.kind == "video" or is_volume(field) or (field.kind in PICTURE_KINDS and len(field.shape) <= 3)
    if is_one_array or None not in field.shape[1:] or not len(dataset):
        return False
    try:
        return isinstance(dataset.select(name)[0][name], list)
    except DataError:  # `check` reports that.
        return False


def _name_axes(name: str, field: Field) -> Advice | None:
    """Suggest names for three axes, if the shape does not show which holds the channels."""
    if len(field.shape) != 3 or is_text(field):
        return None
    try:
        channel_axis(field, name)
    except ValueError:
        first, _, last = sides = [SHORTEST_VOLUME_SIDE if side is None else side for side in field.shape]
        if min(sides) >= SHORTEST_VOLUME_SIDE:
            content, axes = "volumes", VOLUME_AXES
        else:
            content = "images"
            axes = "chw" if first < last else "hwc"
        return Advice(f"If {name!r} holds {content}, name its axes for the transforms: axes={ {name: axes} }.")
    return None


def about_batching(
    data: str, dataset: Dataset, row_kind: RowKind | None, episodes: EpisodeFacts | None
) -> list[Advice]:
    """Say how the rows of `dataset` become batches of arrays. `data` is the Python expression that gives it."""
    fields = dict(dataset.fields.items())
    if any(field.kind == "boxes" for field in fields.values()):
        # Detection models take a list for each field of the objects.
        fields = {name: field for name, field in fields.items() if field.kind == "image"}
    varying = {name: field for name, field in fields.items() if None in field.shape and field.dtype.kind in "biufc"}
    volumes = {name: field for name, field in varying.items() if is_volume(field)}
    is_sparse = any(f"{name}_columns" in varying for name in varying)
    if row_kind in (RowKind.TOKEN, RowKind.DOCUMENT):
        return [_pack_tokens(data, fields, len(dataset), row_kind)]
    if varying and (row_kind in (RowKind.GRAPH, RowKind.RUN) or is_sparse):
        return [_concatenate(data, varying)]
    with_steps = {name: field for name, field in varying.items() if has_steps(field)}
    if episodes and with_steps and row_kind is not RowKind.WINDOW:
        return [_cut_windows(data, with_steps, episodes)]
    advice = []
    nested = {name: field for name, field in varying.items() if _is_nested(dataset, name)}
    arrays = {name: field for name, field in varying.items() if name not in nested}
    if volumes:
        advice.append(_cut_patches(data, volumes))
    elif arrays:
        advice.append(_transform_each(data, arrays, fields))
    if nested:
        text = f"A sample of {listing(nested, _MOST_NAMES)} is a list of arrays. To batch it, join them in a PerSample."
        advice.append(Advice(text))
    return advice + list(filter(None, map(_name_axes, fields, fields.values())))[:_MOST_NAMES]
