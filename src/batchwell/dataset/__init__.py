"""Dataset, Field, the Column protocol, split expressions and folds."""
