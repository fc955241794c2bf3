"""Reads objects in buckets and on web servers. `store` is the way in, and `client` is all that a service must offer."""
