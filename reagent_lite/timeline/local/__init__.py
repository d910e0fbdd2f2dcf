"""The engine for one machine: Arrow moves the data, and DuckDB runs the SQL."""
