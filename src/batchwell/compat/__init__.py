"""Provides drop-in classes with the signatures of the loaders that Batchwell replaces."""
