"""Value types, errors and file helpers that every layer shares."""
