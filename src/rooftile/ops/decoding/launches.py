"""One launch attends to the cached keys, split by split. A second combines the splits and caches the new token."""

from typing import Any

from torch import Tensor

from rooftile.ops.attention.launches import LOG2E, Scoring
from rooftile.ops.decoding import plans
from rooftile.ops.decoding.places import TEAM, Places
from rooftile.runtime.launch import Launcher
from rooftile.runtime.tiling import MIN_ROW, Plan, ceil_div, next_power_of_2


def decode(
    launcher: Launcher[plans.DecodingTiles],
    out: Tensor,
    qkv: tuple[Tensor, Tensor, Tensor],
    cache: tuple[Tensor, Tensor],
    sinks: Tensor | None,
    places: Places,
    window: int | None,
    scoring: Scoring,
) -> None:
    (q, k, v), (scale, cap), tiles, profile = map(Tensor.contiguous, qkv), scoring, launcher.tiles, launcher.profile
    (rows, heads, channels), (key_heads, v_channels) = q.shape, v.shape[1:]
    padded, v_padded = (max(MIN_ROW, next_power_of_2(x)) for x in (channels, v_channels))
    block, group = plans.block(tiles, max(padded, v_padded), q.itemsize), heads // key_heads
    most = MIN_ROW if q.itemsize == 4 else max(MIN_ROW, tiles.query_elements // max(padded, v_padded))
    # A tile's queries are the heads of one or more rows that share a key head. A team or row may need several tiles.
    height = min(most, max(MIN_ROW, next_power_of_2(TEAM * group)))
    team_tiles, own_tiles, teams = ceil_div(TEAM * group, height), ceil_div(group, height), len(places.teams)
    before = min(window or places.longest + places.room, places.longest + places.room) - 1
    team_splits = plans.splits(profile, tiles, teams * team_tiles * key_heads, min(before, places.longest), block)
    own_splits = plans.splits(profile, tiles, rows * own_tiles * key_heads, min(before, places.room), block)
    splits = team_splits + own_splits
    partials, logs = launcher.scratch((rows, heads, splits, v_channels)), launcher.scratch((rows, heads, splits))

    shared = *cache, partials, logs, places.rows, places.live, places.step, rows, cap and scale / cap
    sizes: dict[str, Any] = {"HEADS": heads, "GROUP": group, "CHANNELS": channels, "V_CHANNELS": v_channels}
    sizes |= {"PADDED": padded, "V_PADDED": v_padded}
    unit, tasks = (cap or scale) * LOG2E, key_heads * (teams * team_tiles * team_splits + rows * own_tiles * own_splits)
    plan = Plan(min(tasks, profile.max_programs), block, tiles.warps, tiles.stages, height)
    counts = teams, team_splits, own_splits, before
    launcher.launch(launcher.kernels._splits, plan, q, *shared, unit, places.teams, *counts, TEAM=TEAM, **sizes)
    plan = Plan(min(rows * heads, profile.max_programs), next_power_of_2(max(8, splits)), max(1, v_padded // 128))
    sinks = None if sinks is None else sinks.contiguous()
    launcher.launch(launcher.kernels._join, plan, q, *shared, unit, k, v, out, sinks, splits, **sizes)
