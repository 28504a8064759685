"""Total variation distance."""
