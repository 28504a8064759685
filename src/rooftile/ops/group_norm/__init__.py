"""`group_norm`."""
