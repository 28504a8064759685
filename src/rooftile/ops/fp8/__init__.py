"""FP8 current scaling: the largest magnitude, the cast, and a linear layer."""
