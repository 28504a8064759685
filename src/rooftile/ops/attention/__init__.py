"""Attention with grouped heads, windows, documents, softcap and sinks."""
