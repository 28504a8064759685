"""The engine of every `linear_*` op: a linear layer whose logits exist for one chunk of tokens at a time."""
