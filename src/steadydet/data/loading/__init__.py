"""Plan batches, and load their samples in worker processes."""
