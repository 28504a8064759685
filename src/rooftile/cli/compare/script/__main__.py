"""One run of the script. The command starts this module with the folder that holds its request."""

import os
import pickle
import random
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy
import psutil
import torch
from wrapt import register_post_import_hook, wrap_function_wrapper

import rooftile
from rooftile.cli import program
from rooftile.cli.arguments import first_line
from rooftile.cli.compare.script.isolation import isolate_trainers
from rooftile.cli.compare.script.recorder import StepRecorder
from rooftile.cli.compare.script.records import RECORD_FILE, REQUEST_FILE, Record, ScriptRequest
from rooftile.cli.run import patch_trainers


class ScriptRun:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._request: ScriptRequest = pickle.loads((folder / REQUEST_FILE).read_bytes())
        self._record = Record()
        self._has_trainer = False

    def run(self) -> NoReturn:
        request = self._request
        register_post_import_hook(self._hook_trainers, "transformers.trainer")
        if request.options is not None:
            patch_trainers(request.options)
        random.seed(request.seed)
        numpy.random.seed(request.seed % 2**32)
        torch.manual_seed(request.seed)
        self._attempt(partial(program.run_script, request.script, request.arguments))
        if self._has_trainer:
            self._end("built a trainer, but never called its train()")
        self._end("built no Trainer of transformers or TRL in its own process, so there is nothing to compare")

    def _hook_trainers(self, module: Any) -> None:
        isolate_trainers(module, self._folder / "output", self._request.options is None, self._record.notes)
        wrap_function_wrapper(module.Trainer, "__init__", self._build)

    def _build(self, build: Callable[..., None], trainer: Any, args: Any, kwargs: Any) -> None:
        build(*args, **kwargs)
        self._has_trainer = True
        # The instance is wrapped, and not the class, so that a subclass's own `train` is covered too.
        wrap_function_wrapper(trainer, "train", partial(self._train, trainer))

    def _train(self, trainer: Any, train: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> NoReturn:
        if self._request.options is None:
            _undo_own_patches(trainer)
        StepRecorder(trainer, self._record, self._request.steps, self._end).attach()
        self._attempt(partial(train, *args, **kwargs))
        self._end()

    def _attempt(self, work: Callable[[], object]) -> None:
        """Do the work. If it raises, the process ends here, so that none of the script's handlers can save a model."""
        try:
            work()
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                self._end(f"called sys.exit({leaving.code!r})")
        except BaseException as error:
            traceback.print_exc()
            self._end(f"raised {type(error).__name__}: {first_line(error)}")

    def _end(self, failure: str | None = None) -> NoReturn:
        """Write the record and leave at once. No `except`, `finally` or exit handler of the script's runs."""
        try:
            self._record.failure = failure or (None if self._record.steps else "took no step of the optimiser")
            (self._folder / RECORD_FILE).write_bytes(pickle.dumps(self._record))
            # Data loaders' workers and the script's servers would keep memory and ports that the next run needs.
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.terminate()
            sys.stdout.flush()
            # This ends the line of the trainer's progress bar.
            print(file=sys.stderr, flush=True)
        finally:
            os._exit(0)


def _undo_own_patches(trainer: Any) -> None:
    """Unpatch the trainer's models and TRL, since the plain run must stay plain even if the script patches them."""
    for value in list(vars(trainer).values()):
        if isinstance(value, torch.nn.Module):
            rooftile.unpatch(value)
    if "trl" in sys.modules:
        rooftile.unpatch_trl()


if __name__ == "__main__":
    ScriptRun(Path(sys.argv[1])).run()
