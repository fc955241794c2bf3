"""Reads Parquet and Arrow. `parquet` and `arrow` are the ways in, and import pyarrow only once they describe."""
