"""Several ops under one backward."""
