"""Holds the work of the commands: inspecting, checking, timing, previewing and writing datasets."""
