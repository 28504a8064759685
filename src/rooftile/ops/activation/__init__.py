"""Activations with no gate."""
