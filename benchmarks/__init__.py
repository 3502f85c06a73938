"""Speed, each beside its peer in the same run. `python -m benchmarks --help` lists them."""
