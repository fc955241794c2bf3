"""Runs a plan: its workers, its memory, its state, and the hand-over to torch and JAX."""
