"""RoPE. Attention calls it as a global function, so the instance runs its class's own code with other globals.

Our op reads only the first half of each table. So the module that makes the tables is patched too: while it is known
to make them of two equal halves, it marks them, and attention gives our op only marked tables.
"""

import inspect
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations import _compat
from rooftile.integrations.transformers import closures, forwards, trials
from rooftile.integrations.transformers.assumptions import Assumptions, Code
from rooftile.integrations.transformers.report import Activity
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited
from rooftile.ops.rope import reference
from rooftile.ops.rope.op import rope

_FUNCTION = "apply_rotary_pos_emb"
_TOKENS = 5


class RopePatch(forwards.Patch):
    note = "rope"

    def __init__(self, attention: Module, sources: list[Module], allows_narrow_tables: bool) -> None:
        super().__init__()
        self.code = Code(type(attention))
        self.rebound = _Rebound(type(attention), self.activity, allows_narrow_tables)
        #: The modules that make its tables, until `_install` has patched them.
        self.sources = sources

    def obstacle(self, module: Any) -> str | None:
        return "its code has changed" if self.code.changed(module) else None

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.applies(module):
            return self.original(module)(*args, **kwargs)
        return self.rebound.forward(module, *args, **kwargs)


class _Rebound:
    """An attention class's forward, calling our RoPE. Such a function cannot be pickled, so it is made again."""

    def __init__(self, kind: type[Module], activity: Activity, allows_narrow_tables: bool) -> None:
        self.kind, self.activity, self.allows_narrow_tables = kind, activity, allows_narrow_tables
        self.original = closures.globals_of(kind.forward).get(_FUNCTION)
        self.forward = closures.with_globals(kind.forward, {_FUNCTION: self.rotate})

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rebound, (self.kind, self.activity, self.allows_narrow_tables)

    def rotate(self, *args: Any, **kwargs: Any) -> Any:
        if not _fits(args, kwargs, self.allows_narrow_tables):
            self.activity.fell_back("its tables have another shape, or need a gradient")
        elif not (hasattr(args[2], "rooftile_equal_halves") and hasattr(args[3], "rooftile_equal_halves")):
            self.activity.fell_back("its tables are not known to have two equal halves")
        elif isinstance(self.original, Module) and _compat.has_hooks(self.original):
            self.activity.fell_back(f"a hook watches {_FUNCTION}")
        else:
            self.activity.ran("rope")
            return rope(*args)
        return self.original(*args, **kwargs)  # type: ignore[misc]


class _TablesPatch(forwards.Patch):
    def __init__(self, source: Module) -> None:
        super().__init__()
        # Dynamic RoPE changes the scaling as it runs, which changes both halves alike.
        self.assumptions = Assumptions(source, ignoring=["attention_scaling"])

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        tables = self.original(module)(*args, **kwargs)
        # A hook might change the tables in place.
        if not _compat.has_hooks(module) and self.assumptions.broken(module) is None:
            for table in tables:
                table.rooftile_equal_halves = True
        return tables


def _fits(args: tuple[Any, ...], kwargs: dict[str, Any], allows_narrow_tables: bool) -> bool:
    """Whether our op takes these arguments of the model's function."""
    if len(args) != 4 or kwargs:
        return False
    q, k, cos, sin = args
    if q.dim() != 4 or cos.dim() != 3 or q.shape[2:] != k.shape[2:] or cos.requires_grad or sin.requires_grad:
        return False
    covers_heads = cos.shape[2] <= q.shape[3] if allows_narrow_tables else cos.shape[2] == q.shape[3]
    return bool(cos.shape[1] == q.shape[2] and covers_heads)


def _rotary_functions(module: Module) -> list[str]:
    return [name for name in closures.names_in(type(module).forward) if name.startswith("apply") and "rotary" in name]


def _match(module: Module) -> bool:
    return bool(_rotary_functions(module))


