"""The column store, transforms, sample order and the loader."""
