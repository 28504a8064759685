"""The steps of a layer of experts, each as an operator."""

import torch
from torch import Tensor

from rooftile.ops.dispatch import MOE
from rooftile.ops.moe import fused, launches, vendor
from rooftile.ops.moe import torch as in_pytorch
from rooftile.ops.moe.activation import Gating
from rooftile.ops.moe.operands import Activated, ActivationGradients, Product, Routing, SortedRows
from rooftile.runtime import checks, library, operators
from rooftile.runtime.backends import Backend


def _allocate_routing(ids: Tensor, experts: int) -> Routing:
    return Routing(
        ids.new_empty(experts + 1, dtype=torch.int32), ids.new_empty(ids.numel()), ids.new_empty(ids.numel())
    )


@operators.define("experts_sort", _allocate_routing)
def sort(ids: Tensor, experts: int) -> Routing:
    """Sort the token-expert pairs by expert. Negative ids come before the first expert, and too large ones last."""
    # Use narrow keys, since a radix sort takes a pass for each byte.
    keys = ids.flatten().clamp(-1, experts).to(torch.int16 if experts < 2**15 - 1 else torch.int32)
    keys, slots = keys.sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(experts + 1, dtype=keys.dtype, device=ids.device), out_int32=True)
    checks.require(starts[0] == 0, ValueError, "expert_ids must not be negative")
    return Routing(starts, slots, slots // max(1, ids.shape[1]))


@operators.define("grouped_starts", lambda bounds, rows: torch.empty_like(bounds, dtype=torch.int32))
def checked_starts(bounds: Tensor, rows: int) -> Tensor:
    """Check the groups' bounds, and return them in int32.

    On a GPU the assert fires later, so invalid bounds are also replaced with safe ones.
    """
    mended = bounds.clamp(0, rows).cummax(0).values
    checks.require(mended == bounds, ValueError, "offsets must not decrease, and must lie within the input's rows")
    return mended.int()


@MOE.operator(launches.multiply, in_pytorch.multiply)
def grouped_multiply(
    backend: Backend, starts: Tensor, product: Product, places: Tensor | None, dtype: torch.dtype, zeroed: bool
) -> Tensor:
    """Compute the product, writing sorted row i to row `places[i]`. Rows of no expert are unfilled unless `zeroed`."""
    allocate = starts.new_zeros if zeroed else starts.new_empty
    return allocate((product.x.height, product.weight.shape[1]), dtype=dtype)


@MOE.operator(launches.activate, in_pytorch.activate)
def experts_activate(
    backend: Backend, starts: Tensor, product: Product, gating: Gating, keep: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the activation of the product and, with `keep`, the product itself."""
    rows, width, allocate = product.x.height, product.weight.shape[1], product.weight.new_empty
    return allocate(rows, width // gating.parts), allocate(rows, width) if keep else None


@MOE.operator(launches.differentiate, in_pytorch.differentiate)
def experts_differentiate(
    backend: Backend, starts: Tensor, grad: Tensor, gating: Gating, activated: Activated, needs: list[bool]
) -> ActivationGradients:
    """Differentiate the activation. `grad` is its output's gradient, not yet multiplied by the routing weights."""
    before, scales, _ = activated
    d_scales = library.allocate_if(needs[2], scales, library.compute_dtype(before.dtype))
    return ActivationGradients(library.allocate_if(needs[0], before), library.allocate_if(needs[1], grad), d_scales)


def _allocate_outer_products(
    backend: Backend, starts: Tensor, left: SortedRows, right: SortedRows, from_top: bool
) -> Tensor:
    return left.data.new_empty(starts.shape[0] - 1, left.data.shape[1], right.data.shape[1])


_fill_outer_products = MOE.filler(launches.sum_outer_products, in_pytorch.sum_outer_products)


@operators.define("grouped_outer_products", _allocate_outer_products)
def grouped_outer_products(
    backend: Backend, starts: Tensor, left: SortedRows, right: SortedRows, from_top: bool
) -> Tensor:
    """Return each expert's `left.T @ right`. `from_top` promises that the first expert's rows start at row 0."""
    out = _allocate_outer_products(backend, starts, left, right, from_top)
    if backend != "torch" and fused.sum_outer_products(MOE.launcher(backend, out.device), out, starts, left, right):
        return out
    if backend != "torch" and from_top and vendor.serves(starts, left, right):
        del out
        return vendor.sum_outer_products(starts, left, right)
    _fill_outer_products(backend, out, starts, left, right)
    return out


@MOE.operator(launches.combine, in_pytorch.combine)
def experts_combine(backend: Backend, by_slot: Tensor, ids: Tensor, scales: Tensor | None, experts: int) -> Tensor:
    """Sum each token's rows over its experts, weighted by `scales` if given. Ids that name no expert are skipped."""
    return by_slot.new_empty(ids.shape[0], by_slot.shape[1])
