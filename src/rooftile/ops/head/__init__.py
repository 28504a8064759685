"""The engine of every `linear_*` op: a linear layer whose logits exist for only a few tokens at a time."""
