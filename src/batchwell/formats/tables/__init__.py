"""Reads tables of every format by one path, and plain text.

CSV, workbooks and DataFrames are read as `Part`s, typed together in `reading`, and described as Arrow tables, as
Parquet is in `stored`. JSON stays in its files, which `records` indexes and the `json_*` modules parse. For all of
them, `roles` says what each column is for, and `meaning` makes labels, splits and media of the columns.

The formats (`table_file`, `list_file`, `plain_text`, `parquet` and `arrow`) import pyarrow only once they have
recognised a source. Of the other formats, this package imports only `api`, `columns`, `layout` and `columnar`.
"""
