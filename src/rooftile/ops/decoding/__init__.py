"""Attention for one new token in each row, over cached keys and values."""
