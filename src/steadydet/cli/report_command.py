"""The command that draws a run."""
