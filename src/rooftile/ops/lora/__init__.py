"""Linear layers that share an input, each perhaps with a low-rank adapter."""
