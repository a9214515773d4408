"""Run a command, watch it from outside, and report on targets."""
