"""`training_step` as a workload. Each provider is a way to speed a model up, for the length of a `with` block."""

from functools import partial
from typing import Any

import torch

from rooftile.bench import training
from rooftile.bench.steps.jobs import DEFAULT_JOBS, JOBS
from rooftile.bench.workload import Case, Function, Unavailable, Workload, require, require_fp8
from rooftile.runtime.devices import default_device

# FlexAttention can win only where attention needs a mask. Without one, PyTorch has cuDNN's faster kernel.
_MASKED = "padded", "packed", "window", "gpt-oss", "varying"
# In these jobs a peer would only repeat "long" or "long-layers", or do the work of "rooftile-triton-unshared".
_OURS_ALONE = "long-mlp", "long-offload", "prefixes"
# One job bound by the GPU and one by the host show whether compiling a patched model's layers costs anything.
_ALSO_COMPILED = "lora", "lora-small"


def _ours(case: Case) -> Function:
    job = JOBS[case.variant]
    if job.fp8:
        require_fp8()
    return partial(training.patched, fp8=job.fp8, checkpoint=job.checkpoint)


def _compiled(case: Case) -> Function:
    # With None, PyTorch compiles once more when a size first changes, and from then on takes that size as a variable.
    return partial(training.compiled, dynamic=None if JOBS[case.variant].varying else False)


def _compiled_with_flex(case: Case) -> Function:
    if default_device().type == "cpu":
        raise Unavailable("it needs a GPU")

    def speed_up(model: Any) -> Any:
        model.set_attn_implementation("flex_attention")
        return _compiled(case)(model)

    return speed_up


def _compiled_with_graphs(case: Case) -> Function:
    if default_device().type == "cpu":
        raise Unavailable("it needs a GPU")

    def speed_up(model: Any) -> Any:
        # A step replays a graph for each layer, so PyTorch is told where the next step begins.
        model.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())
        return training.compiled(model, mode="reduce-overhead")

    return speed_up


def _torchao(case: Case) -> Function:
    """Use torchao's default recipe, which has one scale for each tensor."""
    require_fp8()
    float8 = require("torchao.float8")
    config = float8.Float8LinearConfig(emulate=default_device().type == "cpu")

    def speed_up(model: Any) -> Any:
        float8.convert_to_float8_training(model.model.layers, config=config)
        return training.compiled(model)

    return speed_up


def _takes(case: Case, provider: str) -> bool:
    """An FP8 job's only peer is torchao, since the others would repeat the 16-bit job."""
    if provider.endswith("-compiled"):
        return case.variant in _ALSO_COMPILED
    if provider.endswith("-unshared"):
        return case.variant == "prefixes"
    if case.variant in _OURS_ALONE:
        return provider.startswith("rooftile")
    if provider == "torch-compile-graphs":
        return case.variant == "lora-small"
    if provider == "torch-compile-flex":
        return case.variant in _MASKED
    return provider.startswith("rooftile") or (provider == "torchao-compile") == bool(JOBS[case.variant].fp8)


WORKLOADS = {
    "training_step": Workload(
        dims="BATCHxLENGTHxHIDDENxLAYERSxCLASSES",
        ranks=range(5, 6),
        variants=tuple(JOBS),
        cases=[(tuple(job.shape), name) for name, job in DEFAULT_JOBS.items()],
        cpu_shape=(2, 128, 64, 2, 4096),
        cpu_variants=tuple(DEFAULT_JOBS),
        ours=_ours,
        modes={"compiled": {"compile_layers": True}, "unshared": {"share_prefixes": False}},
        eager=lambda case: training.unchanged,
        compiled=_compiled,
        peers={
            "torch-compile-flex": _compiled_with_flex,
            "torch-compile-graphs": _compiled_with_graphs,
            "liger-triton": lambda case: training.liger(),
            "torchao-compile": _torchao,
        },
        takes=_takes,
        # A process that has been profiled can launch more slowly, which a job bound by the host would show. And cuDNN
        # keeps the plan that it made for each length, so a second provider would not find the lengths new.
        isolated=("lora-small", "varying"),
    )
}
