"""The quick tier's sample of each grid of parameters. It changes with each commit, so no case is always left out."""

import subprocess
import zlib
from collections import defaultdict
from pathlib import Path

# Up to this many cases, a test that is not `thin` keeps them all.
SMALL = 4


def commit():
    run = subprocess.run(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, capture_output=True, text=True)
    return run.stdout[:8] if run.returncode == 0 else "0"


def sample(items, seed):
    """Choose enough cases that each test still sees each value of each parameter, on each back end.

    A test marked `thin` sees only a quarter of the values of its longest list, such as the list of ops.
    """
    tests, kept = defaultdict(list), set()
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    for cases in tests.values():
        thin = cases[0].get_closest_marker("thin")
        if len(cases) <= SMALL and not thin:
            kept.update(cases)
            continue
        shuffled = sorted(cases, key=lambda case: zlib.crc32(case.nodeid.encode() + seed.encode()) * 2654435761 % 2**32)
        cover = _cover({case: _values(case) for case in shuffled})
        kept.update(cover[: max(1, len(cover) // 4)] if thin else cover)
    return [item for item in items if item in kept]


def _cover(values):
    """Choose cases greedily until they cover every value. At a tie the earlier case wins, so any can come first."""
    unseen, chosen = set().union(*values.values()), []
    while unseen:
        chosen.append(max(values, key=lambda case: len(values[case] & unseen)))
        unseen -= values[chosen[-1]]
    return chosen


def _values(case):
    params = case.callspec.params
    return {(params.get("backend"), name, repr(value)) for name, value in params.items()}
