"""Runs the plans that `order` makes: the Loader with its workers, its cache, its saved state and the hand-over."""
