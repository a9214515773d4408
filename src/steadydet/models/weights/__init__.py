"""Find, read and write weight files."""
