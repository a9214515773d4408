"""Facts about each model family. Imports no torch."""
