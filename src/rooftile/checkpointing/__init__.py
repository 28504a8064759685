"""Activation checkpointing and offloading: what a layer keeps for backward, and where it keeps that."""
