"""Reading users' files: lines of text, and tables in delimited text or Parquet.

    bad_rows = BadRows(skip=False)
    table = open_table(path)                # finds compression, encoding, separator, titles and header
    for cells in table.batches(bad_rows):
        ratings = cells.column(2)           # an Arrow array of strings; "" where a cell is empty
        bad_rows.add(path, cells.lines[7], "the rating is not a number")

Import from the modules: `table` (open_table), `stream` (read_lines), `bad_rows` (BadRows).
"""
