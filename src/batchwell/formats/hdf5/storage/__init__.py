"""HDF5 bytes to arrays: handles, chunks, filters and the heap."""
