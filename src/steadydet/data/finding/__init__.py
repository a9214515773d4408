"""Choose how to read a data set, and account for the files that this leaves out."""
