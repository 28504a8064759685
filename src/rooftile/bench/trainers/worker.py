"""A worker process's side of its connection to the command.

It receives a task, and sends READY after its imports. It then waits for permission to use the device, sends rows,
and ends with DONE. The command kills it.
"""

import os
import signal
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from rooftile.bench.trainers import inputs
from rooftile.bench.trainers.measure import measure
from rooftile.bench.trainers.results import Row
from rooftile.bench.trainers.turn import Turn
from rooftile.bench.workload import Unavailable, first_line, require

READY, DONE = "ready", "done"


def serve(connection: Connection) -> None:
    task, groups = connection.recv()
    admitted = threading.Event()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                connection.recv()
                admitted.set()
        # The command is gone, and this process would keep its memory on the device.
        os.killpg(0, signal.SIGKILL)

    def wait_for_device() -> None:
        connection.send(READY)
        admitted.wait()

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    try:
        if task.writes_model:
            require("transformers.modeling_utils")
            wait_for_device()
            inputs.write_model(task.job, task.device, task.model)
        else:
            measure(task, Turn(groups), wait_for_device, connection.send)
    except Unavailable as error:
        connection.send(Row(task.key.job, task.key.provider, "unavailable", first_line(error)))
    except Exception as error:
        traceback.print_exc()
        connection.send(Row(task.key.job, task.key.provider, "failed", f"{type(error).__name__}: {first_line(error)}"))
    connection.send(DONE)
    listener.join()
