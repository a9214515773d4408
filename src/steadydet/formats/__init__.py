"""Data set and result files, one module a format."""
