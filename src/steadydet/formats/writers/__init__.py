"""One writer for each format that `convert` can make."""
