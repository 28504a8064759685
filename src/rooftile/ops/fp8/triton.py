"""The Triton back end.

Magnitudes are compared by their bits, as integers. That keeps their order and puts NaN on top, where a floating-point
maximum would skip it, and it is what an atomic can do.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rooftile.runtime import layout, tiling
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import launch, wanted
from rooftile.tiles import triton as tiles

_INF = tl.constexpr(float("inf"))


def amax(input: Tensor, atomic: bool, out: Tensor) -> None:
    partials = _first_stage(input, atomic, out)
    if partials is not out:
        _second_stage(partials, out, None, None)


def quantize(
    input: Tensor, known_amax: Tensor | None, atomic: bool, dtype: torch.dtype | None, wide_range: bool,
    amax_epsilon: float, power_of_two: bool, needs: list[bool], multiple: int,
    data: Tensor, transposed: Tensor, scale_inv: Tensor, largest: Tensor,
) -> None:  # fmt: skip
    profile, scale = profile_for(input.device), scale_inv.new_empty(2)
    partials = _first_stage(input, atomic, scale.new_empty(())) if known_amax is None else known_amax
    _second_stage(partials, largest, scale, scale_inv, torch.finfo(data.dtype).max, amax_epsilon, power_of_two)
    if not input.numel():
        return
    if not needs[1] and data.shape == input.shape and input.is_contiguous():
        # As one row, any width gets wide loads and full tiles.
        pieces = [(input.view(1, -1)[:, part], data.view(1, -1)[:, part]) for part in layout.flat_parts(data.numel())]
    else:
        pieces = [(layout.matrix(input), data)]
    for x, out in pieces:
        rows, width = (tiling.round_up(size, multiple) if needs[1] or out is data else size for size in x.shape)
        operands, vec = layout.strided(x)
        plan = (
            tiling.transposing(profile, rows, width) if needs[1] else tiling.tiled(profile, profile.cast, rows, width)
        )
        launch(
            _cast, plan, x.device, *operands, *x.shape, scale, wanted(out), wanted(transposed), rows, width,
            tiling.ceil_div(width, plan.block), VEC=vec, OUT_VEC=_vector(width),
            TRANSPOSED_VEC=needs[1] and _vector(rows),
        )  # fmt: skip


def _vector(size: int) -> int:
    """Sixteen bytes are sixteen elements here."""
    return 16 if size % 16 == 0 else layout.vector(size)


def _first_stage(input: Tensor, atomic: bool, slot: Tensor) -> Tensor:
    """Magnitudes of which the largest is the input's: one for each program, or by atomics only `slot`."""
    profile = profile_for(input.device)
    # The order plays no part, so a transposed tensor is as good as a dense one.
    x = input.permute(sorted(range(input.dim()), key=input.stride, reverse=True))
    pieces = (
        [x.view(1, -1)[:, part] for part in layout.flat_parts(x.numel())] if x.is_contiguous() else [layout.matrix(x)]
    )
    plans = [tiling.whole_tensor(profile, *piece.shape) for piece in pieces]
    count = sum(plan.programs for plan in plans)
    atomic = atomic and profile.atomics and count > 1
    partials = slot.zero_() if atomic else slot if count == 1 else slot.new_empty(count)
    for number, (piece, plan) in enumerate(zip(pieces, plans, strict=True)):
        operands, vec = layout.strided(piece)
        launch(
            _magnitudes, plan, x.device, *operands, *piece.shape, tiling.ceil_div(piece.shape[1], plan.block), partials,
            number and plans[0].programs, ATOMIC=atomic, VEC=vec,
        )  # fmt: skip
    return partials


def _second_stage(
    partials: Tensor, largest: Tensor, scale: Tensor | None, scale_inv: Tensor | None, limit: float = 0.0,
    amax_epsilon: float = 0.0, power_of_two: bool = False,
) -> None:  # fmt: skip
    plan = tiling.Plan(1, *profile_for(partials.device).scan)
    args = partials, partials.numel(), largest, scale, scale_inv, limit, amax_epsilon
    launch(_finish, plan, partials.device, *args, POWER_OF_TWO=power_of_two)


