"""Vocabulary parallelism: the losses' arguments for a vocabulary that is split over ranks, and their collectives.

Process groups are passed by name, because an operator can take a string. The empty name means a single rank.
"""

from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rooftile.distributed import dtensor
from rooftile.runtime import checks, library, operators

T = TypeVar("T")


class Shard(NamedTuple):
    """This rank's part of the vocabulary, which begins at class `start`. DTensors also give `mesh` and `mesh_dim`."""

    group: str = ""
    start: int = 0
    mesh: Any = None
    mesh_dim: int | None = None

    def local(self, name: str, x: Any) -> Any:
        """Return the local tensor of an argument that must be replicated on every rank."""
        if self.mesh is None or not checks.is_dtensor(x):
            return x
        if x.device_mesh != self.mesh or not all(placement.is_replicate() for placement in x.placements):
            raise ValueError(
                f"{name} must be replicated over the vocabulary's mesh, got {x.placements}: redistribute it"
            )
        return x.to_local()

    def locals(self, **tensors: Any) -> list[Any]:
        return [self.local(name, x) for name, x in tensors.items()]

    def per_class(self, name: str, x: Any, classes: int) -> Any:
        """Return this rank's part of a per-class vector. With DTensor arguments, `x` must cover all `classes`."""
        if self.mesh is None or not hasattr(x, "shape"):
            return x
        if x.shape != (classes,):
            raise ValueError(f"{name} must have shape ({classes},), got {tuple(x.shape)}")
        if self.mesh_dim is None:
            return self.local(name, x)
        if checks.is_dtensor(x) and x.device_mesh == self.mesh and _split_over(name, x, 0) == self.mesh_dim:
            return x.to_local()
        if x.requires_grad and name != "weight":
            raise ValueError(f"{name} must be sharded like linear_weight, since it needs a gradient")
        return self.local(name, x).narrow(0, *dtensor.part(classes, self.mesh, self.mesh_dim))

    def shared(self, x: Any) -> Any:
        """Mark an operand that is replicated on every rank, so that backward sums its gradient over the ranks."""
        return _Shared.apply(x, self.group) if self.group and isinstance(x, Tensor) and x.requires_grad else x

    def results(self, results: T) -> T:
        """Wrap the results as replicated DTensors if the arguments were DTensors."""
        if self.mesh is None:
            return results
        wrapped: T = tree_map_only(Tensor, lambda x: dtensor.replicated(x, self.mesh), results)
        return wrapped


def split(name: str, x: Any, dim: int, process_group: Any, vocab_start: int | None) -> tuple[Tensor, Shard]:
    """Return the local part of a tensor whose dimension `dim` is the classes, and the `Shard` that describes it."""
    if checks.is_dtensor(x):
        if process_group is not None or vocab_start is not None:
            raise ValueError(f"process_group and vocab_start must be None when {name} is a DTensor, which has its own")
        mesh, mesh_dim = x.device_mesh, _split_over(name, x, dim)
        if mesh_dim is None:
            return x.to_local(), Shard(mesh=mesh)
        group = mesh.get_group(mesh_dim).group_name if mesh.size(mesh_dim) > 1 else ""
        return dtensor.to_local(x), Shard(group, dtensor.part(x.shape[dim], mesh, mesh_dim)[0], mesh, mesh_dim)
    if process_group is None and vocab_start is None:
        return x, Shard()
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(f"process_group must be a torch.distributed group, got {type(process_group).__name__}")
    checks.tensor(name, x, min_dims=1)
    if process_group is None or process_group.size() == 1:
        if vocab_start:
            raise ValueError(f"vocab_start must be 0 without a process_group of several ranks, got {vocab_start}")
        return x, Shard()
    start = (
        process_group.rank() * x.shape[dim] if vocab_start is None else checks.integer("vocab_start", vocab_start, 0)
    )
    return x, Shard(process_group.group_name, start)


def split_head(
    input: Any, linear_weight: Any, linear_bias: Any, process_group: Any, vocab_start: int | None
) -> tuple[Tensor, Tensor, Tensor | None, Shard]:
    """Return the LM head's local operands and its `Shard`. Backward will sum the input's gradient over the ranks."""
    if checks.is_dtensor(linear_weight) != checks.is_dtensor(input):
        raise TypeError(
            "input and linear_weight must both be DTensors, or neither. Under FSDP, call this inside the forward of "
            "the module that holds the weight, where it is whole"
        )
    weight, shard = split("linear_weight", linear_weight, 0, process_group, vocab_start)
    if shard.mesh is not None:
        input = shard.local("input", input)
        linear_bias = shard.per_class("linear_bias", linear_bias, len(linear_weight))
    return shard.shared(input), weight, linear_bias, shard


def _split_over(name: str, x: Any, dim: int) -> int | None:
    """Return the mesh dimension over which x's classes are sharded, or None if `x` is replicated."""
    dims = [dtensor.sharded_dim(name, placement) for placement in x.placements]
    cut = [mesh_dim for mesh_dim, own in enumerate(dims) if own is not None]
    if len(cut) > 1 or (cut and dims[cut[0]] != dim % x.dim()):
        raise ValueError(f"{name} must be sharded on its classes alone, and once, got {x.placements}: redistribute it")
    return cut[0] if cut else None


def _named(group: Any) -> Any:
    return dist.distributed_c10d._resolve_process_group(group)  # type: ignore[attr-defined]


def gather(x: Tensor, group: str) -> Tensor:
    """Gather `x` from every rank, stacked along a new first dimension."""
    ranks = _named(group)
    gathered = x.new_empty((ranks.size(), *x.shape))
    dist.all_gather(list(gathered.unbind()), x, ranks)
    return gathered


@operators.define("sum_over_ranks", lambda x, group: x.new_empty(x.shape))
def total(x: Tensor, group: str) -> Tensor:
    summed = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(summed, group=_named(group))
    return summed


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        return total(grad, ctx.group), None
