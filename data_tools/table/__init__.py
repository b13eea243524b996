"""A table of your own: CSV, TSV or Parquet."""