@triton.jit(do_not_specialize=["x_stride", "rows", "width", "blocks", "first"])
def _magnitudes(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, partials: tl.tensor,
    first: tl.tensor, ATOMIC: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    largest = tl.zeros([ROWS, BLOCK // 8], tl.int32)
    # Stepping a tile's place costs less than dividing for it.
    step, block = tiles.program() // blocks, tiles.program() % blocks
    down, across = tl.num_programs(0) // blocks, tl.num_programs(0) % blocks
    for _ in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
        bits = tiles.load_tile(x, x_stride, row, cols, mask, VEC).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        largest = tl.maximum(largest, tl.max(tl.reshape(bits, [ROWS, BLOCK // 8, 8]), 2))
        wraps = block + across >= blocks
        step, block = step + down + wraps, block + across - tl.where(wraps, blocks, 0)
    slots = partials.to(tl.pointer_type(tl.int32), bitcast=True)
    if ATOMIC:
        tl.atomic_max(slots, tl.max(largest), sem="relaxed")
    else:
        tl.store(slots + first + tl.program_id(0), tl.max(largest))


@triton.jit(do_not_specialize=["count"])
def _finish(
    partials: tl.tensor, count: tl.tensor, largest: tl.tensor, scale: tl.tensor, scale_inv: tl.tensor, limit: tl.tensor,
    amax_epsilon: tl.tensor, POWER_OF_TWO: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    bits = tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        bits = tl.maximum(
            bits, tl.where(at < count, tl.load(partials + at, mask=at < count).to(tl.int32, bitcast=True), 0)
        )
    a = tl.max(bits).to(tl.float32, bitcast=True)
    tl.store(largest, a)
    if scale is not None:
        a = tl.where(a < amax_epsilon, amax_epsilon, a)
        factor = tl.minimum(tl.div_rn(tl.cast(limit, tl.float32), a), -tiles.LOWEST)
        if POWER_OF_TWO:
            factor = (factor.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        factor = tl.where((a > 0) & (a < _INF), factor, 1.0)
        tl.store(scale + tl.arange(0, 2), factor)
        tl.store(scale_inv, tl.div_rn(1.0, factor))


@triton.jit(do_not_specialize=["x_stride", "rows", "width", "out_rows", "out_width", "blocks"])
def _cast(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, scale: tl.tensor, out: tl.tensor,
    transposed: tl.tensor, out_rows: tl.tensor, out_width: tl.tensor, blocks: tl.tensor, VEC: tl.constexpr,
    OUT_VEC: tl.constexpr, TRANSPOSED_VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Triton's cast saturates. The tiles go backwards, so as to begin with what the first stage left in the cache."""
    count = tiles.tile_count(out_rows, blocks, ROWS)
    for turn in range(tiles.program(), count, tl.num_programs(0)):
        step, block = (count - 1 - turn) // blocks, (count - 1 - turn) % blocks
        row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
        v = tiles.load_tile(x, x_stride, row, cols, mask, VEC)
        _, _, mask = tiles.place(step, block, out_rows, out_width, ROWS, BLOCK, OUT_VEC)
        tiles.store_tile(out, out_width, row, cols, mask, OUT_VEC, v * tl.load(scale))
        if transposed is not None:
            # A second copy of the scale keeps the two casts apart. Where one cast feeds both a wide store and a
            # transposition, the assembler in Triton 3.6 gives the transposition garbage.
            row, cols, mask = tiles.place(block, step, out_width, out_rows, BLOCK, ROWS, TRANSPOSED_VEC)
            flipped = tl.trans(v) * tl.load(scale + 1)
            tiles.store_tile(transposed, out_rows, row, cols, mask, TRANSPOSED_VEC, flipped)
