"""Notice when a provider compiles, and make Triton's autotuner compile faster."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from traceback import walk_stack
from typing import Any
from unittest.mock import patch

import torch

from rooftile.bench.workload import require

_COMPILE_THREADS = 8


@contextmanager
def watched(device: torch.device, notify: Callable[[], object]) -> Iterator[None]:
    """Call `notify` just before torch.compile builds or records a graph, or Triton compiles or loads a new kernel."""
    handler = require("torch._dynamo").callback_handler

    def on_start(_: object) -> None:
        notify()

    with ExitStack() as stack:
        handler.register_start_callback(on_start)
        # torch.compiler.reset() may have removed the callback already.
        stack.callback(lambda: on_start in handler.start_callbacks and handler.remove_start_callback(on_start))
        if device.type != "cpu":
            kernel_class = require("triton").JITFunction
            compile_kernel = kernel_class._do_compile

            def notify_and_compile(*args: Any, **kwargs: Any) -> Any:
                notify()
                return compile_kernel(*args, **kwargs)

            stack.enter_context(patch.object(kernel_class, "_do_compile", notify_and_compile))
        yield


def captures_watched(notify: Callable[[], object]) -> AbstractContextManager[Any]:
    """Call `notify` just before a layer's CUDA graph is captured. Sampling captures in every step, so it is ignored."""
    begin = torch.cuda.CUDAGraph.capture_begin

    def notify_and_begin(*args: Any, **kwargs: Any) -> None:
        if any(frame.f_globals.get("__name__") == "rooftile.layer.captured" for frame, _ in walk_stack(None)):
            notify()
        begin(*args, **kwargs)

    return patch.object(torch.cuda.CUDAGraph, "capture_begin", notify_and_begin)


def compile_candidates_in_threads() -> None:
    """Make Triton's autotuner compile all of a kernel's candidates at once, before it times them one by one."""
    triton = require("triton")
    list_candidates = triton.runtime.Autotuner.prune_configs

    def list_and_compile(tuner: Any, keywords: dict[str, Any]) -> Any:
        candidates = list_candidates(tuner, keywords)
        with ThreadPoolExecutor(_COMPILE_THREADS) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for candidate in candidates:
                tuner.fn.run(*tuner.nargs.values(), **keywords | candidate.all_kwargs() | {"warmup": True})
        return candidates

    triton.runtime.Autotuner.prune_configs = list_and_compile
