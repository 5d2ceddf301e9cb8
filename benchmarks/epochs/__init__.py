"""Whole models, trained for epochs. `python -m benchmarks.epochs` runs them."""
