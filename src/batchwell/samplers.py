"""Samplers for `Loader(sampler=...)`, and `Buckets` for `Loader(batch_sampler=...)`."""

from batchwell.order.buckets import Buckets
from batchwell.order.foreground import Foreground
from batchwell.order.samplers import Balanced, Weighted

__all__ = ["Balanced", "Buckets", "Foreground", "Weighted"]
