"""Jobs on a whole dataset: inspecting, checking, timing, previewing, measuring, mapping, caching and writing.

These modules may import formats, the loader and everything below them, but not recipes or the command line.
"""
