"""The fused head. While a model computes a loss, its head returns a stand-in for the logits. That records the scale and
the cap which the model's own code applies, and the model's `loss_function` then runs `linear_cross_entropy`.
"""

import inspect
import warnings
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.transformers import sharding
from rooftile.integrations.transformers.deferred import Deferred, computed
from rooftile.integrations.transformers.forwards import Unsuited, install, is_plain_linear, runs_only
from rooftile.ops.cross_entropy.linear import linear_cross_entropy
from rooftile.ops.cross_entropy.op import cross_entropy
from rooftile.runtime.checks import is_dtensor


def has_head(module: Any) -> bool:
    return hasattr(type(module), "loss_function") and module.get_output_embeddings() is not None


def patch_head(model: Any, skip_eval_logits: bool) -> str:
    from transformers.loss.loss_utils import ForCausalLMLoss

    names = list(inspect.signature(type(model).forward).parameters)[1:]
    if "labels" not in names or "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
        raise Unsuited("it does not compute its loss through `loss_function`")
    if model.loss_function is not ForCausalLMLoss:
        raise Unsuited("its loss is not the causal language model's")
    model.loss_function = causal_lm_loss
    install(model, model_forward, vars(model).get("forward"), names.index("labels"), skip_eval_logits)
    head = model.get_output_embeddings()
    if _claim(head) is None and not sharding.is_sharded_linear(head):
        return "cross_entropy, on logits that it keeps: its head is not a plain Linear"
    return "linear_cross_entropy"


def model_forward(
    model: Any, previous: Any, labels_at: int, skip_eval_logits: bool, *args: Any, skip_logits: bool | None = None,
    **kwargs: Any,
) -> Any:  # fmt: skip
    labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
    if skip_logits is None:
        skip_logits = model.training or skip_eval_logits
    # Looked up on each call, since adapters and resizing replace it.
    head: Any = model.get_output_embeddings() if skip_logits and labels is not None else None
    switch, forward = _claim(head), partial(type(model).forward, model) if previous is None else previous
    if switch is not None:
        switch.on = True
        try:
            output = forward(*args, **kwargs)
        finally:
            switch.on = False
    elif not torch.compiler.is_compiling() and sharding.is_sharded_linear(head):
        with sharding.deferring(head, lambda hidden: Logits(hidden, head, 1.0, None)):
            output = forward(*args, **kwargs)
    else:
        return forward(*args, **kwargs)
    if isinstance(output, tuple):
        return tuple([x.leftover() if isinstance(x, Logits) else x for x in output])
    return type(output)(**{name: x.leftover() if isinstance(x, Logits) else x for name, x in output.items()})


class _Switch:
    def __init__(self) -> None:
        self.on = False


def _claim(head: Any) -> _Switch | None:
    """The switch of a head that only multiplies by its weight and adds its bias, which is patched if need be."""
    if not is_plain_linear(head):
        return None
    if not torch.compiler.is_compiling():
        if "forward" not in vars(head):
            head.rooftile_switch = _Switch()
            install(head, head_forward)
        if not runs_only(head, head_forward):
            return None
    return getattr(head, "rooftile_switch", None)


def head_forward(head: Any, input: Tensor) -> Any:
    return Logits(input, head, 1.0, None) if head.rooftile_switch.on else F.linear(input, head.weight, head.bias)


class Logits(Deferred):
    """`inner * head(hidden)`, or with `outer`, that times its tanh. Any use but scaling and tanh computes them."""

    def __init__(self, hidden: Tensor, head: Module, inner: float, outer: float | None) -> None:
        self.hidden, self.head, self.inner, self.outer = hidden, head, inner, outer
        self.value: Tensor | None = None
        self.fused, self.sharded = False, not torch.compiler.is_compiling() and sharding.is_deferring(head)

    def compute(self) -> Tensor:
        if self.value is None:
            warnings.warn("rooftile: this model uses its logits beyond its loss, so they are computed", stacklevel=1)
            head: Any = self.head
            z = sharding.call(head, self.hidden) if self.sharded else F.linear(self.hidden, head.weight, head.bias)
            z = z if self.inner == 1 else z * self.inner
            self.value = z if self.outer is None else z.tanh() * self.outer
        return self.value

    def leftover(self) -> Tensor | None:
        """What the model returns in their place."""
        return self.value if self.fused else self.compute()

    def __mul__(self, factor: Any) -> Any:
        if self.value is not None or not isinstance(factor, (int, float)) or factor <= 0:
            return self.compute() * factor
        if self.outer is None:
            return Logits(self.hidden, self.head, self.inner * factor, None)
        return Logits(self.hidden, self.head, self.inner, self.outer * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor) if isinstance(divisor, (int, float)) and divisor else self.compute() / divisor

    def tanh(self) -> Any:
        if self.value is not None or self.outer is not None:
            return self.compute().tanh()
        return Logits(self.hidden, self.head, self.inner, 1.0)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        args, kwargs = computed((args, kwargs or {}))
        return function(*args, **kwargs)


def causal_lm_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Any:
    """Stands in for transformers' loss, and so has its arguments."""
    if isinstance(logits, Logits) and logits.value is not None:
        logits = logits.value
    device = (logits.hidden if isinstance(logits, Logits) else logits).device
    target = (F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels).to(device)
    count = num_items_in_batch.to(device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
    if not isinstance(logits, Logits):
        value: Any = cross_entropy(
            logits, target.reshape(logits.shape[:-1]), ignore_index=ignore_index, normalizer=count
        )
        return value.to_local() if is_dtensor(value) else value

    def loss(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return linear_cross_entropy(
            hidden, weight, target.reshape(hidden.shape[:-1]), linear_bias=bias, ignore_index=ignore_index,
            normalizer=count, logit_scale=logits.inner * (logits.outer or 1.0), softcap=logits.outer,
        )  # fmt: skip

    head: Any = logits.head
    logits.fused = True
    return (
        sharding.loss_inside(head, logits.hidden, loss)
        if logits.sharded
        else loss(logits.hidden, head.weight, head.bias)
    )
