"""The Triton kernels that do forward and backward in one visit to each row."""

import triton
import triton.language as tl

from rooftile.ops.cross_entropy.triton import (
    _capped,
    _factors,
    _label_of,
    _probability,
    _scaled,
    _score_row,
    _times_slope,
    _write_gradient,
)
from rooftile.tiles import triton as tiles
from rooftile.tiles import triton_teams as teams


@triton.jit(do_not_specialize=["rows", "ignore_index"], do_not_specialize_on_alignment=["labels", "losses", "stats"])
def _consume(
    logits: tl.tensor, rows: tl.tensor, width: tl.tensor, labels: tl.tensor, weight: tl.tensor, mean_weight: tl.tensor,
    ignore_index: tl.tensor, smoothing: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor, losses: tl.tensor,
    stats: tl.tensor, predictions: tl.tensor, d_loss: tl.tensor, d_square: tl.tensor, out: tl.tensor,
    at_labels: tl.tensor, RAGGED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Score dense logits, and write their gradient to `out`, which may be the logits themselves.

    The second pass over a row goes backwards, so that it finds the row in the cache.
    """
    SMOOTH: tl.constexpr = smoothing is not None
    for row in range(tiles.program(), rows, tl.num_programs(0)):
        peak, log_total = _score_row(
            logits, None, width, 1, row, width, labels, weight, mean_weight, ignore_index, smoothing, logit_scale,
            softcap, losses, stats, predictions, None, True, RAGGED, BLOCK,
        )
        label, kept = _label_of(labels, row, width, ignore_index)
        d_lse, d_label, d_each = _factors(
            _scaled(tl.load(d_loss), logit_scale), label, width, weight, mean_weight, smoothing
        )
        if d_square is not None:
            d_lse += _scaled(tl.load(d_square), logit_scale) * 2 * (peak + log_total)
        start, head, length = tiles.row_start(None, width, row), 0, width
        _write_gradient(
            logits + start + label, 1, at_labels + row, weight, label, tl.arange(0, 1), 1,
            kept, label, peak, log_total, d_lse, d_label, d_each, None, None, logit_scale, softcap, SMOOTH,
        )
        # Every thread reads the label's logit, so none may write before all have.
        tl.debug_barrier()
        if RAGGED:
            head, length, edges = tiles.split_row(start, width)
            _write_gradient(
                logits + start, 1, out + start, weight, 0, edges, width,
                kept, label, peak, log_total, d_lse, d_label, d_each, None, None, logit_scale, softcap, SMOOTH,
            )
        body, blocks = tiles.aligned(start + head), tl.cdiv(length, BLOCK)
        for block in range(0, blocks):
            _write_gradient(
                logits + body, 1, out + body, weight, head, (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK), length,
                kept, label, peak, log_total, d_lse, d_label, d_each, None, None, logit_scale, softcap, SMOOTH,
                EVICT=True,
            )


@triton.jit
def _logits(held: tl.tensor, mask: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    z = teams.widened(held)
    if logit_scale is not None or softcap is not None:
        z = tl.where(mask, _capped(_scaled(z, logit_scale), softcap), tiles.NEG_INF)
    return z


@triton.jit
def _summary(
    held: tl.tensor, mask: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    peak = tl.maximum(tl.max(_logits(held, mask, logit_scale, softcap)), tiles.LOWEST)
    return peak, tl.sum(tiles.exp(_logits(held, mask, logit_scale, softcap) - peak))


@triton.jit
def _gradient(
    z: tl.tensor, peak: tl.tensor, log_total: tl.tensor, d_lse: tl.tensor, d_label: tl.tensor, softcap: tl.tensor
) -> tl.tensor:
    grad = d_lse * _probability(z, peak, log_total) - d_label
    # An ignored row's logits are all -inf.
    return grad if softcap is None else _times_slope(grad, tl.maximum(z, -softcap), softcap)


@triton.jit(
    do_not_specialize=["rows", "ignore_index", "tasks", "parts", "patience"],
    do_not_specialize_on_alignment=["labels", "losses", "stats"],
)
def _consume_held(
    logits: tl.tensor, rows: tl.tensor, width: tl.tensor, labels: tl.tensor, weight: tl.tensor, mean_weight: tl.tensor,
    ignore_index: tl.tensor, smoothing: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor, losses: tl.tensor,
    stats: tl.tensor, predictions: tl.tensor, d_loss: tl.tensor, d_square: tl.tensor, out: tl.tensor,
    at_labels: tl.tensor, board: tl.tensor, tasks: tl.tensor, parts: tl.tensor, patience: tl.tensor,
    RAGGED: tl.constexpr, QUEUED: tl.constexpr, THREADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Like `_consume` with no smoothing and no predictions, but a team of programs holds each row, and reads it once.

    The program that holds the label's logit writes the row's results. The first one also holds the unaligned ends.
    """
    first_turn, last_turn, step = teams.turns(board, QUEUED)
    for turn in range(first_turn, last_turn, step):
        task = teams.task_of(board, turn, QUEUED)
        row, part, head, length = (task // parts).to(tl.int64), task % parts, 0, tiles.aligned(width)
        label, kept = _label_of(labels, row, width, ignore_index)
        valid, start = tl.load(labels + row) == label, row * width
        tl.device_assert(valid | ~kept, "target must be in [0, classes) or equal ignore_index")
        if RAGGED:
            head, length, edges = tiles.split_row(start, width)
        cols, body = part * BLOCK + tl.arange(0, BLOCK), tiles.aligned(start + head)
        read = cols < tl.where(kept, length, 0)
        held = tl.load(logits + body + cols, read, tiles.NEG_INF)
        has_label = part == tl.where((label >= head) & (label < head + length), (label - head) // BLOCK, 0)
        chosen = tl.load(logits + start + label, has_label, 0.0).to(tl.float32)
        peak, total = _summary(held, read, logit_scale, softcap)
        if RAGGED:
            read_ends = edges < tl.where(kept & (part == 0), width, 0)
            ends = tl.load(logits + start + edges, read_ends, tiles.NEG_INF)
            end_peak, end_total = _summary(ends, read_ends, logit_scale, softcap)
            peak, total = tiles.softmax_join(peak, total, end_peak, end_total)
        met, peak, total = teams.meet(board, task, tasks, parts, patience, peak, total, THREADS)
        peak, log_total = tl.where(kept, peak, 0.0), tl.log(tl.where(kept, total, 1.0))
        if met:
            # A bad label must not give a finite loss, even with asserts off.
            log_total = tl.where(valid | ~kept, log_total, float("nan"))
            d_lse, d_label, _ = _factors(_scaled(tl.load(d_loss), logit_scale), label, width, weight, None, None)
            if d_square is not None:
                d_lse += _scaled(tl.load(d_square), logit_scale) * 2 * (peak + log_total)
            d_lse = tl.where(kept, d_lse, 0.0)
            grad = _gradient(_logits(held, read, logit_scale, softcap), peak, log_total, d_lse, 0.0, softcap)
            tl.store(out + body + cols, grad, cols < length)
            if RAGGED:
                end_logits = _logits(ends, read_ends, logit_scale, softcap)
                at_ends = _gradient(end_logits, peak, log_total, d_lse, 0.0, softcap)
                tl.store(out + start + edges, at_ends, edges < tl.where(part == 0, width, 0))
            if has_label:
                z = _capped(_scaled(chosen, logit_scale), softcap)
                entry = tl.where(kept, _gradient(z, peak, log_total, d_lse, d_label, softcap), 0.0)
                loss = (peak - z + log_total) * (1.0 if weight is None else tl.load(weight + label))
                tl.store(losses + row, tl.where(kept, loss, 0.0))
                tl.store(stats + 2 * row, peak)
                tl.store(stats + 2 * row + 1, log_total)
                tl.store(at_labels + row, entry)
                # The label's entry replaces the one that another thread has just written.
                tl.debug_barrier()
                tl.store(out + start + label, entry)
