"""Runs a row-wise op on each rank's shard of DTensors. Placements that would need a collective are rejected."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from rooftile.runtime.checks import is_dtensor

T = TypeVar("T")
#: An extra argument of a row-wise op, such as a weight, paired with the input dimension (or None) that each of its
#: dimensions corresponds to.
Companion = tuple[Tensor | None, Sequence[int | None]]


def among(*tensors: Tensor | None) -> bool:
    for x in tensors:  # noqa: SIM110 (a generator would double the cost, on every call of an op)
        if is_dtensor(x):
            return True
    return False


def map_rows(
    function: Callable[..., T],
    rows: dict[str, Any],
    companions: dict[str, Companion],
    whole: int | None = -1,
    free: int | None = None,
) -> T:
    """Call `function` on the local tensors, and return DTensors that are sharded like their counterparts in `rows`.

    Dimension `whole` must not be sharded. The tensors in `rows` must have equal sizes in each sharded dimension, except
    in dimension `free`.
    """
    name, first = next(iter(rows.items()))
    if not is_dtensor(first):
        raise TypeError(f"{name} must be a DTensor when another argument is one, got {type(first).__name__}")
    dims = [sharded_dim(name, placement) for placement in first.placements]
    cut = [dim for dim in dims if dim is not None]
    if len(set(cut)) < len(cut) or (whole is not None and first.dim() and whole % first.dim() in cut):
        needs = "sharded at most once on each dimension" + f", and not on dimension {whole}" * (whole is not None)
        raise ValueError(f"{name} must be {needs}, got {first.placements}: redistribute it")
    for other, x in rows.items():
        if not is_dtensor(x) or (x.device_mesh, x.placements) != (first.device_mesh, first.placements):
            got = getattr(x, "placements", "a plain tensor")
            raise ValueError(
                f"{other} must be a DTensor with {name}'s mesh and placements {first.placements}, got {got}"
            )
        if x.dim() != first.dim() or any(x.shape[dim] != first.shape[dim] for dim in cut if dim != free):
            raise ValueError(f"{other} must match {name}'s shape {tuple(first.shape)}, got {tuple(x.shape)}")
    local = {key: to_local(x) for key, x in rows.items()}
    local |= {key: _beside(key, x, along, first, dims) for key, (x, along) in companions.items()}
    results: Any = function(**local)
    if isinstance(results, Tensor):
        return cast(T, _whole(results, *_spec(first)))
    return cast(T, tuple([_whole(y, *_spec(x)) for y, x in zip(results, rows.values(), strict=True)]))


def to_local(x: Any) -> Tensor:
    """Return a DTensor's local tensor.

    PyTorch 2.11's own `to_local` gets the strides of an uneven shard's gradient wrong, and then gathers it.
    """
    local: Tensor = x.to_local() if torch.compiler.is_compiling() else _Local.apply(x)
    return local


def sharded_dim(name: str, placement: Any) -> int | None:
    """Return the dimension that a placement shards, or None if it replicates."""
    if type(placement).__name__ not in ("Shard", "Replicate"):
        raise ValueError(f"{name} must have only Shard and Replicate placements, got {placement!r}: redistribute it")
    return placement.dim if placement.is_shard() else None


def part(size: int, mesh: Any, mesh_dim: int) -> tuple[int, int]:
    """Return the start and length of this rank's shard, split as `Shard` splits."""
    step = (size + mesh.size(mesh_dim) - 1) // mesh.size(mesh_dim)
    start = min(size, step * mesh.get_local_rank(mesh_dim))
    return start, min(step, size - start)


def replicated(x: Tensor, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)


def _beside(name: str, x: Any, along: Sequence[int | None], first: Any, dims: list[int | None]) -> Any:
    """Return the local part of a `Companion`.

    Where the input is sharded and the companion is replicated, each rank computes a partial gradient for it.
    """
    from torch.distributed.tensor import Partial

    if not isinstance(x, Tensor):
        return x
    mesh, along = first.device_mesh, [None if dim is None else dim % first.dim() for dim in along]
    x = x if is_dtensor(x) else replicated(x, mesh)
    if x.device_mesh != mesh:
        raise ValueError(f"{name} must be on the input's mesh {mesh}, got {x.device_mesh}")
    gradient, cuts = [], []
    for mesh_dim, (placement, dim) in enumerate(zip(x.placements, dims, strict=True)):
        mine = along.index(dim) if dim is not None and dim in along and x.dim() == len(along) else None
        if sharded_dim(name, placement) not in (None, mine):
            raise ValueError(f"{name} must be replicated, or sharded along with the input, got {x.placements}")
        if mine is not None and x.shape[mine] != first.shape[dim]:
            raise ValueError(f"{name} must have size {first.shape[dim]} in dimension {mine}, got {tuple(x.shape)}")
        gradient.append(Partial() if dim is not None and placement.is_replicate() else placement)
        if mine is not None and placement.is_replicate():
            cuts.append((mine, *part(x.shape[mine], mesh, mesh_dim)))
    local = x.to_local(grad_placements=gradient)
    for cut in cuts:
        local = local.narrow(*cut)
    return local


def _spec(x: Any) -> tuple[Any, ...]:
    return x.device_mesh, x.placements, x.shape


def _whole(local: Tensor, mesh: Any, placements: Any, shape: torch.Size) -> Any:
    """Wrap a local tensor as a DTensor whose dimensions have the same order in memory."""
    from torch.distributed.tensor import DTensor

    strides, step = [0] * len(shape), 1
    inward = list(range(len(shape) - 1, -1, -1))
    for dim in inward if local.is_contiguous() else sorted(inward, key=local.stride):
        strides[dim], step = step, step * shape[dim]
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=shape, stride=tuple(strides))


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        ctx.spec = _spec(x)
        return x.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _whole(grad, *ctx.spec)
