"""Decode, warp and recolour images."""
