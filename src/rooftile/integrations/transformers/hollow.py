"""A hollow copy of a decoder, which runs quickly on the CPU whatever the size, device and format of the real weights.

Its parameters are random, and cheap stubs stand for its linear layers, its experts and attention itself.
"""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations import peft
from rooftile.integrations.compat import _modules, _origins, _transformers
from rooftile.integrations.transformers import trials
from rooftile.integrations.transformers.rule import Request, Unsuited

ROWS, LENGTH = 3, 7
# A larger parameter is one random row, repeated.
_MOST_ELEMENTS = 2**21
_LINEARS = "torch.", "bitsandbytes.", "rooftile."
_NOT_SETTINGS = frozenset({"training", "gradient_checkpointing"})


def tokens() -> Tensor:
    return torch.ones(ROWS, LENGTH, dtype=torch.int64, device="cpu")


def copies(decoder: Module, request: Request, attend: Callable[..., Any], mask: Any = None) -> dict[Module, Any]:
    """Return each module's copy. Their attention function is `attend`, and each mask that they make is `mask`."""
    made: dict[Module, Any] = {}
    _copy(decoder, request, partial(trials.config_with, attend=attend, mask=mask), made)
    return made


def signature(module: Module) -> Hashable:
    """Describe what decides a module's arithmetic. Modules with equal signatures need only one trial."""
    described = []
    for x in _modules.within(module):
        kind: Any = type(x)
        noted = _kinds_of_setting(kind.forward)
        settings = [i for i in vars(x).items() if type(i[1]) in noted and i[0] not in _NOT_SETTINGS] if noted else []
        described.append((kind, kind.forward, *settings))
    return tuple(described)


@cache
def _kinds_of_setting(forward: Any) -> tuple[type, ...]:
    """Return the types of the attributes that count in the signature of a module with this forward.

    Integers do not count for transformers' modules, which differ in those, such as `layer_idx`, and yet run the same
    code.
    """
    if not _origins.is_library_code(forward):
        return bool, str, int, float
    if _origins.home(forward) == torch.nn.Dropout.__module__:
        return int, float
    return (bool, str, float) if _origins.home(forward).startswith("transformers.") else ()


def attend_alone(module: Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    """A stub for attention, in which each token attends only to itself, with a weight that depends on its q and k."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return (v * (2 + (q + 2 * k).sin().mean(-1, keepdim=True))).transpose(1, 2).contiguous(), None


def _copy(module: Module, request: Request, view: Callable[[Any], Any], made: dict[Module, Any]) -> Any:
    inner: Any = _modules.unwrapped(module)
    # An adapter on a parameter only changes that parameter's values.
    inner = inner.get_base_layer() if peft.wraps_parameter(inner) else inner
    shapes = request.shapes_of(inner) | {name: x.shape for name, x in vars(inner).items() if type(x) is Tensor}
    replacements: dict[str, Any] = {
        name: request.once(("random", *shape), partial(_random, tuple(shape))) for name, shape in shapes.items()
    }
    children = _modules.children(inner).items()
    replacements |= {name: _copy(x, request, view, made) for name, x in children if x is not None}
    copy = made[module] = made[inner] = trials.replica(inner, replacements)
    if hasattr(vars(inner).get("config"), _transformers.IMPLEMENTATION):
        copy.config = view(inner.config)
    if isinstance(outputs := getattr(inner, "out_features", None), int) and not children:
        copy.forward = partial(
            _linear_stub, outputs, None if _origins.home(type(inner).forward).startswith(_LINEARS) else copy.forward
        )
    elif _origins.is_library_code(type(inner).forward) and "is_concatenated" in vars(inner):
        copy.forward = _experts_stub
    return copy


def _random(shape: tuple[int, ...]) -> Tensor:
    if torch.Size(shape).numel() <= _MOST_ELEMENTS:
        return 0.5 * trials.sample(*shape)
    return (trials.sample(shape[-1]) / shape[-1]).expand(shape)


def _linear_stub(outputs: int, own: Callable[..., Any] | None, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A stub for a linear layer, which mixes channels but not tokens.

    A layer of an unknown class first tries its own forward. If that fails, as a quantised layer's does, the stub runs.
    """
    if own is not None:
        try:
            return own(x, *args, **kwargs)
        except Unsuited:
            raise
        except Exception:
            pass
    mixed = (x + x.mean(-1, keepdim=True)).sin()
    return torch.cat([mixed] * -(-outputs // x.shape[-1]), -1)[..., :outputs].contiguous()


def _experts_stub(*args: Any, **kwargs: Any) -> Tensor:
    hidden, ids, weights = *args, *kwargs.values()
    output: Tensor = hidden * (weights * (1 + ids)).sum(-1, keepdim=True).sin()
    return output
