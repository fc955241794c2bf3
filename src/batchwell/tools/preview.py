"""Defines `preview`, which draws a few samples as a model will get them."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell.dataset.dataset import Dataset, table_of
from batchwell.dataset.field import Field, channel_axis
from batchwell.dataset.mix import Mix
from batchwell.errors import whole_number
from batchwell.loader.batches import Costs, output_names
from batchwell.loader.loader import Loader, engine_of
from batchwell.order.steps import RankSlice
from batchwell.tools.depiction import MOST_FRAMES
from batchwell.transforms.clips import SampleFrames
from batchwell.transforms.pipeline import Pipeline
from batchwell.transforms.transform import BatchContext
from batchwell.transforms.values import Normalize

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_SAMPLES = 1024
_NO_ROWS = "There are no rows to show."


def _without_normalisation(name: Hashable, values: Values, field: Field, pipeline: Pipeline) -> Values:
    """Undo each Normalize that can still be matched with the channels."""
    done = [transform for transform in pipeline.transforms_of(name) if isinstance(transform, Normalize)]
    for normalize in reversed(done) if field.dtype.kind == "f" and field.kind != "mask" else ():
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


def _samples(loader: Loader, key: int, rows: Rows) -> tuple[dict[Hashable, Values], dict[Hashable, Field]]:
    """Return the values and descriptions of the fields that the loader would give for `rows`."""
    builder = engine_of(loader).config.builder
    samples: dict[Hashable, list[Any]] = {}
    fields: dict[Hashable, Field] = {}
    # The loader's own batches are kept, since a transform may depend on the whole batch.
    size = loader.batch_size or len(rows)
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        context = BatchContext(key, np.arange(start, start + len(part)), part)
        batch, described, _ = builder.transformed(context, {}, Costs())
        shown = batch if builder.output is None else output_names(builder.output)
        for name in shown:
            if name in batch and isinstance(batch[name], np.ndarray | list) and len(batch[name]) == len(part):
                field = fields[name] = described[name]
                samples.setdefault(name, []).extend(_without_normalisation(name, batch[name], field, builder.pipeline))
    for name, field in (builder.pipeline.input_fields or {}).items():
        # A label that was cast or reshaped still has its name.
        if name in fields and field.classes and not fields[name].classes:
            fields[name] = dataclasses.replace(fields[name], classes=field.classes)
    return dict(samples), fields


def preview(data: Dataset | Mix | Loader, *, count: int = 16) -> Image:
    """Draw `count` samples with their labels, as a PIL image, which a notebook shows.

    Of a Dataset it shows rows from all over, the same each time. Of a Loader it shows the start of the next epoch,
    after the transforms and with Normalize undone; the loader keeps its place. Masks, boxes with their labels, and
    keypoints are laid over their images, and signals are drawn as plots or heat maps. A window or a video shows as a
    strip of frames, a sound as a spectrogram, and a volume or a patch by three slices through what its mask labels.
    """
    from batchwell.tools.drawing import draw_grid

    if whole_number("count", count, 1) > _MOST_SAMPLES:
        raise ValueError(f"count must be at most {_MOST_SAMPLES:,}, not {count:,}.")
    data = Loader(data, count, seed=0, shard=False) if isinstance(data, Mix) else data
    if isinstance(data, Loader):
        engine = engine_of(data)
        plan = engine.plan(engine.next_cursor().epoch, RankSlice(engine.batch_size))
        key, rows = plan.key, plan.rows_at(np.arange(min(count, plan.steps.length)))
        if not len(rows):
            raise ValueError(_NO_ROWS)
        return draw_grid(rows.tolist(), *_samples(data, key, rows))
    if not isinstance(data, Dataset):
        raise TypeError(f"preview takes a Dataset or a Loader, not {type(data).__name__}. Open a path with bw.open.")
    if not len(data):
        raise ValueError(_NO_ROWS)
    rows = np.sort(np.random.default_rng(0).choice(len(data), min(count, len(data)), replace=False))
    # Only the frames that are shown are decoded.
    clips = {name: SampleFrames(MOST_FRAMES) for name, field in data.fields.items() if field.kind == "video"}
    samples = Pipeline(clips, data.fields).read(table_of(data).columns, rows)[0] if clips else data[rows]
    return draw_grid(rows.tolist(), {name: samples[name] for name in data.fields}, dict(data.fields.items()))
