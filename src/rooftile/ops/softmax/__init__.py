"""Softmax and log-softmax over any dimension."""
