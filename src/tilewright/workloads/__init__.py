"""Benchmarks of several ops together, as a model uses them."""
