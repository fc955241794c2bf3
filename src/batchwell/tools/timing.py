"""Measures how fast a loader is, and says what holds it back."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from batchwell._native.threads import core_share
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.field import PICTURE_KINDS, fixed_shape
from batchwell.io.progress import progress
from batchwell.loader.loader import Loader, engine_of
from batchwell.tools.traffic import TrafficFigures

_STAGES = ("read", "decode", "transform")
# With the workers busy for less of the time than this, handing batches over is what takes it.
_BUSY_SHARE = 0.4


@dataclass(frozen=True)
class Timing:
    """A loader's speed over the batches after the first, with the first batch's time and the peak memory."""

    samples_per_second: float
    first_batch_seconds: float
    peak_memory_bytes: int | None
    samples: int
    seconds: float
    batch_size: int
    num_workers: int
    shuffle: str
    # Summed over the workers.
    stage_seconds: dict[str, float]
    bottleneck: str
    advice: list[str]
    # Of all the batches, or None for local data. Bytes that were fetched ahead count too.
    traffic: TrafficFigures | None


def usual_batch_size(dataset: Dataset) -> int:
    """Return a batch size that suits the data. Photographs at their full size are large."""
    if any(field.kind == "video" for field in dataset.fields.values()):
        return 4
    pictures = (field for field in dataset.fields.values() if field.kind in PICTURE_KINDS)
    return 32 if None in map(fixed_shape, pictures) else 256


def _peak_memory() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    try:
        # Linux's own figure starts anew with each program, where ru_maxrss starts from that of the parent.
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM:"))
    except (OSError, StopIteration):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _remedies(bottleneck: str, loader: Loader) -> list[str]:
    config = engine_of(loader).config
    columns = config.builder.reader.columns.values()
    storages = [column.storage() for column in columns]
    is_decoding = bottleneck == "decode"
    if bottleneck == "overhead":
        return ["Batches are made faster than they can be handed over. Larger batches would raise the rate."]
    if bottleneck == "transform":
        return ["Crop or resize first, and run the transforms that are not random once, with dataset.cache()."]
    if bottleneck == "read" and any(column.is_remote() for column in columns):
        return ["The rows come from URLs. With cache_dir=, later epochs read them from a local disk."]
    if any(storage.fallback for storage in storages):
        return ["Some fields are read by one thread at a time. `batchwell pack` makes them direct."]
    if is_decoding and any("video" in (storage.layout, *storage.filters) for storage in storages):
        return ["Decode fewer frames: put the clip first, take several from a video with Views, or raise memory=."]
    if is_decoding and any(column.field.kind == "audio" for column in columns):
        return ["Decode and resample the sounds once, with dataset.cache(directory)."]
    if loader.stats()["shuffle"] == "blocks" or (is_decoding and any(budget.streamed for budget in config.budgets)):
        return ["Chunks of many rows are decoded again in each epoch. Raise memory=, or run `batchwell pack`."]
    if is_decoding and any(column.encoded for column in columns):
        return [
            "Decode and shrink the images once, with dataset.cache(directory, transforms=...).",
            "If they are JPEGs that are then resized, jpeg='fast' decodes less of each.",
        ]
    if is_decoding:
        return ["Decompress once, with dataset.cache(), or with `batchwell pack` and no compression."]
    if any(storage.layout == "image files" for storage in storages):
        return ["Each image is a file to open. `batchwell pack` puts them in one, still encoded."]
    return ["Rows are read directly. Only fewer fields (output=) or a faster disk would make that quicker."]


def _advice(bottleneck: str, loader: Loader) -> list[str]:
    advice = _remedies(bottleneck, loader)
    workers = loader.stats()["workers"]
    if bottleneck != "overhead" and workers < core_share():
        advice.append(f"There are {core_share()} cores to use: raise num_workers from {workers}.")
    return advice


def _endless(loader: Loader) -> Iterator[object]:
    while True:
        if not len(loader):
            raise ValueError("The loader gives no batches, so there is nothing to time.")
        yield from loader


def time_loader(loader: Loader, seconds: float) -> Timing:
    """Take batches as fast as they come, over as many epochs as fit in `seconds`. Then close the loader."""
    with loader, progress("Timing", 100) as advance:
        batches, started = _endless(loader), time.perf_counter()
        next(batches)
        first_batch_seconds = time.perf_counter() - started
        before, started = loader.stats(), time.perf_counter()
        elapsed, shown = 0.0, 0
        while elapsed < seconds:
            next(batches)
            elapsed = time.perf_counter() - started
            if (percent := min(100, int(100 * elapsed / seconds))) > shown:
                advance(percent - shown)
                shown = percent
        after = loader.stats()
        stages = {stage: max(0.0, after[f"{stage}_seconds"] - before[f"{stage}_seconds"]) for stage in _STAGES}
        busy = sum(stages.values()) >= _BUSY_SHARE * elapsed
        bottleneck = max(stages, key=stages.__getitem__) if busy else "overhead"
        samples = after["samples"] - before["samples"]
        engine, traffic = engine_of(loader), None
        if any(column.is_remote() for column in engine.config.builder.reader.columns.values()):
            fetched = after["requests"], after["bytes_fetched"]
            traffic = TrafficFigures.of(*fetched, after["samples"], engine.ordering.length)
        return Timing(
            samples_per_second=samples / elapsed,
            first_batch_seconds=first_batch_seconds,
            peak_memory_bytes=_peak_memory(),
            samples=samples,
            seconds=elapsed,
            batch_size=loader.batch_size or round(after["samples"] / after["batches"]),
            num_workers=after["workers"],
            shuffle=after["shuffle"],
            stage_seconds=stages,
            bottleneck=bottleneck,
            advice=_advice(bottleneck, loader),
            traffic=traffic,
        )
