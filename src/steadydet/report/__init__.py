"""A run's events, and everything that shows them to people. Imports no torch."""
