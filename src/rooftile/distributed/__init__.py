"""Distributed support for the ops: running on the local shards of DTensors, and vocabulary parallelism."""
