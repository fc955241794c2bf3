"""Columns that several formats store alike: arrays, spans of bytes, media files and labels.

It imports `layout` and `api`, and no format.
"""
