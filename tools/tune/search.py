"""The tuner's loop, and the two ways in which it times a candidate."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import torch
from triton.runtime.errors import OutOfResources

import rooftile
from rooftile.bench import measure, timing
from rooftile.bench.workload import Unavailable
from rooftile.runtime import tape
from rooftile.runtime.devices import default_device
from rooftile.runtime.launch import Launcher
from tune.candidates import tried
from tune.families import FAMILIES


def rank(title, op, backend, candidates, time):
    """Print the current tiles and the candidates by their total time. `time` returns pairs of a time and its floor."""
    print(title, flush=True)
    times = {}
    for candidate in dict.fromkeys(["", *candidates]):
        with tried(op, backend, candidate):
            try:
                times[candidate] = time()
            except (OutOfResources, Unavailable) as error:
                print(f"  {candidate or 'the current tiles'}: {error}", flush=True)
    for candidate in sorted(times, key=lambda candidate: sum(ms for ms, _ in times[candidate])):
        parts = (f"{ms:.3f}" + (f" ({ms / floor:.2f} of the floor)" if floor else "") for ms, floor in times[candidate])
        total = sum(ms for ms, _ in times[candidate])
        print(f"{total:9.3f} ms  {candidate or 'the current tiles':40} {' + '.join(parts)}", flush=True)


def tune_op(cases, args):
    device = default_device()
    ceilings = timing.measure_ceilings(device, torch.bfloat16, args.seconds)

    def time(case):
        row = measure.measure(case, f"rooftile-{args.backend}", device, ceilings, args.seconds)
        if row.status != "ok":
            raise Unavailable(f"{row.status}, {row.reason}")
        return [(found.ms, found.floor_ms) for found in (row.forward, row.forward_backward) if found]

    for case in cases:
        rank(case.title, case.op, args.backend, args.candidates, partial(time, case))


def tune_kernels(args):
    if args.workers > 1:
        with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(partial(compile_share, args), range(args.workers)))
    device = default_device()
    bytes_per_ms = timing.measure_ceilings(device, torch.bfloat16, args.seconds).bytes_per_s / 1e3

    def time(search):
        floor = search.traffic / bytes_per_ms
        return [(timing.median_ms(part, device, args.seconds).device, floor) for part in recorded(search)]

    for search in searches(args):
        rank(search.title, search.op, "triton", search.candidates, partial(time, search))


def compile_share(args, worker):
    """Run this worker's share of the candidates once, which leaves their kernels in Triton's cache on disk."""
    # If the card cannot hold every worker's tensors, the rest is compiled when it is timed.
    with suppress(torch.OutOfMemoryError):
        for search in searches(args):
            for candidate in search.candidates[worker :: args.workers]:
                with tried(search.op, "triton", candidate), suppress(OutOfResources):
                    list(recorded(search))


def searches(args):
    chosen = (search for search in FAMILIES[args.target](default_device()) if args.only in search.title)
    return (search._replace(candidates=args.candidates or search.candidates) for search in chosen)


def recorded(search):
    """Run each of the search's steps, and yield for each of its parts a function that repeats just those launches."""
    launch, seen = Launcher.launch, []

    def record(launcher, kernel, *args, **constants):
        launch(launcher, kernel, *args, **constants)
        if kernel.fn.__name__ == search.kernel:
            seen.append(partial(launch, launcher, kernel, *args, **constants))

    for step in search.steps:
        with (
            rooftile.use_backend("triton"),
            # These two would hand some of the work to PyTorch's own kernels, which have no tiles to tune.
            patch("rooftile.ops.attention.vendor._widest", lambda device: 0),
            patch("rooftile.ops.moe.vendor.serves", lambda *_: False),
            # A tape would replay its launches without the launcher.
            patch.object(tape, "call", lambda function, launcher, args: function(launcher, *args)),
            patch.object(Launcher, "launch", record),
        ):
            step()
        for launches in [seen[part] for part in search.parts]:
            if not launches:
                raise Unavailable(f"the step does not launch {search.kernel} as the search expects")
            yield partial(lambda launches: [repeat() for repeat in launches], launches)
        seen.clear()
