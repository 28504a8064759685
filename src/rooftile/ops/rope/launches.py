"""Launches the RoPE kernels. One launch rotates both q and k, in tiles of (positions, heads, channels)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.ops.rope.plans import RopeTiles
from rooftile.runtime.launch import Launcher
from rooftile.runtime.library import Gradients
from rooftile.runtime.tiling import Plan, Tile, ceil_div, next_power_of_2

# The count of programs per core, when programs loop and each writes a partial sum of the weights' gradients.
_PER_CORE = 4


class RopeTables(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool = False
    #: Whether the tables have a column for each pair of channels, and not for each channel.
    half_tables: bool = False
    #: Whether to apply the transposed matrix, as backward does.
    transposed: bool = False


class NormedHeads(NamedTuple):
    q: Tensor
    k: Tensor
    q_weight: Tensor
    k_weight: Tensor


class HeadNorm(NamedTuple):
    """`rms_norm`'s options."""

    eps: float
    offset: float
    casting: str


def rope(launcher: Launcher[RopeTiles], out: Gradients, q: Tensor, k: Tensor, rotation: RopeTables) -> None:
    plan, shared, sizes = _tiled(launcher, launcher.tiles.rotate, q, k, rotation)
    channels, operands = q.shape[3], (*_operand(q, out[0]), *_operand(k, out[1]))
    sizes |= {"CHANNELS": channels, "REST": next_power_of_2(channels - 2 * sizes["HALF"])}
    sizes |= {
        "TRANSPOSED": rotation.transposed,
        "INTERLEAVED": rotation.interleaved,
        "HALF_TABLES": rotation.half_tables,
    }
    launcher.launch(launcher.kernels._rope, plan, *operands, *shared, **sizes)


def normed_forward(
    launcher: Launcher[RopeTiles],
    out: Gradients,
    like: Tensor,
    heads: NormedHeads,
    rotation: RopeTables,
    norm: HeadNorm,
) -> None:
    plan, shared, sizes = _tiled(launcher, launcher.tiles.rotate, heads.q, heads.k, rotation)
    q = *_operand(heads.q, out[0]), None, 0, 0, 0, heads.q_weight.contiguous(), None
    k = *_operand(heads.k, out[1]), None, 0, 0, 0, heads.k_weight.contiguous(), None
    launcher.launch(launcher.kernels._normed_rope, plan, *q, *k, *shared, norm.eps, norm.offset, **sizes)


def normed_backward(
    launcher: Launcher[RopeTiles],
    out: Any,
    g_q: Tensor,
    g_k: Tensor,
    heads: NormedHeads,
    rotation: RopeTables,
    norm: HeadNorm,
) -> None:
    plan, shared, sizes = _tiled(launcher, launcher.tiles.normed_backward, heads.q, heads.k, rotation)
    (d_q, d_k, d_weights), partials = out, None
    if d_weights is not None:
        plan = plan._replace(programs=min(plan.programs, _PER_CORE * launcher.profile.cores))
        partials = d_weights.new_empty(plan.programs, *d_weights.shape)
    q_sums, k_sums = (None, None) if partials is None else partials.unbind(1)
    q = *_operand(heads.q, d_q), *_strided(g_q), heads.q_weight.contiguous(), q_sums
    k = *_operand(heads.k, d_k), *_strided(g_k), heads.k_weight.contiguous(), k_sums
    launcher.launch(launcher.kernels._normed_rope, plan, *q, *k, *shared, norm.eps, norm.offset, **sizes)
    if partials is not None:
        torch.sum(partials, 0, out=d_weights)


def _tiled(
    launcher: Launcher[RopeTiles], tile: Tile, q: Tensor, k: Tensor, rotation: RopeTables
) -> tuple[Plan, tuple[Any, ...], dict[str, Any]]:
    """Return the plan, and the arguments and constants that both kernels take."""
    (batch, _, length, channels), (cos, sin) = q.shape, rotation[:2]
    if cos.stride(2) != 1 or cos.stride() != sin.stride():
        cos, sin = cos.contiguous(), sin.contiguous()
    tables, pairs = cos.shape[0], cos.shape[2] if rotation.half_tables else cos.shape[2] // 2
    room = max(1, tile.block // next_power_of_2(channels))
    q_heads, k_heads = min(room, next_power_of_2(q.shape[1])), min(room, next_power_of_2(k.shape[1]))
    rows = room // max(q_heads, k_heads)
    steps = ceil_div(length, rows)
    programs = min(batch * steps, launcher.profile.max_programs)
    plan = Plan(programs, next_power_of_2(pairs), tile.warps, rows=rows)
    shared = cos, sin, cos.stride(0) if tables > 1 else 0, cos.stride(1), batch, length, steps
    return plan, shared, {"HALF": pairs, "Q_HEADS": q_heads, "K_HEADS": k_heads}


def _strided(x: Tensor) -> tuple[Tensor | int, ...]:
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, *x.stride()[:3]


def _operand(x: Tensor, out: Tensor | None) -> tuple[Tensor | int | None, ...]:
    if out is None or not out.numel():
        return None, 0, 0, 0, None, 0, 0, 0
    return *_strided(x), out, *out.stride()[1:3], x.shape[1]
