"""The stand-in that a head returns to its model in place of the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rooftile.integrations.compat import _modules, _torch
from rooftile.integrations.transformers.report import Activity

USES_LOGITS = "the model uses its logits beyond its loss"


class HeadCall:
    """A deferred call of the head."""

    def __init__(self, head: Any, hidden: Tensor, activity: Activity, sharded: bool = False) -> None:
        self.head, self.hidden, self.activity, self.sharded = head, hidden, activity, sharded
        #: Whether the fused loss has been computed from this call.
        self.fused = False

    def run(self) -> Any:
        self.activity.fell_back(USES_LOGITS)
        if self.sharded:
            return _modules.call_with_hooks(self.head, self.hidden)
        return type(self.head).forward(self.head, self.hidden)


class Logits:
    """Lazy logits: `scale * head(hidden)`, or with a cap, `cap * tanh(scale * head(hidden))`.

    This object records what models do between their head and their loss: scaling, tanh, `float` and `contiguous`. Any
    other use computes the real tensor and continues with that.
    """

    def __init__(self, call: HeadCall, scale: float = 1.0, cap: float | None = None, upcast: bool = False) -> None:
        self.call, self.scale, self.cap, self.upcast = call, scale, cap, upcast
        self.value: Tensor | None = None

    def compute(self) -> Tensor:
        if self.value is None:
            z = self.call.run()
            z = z.float() if self.upcast else z
            z = z if self.scale == 1 else z * self.scale
            self.value = z if self.cap is None else z.tanh() * self.cap
        return self.value

    def returned(self) -> Tensor | None:
        """Return the logits for the model's caller, or None if the loss was fused and nothing has computed them."""
        return self.value if self.call.fused else self.compute()

    def __mul__(self, factor: Any) -> Any:
        if self.value is not None or not isinstance(factor, (int, float)) or factor <= 0:
            return self.compute() * factor
        if self.cap is None:
            return Logits(self.call, self.scale * factor, None, self.upcast)
        return Logits(self.call, self.scale, self.cap * factor, self.upcast)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor) if isinstance(divisor, (int, float)) and divisor else self.compute() / divisor

    def tanh(self) -> Any:
        if self.value is not None or self.cap is not None:
            return self.compute().tanh()
        return Logits(self.call, self.scale, 1.0, self.upcast)

    def contiguous(self) -> Any:
        return self if self.value is None else self.value.contiguous()

    def float(self) -> Any:
        return Logits(self.call, self.scale, self.cap, upcast=True) if self.value is None else self.value.float()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        args, kwargs = computed((args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.compute(), name)


def computed(tree: Any) -> Any:
    return tree.compute() if isinstance(tree, Logits) else _torch.tree_map_only(Logits, Logits.compute, tree)


def _computing(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.compute(), name)(*args)


# Python looks operators up on the class, so `__getattr__` never sees them.
for _name in ("add", "radd", "sub", "rsub", "rtruediv", "pow", "neg", "matmul"):
    setattr(Logits, f"__{_name}__", _computing(f"__{_name}__"))
for _name in ("getitem", "setitem", "len", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Logits, f"__{_name}__", _computing(f"__{_name}__"))
