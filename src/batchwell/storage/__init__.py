"""Bytes to arrays: positional reads, chunks, filters, image codecs and caches."""
