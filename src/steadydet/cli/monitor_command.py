"""The command that watches another program."""