def _probe(attention: Module, request: Request) -> RopePatch:
    trials.require_own_forward(attention)
    forward = type(attention).forward
    function = closures.globals_of(forward).get(_FUNCTION)
    if _FUNCTION not in closures.names_in(forward) or function is None:
        raise Unsuited(f"it does not call {_FUNCTION}")
    if not _is_rotate_half(function, table_width=8):
        raise Unsuited("its rotation is not rotate-half")
    allows_narrow_tables = _is_rotate_half(function, table_width=4)
    home = inspect.unwrap(forward).__module__
    sources = [m for m in request.model.modules() if "Rotary" in type(m).__name__ and type(m).__module__ == home]
    tables = [pair for source in sources for pair in _tables(source)]
    if not tables or not all(map(_has_equal_halves, tables)):
        raise Unsuited("its tables are not known to have two equal halves")
    obstacles = [_try_attention(attention, pair, allows_narrow_tables) for pair in tables]
    if all(obstacles):
        raise Unsuited(obstacles[0])
    return RopePatch(attention, sources, allows_narrow_tables)


def _install(attention: Module, patch: RopePatch) -> None:
    forwards.install(attention, patch)
    while patch.sources:
        source = patch.sources.pop()
        if not isinstance(forwards.outermost(source), _TablesPatch):
            forwards.install(source, _TablesPatch(source))


def _is_rotate_half(function: Any, table_width: int) -> bool:
    q, k = trials.sample(2, 3, _TOKENS, 8), trials.sample(2, 1, _TOKENS, 8)
    angles = trials.sample(2, _TOKENS, table_width // 2).repeat(1, 1, 2)
    arguments = q, k, angles.cos(), angles.sin()
    try:
        return all(map(trials.agrees, trials.run(function, *arguments), reference.rope(*arguments)))
    except Unsuited:
        return False


def _tables(source: Any) -> list[Any]:
    """What it returns, for each type of layer that it serves."""
    if not isinstance(forwards.outermost(source), _TablesPatch):
        trials.require_own_forward(source)
    inputs = trials.sample(1, _TOKENS, 8), torch.arange(_TOKENS, device="cpu")[None]
    by_layer = "layer_type" in inspect.signature(source.forward).parameters
    kinds = [(kind,) for kind in set(source.config.layer_types)] if by_layer else [()]
    return [trials.run(trials.replica(source, {}).forward, *inputs, *kind) for kind in kinds]


def _has_equal_halves(tables: Any) -> bool:
    return isinstance(tables, tuple) and all(not x.is_meta and torch.equal(*x.chunk(2, -1)) for x in tables)


def _try_attention(attention: Module, tables: Any, allows_narrow_tables: bool) -> str | None:
    """Why our op would never run, as far as the forward shows up to its rotation. If it fails before, a call tells."""
    obstacle = None

    def rotate(*args: Any, **kwargs: Any) -> NoReturn:
        nonlocal obstacle
        obstacle = (
            None if _fits(args, kwargs, allows_narrow_tables) else "its tables have another shape than rope takes"
        )
        raise Unsuited("the trial is over")

    def pass_by(*args: Any, **kwargs: Any) -> NoReturn:
        nonlocal obstacle
        obstacle = f"with its settings it does not call {_FUNCTION}"
        raise Unsuited("the trial is over")

    landmarks: dict[str, Any] = dict.fromkeys(_rotary_functions(attention), pass_by)
    landmarks |= {_FUNCTION: rotate, "ALL_ATTENTION_FUNCTIONS": SimpleNamespace(get_interface=pass_by)}
    stubs = {name: trials.Stub(partial(_stand_in_for, child, tables)) for name, child in attention.named_children()}
    arguments: dict[str, Any] = trials.required_arguments(attention)
    if "position_embeddings" in inspect.signature(attention.forward).parameters:
        arguments["position_embeddings"] = tables
    forward = closures.with_globals(type(attention).forward, landmarks)
    with suppress(Unsuited):
        trials.run(forward, trials.replica(attention, stubs), trials.sample(1, _TOKENS, 8), **arguments)
    return obstacle


def _stand_in_for(child: Any, tables: Any, x: Tensor, *_: Any) -> Any:
    """A result of the shape that a child of attention would give."""
    if "Rotary" in type(child).__name__:
        return tables
    return x.new_zeros(*x.shape[:-1], child.out_features) if hasattr(child, "out_features") else x


RULE = Rule("rope", _match, _probe, _install)
