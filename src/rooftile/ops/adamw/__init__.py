"""AdamW over many tensors at once. `rooftile.optim` owns the state that these functions change in place."""
