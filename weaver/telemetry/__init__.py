"""What weaver tells of its work: the trace file and metrics."""
