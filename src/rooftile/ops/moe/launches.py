"""Launches the MoE kernels. Apart from the sort, a layer takes three launches in forward and six in backward."""

from typing import Any

from torch import Tensor

from rooftile.ops.moe import fp8, fused, plans
from rooftile.ops.moe.activation import Gating
from rooftile.ops.moe.operands import Activated, ActivationGradients, Product, SortedRows
from rooftile.runtime import tiling
from rooftile.runtime.launch import Launcher
from rooftile.runtime.tiling import ceil_div, next_power_of_2

_Launcher = Launcher[plans.MoeTiles]
_PLAIN: dict[str, Any] = dict.fromkeys(["places", "before", "alpha", "limit", "up_offset", "FUNCTION"])
_PLAIN |= {"LAYOUT": "single", "x_scales": None, "weight_scales": None, "scales_stride": None}


def multiply(launcher: _Launcher, out: Tensor, starts: Tensor, product: Product, places: Tensor | None) -> None:
    if fused.multiply(launcher, out, starts, product, places):
        return
    tiles = launcher.tiles
    tile = tiles.fp8_backward if product.fp8 == "backward" and tiles.fp8_backward else tiles.multiply
    _launch(launcher, _fitted(tile, product), starts, product, out=out, places=places)


def activate(
    launcher: _Launcher, out: tuple[Tensor, Tensor | None], starts: Tensor, product: Product, gating: Gating
) -> None:
    tile = _fitted(launcher.tiles.activate, product)
    _launch(launcher, tile, starts, product, gating.parts, out=out[0], before=out[1], **_gating(gating))


def differentiate(
    launcher: _Launcher, out: ActivationGradients, starts: Tensor, grad: Tensor, gating: Gating, activated: Activated
) -> None:
    plan = tiling.per_row(launcher.profile, launcher.tiles.differentiate, *grad.shape)
    args = starts, len(starts) - 1, grad, *activated, *out, *grad.shape
    launcher.launch(launcher.kernels._differentiate, plan, *args, **_gating(gating))


def _fitted(tile: plans.ProductTile, product: Product) -> plans.ProductTile:
    return plans.fitted(tile, product.weight.itemsize, product.weight.shape[1])


def _gating(gating: Gating) -> dict[str, Any]:
    function, gated, alpha, limit, up_offset = gating.activation
    layout = "interleaved" if gating.interleaved else "halves" if gated else "single"
    return {"alpha": alpha, "limit": limit, "up_offset": up_offset, "FUNCTION": function, "LAYOUT": layout}


def _launch(
    launcher: _Launcher, tile: plans.ProductTile, starts: Tensor, product: Product, parts: int = 1, **ending: Any
) -> None:
    """Launch the grouped matmul. `parts` is 2 if a gated activation follows and halves the width, and otherwise 1."""
    if product.fp8:
        # FP8 elements are half the size, so a step of twice the depth loads as many bytes.
        (product, scales), tile = fp8.quantized("triton", product), tile._replace(depth=2 * tile.depth)
        ending |= {"x_scales": scales.x, "weight_scales": scales.weight, "scales_stride": scales.weight.stride(0)}
    x, weight, bias, reduced, expansion, _ = product
    experts, width, depth = weight.shape
    plan = plans.plan(launcher.profile, tile, plans.row_tiles(tile, x.height, experts) * ceil_div(width, tile.cols))
    args = starts, experts, *x, x.data.stride(0), weight, *weight.stride(), width // parts, depth, bias
    rank = 0 if reduced is None else reduced.shape[1]
    ending |= {"EXPERTS": max(tiling.MIN_ROW, next_power_of_2(experts)), "DEPTH": tile.depth}
    ending["WIDE_SUMS"] = product.fp8 == "backward"
    launcher.launch(launcher.kernels._grouped_product, plan, *args, reduced, expansion, rank, **_PLAIN | ending)


def sum_outer_products(launcher: _Launcher, out: Tensor, starts: Tensor, left: SortedRows, right: SortedRows) -> None:
    experts, height, width = out.shape
    tile = plans.fitted(launcher.tiles.outer_products, out.itemsize, width, height)
    plan = plans.plan(launcher.profile, tile, experts * ceil_div(height, tile.rows) * ceil_div(width, tile.cols))
    args = starts, experts, *left, left.data.stride(0), *right, right.data.stride(0), out, height, width
    launcher.launch(launcher.kernels._grouped_outer_products, plan, *args, tile.depth)


def combine(
    launcher: _Launcher, out: Tensor, by_slot: Tensor, ids: Tensor, scales: Tensor | None, experts: int
) -> None:
    (tokens, width), chosen = out.shape, ids.shape[1]
    plan = tiling.per_row(launcher.profile, launcher.tiles.combine, tokens, width)
    launcher.launch(launcher.kernels._combine, plan, by_slot, ids, scales, experts, out, tokens, width, chosen)
