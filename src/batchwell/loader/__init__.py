"""The Loader, which runs the plans that `order` makes: its workers, cache, saved state and hand-over to frameworks.

It knows no format. It may import `order`, `transforms`, `dataset` and the packages below those.
"""
