"""Finds where time and memory go. Run it as `python -m profiler`."""
