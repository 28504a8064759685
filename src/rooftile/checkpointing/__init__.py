"""Trading time for memory: what a layer keeps for backward, and where."""
