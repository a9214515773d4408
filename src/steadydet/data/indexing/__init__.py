"""Build the store from label files, once, and cache it."""
