"""One training step, and the measuring of its memory."""
