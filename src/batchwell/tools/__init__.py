"""Whole-dataset jobs: inspecting, checking, timing, previewing, measuring, caching and writing."""
