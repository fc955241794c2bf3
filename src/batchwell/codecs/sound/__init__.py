"""Reads spans of sound files. PCM WAV is an array in a file; all else is decoded by soundfile or PyAV."""
