"""The engine for a cluster. All its work is Spark SQL, so executors need no Python."""
