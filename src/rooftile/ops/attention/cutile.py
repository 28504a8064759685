"""The cuTile kernels."""

from dataclasses import dataclass

import cuda.tile as ct
from cuda.tile import Array, Tile

from rooftile.runtime.cutile import Kernel
from rooftile.tiles import cutile as tiles

# An array, and its strides between batches, heads and positions.
_Heads = tuple[Array, int, int, int]


@dataclass(frozen=True)
class _Task:
    """What a program owns: `ROWS` numbers from `first` on, in a group whose last number is `last`."""

    batch: Tile
    head: Tile
    line: Tile
    group: Tile
    dilation: Tile
    first: Tile
    last: Tile
    before: Tile
    after: Tile
    kept: Tile
    channels: int
    padded: int
    vec: int

    def position(self, numbers: Tile) -> Tile:
        """Those past the end are given as the last one, so only padded channels need a mask."""
        return self.group + self.dilation * ct.minimum(numbers, self.last)

    def keys_of(self, query: Tile) -> tuple[Tile, Tile]:
        """The first and last key that a query sees. At the ends they stay `kept` apart."""
        first = ct.maximum(ct.minimum(query - self.before, self.last - self.kept), 0)
        return first, ct.minimum(ct.maximum(query + self.after, self.kept), self.last)

    def queries_of(self, key: Tile) -> tuple[Tile, Tile]:
        """The first and last query that see a key."""
        first = ct.where(key <= self.kept, 0, ct.maximum(key - self.after, 0))
        return first, ct.where(key >= self.last - self.kept, self.last, ct.minimum(key + self.before, self.last))

    def at(self, x: _Heads, numbers: Tile) -> Tile:
        plane = tiles.aligned(self.batch * x[1] + self.head * x[2], self.vec)
        rows = self.position(numbers)[:, None] * tiles.aligned(x[3], self.vec)
        return plane + rows + tiles.lanes(self.padded)[None, :]

    def load(self, x: _Heads, numbers: Tile) -> Tile:
        mask = None if self.channels == self.padded else tiles.lanes(self.padded)[None, :] < self.channels
        # Declared quick, loads are fetched only a step ahead. More would spill.
        return x[0].get_raw_memory().load_offset(self.at(x, numbers), mask=mask, padding_value=0, latency=1)

    def store(self, out: _Heads, numbers: Tile, tile: Tile) -> None:
        mask = (numbers <= self.last)[:, None] & (tiles.lanes(self.padded)[None, :] < self.channels)
        tiles.store(out[0], self.at(out, numbers), tile, mask)


def _task(
    task: Tile, heads: int, length: int, dilation: int, steps: int, before: int, after: int, kept: int, CHANNELS: int,
    PADDED: int, VEC: int, ROWS: int,
) -> _Task:  # fmt: skip
    line, step = tiles.divide(task, steps)
    plane, group = tiles.divide(line, dilation)
    batch, head = tiles.divide(plane, heads)
    group, apart = tiles.short(group), tiles.short(dilation)
    first, last = tiles.short(step) * ROWS, (tiles.short(length) - 1 - group) // apart
    return _Task(
        batch, head, plane * length, group, apart, first, last, tiles.short(before),
        tiles.short(after), tiles.short(kept), CHANNELS, PADDED, VEC,
    )  # fmt: skip


def _dot(a: Tile, b: Tile, total: Tile = None) -> Tile:
    return ct.mma(ct.astype(a, b.dtype), b, ct.zeros((a.shape[0], b.shape[1]), ct.float32) if total is None else total)


def _scores(own: Tile, other: Tile, numbers: Tile, low: Tile, high: Tile, scale: float) -> Tile:
    """In bits, and -inf where a number is outside its row's reach."""
    seen = (numbers[None, :] >= low[:, None]) & (numbers[None, :] <= high[:, None])
    return ct.where(seen, _dot(own, ct.transpose(other)) * (scale * tiles.LOG2E), tiles.NEG_INF)


@Kernel
def _forward(
    q: Array, q_batch: int, q_head: int, q_step: int, k: Array, k_batch: int, k_head: int, k_step: int,
    v: Array, v_batch: int, v_head: int, v_step: int, out: Array, out_batch: int, out_head: int, out_step: int,
    lse: Array, turns: int, tasks: int, heads: int, length: int, dilation: int, steps: int, before: int, after: int,
    kept: int, scale: float, CHANNELS: int, PADDED: int, VEC: int, ROWS: int, BLOCK: int,
) -> None:  # fmt: skip
    def work(task: Tile) -> None:
        t = _task(task, heads, length, dilation, steps, before, after, kept, CHANNELS, PADDED, VEC, ROWS)
        own = t.first + tiles.lanes(ROWS)
        low, high = t.keys_of(ct.minimum(own, t.last))
        queries, result = t.load((q, q_batch, q_head, q_step), own), ct.zeros((ROWS, PADDED), ct.float32)
        peak, total = tiles.softmax_start((ROWS, 1))
        stop = t.keys_of(t.first + ROWS - 1)[1]
        for number in range(t.keys_of(t.first)[0], stop + 1, BLOCK):
            numbers = number + tiles.lanes(BLOCK)
            there = ct.minimum(numbers, stop)
            scores = _scores(queries, t.load((k, k_batch, k_head, k_step), there), numbers, low, high, scale)
            higher = ct.maximum(peak, ct.max(scores, 1, keepdims=True))
            p, shrink = tiles.exp2(scores - higher), tiles.exp2(peak - higher)
            result = _dot(p, t.load((v, v_batch, v_head, v_step), there), result * shrink)
            peak, total = higher, total * shrink + ct.sum(p, 1, keepdims=True)
        t.store((out, out_batch, out_head, out_step), own, result * tiles.inverse(total))
        tiles.store(lse, t.line + t.position(own), ct.reshape(peak + ct.log2(total), (ROWS,)), own <= t.last)

    tiles.for_each(tasks, work)


