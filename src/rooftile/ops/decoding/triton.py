"""The Triton kernels. All tensors are contiguous. Scores are scaled for `exp2`, as in the attention kernels."""

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles
from rooftile.tiles.triton_heads import dot


@triton.jit
def _lines(
    x: tl.tensor, lines: tl.tensor, inside: tl.tensor, CHANNELS: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    cols = tl.arange(0, PADDED)[None, :]
    return tl.load(x + lines[:, None] * CHANNELS + cols, mask=inside[:, None] & (cols < CHANNELS), other=0)


@triton.jit
def _scores(raw: tl.tensor, squash: tl.tensor, unit: tl.tensor) -> tl.tensor:
    if squash is not None:
        raw = tiles.tanh_and_slope(raw * squash)[0]
    return raw * unit


@triton.jit(do_not_specialize=["rows", "team_count", "team_splits", "own_splits", "before"])
def _splits(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, partials: tl.tensor, logs: tl.tensor, places: tl.tensor,
    live: tl.tensor, steps: tl.tensor, rows: tl.tensor, squash: tl.tensor, unit: tl.tensor, teams: tl.tensor,
    team_count: tl.tensor, team_splits: tl.tensor, own_splits: tl.tensor, before: tl.tensor, TEAM: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, CHANNELS: tl.constexpr, V_CHANNELS: tl.constexpr, PADDED: tl.constexpr,
    V_PADDED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Attend to one split of a team's prompt, or of one row's own keys, and write the partial output and logsumexp."""
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    TEAM_TILES: tl.constexpr = (TEAM * GROUP + ROWS - 1) // ROWS
    OWN_TILES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    step, team_tasks = tl.load(steps), team_count * team_splits * TEAM_TILES
    for task in range(tl.program_id(0), (team_tasks + rows * own_splits * OWN_TILES) * KEY_HEADS, tl.num_programs(0)):
        head, is_own = task % KEY_HEADS, task // KEY_HEADS >= team_tasks
        rest = task // KEY_HEADS - tl.where(is_own, team_tasks, 0)
        splits, tile_count = tl.where(is_own, own_splits, team_splits), tl.where(is_own, OWN_TILES, TEAM_TILES)
        split, tile, owner = rest % splits, rest // splits % tile_count, rest // splits // tile_count
        team = teams + 2 * tl.where(is_own, 0, owner)
        first_row, count = tl.where(is_own, owner, tl.load(team)), tl.where(is_own, 1, tl.load(team + 1))
        origin = tl.load(places + 3 * first_row + tl.where(is_own, 2, 0))
        size = tl.where(is_own, step, tl.load(places + 3 * first_row + 1))
        low = tl.minimum(tl.maximum(size + tl.where(is_own, 0, step) - before, 0), size)
        blocks = tl.cdiv(size - low, BLOCK)
        begin = low + blocks * split // splits * BLOCK
        end = tl.minimum(low + blocks * (split + 1) // splits * BLOCK, size)

        members = tile * ROWS + tl.arange(0, ROWS)
        row = first_row + members // GROUP
        inside = tl.load(live + row, mask=members // GROUP < count, other=0) != 0
        if tl.max(inside.to(tl.int32), 0) > 0:
            lines = row * HEADS + head * GROUP + members % GROUP
            queries = _lines(q, lines, inside, CHANNELS, PADDED)
            peak, total = tiles.softmax_start(ROWS, 1)
            result = tl.zeros([ROWS, V_PADDED], tl.float32)
            for number in range(begin.to(tl.int32), end.to(tl.int32), BLOCK):
                numbers = number + tl.arange(0, BLOCK)
                slots, seen = (origin + numbers) * KEY_HEADS + head, numbers < end
                raw = dot(queries, tl.trans(_lines(keys, slots, seen, CHANNELS, PADDED)))
                scores = tl.where(seen[None, :], _scores(raw, squash, unit), tiles.NEG_INF)
                higher = tl.maximum(peak, tl.max(scores, 1))
                p, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
                result = dot(p, _lines(values, slots, seen, V_CHANNELS, V_PADDED), result * shrink[:, None])
                peak, total = higher, total * shrink + tl.sum(p, 1)
            at = lines * (team_splits + own_splits) + split + tl.where(is_own, team_splits, 0)
            total, cols = tl.where(total == 0, 1, total), tl.arange(0, V_PADDED)[None, :]
            mask = inside[:, None] & (cols < V_CHANNELS)
            tl.store(partials + at[:, None] * V_CHANNELS + cols, result / total[:, None], mask=mask)
            tl.store(logs + at, peak + tl.log2(total), mask=inside)


@triton.jit(do_not_specialize=["rows", "splits"])
def _join(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, partials: tl.tensor, logs: tl.tensor, places: tl.tensor,
    live: tl.tensor, steps: tl.tensor, rows: tl.tensor, squash: tl.tensor, unit: tl.tensor, k: tl.tensor, v: tl.tensor,
    out: tl.tensor, sinks: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, CHANNELS: tl.constexpr, V_CHANNELS: tl.constexpr, PADDED: tl.constexpr,
    V_PADDED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Combine the splits with the new token, for one head of one row at a time.

    The first head of each group also writes the new key and value into the cache.
    """
    cols, v_cols, numbers = tl.arange(0, PADDED), tl.arange(0, V_PADDED), tl.arange(0, BLOCK)
    for task in range(tl.program_id(0), rows * HEADS, tl.num_programs(0)):
        line = tl.cast(task, tl.int64)
        row, head = line // HEADS, line % HEADS
        is_live = tl.load(live + row) != 0
        narrow, v_narrow = tiles.only_if(is_live, cols < CHANNELS), tiles.only_if(is_live, v_cols < V_CHANNELS)
        query = tl.load(q + line * CHANNELS + cols, mask=narrow, other=0)
        key = tl.load(k + line // GROUP * CHANNELS + cols, mask=narrow, other=0)
        value = tl.load(v + line // GROUP * V_CHANNELS + v_cols, mask=v_narrow, other=0)
        score = _scores(tl.sum(query.to(tl.float32) * key.to(tl.float32), 0), squash, unit)
        known = tiles.only_if(is_live, numbers < splits)
        earlier = tl.load(logs + line * splits + numbers, mask=known, other=tiles.NEG_INF)
        peak = tl.maximum(score, tl.max(earlier, 0))
        if sinks is not None:
            sink = tl.load(sinks + head).to(tl.float32) * tiles.LOG2E
            peak = tl.maximum(peak, sink)
        weights, own = tl.exp2(earlier - peak), tl.exp2(score - peak)
        means = _lines(partials, line * splits + numbers, known, V_CHANNELS, V_PADDED)
        result = tl.sum(weights[:, None] * means, 0) + own * value.to(tl.float32)
        total = tl.sum(weights, 0) + own
        if sinks is not None:
            total += tl.exp2(sink - peak)
        tl.store(out + line * V_CHANNELS + v_cols, result / total, mask=v_cols < V_CHANNELS)
        if head % GROUP == 0:
            slot = (tl.load(places + 3 * row + 2) + tl.load(steps)) * (HEADS // GROUP) + head // GROUP
            tl.store(keys + slot * CHANNELS + cols, key, mask=narrow)
            tl.store(values + slot * V_CHANNELS + v_cols, value, mask=v_narrow)
