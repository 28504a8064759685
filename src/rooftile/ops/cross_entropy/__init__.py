"""Cross entropy, from logits or straight from hidden states."""
