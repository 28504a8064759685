"""The Triton kernels. q is the student's distribution, p the teacher's, and m their mixture."""

import triton
import triton.language as tl

from rooftile.ops.divergence import rows as per_row
from rooftile.tiles import triton as tiles

_STATS = tl.constexpr(per_row.STATS)
_LARGEST_GAP = tl.constexpr(per_row.LARGEST_GAP)
_LN2 = tl.constexpr(0.6931471805599453)
_ROOT_OF_HALF_BITS = tl.constexpr(0x3F3504F3)
_EXPONENT_BITS = tl.constexpr(-(2**23))


@triton.jit
def _row(x: tl.tensor, starts: tl.tensor, stride: tl.tensor, row: tl.tensor, VEC: tl.constexpr) -> tl.tensor:
    return x + tiles.row_start(starts, stride, row) // VEC * VEC


@triton.jit
def _logits(
    row: tl.tensor, step: tl.tensor, cols: tl.tensor, inside: tl.tensor, scale: tl.tensor, cap: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Load scaled and softcapped logits, with -inf past the row's end. Return them and the transform's derivative."""
    z, slope = tiles.load_columns(row, cols, step, inside) * scale, scale
    if cap is not None:
        tanh, steepness = tiles.tanh_and_slope(z * (1 / cap))
        z, slope = cap * tanh, scale * steepness
    return tl.where(inside, z, tiles.NEG_INF), slope


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """Return log(1 + x) for a finite x of at least -1/2, in half the instructions of `tl.log`. NaN propagates.

    1 + x is 2^k (1 + f), with f near 0. The series of 2 atanh(f / (2 + f)) then converges quickly.
    """
    bits = (1 + x).to(tl.int32, bitcast=True)
    exponent = (bits - _ROOT_OF_HALF_BITS) & _EXPONENT_BITS
    # Where k is 0, 1 + x would round a small x away.
    f = tl.where((exponent != 0) & (x == x), (bits - exponent).to(tl.float32, bitcast=True) - 1, x)
    s = f / (2 + f)
    squared = s * s
    series = s * (2 + squared * (2 / 3 + squared * (2 / 5 + squared * (2 / 7))))
    return series + exponent.to(tl.float32) * (_LN2 / 2**23)


@triton.jit
def _log_ratios(
    log_q: tl.tensor, log_p: tl.tensor, share: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the log-ratios of q and of p to what each is compared with: the other one in a KL, and otherwise m.

    `share` is the smaller of their weights in m. Since m is close to the distribution with the larger weight, their
    log-ratio is computed with log1p, and not as a difference of logs.
    """
    gap = tl.where(log_p == log_q, 0.0, log_p - log_q)
    if KIND == "forward" or KIND == "reverse":
        of_q, of_p = -gap, gap
    elif KIND == "distance":
        # |q - p| is q times the sign of that difference, plus p times the opposite sign.
        of_p = tl.where(gap > 0, 0.5, tl.where(gap < 0, -0.5, gap))
        of_q = -of_p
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
    """Return `probability * value`, or 0 where the probability is 0, even if the value there is infinite."""
    return tl.where(probability == 0, 0.0, probability * value)


@triton.jit
def _groups(left: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Return a block's column indices, with one row for each thread's 16-byte load."""
    return left + 8 * tl.arange(0, BLOCK // 8)[:, None] + tl.arange(0, 8)[None, :]


@triton.jit
def _advance(peaks: tl.tensor, z: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Advance an online softmax. Return the new maxima, the factor that rescales old sums, and z minus the maxima."""
    higher = tl.maximum(peaks, tl.max(z, 1))
    return higher, tiles.exp(peaks - higher), z - higher[:, None]


@triton.jit
def _store_row(
    losses: tl.tensor, entropies: tl.tensor, stats: tl.tensor, row: tl.tensor, is_kept: tl.tensor, loss: tl.tensor,
    entropy: tl.tensor, s_peak: tl.tensor, s_log: tl.tensor, t_peak: tl.tensor, t_log: tl.tensor, centre: tl.tensor,
    hard_log: tl.tensor,
) -> None:
    tl.store(losses + row, tl.where(is_kept, loss, 0.0))
    tl.store(entropies + row, tl.where(is_kept, entropy, 0.0))
    own = stats + row * _STATS
    tl.store(own, tl.where(is_kept, s_peak, 0.0))
    tl.store(own + 1, tl.where(is_kept, s_log, 0.0))
    tl.store(own + 2, tl.where(is_kept, t_peak, 0.0))
    tl.store(own + 3, tl.where(is_kept, t_log, 0.0))
    tl.store(own + 4, tl.where(is_kept, centre, 0.0))
    tl.store(own + 5, tl.where(is_kept, hard_log, 0.0))


@triton.jit(do_not_specialize=["rows"])
def _kls(
    student: tl.tensor, s_starts: tl.tensor, s_stride: tl.tensor, s_step: tl.tensor, s_scale: tl.tensor,
    s_cap: tl.tensor, teacher: tl.tensor, t_starts: tl.tensor, t_stride: tl.tensor, t_step: tl.tensor,
    t_scale: tl.tensor, t_cap: tl.tensor, kept: tl.tensor, labels: tl.tensor, rows: tl.tensor, classes: tl.tensor,
    share: tl.tensor, q_weight: tl.tensor, p_weight: tl.tensor, alpha: tl.tensor, temperature: tl.tensor,
    losses: tl.tensor, entropies: tl.tensor, stats: tl.tensor, KIND: tl.constexpr, VEC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute a KL in one pass over each row, as the mean gap between the logits minus the gap between logsumexps.

    Each side's running maximum is subtracted before the gap is taken, which keeps it accurate for large logits.
    """
    for number in range(tiles.program(), rows, tl.num_programs(0)):
        row = tl.cast(number, tl.int64)
        s_row, t_row = _row(student, s_starts, s_stride, row, VEC), _row(teacher, t_starts, t_stride, row, VEC)
        is_kept = tl.load(kept + row) != 0
        width = tl.where(is_kept, classes, 0) // VEC * VEC
        s_peaks, s_totals = tiles.softmax_start(BLOCK, 8)
        t_peaks, t_totals, moments, gaps, hard_totals = s_peaks, s_totals, s_totals, s_totals, s_totals
        for left in range(0, width, BLOCK):
            cols = _groups(left, BLOCK)
            s_higher, s_shrink, s = _advance(s_peaks, _logits(s_row, s_step, cols, cols < width, s_scale, s_cap)[0])
            t_higher, t_shrink, t = _advance(t_peaks, _logits(t_row, t_step, cols, cols < width, t_scale, t_cap)[0])
            q, p, s_rise, t_rise = tiles.exp(s), tiles.exp(t), s_higher - s_peaks, t_higher - t_peaks
            if KIND == "forward":
                gaps = _moved(gaps, t_totals, t_shrink, t_rise - s_rise) + tl.sum(_weighted(p, t - s), 1)
            else:
                gaps = _moved(gaps, s_totals, s_shrink, s_rise - t_rise) + tl.sum(_weighted(q, s - t), 1)
            moments = _moved(moments, s_totals, s_shrink, s_rise) + tl.sum(_weighted(q, s), 1)
            if labels is not None:
                hard_totals = hard_totals * tiles.exp(-s_rise * temperature) + tl.sum(tiles.exp(s * temperature), 1)
            s_peaks, s_totals = s_higher, s_totals * s_shrink + tl.sum(q, 1)
            t_peaks, t_totals = t_higher, t_totals * t_shrink + tl.sum(p, 1)
        s_peak, s_total = tiles.softmax_finish(s_peaks, s_totals)
        t_peak, t_total = tiles.softmax_finish(t_peaks, t_totals)
        s_total, t_total = tl.where(is_kept, s_total, 1.0), tl.where(is_kept, t_total, 1.0)
        s_log, t_log, s_rise, t_rise = tl.log(s_total), tl.log(t_total), s_peak - s_peaks, t_peak - t_peaks
        if KIND == "forward":
            kl = tl.sum(_moved(gaps, t_totals, tiles.exp(-t_rise), t_rise - s_rise), 0) / t_total - (t_log - s_log)
        else:
            kl = tl.sum(_moved(gaps, s_totals, tiles.exp(-s_rise), s_rise - t_rise), 0) / s_total - (s_log - t_log)
        entropy = s_log - tl.sum(_moved(moments, s_totals, tiles.exp(-s_rise), s_rise), 0) / s_total
        loss, hard_log = (q_weight + p_weight) * kl, 0.0
        if labels is not None:
            hard_log = tl.log(tl.where(is_kept, tl.sum(hard_totals * tiles.exp(-s_rise * temperature), 0), 1.0))
            chosen = _chosen(s_row, s_step, labels + row, width, s_scale, s_cap, s_peak)
            loss += alpha * (hard_log - chosen * temperature)
        _store_row(losses, entropies, stats, row, is_kept, loss, entropy, s_peak, s_log, t_peak, t_log, kl, hard_log)


@triton.jit
def _moved(sums: tl.tensor, totals: tl.tensor, shrink: tl.tensor, rise: tl.tensor) -> tl.tensor:
    """Update weighted sums after each weight was multiplied by `shrink` and each value was lowered by `rise`.

    `totals` are the sums of the old weights.
    """
    return _weighted(shrink, sums - _weighted(totals, rise))


@triton.jit
def _chosen(
    row: tl.tensor, step: tl.tensor, label: tl.tensor, width: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    peak: tl.tensor,
) -> tl.tensor:
    """Return the label's logit minus `peak`, or 0 if the label belongs to another rank."""
    col = tl.load(label)
    here = (col >= 0) & (col < width)
    return tl.where(here, _logits(row, step, col, here, scale, cap)[0] - peak, 0.0)


@triton.jit(do_not_specialize=["rows"])
def _divergences(
    student: tl.tensor, s_starts: tl.tensor, s_stride: tl.tensor, s_step: tl.tensor, s_scale: tl.tensor,
    s_cap: tl.tensor, teacher: tl.tensor, t_starts: tl.tensor, t_stride: tl.tensor, t_step: tl.tensor,
    t_scale: tl.tensor, t_cap: tl.tensor, kept: tl.tensor, labels: tl.tensor, rows: tl.tensor, classes: tl.tensor,
    share: tl.tensor, q_weight: tl.tensor, p_weight: tl.tensor, alpha: tl.tensor, temperature: tl.tensor,
    losses: tl.tensor, entropies: tl.tensor, stats: tl.tensor, KIND: tl.constexpr, VEC: tl.constexpr,
    SHARD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Compute the divergence in two passes over each row: one to normalise both softmaxes, and one to compare them.

    With `SHARD`, the normalisers come from `stats`, and the caller must add cross entropy's normaliser to the loss.
    """
    for number in range(tiles.program(), rows, tl.num_programs(0)):
        row = tl.cast(number, tl.int64)
        s_row, t_row = _row(student, s_starts, s_stride, row, VEC), _row(teacher, t_starts, t_stride, row, VEC)
        is_kept = tl.load(kept + row) != 0
        width = tl.where(is_kept, classes, 0) // VEC * VEC
        if SHARD:
            own = stats + row * _STATS
            s_peak, s_log, t_peak, t_log = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
        else:
            s_peaks, s_totals = tiles.softmax_start(BLOCK, 8)
            t_peaks, t_totals = tiles.softmax_start(BLOCK, 8)
            for left in range(0, width, BLOCK):
                groups = _groups(left, BLOCK)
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
        q_sums, p_sums, surprises, hard_totals = zeros, zeros, zeros, zeros
        blocks = tl.cdiv(width, BLOCK)
        for turn in range(blocks):
            # Go backwards, so as to begin with the blocks that the first pass left in the cache.
            cols = (blocks - 1 - turn) * BLOCK + tl.arange(0, BLOCK)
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
        centre, hard_log = tl.sum(q_sums, 0), 0.0
        loss = q_weight * centre + p_weight * tl.sum(p_sums, 0)
        if labels is not None:
            hard_log = tl.log(tl.where(is_kept, tl.sum(hard_totals, 0), 1.0))
            loss -= alpha * temperature * _chosen(s_row, s_step, labels + row, width, s_scale, s_cap, s_peak)
            if not SHARD:
                loss += alpha * hard_log
        entropy = tl.sum(surprises, 0)
        _store_row(
            losses, entropies, stats, row, is_kept, loss, entropy, s_peak, s_log, t_peak, t_log, centre, hard_log
        )


@triton.jit(do_not_specialize=["rows", "upstream_step"])
def _divergence_gradients(
    student: tl.tensor, s_starts: tl.tensor, s_stride: tl.tensor, s_step: tl.tensor, s_scale: tl.tensor,
    s_cap: tl.tensor, teacher: tl.tensor, t_starts: tl.tensor, t_stride: tl.tensor, t_step: tl.tensor,
    t_scale: tl.tensor, t_cap: tl.tensor, kept: tl.tensor, labels: tl.tensor, rows: tl.tensor, classes: tl.tensor,
    share: tl.tensor, q_weight: tl.tensor, p_weight: tl.tensor, alpha: tl.tensor, temperature: tl.tensor,
    stats: tl.tensor, upstream: tl.tensor, upstream_step: tl.tensor, out: tl.tensor, out_stride: tl.tensor,
    KIND: tl.constexpr, VEC: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Write the gradient of the student's logits into `out`, which may be those logits."""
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
