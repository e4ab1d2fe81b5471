"""Benchmarks against other libraries and hand-written code. Run `python -m bench [NAME ...]`."""
