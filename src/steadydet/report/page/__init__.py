"""A run's report.html: its verdict, charts and tables."""

from steadydet.core.sizes import MIB

DRAWING_BYTES = 75 * MIB  # What drawing a page takes in RAM.
