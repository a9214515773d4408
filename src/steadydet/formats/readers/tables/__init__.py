"""The CSV files of labelling tools and services, each with a row for a box."""
