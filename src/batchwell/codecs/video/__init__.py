"""Turns video files into exactly numbered frames. FFmpeg decodes, through PyAV; this package chooses what it gets."""
