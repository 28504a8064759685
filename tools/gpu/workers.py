"""Runs tasks in several processes on one card, each as soon as there is memory for it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from rooftile.bench.runner import Runner

GIB = 2**30


class Queue:
    """Hands out the first task that fits in memory. A task that fails is tried again, with all the memory to itself."""

    def __init__(self, tasks, bytes_needed, memory):
        self._pending, self._guess = [(task, False) for task in tasks], cache(bytes_needed)
        self._memory, self._free, self._changed = memory, memory, threading.Condition()

    def serve(self, work):
        while entry := self._take():
            task, last_try = entry
            ended = True
            try:
                ended = work(task, last_try) or last_try
            finally:
                with self._changed:
                    self._free += self._size(*entry)
                    self._pending += [] if ended else [(task, True)]
                    self._changed.notify_all()

    def _size(self, task, last_try):
        return self._memory if last_try else min(int(self._guess(task)), self._memory)

    def _take(self):
        with self._changed:
            while self._pending:
                for entry in self._pending:
                    if self._size(*entry) <= self._free:
                        self._pending.remove(entry)
                        self._free -= self._size(*entry)
                        return entry
                self._changed.wait()
        return None


def run(tasks, work, bytes_needed, processes, device, share):
    """Call `work(runner, task, last_try)`, which returns whether it succeeded, within `share` of the card's memory."""
    if processes > 1:
        # The processes already fill the cores. This setting is not part of any cache's key.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    on_cpu = device.type == "cpu"
    card = 16 * GIB if on_cpu else torch.get_device_module(device).get_device_properties(device).total_memory
    queue = Queue(tasks, bytes_needed, int(share * card))

    def serve(_):
        with Runner(device) as runner:
            # The worker's process starts now, while the first tasks' memory is being estimated.
            runner.call(os.getpid)
            queue.serve(lambda *entry: work(runner, *entry))

    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(serve, range(processes)))
