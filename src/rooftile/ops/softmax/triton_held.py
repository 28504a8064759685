"""The Triton kernel in which a team of programs holds each row, and reads it once."""

import triton
import triton.language as tl

from rooftile.ops.softmax.triton import _result, _term
from rooftile.tiles import triton as tiles
from rooftile.tiles import triton_teams as teams


@triton.jit
def _load(
    x: tl.tensor, at: tl.tensor, grad: tl.tensor, grad_at: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the held operands. In forward there is only one, which stands for both."""
    v = tl.load(x + at, mask, tiles.NEG_INF if grad is None else 0.0)
    return v, v if grad is None else tl.load(grad + grad_at, mask, 0.0)


@triton.jit
def _summary(held: tl.tuple, grad: tl.tensor, LOG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the maximum and sum. In backward every maximum is the same, so sums simply add."""
    if grad is None:
        peak = tl.maximum(tl.max(teams.widened(held[0]), 0), tiles.LOWEST)
        total = tl.sum(tiles.exp(teams.widened(held[0]) - peak), 0)
    else:
        total = tl.sum(_term(teams.widened(held[0]), teams.widened(held[1]), LOG), 0)
        peak = tl.full([], 1.0, tl.float32)
    return peak, total


@triton.jit
def _mapped(
    held: tl.tuple, grad: tl.tensor, peak: tl.tensor, total: tl.tensor, LOG: tl.constexpr
) -> tl.tensor:
    return _result(teams.widened(held[0]), None if grad is None else teams.widened(held[1]), peak, total, LOG)


@triton.jit(do_not_specialize=["tasks", "parts", "patience"])
def _held_rows(
    x: tl.tensor, x_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, out: tl.tensor, width: tl.tensor,
    board: tl.tensor, tasks: tl.tensor, parts: tl.tensor, patience: tl.tensor, LOG: tl.constexpr, RAGGED: tl.constexpr,
    QUEUED: tl.constexpr, THREADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Handle rows whose alignment is that of the output's rows. The first part also covers the unaligned ends."""
    first_turn, last_turn, step = teams.turns(board, QUEUED)
    for turn in range(first_turn, last_turn, step):
        task = teams.task_of(board, turn, QUEUED)
        row, part, head, length = (task // parts).to(tl.int64), task % parts, 0, tiles.aligned(width)
        if RAGGED:
            head, length, edges = tiles.split_row(row * width, width)
        cols = part * BLOCK + tl.arange(0, BLOCK)
        at, grad_at = tiles.aligned(row * x_stride + head), tiles.aligned(row * grad_stride + head)
        body = _load(x, at + cols, grad, grad_at + cols, cols < length)
        peak, total = _summary(body, grad, LOG)
        if RAGGED:
            in_ends = edges < tl.where(part == 0, width, 0)
            ends = _load(x, row * x_stride + edges, grad, row * grad_stride + edges, in_ends)
            end_peak, end_total = _summary(ends, grad, LOG)
            peak, total = tiles.softmax_join(peak, total, end_peak, end_total)
        met, peak, total = teams.meet(board, task, tasks, parts, patience, peak, total, THREADS)
        if met:
            out_at = tiles.aligned(row * width + head)
            tl.store(out + out_at + cols, _mapped(body, grad, peak, total, LOG), cols < length)
            if RAGGED:
                tl.store(out + row * width + edges, _mapped(ends, grad, peak, total, LOG), in_ends)
