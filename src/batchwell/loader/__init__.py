"""Runs a plan: workers, memory, state, figures, and the hand-over to torch and JAX."""
