"""Labels that are pictures of masks. Each is decoded once, alone, and stored as run lengths."""
