"""The log-probabilities of chosen tokens, and the entropy."""
