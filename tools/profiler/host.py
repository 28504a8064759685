"""Time and profile the Python of a patched training step, with no GPU.

The job keeps its layers but is so narrow that PyTorch's own ops cost next to nothing, and our kernels are launched into
a driver that does nothing. The results of the step are therefore garbage. Only its time means something.
"""

import argparse
import cProfile
import pstats
import time
from contextlib import ExitStack
from unittest.mock import patch

import emulated_graphs
import torch
from offline import unset_scaled_mm

import rooftile
from rooftile.bench.steps.jobs import JOBS, new_batch
from rooftile.bench.steps.trainer import Trainer
from rooftile.bench.workload import Case
from rooftile.integrations.transformers import fp8
from rooftile.runtime import backends, capture, devices, launch
from rooftile.runtime.profiles import PROFILES


class IdleRecorder(emulated_graphs.Recorder):
    def capture(self, function):
        function()
        return lambda: None


def idle_driver():
    """Make the CPU pass for an H100 on which no kernel runs, until the returned context is left."""
    stack = ExitStack()
    for owner, name, value in (
        (launch.Launcher, "_dispatch", lambda *_: True),
        (launch, "_repeater", lambda *_: lambda *_: None),
        (torch, "_scaled_mm", unset_scaled_mm),
        (devices, "_resolve", lambda *_: PROFILES["sm90"]),
        (backends, "is_interpreted", lambda name: True),
        (capture, "is_available", lambda device: True),
        (capture, "Recorder", IdleRecorder),
    ):
        stack.enter_context(patch.object(owner, name, value))
    stack.enter_context(rooftile.use_backend("triton"))
    return stack


def fastest_ms(run, repeats=15):
    """Return the least time of some runs, since other work on the machine disturbs that one least."""
    times = []
    for _ in range(repeats):
        start = time.thread_time()
        run()
        times.append(time.thread_time() - start)
    return 1e3 * min(times)


def configure(parser):
    parser.add_argument("job", nargs="?", default="lora-small", choices=JOBS)
    parser.add_argument("--sort", default="tottime", choices=["tottime", "cumtime", "ncalls"])
    parser.add_argument("--lines", type=int, default=40, help="the functions to list (default: %(default)s)")
    parser.add_argument("--layers", type=int, help="cut the model to this many layers")
    parser.add_argument("--graphs", action=argparse.BooleanOptionalAction, default=True)


def run(args):
    torch.set_num_threads(1)
    case = Case("training_step", (1, 16, 64, args.layers or JOBS[args.job].shape.layers, 64), args.job, "float32")
    trainer, batch = Trainer(case, torch.device("cpu")), new_batch(case, 16)

    def passes():
        trainer.loss(batch).backward()
        trainer.model.zero_grad()

    plain = fastest_ms(passes)
    with patch.object(fp8, "BREAK_EVEN", 0):
        rooftile.patch(trainer.model, fp8=JOBS[args.job].fp8, graphs=args.graphs)
    with idle_driver():
        patched = fastest_ms(passes)
        with cProfile.Profile() as profile:
            passes()
    pstats.Stats(profile).strip_dirs().sort_stats(args.sort).print_stats(args.lines)
    print(f"Forward and backward take {plain:.1f} ms plain, and {patched:.1f} ms patched.")
