"""Datasets: their fields and columns, the views over those, and their splits and folds.

It knows no format and no loader. It may import `codecs`, `io` and `_native`; a few methods of `Dataset` call `tools`.
"""
