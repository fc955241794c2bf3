"""Defines datasets, their fields and columns, and their splits and folds."""
