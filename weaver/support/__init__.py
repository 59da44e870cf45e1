"""Plumbing for every layer: threads, locks, text files and logged faults."""
