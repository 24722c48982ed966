"""Speed, quality and cost measurements. Run `python -m benchmarks --help`."""
