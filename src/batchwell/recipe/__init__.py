"""Recipes, which give data, splits, folds, loaders and transforms in one YAML file.

`document` parses the file into `nodes`. `settings` checks those, with `open_arguments`, `views` and `objects` for the
keys that mirror other parts of the API, and `recipe` makes datasets and loaders from the result. The package may import
anything up to `samplers`, but neither `tools` nor the adapters for frameworks.
"""

from batchwell.recipe.recipe import Recipe

__all__ = ["Recipe"]
