"""Reads tables of every format by one path.

Text, workbooks and DataFrames are read as `Part`s, typed together, and described as Arrow tables, as Parquet is.
`meaning` then makes labels, splits and images of the columns. The four formats (`table_file`, `list_file`, `parquet`
and `arrow`) import pyarrow only once they have recognised a source.
"""
