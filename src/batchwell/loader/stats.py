"""Where a loader's time and bytes go."""

from __future__ import annotations

from dataclasses import dataclass

from batchwell.storage.context import ReadContext


@dataclass
class Costs:
    """Of one batch, or summed over many. Seconds of work add up over the workers."""

    batches: int = 0
    samples: int = 0
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    transform_seconds: float = 0.0
    wait_seconds: float = 0.0
    bytes_read: int = 0
    bytes_decoded: int = 0
    bytes_delivered: int = 0

    def count(self, context: ReadContext, samples: int, bytes_delivered: int) -> None:
        """Count a finished batch."""
        self.batches += 1
        self.samples += samples
        self.bytes_delivered += bytes_delivered
        self.count_reads(context)

    def count_reads(self, context: ReadContext) -> None:
        self.decode_seconds += context.decode_seconds
        self.bytes_read += int(context.bytes_read)
        self.bytes_decoded += int(context.bytes_decoded)

    def add(self, other: Costs) -> None:
        totals = vars(self)
        for name, value in vars(other).items():
            totals[name] += value
