"""Generated data sets, configs and model settings. The same seed gives the same data."""
