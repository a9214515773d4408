"""Prepare a run, loop over its steps, and save it."""
