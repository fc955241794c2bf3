"""The batches of an epoch, as pure functions of the seed and the epoch.

A stream says which row stands at each position, a batcher cuts it, and a plan is what one rank takes of the result.
It may import `dataset` and the packages below that.
"""
