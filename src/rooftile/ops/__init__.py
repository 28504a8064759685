"""One folder per family of ops."""
