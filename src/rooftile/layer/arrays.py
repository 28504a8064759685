"""NumPy, imported at its first use. Only a patched model needs it, and transformers installs it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Flags", "Integers", "np"]

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Flags = NDArray[np.bool_]
    Integers = NDArray[np.int64]
else:

    class _NumPy:
        def __getattr__(self, name: str) -> Any:
            return vars(self).setdefault(name, getattr(import_module("numpy"), name))

    np, Flags, Integers = _NumPy(), Any, Any
