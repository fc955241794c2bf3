"""Reads the columns of Parquet and Arrow as they are typed. `formats.tables` has the ways in, and what they mean."""
