"""Find a data set's label files, and which split each one is."""
