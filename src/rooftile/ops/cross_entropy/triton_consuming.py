"""The Triton kernel that does forward and backward in one visit to each row."""

import triton
import triton.language as tl

from rooftile.ops.cross_entropy.triton import _factors, _label_of, _scaled, _score_row, _write_gradient
from rooftile.tiles import triton as tiles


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
