"""A fixed sample of each large grid of parameters, for machines on which the whole suite takes too long."""

import zlib
from collections import defaultdict

# Up to this many cases, a test keeps them all.
SMALL = 8


def sample(items):
    """Enough cases that each test still sees each value of each parameter, on each back end."""
    tests, kept = defaultdict(list), set()
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    for cases in tests.values():
        if len(cases) <= SMALL or cases[0].get_closest_marker("unsampled"):
            kept.update(cases)
            continue
        # Shuffled, so that the first value of one parameter does not meet all those of the others.
        values = {case: _values(case) for case in sorted(cases, key=lambda case: zlib.crc32(case.name.encode()))}
        unseen = set().union(*values.values())
        while unseen:
            best = max(values, key=lambda case, unseen=unseen: len(values[case] & unseen))
            kept.add(best)
            unseen -= values[best]
    return [item for item in items if item in kept]


def _values(case):
    params = case.callspec.params
    return {(params.get("backend"), name, repr(value)) for name, value in params.items()}
