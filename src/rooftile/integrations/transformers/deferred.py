"""Stand-ins for tensors that a fused op may never need to have."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rooftile.integrations import _compat


class Deferred:
    """A subclass takes over the uses that it can put off. Any other use computes the tensor and goes on with it."""

    def compute(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = computed((args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.compute(), name)


def computed(tree: Any) -> Any:
    if isinstance(tree, Deferred):
        return tree.compute()
    return _compat.tree_map_only(Deferred, lambda x: x.compute(), tree)


def _computing(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.compute(), name)(*args)


# Python looks operators up on the class, so `__getattr__` never sees them.
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow", "neg", "matmul"):
    setattr(Deferred, f"__{_name}__", _computing(f"__{_name}__"))
for _name in ("getitem", "setitem", "len", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Deferred, f"__{_name}__", _computing(f"__{_name}__"))
