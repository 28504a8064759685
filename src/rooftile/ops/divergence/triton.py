"""The Triton kernels. q is the student's distribution, p the teacher's, and m their mixture."""

import triton
import triton.language as tl

from rooftile.ops.divergence import rows as per_row
from rooftile.tiles import triton as tiles

_STATS = tl.constexpr(per_row.STATS)
_LARGEST_GAP = tl.constexpr(per_row.LARGEST_GAP)


@triton.jit
def _row(x: tl.tensor, starts: tl.tensor, stride: tl.tensor, row: tl.tensor, VEC: tl.constexpr) -> tl.tensor:
    return x + tiles.row_start(starts, stride, row) // VEC * VEC


@triton.jit
def _logits(
    row: tl.tensor, step: tl.tensor, cols: tl.tensor, inside: tl.tensor, scale: tl.tensor, cap: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Transformed, and -inf past the row's end; and the transform's slope."""
    z, slope = tiles.load_columns(row, cols, step, inside) * scale, scale
    if cap is not None:
        tanh, steepness = tiles.tanh_and_slope(z * (1 / cap))
        z, slope = cap * tanh, scale * steepness
    return tl.where(inside, z, tiles.NEG_INF), slope


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """With no libdevice. Near 0, where 1 + x would round x away, it is the series of 2 atanh(x / (2 + x))."""
    s = x / (2 + x)
    series = 2 * s * (1 + s * s * (1 / 3 + s * s * (1 / 5 + s * s * (1 / 7))))
    return tl.where(tl.abs(x) < 0.25, series, tl.log(1 + x))


@triton.jit
def _log_ratios(
    log_q: tl.tensor, log_p: tl.tensor, share: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of q and of p, to what each is compared with. `share` is the smaller of their shares of m.

    m is close to the side with the larger share, so their ratio comes from log1p, and not from a difference of logs.
    """
    gap = tl.where(log_p == log_q, 0.0, log_p - log_q)
    if KIND == "forward" or KIND == "reverse":
        of_q, of_p = -gap, gap
    else:
        gap = tl.where(gap > _LARGEST_GAP, _LARGEST_GAP, tl.where(gap < -_LARGEST_GAP, -_LARGEST_GAP, gap))
        if KIND == "near student":
            of_q = -_log1p(share * (tiles.exp(gap) - 1))
            of_p = of_q + gap
        else:
            of_p = -_log1p(share * (tiles.exp(-gap) - 1))
            of_q = of_p - gap
    return of_q, of_p


@triton.jit
def _weighted(probability: tl.tensor, value: tl.tensor) -> tl.tensor:
    """An impossible class adds nothing, even where its value is infinite. A NaN stays."""
    return tl.where(probability == 0, 0.0, probability * value)


@triton.jit(do_not_specialize=["rows"])
def _divergences(
    student: tl.tensor, s_starts: tl.tensor, s_stride: tl.tensor, s_step: tl.tensor, s_scale: tl.tensor,
    s_cap: tl.tensor, teacher: tl.tensor, t_starts: tl.tensor, t_stride: tl.tensor, t_step: tl.tensor,
    t_scale: tl.tensor, t_cap: tl.tensor, kept: tl.tensor, labels: tl.tensor, rows: tl.tensor, classes: tl.tensor,
    share: tl.tensor, q_weight: tl.tensor, p_weight: tl.tensor, alpha: tl.tensor, temperature: tl.tensor,
    losses: tl.tensor, entropies: tl.tensor, stats: tl.tensor, KIND: tl.constexpr, VEC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A first pass over a row normalises both sides, and a second one compares them."""
    for number in range(tiles.program(), rows, tl.num_programs(0)):
        row = tl.cast(number, tl.int64)
        s_row, t_row = _row(student, s_starts, s_stride, row, VEC), _row(teacher, t_starts, t_stride, row, VEC)
        is_kept = tl.load(kept + row) != 0
        width = tl.where(is_kept, classes, 0) // VEC * VEC
        s_peaks, s_totals = tiles.softmax_start(BLOCK, 8)
        t_peaks, t_totals = tiles.softmax_start(BLOCK, 8)
        for left in range(0, width, BLOCK):
            groups = left + 8 * tl.arange(0, BLOCK // 8)[:, None] + tl.arange(0, 8)[None, :]
            s_peaks, s_totals = tiles.softmax_update(
                s_peaks, s_totals, _logits(s_row, s_step, groups, groups < width, s_scale, s_cap)[0], 1
            )
            t_peaks, t_totals = tiles.softmax_update(
                t_peaks, t_totals, _logits(t_row, t_step, groups, groups < width, t_scale, t_cap)[0], 1
            )
        s_peak, s_total = tiles.softmax_finish(s_peaks, s_totals)
        t_peak, t_total = tiles.softmax_finish(t_peaks, t_totals)
        s_log, t_log = tl.log(tl.where(is_kept, s_total, 1.0)), tl.log(tl.where(is_kept, t_total, 1.0))

        zeros = tl.zeros([BLOCK], tl.float32)
        q_sums, p_sums, surprises, hard_totals, chosen = zeros, zeros, zeros, zeros, zeros
        for left in range(0, width, BLOCK):
            cols = left + tl.arange(0, BLOCK)
            z = _logits(s_row, s_step, cols, cols < width, s_scale, s_cap)[0] - s_peak
            log_q, log_p = z - s_log, _logits(t_row, t_step, cols, cols < width, t_scale, t_cap)[0] - t_peak - t_log
            of_q, of_p = _log_ratios(log_q, log_p, share, KIND)
            surprises -= _weighted(tiles.exp(log_q), log_q)
            if KIND != "forward":
                q_sums += _weighted(tiles.exp(log_q), of_q)
            if KIND != "reverse":
                p_sums += _weighted(tiles.exp(log_p), of_p)
            if labels is not None:
                hard_totals += tiles.exp(z * temperature)
                chosen += tl.where(cols == tl.load(labels + row), z * temperature, 0.0)
        centre, hard_log = tl.sum(q_sums, 0), 0.0
        loss = q_weight * centre + p_weight * tl.sum(p_sums, 0)
        if labels is not None:
            hard_log = tl.log(tl.where(is_kept, tl.sum(hard_totals, 0), 1.0))
            loss += alpha * (hard_log - tl.sum(chosen, 0))
        tl.store(losses + row, loss)
        tl.store(entropies + row, tl.sum(surprises, 0))
        own = stats + row * _STATS
        tl.store(own, tl.where(is_kept, s_peak, 0.0))
        tl.store(own + 1, s_log)
        tl.store(own + 2, tl.where(is_kept, t_peak, 0.0))
        tl.store(own + 3, t_log)
        tl.store(own + 4, centre)
        tl.store(own + 5, hard_log)


@triton.jit(do_not_specialize=["rows", "upstream_step"])
def _divergence_gradients(
    student: tl.tensor, s_starts: tl.tensor, s_stride: tl.tensor, s_step: tl.tensor, s_scale: tl.tensor,
    s_cap: tl.tensor, teacher: tl.tensor, t_starts: tl.tensor, t_stride: tl.tensor, t_step: tl.tensor,
    t_scale: tl.tensor, t_cap: tl.tensor, kept: tl.tensor, labels: tl.tensor, rows: tl.tensor, classes: tl.tensor,
    share: tl.tensor, q_weight: tl.tensor, p_weight: tl.tensor, alpha: tl.tensor, temperature: tl.tensor,
    stats: tl.tensor, upstream: tl.tensor, upstream_step: tl.tensor, out: tl.tensor, out_stride: tl.tensor,
    KIND: tl.constexpr, VEC: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """`out` may be the student's logits themselves."""
    width, blocks = classes // VEC * VEC, tl.cdiv(classes, BLOCK)
    for task in range(tiles.program(), tl.cast(rows, tl.int64) * blocks, tl.num_programs(0)):
        row, cols = tl.cast(task // blocks, tl.int64), tl.cast(task % blocks, tl.int32) * BLOCK + tl.arange(0, BLOCK)
        own, is_kept = stats + row * _STATS, tl.load(kept + row) != 0
        inside = cols < tl.where(is_kept, width, 0) // VEC * VEC
        z, slope = _logits(_row(student, s_starts, s_stride, row, VEC), s_step, cols, inside, s_scale, s_cap)
        z -= tl.load(own)
        log_p = _logits(_row(teacher, t_starts, t_stride, row, VEC), t_step, cols, inside, t_scale, t_cap)[0]
        log_q, log_p = z - tl.load(own + 1), log_p - tl.load(own + 2) - tl.load(own + 3)
        if KIND == "forward":
            d = p_weight * (tiles.exp(log_q) - tiles.exp(log_p))
        else:
            d = q_weight * _weighted(tiles.exp(log_q), _log_ratios(log_q, log_p, share, KIND)[0] - tl.load(own + 4))
        if labels is not None:
            is_label = tl.where(cols == tl.load(labels + row), 1.0, 0.0)
            d += alpha * temperature * (tiles.exp(z * temperature - tl.load(own + 5)) - is_label)
        d = tl.where(inside, d * slope * tl.load(upstream + row * upstream_step), 0.0)
        tl.store(_row(out, None, out_stride, row, VEC) + cols, d, mask=cols < width)
