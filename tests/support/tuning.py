"""Running under a profile, and tiles, other than the device's own."""

import math
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cache
from unittest.mock import patch

from rooftile.ops import dispatch
from rooftile.ops.softmax.plans import TeamTile
from rooftile.runtime import devices, family, profiles
from rooftile.runtime.teams import HeldTile
from rooftile.runtime.tiling import RowTile, Tile, Tuning

_RESOLVE = devices._resolve.__wrapped__
# Tiles under which a few hundred columns are many tiles wide. A family that has one tile goes by its name in the table.
SMALL_TILES = {
    "GRPO": Tile(64, 2),
    "parts": Tile(256, 1),
    **dict.fromkeys(["GLU", "HEAD", "TVD", "rotate", "normed_backward"], Tile(256, 2)),
    **dict.fromkeys(["scan", "stream", "cast", "finish", "partials", "twice", "strips"], Tile(256, 2)),
    **dict.fromkeys(["softmax", "norm", "columns"], RowTile(256, 2, widest=256)),
    **dict.fromkeys(["norm_backward", "columns_backward", "whole"], RowTile(256, 2, widest=256, per_core=2)),
    "unaligned": lambda own: RowTile(256, 2, widest=256, per_core=2 * bool(own.per_core)),
    "unaligned_columns": RowTile(256, 2, widest=256, per_core=2),
    "ragged": lambda own: own and RowTile(256, 2, widest=256),
    "pairs": lambda own: own and RowTile(256, 2, widest=256, per_core=2),
    "twice_bytes": 8,
}
# With these settings, softmax splits each of nine lines of that width among a team of programs.
SMALL_TEAMS = {"row_team": TeamTile(256, 2, 1100, 2, 8), "strip_team": TeamTile(256, 2, 2500, 2, 8), "cores": 16}
# With these, teams hold such lines in their registers. The interpreter runs one program at a time, so most are queued.
SMALL_HELD = {"held": lambda own: own and HeldTile(256, 2, 0, 2, patience=3), "cores": 16}
# With these, the matmuls in Gluon take any size, and each program gets several tiles.
ALL_IN_GLUON = {"large_work": 0, "vendors_waste": math.inf, "cores": 3}


@contextmanager
def forced(name, **changes):
    """Force the named profile, with changes to its fields or to the families' tiles. A change may be a function."""
    facts = {field.name: changes.pop(field.name) for field in fields(profiles.Profile) if field.name in changes}
    tunings = {x.tuning: key for key, x in vars(dispatch).items() if isinstance(x, family.Family)}
    profile, tiles, resolve = replace(profiles.PROFILES[name], **facts), Tuning.tiles, _RESOLVE
    known = {*tunings.values(), *(key for tuning in tunings for key in tuning.triton["generic"]._fields)}
    assert changes.keys() <= known, changes.keys() - known

    def changed_tiles(tuning, *args):
        own = changes.get(tunings[tuning]) or tiles(tuning, *args)
        new = {key: x(getattr(own, key)) if callable(x) else x for key, x in changes.items() if key in own._fields}
        return own._replace(**new)

    @cache
    def with_these_cores(device, forced):
        found = resolve(device, forced)
        return replace(found, cores=facts.get("cores", found.cores))

    with (
        patch.dict(profiles.PROFILES, test=profile),
        patch.dict("os.environ", ROOFTILE_PROFILE="test"),
        patch.object(Tuning, "tiles", changed_tiles),
        patch.object(devices, "_resolve", with_these_cores),
    ):
        yield profile
