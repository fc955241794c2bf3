"""Defines `preview`, which draws a few samples as a model will get them."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell.dataset.collate import infer_field
from batchwell.dataset.dataset import Dataset, table_of
from batchwell.dataset.field import Field, channel_axis
from batchwell.dataset.mix import Mix
from batchwell.errors import whole_number
from batchwell.loader.batches import Costs, output_names
from batchwell.loader.loader import Loader, engine_of
from batchwell.order.steps import RankSlice
from batchwell.tools.depiction import MOST_FRAMES
from batchwell.tools.roles import holds_tokens
from batchwell.tools.transcripts import MOST_TOKENS, with_tokens_as_text, with_whole_chats
from batchwell.transforms.clips import SampleFrames
from batchwell.transforms.concatenation import Concatenate
from batchwell.transforms.pipeline import Pipeline
from batchwell.transforms.tokenizing import Tokenize, copy_of_backend
from batchwell.transforms.transform import Batch, BatchContext
from batchwell.transforms.values import Normalize

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_SAMPLES = 1024
_NO_ROWS = "There are no rows to show."

# The rows that are shown, the samples of each field, and the fields' descriptions.
_Samples = tuple[Rows, dict[Hashable, Values], dict[Hashable, Field]]


def _without_normalisation(name: Hashable, values: Values, field: Field, pipeline: Pipeline) -> Values:
    """Undo each Normalize that can still be matched with the channels."""
    if field.dtype.kind != "f" or field.kind == "mask":
        return values
    for normalize in reversed(pipeline.transforms_of(name)):
        if not isinstance(normalize, Normalize):
            continue
        shape = [1] * len(field.shape)
        if (channels := max(len(normalize.mean), len(normalize.std))) > 1:
            try:
                axis = 0 if len(shape) == 1 else channel_axis(field, str(name))
            except ValueError:
                break
            if axis is None or field.shape[axis] != channels:
                break
            shape[axis] = -1
        mean, std = np.reshape(normalize.mean, shape), np.reshape(normalize.std, shape)
        values = [sample * std + mean for sample in values]
    return values


def _undo_concatenation(batch: Batch, fields: dict[Hashable, Field], pipeline: Pipeline) -> None:
    """Make each field that Concatenate has joined a list of one sample again. The batch must be of one row."""
    for step in pipeline.all_transforms():
        if not isinstance(step, Concatenate):
            continue
        for added in step.output_names([]):
            batch.pop(added, None)
        for name in batch.keys() & step.stage_fields():
            axes, batch[name] = fields[name].axes, [batch[name]]
            fields[name] = dataclasses.replace(infer_field(batch[name], None), axes=axes and f"t{axes}")


def _next_samples(loader: Loader, count: int) -> _Samples:
    """Return the first samples of the loader's next epoch."""
    engine = engine_of(loader)
    builder, pipeline = engine.config.builder, engine.config.builder.pipeline
    plan = engine.plan(engine.next_cursor().epoch, RankSlice(engine.batch_size))
    rows = plan.rows_at(np.arange(min(count, plan.steps.length)))
    if not len(rows):
        raise ValueError(_NO_ROWS)
    # The loader's own batches are made, since a transform may depend on the whole batch. But samples that are joined
    # cannot be told apart, so then each is a batch by itself.
    joins_samples = any(step.joins_samples for step in pipeline.all_transforms())
    batch_size = 1 if joins_samples else loader.batch_size or len(rows)
    samples: dict[Hashable, list[Any]] = {}
    fields: dict[Hashable, Field] = {}
    for start in range(0, len(rows), batch_size):
        batch_rows = rows[start : start + batch_size]
        context = BatchContext(plan.key, np.arange(start, start + len(batch_rows)), batch_rows)
        batch, described, _ = builder.transformed(context, {}, Costs())
        _undo_concatenation(batch, described, pipeline)
        for name in batch if builder.output is None else dict.fromkeys(output_names(builder.output)):
            values = batch.get(name)
            if isinstance(values, np.ndarray | list) and len(values) == len(batch_rows):
                fields[name] = described[name]
                samples.setdefault(name, []).extend(_without_normalisation(name, values, fields[name], pipeline))
    for name, field in (pipeline.input_fields or {}).items():
        # A label that was cast or reshaped still has its name.
        if name in fields and field.classes and not fields[name].classes:
            fields[name] = dataclasses.replace(fields[name], classes=field.classes)
    return rows, {name: values for name, values in samples.items() if len(values) == len(rows)}, fields


def _spread_samples(data: Dataset, count: int) -> _Samples:
    """Return samples from all over a dataset, the same each time."""
    if not len(data):
        raise ValueError(_NO_ROWS)
    rows = np.sort(np.random.default_rng(0).choice(len(data), min(count, len(data)), replace=False))
    # Only the frames that are shown are decoded.
    clips = {name: SampleFrames(MOST_FRAMES) for name, field in data.fields.items() if field.kind == "video"}
    batch = Pipeline(clips, data.fields).read(table_of(data).columns, rows)[0] if clips else data[rows]
    samples: dict[Hashable, Values] = {name: batch[name] for name in data.fields}
    for name, field in data.fields.items():
        if holds_tokens(name, field) and not field.shape and len(data.fields) == 1:
            # One token says nothing, so those that follow it are shown too.
            samples[name] = [data[row : row + MOST_TOKENS][name] for row in rows.tolist()]
    return rows, samples, dict(data.fields.items())


def preview(
    data: Dataset | Mix | Loader, *, count: int = 16, tokenizer: str | os.PathLike[str] | Any | None = None
) -> Image:
    """Draw `count` samples with their labels, as a PIL image, which a notebook shows.

    Of a Dataset it shows rows from all over, the same each time. Of a Loader it shows the start of the next epoch,
    after the transforms and with Normalize undone; the loader keeps its place. Masks, boxes with their labels, and
    keypoints are laid over their images, and signals are drawn as plots or heat maps. A window or a video shows as a
    strip of frames, a sound as a spectrogram, and a volume or a patch by three slices through what its mask labels.
    Graphs are drawn one by one, and text, chats and tokens are written out.

    Args:
        data: A dataset, a mix or a loader.
        count: How many samples to draw.
        tokenizer: Decodes token ids, and is given as to `Tokenize`. By default it is that of the loader's `Tokenize`.
    """
    from batchwell.tools.drawing import draw_grid

    if whole_number("count", count, 1) > _MOST_SAMPLES:
        raise ValueError(f"count must be at most {_MOST_SAMPLES:,}, not {count:,}.")
    if isinstance(data, Mix):
        data = Loader(data, count, seed=0, shard=False)
    tokenized = []
    if isinstance(data, Loader):
        rows, samples, fields = _next_samples(data, count)
        pipeline = engine_of(data).config.builder.pipeline
        tokenized = [name for name in samples if any(isinstance(t, Tokenize) for t in pipeline.transforms_of(name))]
        if tokenizer is None:
            tokenizer = next((step for step in pipeline.all_transforms() if isinstance(step, Tokenize)), None)
    elif isinstance(data, Dataset):
        rows, samples, fields = _spread_samples(data, count)
    else:
        raise TypeError(f"preview takes a Dataset or a Loader, not {type(data).__name__}. Open a path with bw.open.")
    backend = None if tokenizer is None else copy_of_backend(tokenizer)
    samples = with_whole_chats(with_tokens_as_text(samples, fields, tokenized, backend))
    return draw_grid(rows.tolist(), samples, fields)
