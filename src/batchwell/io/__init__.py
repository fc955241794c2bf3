"""Stores, which read byte ranges of local files, archives and URLs, and the cache of indexes.

It knows nothing of what the bytes mean, and may import only `_native` and `errors`.
"""
