"""Fused GPU kernels for training language models in PyTorch."""

from rooftile import nn
from rooftile.ops.cross_entropy.linear import linear_cross_entropy
from rooftile.ops.cross_entropy.objective import CrossEntropyResult
from rooftile.ops.cross_entropy.op import cross_entropy
from rooftile.runtime.backends import backend_for, set_backend, use_backend

__version__ = "0.1.0"

__all__ = [
    "CrossEntropyResult",
    "backend_for",
    "cross_entropy",
    "linear_cross_entropy",
    "nn",
    "set_backend",
    "use_backend",
]
