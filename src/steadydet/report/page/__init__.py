"""A run's report.html: its verdict, charts and tables."""
