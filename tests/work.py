"""Counts work, so that a test of cost needs no clock."""

import gc
import sys


def lines(call):
    """Return how many lines of Python the call runs in this thread."""
    count, before = 0, sys.gettrace()

    def trace(_frame, event, _argument):
        nonlocal count
        count += event == "line"
        return trace

    gc.disable()  # or the finalizers of earlier tests' objects are counted
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
        gc.enable()
    return count
