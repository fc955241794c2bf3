"""Reads the columns of Parquet and Arrow as they are typed. `formats.tables` has the ways in, and what they mean.

`schema` flattens an Arrow schema into leaves. A `Shard` gives a leaf's rows group by group, `values` turns them into
samples, and `fields` chooses the quickest column for each leaf. `hub` finds the files of a Hugging Face folder. Of the
formats, this package imports only `api`, `columns` and `layout`.
"""
