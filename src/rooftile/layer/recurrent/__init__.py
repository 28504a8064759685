"""Recurrent token mixers, which hybrid models use in place of attention. They carry a state from token to token."""
