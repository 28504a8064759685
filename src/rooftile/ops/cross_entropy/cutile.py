"""The cuTile kernels."""

import cuda.tile as ct
from cuda.tile import Array, Tile

from rooftile.runtime.cutile import Kernel
from rooftile.tiles import cutile as tiles

_NAN = float("nan")


def _scaled(x: Tile, logit_scale: float | None) -> Tile:
    return x if logit_scale is None else x * logit_scale


def _capped(z: Tile, softcap: float | None) -> Tile:
    return z if softcap is None else softcap * tiles.tanh_and_slope(z * (1 / softcap))[0]


def _finite(log: Tile) -> Tile:
    """Clamp a logarithm, so that its product with its own exponential is never NaN."""
    return ct.maximum(log, -1e4)


def _moment(moment: Tile, total: Tile, shift: Tile) -> Tile:
    """Return sum(s * exp(s)) after adding `shift` to every s, given that sum and sum(exp(s)) from before."""
    return (moment + total * _finite(shift)) * tiles.exp(shift)


@Kernel
def _forward(
    logits: Array, starts: Array, stride: int, col_stride: int, rows: int, width: int, labels: Array, weight: Array,
    mean_weight: Array, ignore_index: int, smoothing: float | None, logit_scale: float | None, softcap: float | None,
    losses: Array, stats: Array, predictions: Array, entropies: Array, ADJACENT: bool, RAGGED: bool, BLOCK: int,
) -> None:
    classes = tiles.short(width)

    def scan(start: Tile, head: Tile, lanes: Tile, length: Tile, limit: Tile, pivot: Tile) -> tuple[Tile, ...]:
        """Reduce the columns below `limit` that `lanes` covers as it steps through `length`, from class `head`.

        Return the softmax state, its moment, the weighted sum of pivot - z, the largest logit and its first class.
        """
        peak, total = tiles.softmax_start((tiles.groups(logits, lanes).shape[0], 1))
        moment, spread = total, ct.zeros(lanes.shape, ct.float32)
        top, top_col = ct.full(lanes.shape, tiles.NEG_INF, ct.float32), lanes
        for block in range(ct.cdiv(length, lanes.shape[0])):
            cols = block * lanes.shape[0] + lanes
            mask = cols < limit
            z = _scaled(tiles.load(logits, start + (cols if ADJACENT else cols * col_stride), mask), logit_scale)
            if predictions is not None:
                # Before the cap, which would tie all large logits.
                leads = mask & (z > top)
                top, top_col = ct.where(leads, z, top), ct.where(leads, cols, top_col)
            z = _capped(z, softcap)
            groups = tiles.groups(logits, ct.where(mask, z, tiles.NEG_INF))
            higher, more = tiles.softmax_update(peak, total, groups, 1)
            if entropies is not None:
                terms = _finite(groups - higher) * tiles.exp(groups - higher)
                moment = _moment(moment, total, peak - higher) + ct.sum(terms, 1, keepdims=True)
            peak, total = higher, more
            if smoothing is not None:
                term = pivot - z if weight is None else (pivot - z) * tiles.load(weight, head + cols, mask)
                spread += ct.where(mask, term, 0.0)
        row_peak, row_total = tiles.softmax_finish(peak, total)
        highest = ct.max(top)
        best = head + ct.min(ct.where(top == highest, top_col, limit))
        return row_peak, row_total, ct.sum(_moment(moment, total, peak - row_peak)), ct.sum(spread), highest, best

    def work(row: Tile) -> None:
        label = tiles.read(labels, row)
        kept, valid = label != ignore_index, (label >= 0) & (label < width)
        ct.assert_(valid | ~kept, "target must be in [0, classes) or equal ignore_index")
        loss = ct.where(kept, _NAN, 0.0)
        peak, log_total, entropy, best = loss, loss, loss, tiles.short(-1)
        if kept & valid:
            start = tiles.row_start(starts, stride, row)
            chosen = _capped(_scaled(tiles.load(logits, start + label * col_stride), logit_scale), softcap)
            # Smoothing sums distances from a logit of the row, so that a large common offset cancels exactly.
            pivot = ct.where(ct.abs(chosen) < 1e30, chosen, 0.0)
            head, length, body = 0, classes, start
            if RAGGED:
                head, length, edges = tiles.split_row(start, classes)
            if ADJACENT:
                body, length = tiles.aligned(start + head), tiles.aligned(length)
            peak, total, moment, spread, top, best = scan(body, head, tiles.lanes(BLOCK), length, length, pivot)
            if RAGGED:
                edge_peak, edge_total, edge_moment, edge_spread, edge_top, edge_best = scan(
                    start, 0, edges, 1, classes, pivot
                )
                higher, more = tiles.softmax_join(peak, total, edge_peak, edge_total)
                moment = _moment(moment, total, peak - higher) + _moment(edge_moment, edge_total, edge_peak - higher)
                peak, total, spread = higher, more, spread + edge_spread
                best = ct.where((edge_top > top) | ((edge_top == top) & (edge_best < best)), edge_best, best)

            log_total = ct.log(total)
            loss, entropy = peak - chosen + log_total, log_total - moment / total
            if weight is not None:
                loss *= tiles.load(weight, label)
            if smoothing is not None:
                uniform = peak - pivot + log_total
                if weight is not None:
                    uniform *= tiles.load(mean_weight, 0)
                loss = (1 - smoothing) * loss + smoothing * (uniform + spread / tiles.wide(width))
        tiles.store(losses, row, loss)
        tiles.store(stats, 2 * row, peak)
        tiles.store(stats, 2 * row + 1, log_total)
        tiles.store(predictions, row, best)
        tiles.store(entropies, row, entropy)

    tiles.for_each(rows, work)


