"""Turns stored bytes into arrays, for any format: compression, the chunk grid, and images."""
