"""Device functions that kernels share, one module per kernel language."""