@Kernel
def _backward(
    logits: Array, starts: Array, stride: int, col_stride: int, rows: int, width: int, labels: Array, weight: Array,
    mean_weight: Array, ignore_index: int, smoothing: float | None, logit_scale: float | None, softcap: float | None,
    stats: Array, d_losses: Array, d_squares: Array, d_entropies: Array, d_loss_stride: int, d_square_stride: int,
    out: Array, out_stride: int, SHARDED: bool, IN_STEP: bool, RAGGED: bool, BLOCK: int,
) -> None:
    classes, blocks = tiles.short(width), ct.cdiv(width, BLOCK)

    def work(tile: Tile) -> None:
        row, block = tiles.divide(tile, blocks)
        given = tiles.read(labels, row)
        kept, label = given != ignore_index, tiles.short(ct.where((given >= 0) & (given < width), given, 0))
        own = (5 if SHARDED else 2) * row
        peak, log_total = tiles.load(stats, own), tiles.load(stats, own + 1)

        # grad[j] = d_lse * softmax[j] - d_label * [j == label] - d_each * weight[j]
        d_loss = _scaled(tiles.load(d_losses, row * d_loss_stride), logit_scale)
        d_label = d_loss if weight is None else d_loss * tiles.load(weight, label)
        d_lse = d_label
        if smoothing is not None:
            d_label, d_each = d_label * (1 - smoothing), d_loss * smoothing / tiles.wide(width)
            d_lse = d_loss if weight is None else d_label + d_loss * smoothing * tiles.load(mean_weight, 0)
        if SHARDED:
            d_label, d_lse = d_loss * tiles.load(stats, own + 2), d_loss * tiles.load(stats, own + 3)
            d_each = d_loss * tiles.load(stats, own + 4)
        if d_squares is not None:
            d_lse += _scaled(tiles.load(d_squares, row * d_square_stride), logit_scale) * 2 * (peak + log_total)

        def write(at: Tile, out_at: Tile, head: Tile, cols: Tile, limit: Tile) -> None:
            """Write the gradient of the columns below `limit`, counted from class `head`."""
            mask, factor = cols < limit, d_lse
            z = tiles.load(logits, at + (cols if IN_STEP else cols * col_stride), mask & kept)
            z = _capped(_scaled(z, logit_scale), softcap)
            if d_entropies is not None:
                d_entropy = _scaled(tiles.load(d_entropies, 2 * row), logit_scale)
                factor -= d_entropy * (_finite(z - peak) - log_total + tiles.load(d_entropies, 2 * row + 1))
            grad = factor * tiles.exp2((z - peak) * tiles.LOG2E - log_total * tiles.LOG2E)
            grad = ct.where(cols == label - head, grad - d_label, grad)
            if smoothing is not None:
                grad -= d_each if weight is None else d_each * tiles.load(weight, head + cols, mask)
            if softcap is not None:
                t = z * (1 / softcap)
                grad *= 1 - t * t
            tiles.store(out, out_at + cols, ct.where(kept, grad, 0.0), mask)

        start, out_start, head, length = tiles.row_start(starts, stride, row), row * out_stride, 0, classes
        if RAGGED:
            head, length, edges = tiles.split_row(out_start, classes)
        body = tiles.aligned(start + head) if IN_STEP else start + head * col_stride
        cols = tiles.short(block) * BLOCK + tiles.lanes(BLOCK)
        write(body, tiles.aligned(out_start + head), head, cols, tiles.aligned(length))
        if RAGGED:
            if block == blocks - 1:
                write(start, out_start, 0, edges, classes)

    tiles.for_each(rows * blocks, work)
