"""Reads label tables and list files, which name images and give their labels."""
