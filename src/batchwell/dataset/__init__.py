"""Defines datasets, their fields and columns, their splits and folds, and how transforms apply to them."""
