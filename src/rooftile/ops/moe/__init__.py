"""Mixture-of-experts layers, and the grouped linear layer that they are made of."""
