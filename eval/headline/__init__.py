"""The headline benchmark: a real vLLM under load, directly and through each proxy."""
