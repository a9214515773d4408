"""Runs on a GPU, on the Windows builds, and from a fresh install."""
