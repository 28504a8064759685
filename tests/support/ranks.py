"""Real processes in one gloo group on loopback. They outlive a test, since starting them takes most of the time."""

import math
import os
import traceback
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, KERNELS
from torch.distributed.device_mesh import DeviceMesh

import rooftile

BYTES = {"float": 4, "double": 8, "c10::BFloat16": 2, "c10::Half": 2, "long int": 8}


@cache
def mesh():
    """Build a mesh on the gloo group. `init_device_mesh` would bring in NCCL, which refuses ranks that share a GPU."""
    return DeviceMesh.from_group(dist.group.WORLD, DEVICE.type)


def serve(rank, size, store, pipe):
    import conftest  # noqa: F401 (it mends the interpreter)

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), size, rank)
    while task := pipe.recv():
        function, args, backend = task
        try:
            torch.manual_seed(0)
            torch.compiler.reset()
            with rooftile.use_backend(backend):
                function(*args)
            pipe.send("")
        except BaseException:
            pipe.send(traceback.format_exc())


def _answer(pipe):
    try:
        return pipe.recv()
    except EOFError:
        return "a rank crashed"


class Ranks:
    def __init__(self, size, folders):
        self.size, self._folders, self._workers = size, folders, []

    def run(self, function, *args, backend=KERNELS):
        """Run the function on every rank. A failure may leave others in a collective, so it restarts them all."""
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((function, args, backend))
        waiting = [pipe for _, pipe in self._workers]
        while waiting:
            ready = wait(waiting, 300)
            if fault := _answer(ready[0]) if ready else "the ranks hang":
                self.stop()
                pytest.fail(fault, pytrace=False)
            waiting.remove(ready[0])

    def stop(self):
        while self._workers:
            self._workers.pop()[0].kill()

    def _start(self):
        context, store = torch.multiprocessing.get_context("spawn"), self._folders.mktemp("ranks") / "store"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            self._workers.append(
                (context.Process(target=serve, args=(rank, self.size, store, theirs), daemon=True), ours)
            )
            self._workers[-1][0].start()
            theirs.close()


@contextmanager
def collectives():
    """Yield a list that, after the block, holds each collective's name and the bytes that this rank put into it."""
    seen = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as trace:
        yield seen
    for event in sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name().startswith("gloo:"):
            seen.append((event.name().removeprefix("gloo:"), math.prod(event.shapes()[0]) * BYTES[event.dtypes()[0]]))
