"""Streaming detection metrics."""
