"""From logs as people save them to one typed table, with DuckDB and Arrow.

typed_table.py runs these steps, in two passes over batches of rows:

    find      files, sources      which files there are, and what each one is
    split     reading             rows of raw columns; text has CSV and JSON Lines, tables pandas
    stage     columns, staging    a column for each role and each feature
    survey    survey              what the cells of each column look like
    plan      inference, plan     each column's type and spelling, decided from all its rows
    convert   convert             the typed table; cells.py and cells.sql read one cell

arrays.py has the Arrow kernels that they share.
"""
