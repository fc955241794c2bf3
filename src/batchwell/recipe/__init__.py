"""Reads recipes, which give data, splits, folds, loaders and transforms in one YAML file."""

from batchwell.recipe.recipe import Recipe

__all__ = ["Recipe"]
