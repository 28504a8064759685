"""The Triton kernels."""

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles


@triton.jit
def _scaled(x: tl.tensor, logit_scale: tl.tensor) -> tl.tensor:
    if logit_scale is not None:
        x *= logit_scale
    return x


@triton.jit
def _capped(z: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if softcap is not None:
        z = softcap * tiles.tanh(z * (1 / softcap))
    return z


@triton.jit
def _times_slope(value: tl.tensor, z: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Carry a gradient back through the cap that gave z."""
    if softcap is not None:
        t = z * (1 / softcap)
        value *= 1 - t * t
    return value


@triton.jit
def _probability(z: tl.tensor, peak: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    return tl.exp2((z - peak) * tiles.LOG2E - log_total * tiles.LOG2E)


@triton.jit
def _finite(log: tl.tensor) -> tl.tensor:
    """Clamp a logarithm, so that its product with its own exponential is never NaN."""
    return tl.maximum(log, -1e4)


@triton.jit
def _moment(moment: tl.tensor, total: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Return sum(s * exp(s)) after adding `shift` to every s, given that sum and sum(exp(s)) from before."""
    terms = total * _finite(shift)
    if moment is not None:
        terms += moment
    return terms * tiles.exp(shift)


@triton.jit
def _scan(
    x: tl.tensor, col_stride: tl.tensor, weight: tl.tensor, head: tl.tensor, lanes: tl.tensor, length: tl.tensor,
    limit: tl.tensor, pivot: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor, SMOOTH: tl.constexpr,
    PREDICT: tl.constexpr, ENTROPY: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Reduce the columns below `limit` that `lanes` covers as it steps through `length`. x points at class `head`.

    Return the softmax state, its moment, the weighted sum of pivot - z, the largest logit and its first class.
    """
    LANES: tl.constexpr = lanes.shape[0]
    peak, total = tiles.softmax_start(LANES, 128 // x.dtype.element_ty.primitive_bitwidth)
    moment, spread = total, tl.zeros([LANES], tl.float32)
    top = tl.full([LANES], tiles.NEG_INF, tl.float32)
    top_col = tl.zeros([LANES], tl.int32)
    for first in range(0, length, LANES):
        cols = first + lanes
        mask = cols < limit
        z = _scaled(tiles.load_columns(x, cols, col_stride, mask), logit_scale)
        if PREDICT:
            # Before the cap, which would tie all large logits.
            higher = mask & (z > top)
            top, top_col = tl.where(higher, z, top), tl.where(higher, cols, top_col)
        z = _capped(z, softcap)
        groups = tl.reshape(tl.where(mask, z, tiles.NEG_INF), [peak.shape[0], LANES // peak.shape[0]])
        higher, more = tiles.softmax_update(peak, total, groups, 1)
        if ENTROPY:
            moment = _moment(moment, total, peak - higher) + tl.sum(_moment(None, 1.0, groups - higher[:, None]), 1)
        peak, total = higher, more
        if SMOOTH:
            term = pivot - z
            if weight is not None:
                term *= tl.load(weight + head + cols, mask=mask)
            spread += tl.where(mask, term, 0.0)
    row_peak, row_total = tiles.softmax_finish(peak, total)
    highest = tl.max(top, 0)
    best = head + tl.min(tl.where(top == highest, top_col, limit), 0)
    return row_peak, row_total, tl.sum(_moment(moment, total, peak - row_peak), 0), tl.sum(spread, 0), highest, best


@triton.jit
def _score_row(
    logits: tl.tensor, starts: tl.tensor, stride: tl.tensor, col_stride: tl.tensor, row: tl.tensor, width: tl.tensor,
    labels: tl.tensor, weight: tl.tensor, mean_weight: tl.tensor, ignore_index: tl.tensor, smoothing: tl.tensor,
    logit_scale: tl.tensor, softcap: tl.tensor, losses: tl.tensor, stats: tl.tensor, predictions: tl.tensor,
    entropies: tl.tensor, ADJACENT: tl.constexpr, RAGGED: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Write the row's results, and return its two statistics."""
    SMOOTH: tl.constexpr = smoothing is not None
    PREDICT: tl.constexpr = predictions is not None
    ENTROPY: tl.constexpr = entropies is not None
    label = tl.load(labels + row)
    kept = label != ignore_index
    valid = (label >= 0) & (label < width)
    tl.device_assert(valid | ~kept, "target must be in [0, classes) or equal ignore_index")
    # A bad label must not give a finite loss, even with asserts off.
    loss = tl.where(kept, float("nan"), 0.0)
    peak, log_total, entropy, best = loss, loss, loss, tl.full([], -1, tl.int32)
    if kept & valid:
        start = tiles.row_start(starts, stride, row)
        chosen = _capped(_scaled(tl.load(logits + start + label * col_stride).to(tl.float32), logit_scale), softcap)
        # Smoothing sums distances from a logit of the row, so that a large common offset cancels exactly.
        pivot = tl.where(tl.abs(chosen) < 1e30, chosen, 0.0)
        head, length, body = 0, width, start
        if RAGGED:
            head, length, edges = tiles.split_row(start, width)
        if ADJACENT:
            body = tiles.aligned(start + head)
        peak, total, moment, spread, top, best = _scan(
            logits + body, col_stride, weight, head, tl.arange(0, BLOCK), length, length,
            pivot, logit_scale, softcap, SMOOTH, PREDICT, ENTROPY,
        )
        if RAGGED:
            edge_peak, edge_total, edge_moment, edge_spread, edge_top, edge_best = _scan(
                logits + start, 1, weight, 0, edges, 1, width, pivot, logit_scale, softcap, SMOOTH, PREDICT, ENTROPY
            )
            higher, more = tiles.softmax_join(peak, total, edge_peak, edge_total)
            moment = _moment(moment, total, peak - higher) + _moment(edge_moment, edge_total, edge_peak - higher)
            peak, total = higher, more
            spread += edge_spread
            best = tl.where((edge_top > top) | ((edge_top == top) & (edge_best < best)), edge_best, best)

        log_total = tl.log(total)
        loss, entropy = peak - chosen + log_total, log_total - moment / total
        if weight is not None:
            loss *= tl.load(weight + label)
        if SMOOTH:
            uniform = peak - pivot + log_total
            if weight is not None:
                uniform *= tl.load(mean_weight)
            loss = (1 - smoothing) * loss + smoothing * (uniform + spread / width)
    tl.store(losses + row, loss)
    tl.store(stats + 2 * row, peak)
    tl.store(stats + 2 * row + 1, log_total)
    if PREDICT:
        tl.store(predictions + row, best)
    if ENTROPY:
        tl.store(entropies + row, entropy)
    return peak, log_total


@triton.jit(
    do_not_specialize=["rows", "ignore_index"],
    do_not_specialize_on_alignment=["labels", "losses", "stats", "entropies"],
)
def _forward(
    logits: tl.tensor, starts: tl.tensor, stride: tl.tensor, col_stride: tl.tensor, rows: tl.tensor, width: tl.tensor,
    labels: tl.tensor, weight: tl.tensor, mean_weight: tl.tensor, ignore_index: tl.tensor, smoothing: tl.tensor,
    logit_scale: tl.tensor, softcap: tl.tensor, losses: tl.tensor, stats: tl.tensor, predictions: tl.tensor,
    entropies: tl.tensor, ADJACENT: tl.constexpr, RAGGED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    for row in range(tiles.program(), rows, tl.num_programs(0)):
        _score_row(
            logits, starts, stride, col_stride, row, width, labels, weight, mean_weight, ignore_index, smoothing,
            logit_scale, softcap, losses, stats, predictions, entropies, ADJACENT, RAGGED, BLOCK,
        )


@triton.jit
def _factors(
    d_loss: tl.tensor, label: tl.tensor, width: tl.tensor, weight: tl.tensor, mean_weight: tl.tensor,
    smoothing: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the factors in a row's gradient, d_lse * softmax[j] - d_label * [j == label] - d_each * weight[j]."""
    d_label, d_each = d_loss, 0.0
    if weight is not None:
        d_label *= tl.load(weight + label)
    d_lse = d_label
    if smoothing is not None:
        d_label *= 1 - smoothing
        d_each = d_loss * smoothing / width
        if weight is None:
            d_lse = d_loss
        else:
            d_lse = d_label + d_loss * smoothing * tl.load(mean_weight)
    return d_lse, d_label, d_each


@triton.jit
def _label_of(labels: tl.tensor, row: tl.tensor, width: tl.tensor, ignore_index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return a label that is safe to index with, and whether the row is non-ignored."""
    label = tl.load(labels + row)
    return tl.where((label >= 0) & (label < width), label, 0).to(tl.int32), label != ignore_index


@triton.jit
def _write_gradient(
    x: tl.tensor, col_stride: tl.tensor, out: tl.tensor, weight: tl.tensor, head: tl.tensor, cols: tl.tensor,
    limit: tl.tensor, kept: tl.tensor, label: tl.tensor, peak: tl.tensor, log_total: tl.tensor, d_lse: tl.tensor,
    d_label: tl.tensor, d_each: tl.tensor, d_entropy: tl.tensor, entropy: tl.tensor, logit_scale: tl.tensor,
    softcap: tl.tensor, SMOOTH: tl.constexpr, EVICT: tl.constexpr = False,
) -> None:
    """Write the gradient of the columns below `limit`. x and out point at class `head`."""
    EVICTION: tl.constexpr = "evict_first" if EVICT else ""
    mask = cols < limit
    z = tl.load(x + cols.to(tl.int64) * col_stride, mask=tiles.only_if(kept, mask), eviction_policy=EVICTION)
    z = _capped(_scaled(z.to(tl.float32), logit_scale), softcap)
    if d_entropy is not None:
        d_lse -= d_entropy * (_finite(z - peak) - log_total + entropy)
    grad = d_lse * _probability(z, peak, log_total)
    grad = tl.where(cols == label - head, grad - d_label, grad)
    if SMOOTH:
        if weight is None:
            grad -= d_each
        else:
            grad -= d_each * tl.load(weight + head + cols, mask=mask)
    tl.store(out + cols, tl.where(kept, _times_slope(grad, z, softcap), 0.0), mask=mask, eviction_policy=EVICTION)


@triton.jit(
    do_not_specialize=["rows", "ignore_index", "d_loss_stride", "d_square_stride"],
    do_not_specialize_on_alignment=["labels", "stats", "d_losses", "d_squares", "d_entropies"],
)
def _backward(
    logits: tl.tensor, starts: tl.tensor, stride: tl.tensor, col_stride: tl.tensor, rows: tl.tensor, width: tl.tensor,
    labels: tl.tensor, weight: tl.tensor, mean_weight: tl.tensor, ignore_index: tl.tensor, smoothing: tl.tensor,
    logit_scale: tl.tensor, softcap: tl.tensor, stats: tl.tensor, d_losses: tl.tensor, d_squares: tl.tensor,
    d_entropies: tl.tensor, d_loss_stride: tl.tensor, d_square_stride: tl.tensor, out: tl.tensor, out_stride: tl.tensor,
    SHARDED: tl.constexpr, IN_STEP: tl.constexpr, RAGGED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    SMOOTH: tl.constexpr = smoothing is not None
    blocks = tl.cdiv(width, BLOCK)
    for tile in range(tiles.program(), rows.to(tl.int64) * blocks, tl.num_programs(0)):
        row = tl.cast(tile, tl.int64) // blocks
        block = (tile - row * blocks).to(tl.int32)
        label, kept = _label_of(labels, row, width, ignore_index)
        own = stats + (5 if SHARDED else 2) * row
        peak, log_total = tl.load(own), tl.load(own + 1)
        d_loss = _scaled(tl.load(d_losses + row * d_loss_stride), logit_scale)
        if SHARDED:
            d_label, d_lse, d_each = d_loss * tl.load(own + 2), d_loss * tl.load(own + 3), d_loss * tl.load(own + 4)
        else:
            d_lse, d_label, d_each = _factors(d_loss, label, width, weight, mean_weight, smoothing)
        if d_squares is not None:
            d_lse += _scaled(tl.load(d_squares + row * d_square_stride), logit_scale) * 2 * (peak + log_total)
        d_entropy, entropy = None, None
        if d_entropies is not None:
            d_entropy = _scaled(tl.load(d_entropies + 2 * row), logit_scale)
            entropy = tl.load(d_entropies + 2 * row + 1)

        start, out_start = tiles.row_start(starts, stride, row), row * out_stride
        head, length = 0, width
        if RAGGED:
            head, length, edges = tiles.split_row(out_start, width)
        body = start + tl.cast(head, tl.int64) * col_stride
        if IN_STEP:
            body = tiles.aligned(body)
        _write_gradient(
            logits + body, col_stride, out + tiles.aligned(out_start + head), weight, head,
            block * BLOCK + tl.arange(0, BLOCK), length,
            kept, label, peak, log_total, d_lse, d_label, d_each, d_entropy, entropy, logit_scale, softcap, SMOOTH,
        )
        if RAGGED:
            if block == blocks - 1:
                _write_gradient(
                    logits + start, col_stride, out + out_start, weight, 0, edges, width,
                    kept, label, peak, log_total, d_lse, d_label, d_each, d_entropy, entropy, logit_scale, softcap,
                    SMOOTH,
                )
