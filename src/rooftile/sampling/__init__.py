"""Sampling: a KV cache that a prompt's samples share, the drawing of tokens, and the decoding loop."""
