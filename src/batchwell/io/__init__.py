"""Fetches bytes from stores, and keeps what is costly to work out again."""