@Kernel
def _query_gradient(
    q: Array, q_batch: int, q_head: int, q_step: int, k: Array, k_batch: int, k_head: int, k_step: int,
    v: Array, v_batch: int, v_head: int, v_step: int, out: Array, out_batch: int, out_head: int, out_step: int,
    grad: Array, grad_batch: int, grad_head: int, grad_step: int, d_q: Array, d_q_batch: int, d_q_head: int,
    d_q_step: int, lse: Array, means: Array, turns: int, tasks: int, heads: int, length: int, dilation: int, steps: int,
    before: int, after: int, kept: int, scale: float, CHANNELS: int, PADDED: int, VEC: int, ROWS: int, BLOCK: int,
) -> None:  # fmt: skip
    """Also leaves `means`, mended by each row's excess as in the Triton kernel."""

    def work(task: Tile) -> None:
        t = _task(task, heads, length, dilation, steps, before, after, kept, CHANNELS, PADDED, VEC, ROWS)
        own = t.first + tiles.lanes(ROWS)
        low, high = t.keys_of(ct.minimum(own, t.last))
        queries, g = t.load((q, q_batch, q_head, q_step), own), t.load((grad, grad_batch, grad_head, grad_step), own)
        mean = ct.sum(tiles.wide(g) * tiles.wide(t.load((out, out_batch, out_head, out_step), own)), 1)
        log_total, excess = tiles.load(lse, t.line + t.position(own)), ct.zeros((ROWS,), ct.float32)
        result = ct.zeros((ROWS, PADDED), ct.float32)
        mean_key, stop = result, t.keys_of(t.first + ROWS - 1)[1]
        for number in range(t.keys_of(t.first)[0], stop + 1, BLOCK):
            numbers = number + tiles.lanes(BLOCK)
            there = ct.minimum(numbers, stop)
            keys, values = t.load((k, k_batch, k_head, k_step), there), t.load((v, v_batch, v_head, v_step), there)
            p = tiles.exp2(_scores(queries, keys, numbers, low, high, scale) - log_total[:, None])
            d_scores = p * (_dot(g, ct.transpose(values)) - mean[:, None])
            result, mean_key, excess = (
                _dot(d_scores, keys, result),
                _dot(p, keys, mean_key),
                excess + ct.sum(d_scores, 1),
            )
        t.store((d_q, d_q_batch, d_q_head, d_q_step), own, (result - excess[:, None] * mean_key) * scale)
        tiles.store(means, t.line + t.position(own), mean + excess, own <= t.last)

    tiles.for_each(tasks, work)


@Kernel
def _key_gradients(
    q: Array, q_batch: int, q_head: int, q_step: int, k: Array, k_batch: int, k_head: int, k_step: int,
    v: Array, v_batch: int, v_head: int, v_step: int, grad: Array, grad_batch: int, grad_head: int, grad_step: int,
    d_k: Array, d_k_batch: int, d_k_head: int, d_k_step: int, d_v: Array, d_v_batch: int, d_v_head: int, d_v_step: int,
    lse: Array, means: Array, turns: int, tasks: int, heads: int, length: int, dilation: int, steps: int, before: int,
    after: int, kept: int, scale: float, CHANNELS: int, PADDED: int, VEC: int, ROWS: int, BLOCK: int,
) -> None:  # fmt: skip
    def work(task: Tile) -> None:
        t = _task(task, heads, length, dilation, steps, before, after, kept, CHANNELS, PADDED, VEC, ROWS)
        own = t.first + tiles.lanes(ROWS)
        low, high = t.queries_of(own)
        keys, values = t.load((k, k_batch, k_head, k_step), own), t.load((v, v_batch, v_head, v_step), own)
        key_sum = ct.zeros((ROWS, PADDED), ct.float32)
        value_sum, stop = key_sum, t.queries_of(t.first + ROWS - 1)[1]
        for number in range(t.queries_of(t.first)[0], stop + 1, BLOCK):
            numbers = number + tiles.lanes(BLOCK)
            there = ct.minimum(numbers, stop)
            queries, slots = t.load((q, q_batch, q_head, q_step), there), t.line + t.position(there)
            g = t.load((grad, grad_batch, grad_head, grad_step), there)
            p = tiles.exp2(_scores(keys, queries, numbers, low, high, scale) - tiles.load(lse, slots)[None, :])
            if d_v is not None:
                value_sum = _dot(p, g, value_sum)
            if d_k is not None:
                d_p = _dot(values, ct.transpose(g))
                key_sum = _dot(p * (d_p - tiles.load(means, slots)[None, :]), queries, key_sum)
        t.store((d_k, d_k_batch, d_k_head, d_k_step), own, key_sum * scale)
        t.store((d_v, d_v_batch, d_v_head, d_v_step), own, value_sum)

    tiles.for_each(tasks, work)
