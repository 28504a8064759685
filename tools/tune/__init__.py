"""Finds the fastest tiles for a device. Run it as `python -m tune`."""
