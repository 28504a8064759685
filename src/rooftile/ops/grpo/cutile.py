"""The cuTile kernel. A program passes over a sequence to compute its shared statistics, and then each token's loss."""

import math
from collections.abc import Callable

import cuda.tile as ct
from cuda.tile import Array, Tile

from rooftile.runtime.cutile import Kernel
from rooftile.tiles import cutile as tiles

_LEAST, _INF = math.log(1e-8), math.inf


def _clamp(x: Tile, low: float, high: float) -> Tile:
    """Clamp `x`, and let NaN through."""
    return ct.where(x < low, low, ct.where(x > high, high, x))


def _excess(u: Tile) -> Tile:
    """Return exp(u) - 1 - u. Near 0, where u is early in training, a series avoids the cancellation."""
    series = 1 / 2 + u * (1 / 6 + u * (1 / 24 + u * (1 / 120 + u * (1 / 720 + u * (1 / 5040 + u * (1 / 40320))))))
    return ct.where(ct.abs(u) < 0.5, u * u * series, tiles.exp(u) - 1 - u)


@Kernel
def _objective(
    logprobs: Array, logprobs_down: int, logprobs_across: int, kept: Array, kept_down: int, kept_across: int,
    advantages: Array, advantages_down: int, advantages_across: int, old: Array, old_down: int, old_across: int,
    ref: Array, ref_down: int, ref_across: int, ratio: Array, ratio_down: int, ratio_across: int,
    sequences: int, length: int, terms: Array, slopes: Array, sums: Array, correct_kl: int, average: int, beta: float,
    low: float, high: float, delta: float, pos: float, neg: float, lambda_pos: float, lambda_neg: float, FORM: str,
    SEQUENCE: bool, BLOCK: int,
) -> None:
    zeros = ct.zeros((BLOCK,), ct.float32)

    def policy(p: Tile, r: Tile, a: Tile, rho: Tile, s: Tile) -> tuple[Tile, ...]:
        """Return the policy term, its derivatives by the log-probability and the log-ratio, and the clipping mask."""
        by_p, by_r, clipped = zeros, zeros, zeros != 0
        if FORM == "cispo":
            by_p, clipped = -rho * _clamp(r, 0.0, high) * a, (r > high) & (a > 0)
            loss = by_p * p
        elif FORM == "vespo":
            k, rate = ct.where(a >= 0, pos, neg), ct.where(a >= 0, lambda_pos, lambda_neg)
            phi = tiles.exp(k * s - rate * (_excess(s) + s))
            by_p = ct.where((rho > 0) & (phi < _INF), -phi * a, 0.0)
            loss = by_p * p
        elif FORM == "sapo":
            tau = ct.where(a > 0, pos, neg)
            gate, rest = 1 / (1 + tiles.exp(tau * (1 - r))), 1 / (1 + tiles.exp(tau * (r - 1)))
            loss, by_r = -rho * a * 4 / tau * gate, -4 * rho * a * gate * rest
        else:
            capped, bounded = _clamp(r, 0.0, delta), _clamp(r, low, high)
            # As in autograd, the two sides of a minimum share its gradient at a tie.
            share = ct.where(capped * a < bounded * a, 1.0, ct.where(capped == bounded, 0.5, 0.0))
            by_r = -rho * a * (ct.where(capped == r, share, 0.0) + ct.where(bounded == r, 1 - share, 0.0))
            loss = -rho * a * ct.where(share == 1, capped, bounded)
            clipped = ((r < low) & (a < 0)) | ((r > high) & (a > 0))
        return loss, by_p, ct.where(by_r == 0, 0.0, by_r * r), clipped

    def work(row: Tile) -> None:
        def walk(visit: Callable[..., tuple[Tile, Tile, Tile]]) -> tuple[Tile, Tile, Tile]:
            """Call `visit` on each block of the sequence, and return the sums of its three results."""
            first_sum, second_sum, third_sum = zeros, zeros, zeros
            for block in range(tiles.short(ct.cdiv(length, BLOCK))):
                cols = ct.astype(block, ct.int64) * BLOCK + tiles.lanes(BLOCK)
                m = tiles.load(kept, row * kept_down + cols * kept_across, cols < length) != 0
                p = tiles.load(logprobs, row * logprobs_down + cols * logprobs_across, m)
                a = tiles.load(advantages, row * advantages_down + cols * advantages_across, m)
                d = zeros if old is None else p - tiles.load(old, row * old_down + cols * old_across, m)
                rho = tiles.wide(m) if ratio is None else tiles.load(ratio, row * ratio_down + cols * ratio_across, m)
                first, second, third = visit(cols, m, p, a, d, rho)
                first_sum, second_sum, third_sum = first_sum + first, second_sum + second, third_sum + third
            return ct.sum(first_sum), ct.sum(second_sum), ct.sum(third_sum)

        def count(cols: Tile, m: Tile, p: Tile, a: Tile, d: Tile, rho: Tile) -> tuple[Tile, Tile, Tile]:
            if FORM == "vespo":
                d = ct.where(rho > 0, _clamp(d, -20.0, 20.0) + _clamp(ct.log(rho), _LEAST, 20.0), 0.0)
            return tiles.wide(m), d, zeros

        n, s, _ = walk(count)
        n = ct.maximum(n, 1.0)
        s, weight = _clamp(s, _LEAST, 20.0) if FORM == "vespo" else s / n, ct.where(average != 0, 1 / n, 1.0)

        def slope_of_ratio(cols: Tile, m: Tile, p: Tile, a: Tile, d: Tile, rho: Tile) -> tuple[Tile, Tile, Tile]:
            return ct.where(m, policy(p, tiles.exp(zeros + s), a, rho, s)[2], 0.0), zeros, zeros

        # With a sequence-level ratio, every token gets the same derivative through it.
        shared = walk(slope_of_ratio)[0] / n if SEQUENCE else 0.0

        def write(cols: Tile, m: Tile, p: Tile, a: Tile, d: Tile, rho: Tile) -> tuple[Tile, Tile, Tile]:
            loss, by_p, by_log_r, clipped = policy(p, tiles.exp(zeros + s if SEQUENCE else d), a, rho, s)
            kl = zeros
            if ref is not None:
                u = tiles.load(ref, row * ref_down + cols * ref_across, m) - p
                kl = _excess(u) * ct.where(correct_kl != 0, tiles.exp(d), 1.0)
                by_p -= beta * ct.where(correct_kl != 0, u * tiles.exp(d), kl + u)
                loss += beta * kl
            loss, slope = ct.where(m, loss, 0.0), by_p + (shared if SEQUENCE else by_log_r)
            tiles.store(terms, row * length + cols, loss, cols < length)
            tiles.store(slopes, row * length + cols, ct.where(m, slope * weight, 0.0), cols < length)
            return loss, kl, tiles.wide(clipped)

        loss, kl, clipped = walk(write)
        for which, total in ct.static_iter(enumerate((loss * weight, kl, clipped))):
            tiles.store(sums, 3 * row + which, total)

    tiles.for_each(sequences, work)
