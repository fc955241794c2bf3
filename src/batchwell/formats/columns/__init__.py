"""Columns that several formats store alike: arrays, spans of bytes, image files and labels."""
