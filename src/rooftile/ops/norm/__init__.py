"""RMS norm, with or without a residual, and its relatives DyT and PolyNorm."""
