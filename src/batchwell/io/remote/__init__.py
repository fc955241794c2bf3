"""Reads objects in buckets and on web servers.

`store` is the way in. It asks `catalog` which objects exist, merges ranges into `spans`, and runs each as a task of
`pool`. A task reads `disk_cache`, or has `service` send a request through the `client` of the URL's scheme: `buckets`,
`web` or `file_systems`.
"""
