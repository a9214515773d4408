"""The benchmarks themselves. `benchmarks/__main__.py` lists them."""
