"""Cuts chunks down to the passages that may answer a query. `cutter` loads numpy."""

from weaver.excerpts.marks import render

__all__ = ["render"]
