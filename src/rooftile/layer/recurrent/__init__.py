"""Mixers that carry a state from token to token in place of attention, as hybrid models have."""
