"""Devices, ranks, and holding the memory budget while a model runs."""
