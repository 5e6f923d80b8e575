"""Times our ops beside their peers. Run `python -m benchmarks --help`."""
