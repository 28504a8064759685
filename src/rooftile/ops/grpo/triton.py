"""The Triton kernel. A program passes over a sequence to compute its shared statistics, and then each token's loss."""

import math

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles

_LEAST = tl.constexpr(math.log(1e-8))
_INF = tl.constexpr(math.inf)


@triton.jit
def _load(
    x: tl.tensor, down: tl.tensor, across: tl.tensor, row: tl.tensor, cols: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.where(mask, tiles.load_columns(x + tiles.row_start(None, down, row), cols, across, mask), 0.0)


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Clamp `x`, and let NaN through."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def _excess(u: tl.tensor) -> tl.tensor:
    """Return exp(u) - 1 - u. Near 0, where u is early in training, a series avoids the cancellation."""
    series = 1 / 2 + u * (1 / 6 + u * (1 / 24 + u * (1 / 120 + u * (1 / 720 + u * (1 / 5040 + u * (1 / 40320))))))
    return tl.where(tl.abs(u) < 0.5, u * u * series, tiles.exp(u) - 1 - u)


@triton.jit
def _policy(
    p: tl.tensor, r: tl.tensor, a: tl.tensor, rho: tl.tensor, s: tl.tensor, low: tl.tensor, high: tl.tensor,
    delta: tl.tensor, pos: tl.tensor, neg: tl.tensor, lambda_pos: tl.tensor, lambda_neg: tl.tensor, FORM: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the policy term, its derivatives by the log-probability and the log-ratio, and the clipping mask."""
    by_p, by_r, clipped = tl.zeros_like(a), tl.zeros_like(a), tl.zeros_like(a) != 0
    if FORM == "cispo":
        by_p, clipped = -rho * _clamp(r, 0.0, high) * a, (r > high) & (a > 0)
        loss = by_p * p
    elif FORM == "vespo":
        phi = tiles.exp(tl.where(a >= 0, pos, neg) * s - tl.where(a >= 0, lambda_pos, lambda_neg) * (_excess(s) + s))
        by_p = tl.where((rho > 0) & (phi < _INF), -phi * a, 0.0)
        loss = by_p * p
    elif FORM == "sapo":
        tau = tl.where(a > 0, pos, neg)
        gate, rest = 1 / (1 + tiles.exp(tau * (1 - r))), 1 / (1 + tiles.exp(tau * (r - 1)))
        loss, by_r = -rho * a * 4 / tau * gate, -4 * rho * a * gate * rest
    else:
        capped, bounded = _clamp(r, 0.0, delta), _clamp(r, low, high)
        # As in autograd, the two sides of a minimum share its gradient at a tie.
        share = tl.where(capped * a < bounded * a, 1.0, tl.where(capped == bounded, 0.5, 0.0))
        by_r = -rho * a * (tl.where(capped == r, share, 0.0) + tl.where(bounded == r, 1 - share, 0.0))
        loss = -rho * a * tl.where(share == 1, capped, bounded)
        clipped = ((r < low) & (a < 0)) | ((r > high) & (a > 0))
    return loss, by_p, tl.where(by_r == 0, 0.0, by_r * r), clipped


_TENSORS = "logprobs", "kept", "advantages", "old", "ref", "ratio"


# Specialising would only cause recompiles: the tensors are small, and their shapes and offsets vary between calls.
@triton.jit(
    do_not_specialize=[name + part for name in _TENSORS for part in ("", "_down", "_across")]
    + ["sequences", "length", "terms", "slopes", "sums", "correct_kl", "average"]
)
def _objective(
    logprobs: tl.tensor, logprobs_down: tl.tensor, logprobs_across: tl.tensor,
    kept: tl.tensor, kept_down: tl.tensor, kept_across: tl.tensor,
    advantages: tl.tensor, advantages_down: tl.tensor, advantages_across: tl.tensor,
    old: tl.tensor, old_down: tl.tensor, old_across: tl.tensor,
    ref: tl.tensor, ref_down: tl.tensor, ref_across: tl.tensor,
    ratio: tl.tensor, ratio_down: tl.tensor, ratio_across: tl.tensor,
    sequences: tl.tensor, length: tl.tensor, terms: tl.tensor, slopes: tl.tensor, sums: tl.tensor,
    correct_kl: tl.tensor, average: tl.tensor, beta: tl.tensor, low: tl.tensor, high: tl.tensor, delta: tl.tensor,
    pos: tl.tensor, neg: tl.tensor, lambda_pos: tl.tensor, lambda_neg: tl.tensor, FORM: tl.constexpr,
    SEQUENCE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    zeros = tl.zeros([BLOCK], tl.float32)
    for row in range(tiles.program(), sequences, tl.num_programs(0)):
        # Walk 0 counts the tokens and finds the sequence's log-ratio. Walk 1 finds the derivative that a sequence-level
        # ratio gives every token. Walk 2 writes the results.
        n, s, shared = 1.0, 0.0, 0.0
        for WALK in tl.static_range(3):
            if WALK != 1 or SEQUENCE:
                weight, first_sum, second_sum, third_sum = tl.where(average != 0, 1 / n, 1.0), zeros, zeros, zeros
                for first in range(0, length, BLOCK):
                    cols = first + tl.arange(0, BLOCK)
                    m = _load(kept, kept_down, kept_across, row, cols, cols < length) != 0
                    p = _load(logprobs, logprobs_down, logprobs_across, row, cols, m)
                    d = zeros if old is None else p - _load(old, old_down, old_across, row, cols, m)
                    rho = m.to(tl.float32) if ratio is None else _load(ratio, ratio_down, ratio_across, row, cols, m)
                    if WALK == 0:
                        if FORM == "vespo":
                            d = tl.where(rho > 0, _clamp(d, -20.0, 20.0) + _clamp(tl.log(rho), _LEAST, 20.0), 0.0)
                        first_sum, second_sum = first_sum + m.to(tl.float32), second_sum + d
                    else:
                        a = _load(advantages, advantages_down, advantages_across, row, cols, m)
                        r = tiles.exp(zeros + s if SEQUENCE else d)
                        loss, by_p, by_log_r, clipped = _policy(
                            p, r, a, rho, s, low, high, delta, pos, neg, lambda_pos, lambda_neg, FORM
                        )
                        if WALK == 1:
                            first_sum += tl.where(m, by_log_r, 0.0)
                        else:
                            if ref is not None:
                                u = _load(ref, ref_down, ref_across, row, cols, m) - p
                                kl = _excess(u) * tl.where(correct_kl != 0, tiles.exp(d), 1.0)
                                by_p -= beta * tl.where(correct_kl != 0, u * tiles.exp(d), kl + u)
                                loss, second_sum = loss + beta * kl, second_sum + kl
                            loss, slope = tl.where(m, loss, 0.0), by_p + (shared if SEQUENCE else by_log_r)
                            at = tiles.row_start(None, length, row) + cols
                            tl.store(terms + at, loss, mask=cols < length)
                            tl.store(slopes + at, tl.where(m, slope * weight, 0.0), mask=cols < length)
                            first_sum, third_sum = first_sum + loss, third_sum + clipped.to(tl.float32)
                if WALK == 0:
                    n, s = tl.maximum(tl.sum(first_sum), 1.0), tl.sum(second_sum)
                    s = _clamp(s, _LEAST, 20.0) if FORM == "vespo" else s / n
                elif WALK == 1:
                    shared = tl.sum(first_sum) / n
                else:
                    tl.store(sums + 3 * row, tl.sum(first_sum) * weight)
                    tl.store(sums + 3 * row + 1, tl.sum(second_sum))
                    tl.store(sums + 3 * row + 2, tl.sum(third_sum))
