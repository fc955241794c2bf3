"""Samplers for `Loader(sampler=...)`."""

from batchwell.order.samplers import Balanced, Weighted

__all__ = ["Balanced", "Weighted"]
