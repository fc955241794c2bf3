"""The rules by which `open` finds samples, fields and splits, whatever the format. The manual states them.

For files that are trees of arrays (HDF5, Zarr, netCDF, npz), a format gives a `trees.Tree` and a
`tree_reader.TreeReader`, and `tree_layout` chooses among `array_layout`, `record_layout` and `anndata`. For sets of
files, `shards` and `siblings` find the splits. Whatever stays ambiguous is a `refusal.Refusal`. The package imports
`formats.api` and the core, but no format and nothing of `formats.columns`.
"""
