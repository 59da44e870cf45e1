"""Benchmarks. Run one with `python -m eval.NAME`; docs/results/ has the results."""
