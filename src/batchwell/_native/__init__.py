"""The lowest layer: Numba's set-up, C functions, buffers, hashes, random numbers and the process's share of resources.

It imports nothing else of Batchwell's but `errors`. Importing `jit`, `compiler` or a `*_kernels` module loads Numba,
so other packages do that only on first use.
"""
