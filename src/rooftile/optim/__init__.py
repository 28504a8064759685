"""Optimisers."""

from rooftile.optim.adamw import AdamW

__all__ = ["AdamW"]
