"""Turns stored bytes into arrays, for any format: compression, the chunk grid, images, sound and video.

This package may import `io`, `_native` and `errors`, and knows nothing of datasets or formats.
"""
