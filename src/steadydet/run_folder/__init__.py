"""What a run keeps on disk. Imports no torch."""
