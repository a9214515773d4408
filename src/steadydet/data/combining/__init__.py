"""Joining data sets, and choosing, renaming and numbering their classes."""
