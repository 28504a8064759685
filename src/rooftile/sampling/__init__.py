"""Sampling: a cache that samples share, the draw of a token, and the loop over tokens."""
