"""Check one provider on one case against the reference, then time it."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rooftile.bench import timing
from rooftile.bench.ops import OP_WORKLOADS
from rooftile.bench.providers import providers
from rooftile.bench.results import Measurement, Timing
from rooftile.bench.steps.measure import measure as measure_steps
from rooftile.bench.workload import Case, Function, Inputs, Unavailable, first_line

# These bounds are loose enough for peers that sum in 16 bits. The tests hold our own ops to much tighter ones.
_TOLERANCE = {"float32": 1e-3, "bfloat16": 2e-2, "float16": 2e-2}
# The fp64 reference works on about this many elements at once.
_BLOCK = 2**27


class _Problem(NamedTuple):
    inputs: Inputs
    upstream: list[Tensor]
    # The reference's outputs and then its gradients, each reduced by `_sketch`.
    expected: list[Tensor]


def measure(case: Case, provider: str, device: torch.device, ceilings: timing.Ceilings, seconds: float) -> Measurement:
    # Each provider starts with an unfragmented allocator.
    timing.free_memory(device)
    try:
        function = providers(case.op, device)[provider](case)
        if case.op not in OP_WORKLOADS:
            _problem.cache_clear()
            return measure_steps(case, provider, function, device, ceilings, seconds)
        problem = _problem(case, device)
        floors = OP_WORKLOADS[case.op].floors(case, problem.inputs, ceilings)
        timings, worst = [], 0.0
        for backward, floor in zip((False, True), floors, strict=False):
            trial = _ProviderTrial(function, problem, backward)
            error = trial.error()
            if not error <= OP_WORKLOADS[case.op].tolerances.get(case.variant, _TOLERANCE[case.dtype]):
                return Measurement(case, provider, "wrong", f"relative error {error:.2g}")
            worst = max(worst, error)
            ms, host_ms = timing.median_ms(trial.step, device, seconds, trial.refresh)
            trial.refresh()
            timings.append(Timing(ms, 1e3 * floor, timing.peak_memory(trial.step, device) / 2**20, host_ms))
            del trial
        return Measurement(case, provider, "ok", "", worst, timings[0], timings[1] if timings[1:] else None)
    except (Unavailable, NotImplementedError) as error:
        return Measurement(case, provider, "unavailable", first_line(error))
    except Exception as error:
        return Measurement(case, provider, "failed", f"{type(error).__name__}: {first_line(error)}")


class _ProviderTrial:
    """A provider with its own copy of the problem, which it may overwrite."""

    def __init__(self, function: Function, problem: _Problem, backward: bool) -> None:
        self._function, self._problem, self._backward = function, problem, backward
        self._inputs = {
            k: x.detach().clone().requires_grad_(backward and x.requires_grad) for k, x in problem.inputs.items()
        }
        self._upstream: list[Tensor] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def step(self) -> Sequence[Tensor]:
        outputs: list[Tensor] = tree_leaves(self._function(**self._inputs))
        if not self._backward:
            return outputs
        if not self._upstream:
            # Peers differ in their outputs' shape, dtype and layout.
            pairs = zip(outputs, self._problem.upstream, strict=True)
            self._upstream = [torch.empty_like(y).copy_(g.view(y.shape)) for y, g in pairs]
        sources = [x for x in self._inputs.values() if x.requires_grad]
        return *outputs, *torch.autograd.grad(outputs, sources, self._upstream)

    def error(self) -> float:
        """Run once and return the worst relative error. The run also finds the inputs that `refresh` must restore."""
        pairs = zip(self.step(), self._problem.expected, strict=False)
        errors = [
            (_sketch(result, len(exact)) - exact).norm() / exact.norm().clamp_min(1e-300) for result, exact in pairs
        ]
        copies = zip(
            [*self._inputs.values(), *self._upstream],
            [*self._problem.inputs.values(), *self._problem.upstream],
            strict=self._backward,
        )
        originals = [(copy.detach(), original.detach().view(copy.shape).to(copy.dtype)) for copy, original in copies]
        self._overwritten = [pair for pair in originals if not torch.equal(*pair)]
        return torch.stack(errors).max().item()

    def refresh(self) -> None:
        for copy, original in self._overwritten:
            copy.copy_(original)


@lru_cache(maxsize=1)
def _problem(case: Case, device: torch.device) -> _Problem:
    """Draw seeded inputs, and compute the fp64 reference's results a few rows at a time."""
    torch.manual_seed(0)
    workload = OP_WORKLOADS[case.op]
    inputs = workload.inputs(case, device)
    reference = workload.reference(case, inputs)
    shared = {name: _widen(inputs[name]) for name in workload.shared if name in inputs}
    rows = next(iter(inputs.values()))
    step = max(1, _BLOCK // max(rows[0].numel(), rows[0].shape[:-1].numel() * case.shape[-1]))
    step = len(rows) if workload.whole else step
    # fp16 needs a loss scale. In other dtypes a scalar's upstream gradient is 1, as in `loss.backward()`.
    loss_scale = 4096.0 if case.dtype == "float16" else 1.0
    upstream_blocks, sketch_blocks = [], []
    for start in range(0, len(rows), step):
        block = {name: _widen(x[start : start + step]) for name, x in inputs.items() if name not in shared}
        outputs = tree_leaves(reference(**block, **shared))
        upstream = [torch.randn_like(y.double()) if y.dim() else torch.full_like(y, loss_scale) for y in outputs]
        upstream = [g.to(case.torch_dtype) for g in upstream]
        if outputs[0].requires_grad:
            torch.autograd.backward(outputs, [g.double() for g in upstream])
        results = dict(enumerate(outputs)) | {name: x.grad for name, x in block.items() if x.grad is not None}
        upstream_blocks.append(upstream)
        sketch_blocks.append({key: _sketch(t) for key, t in results.items()})

    upstream = [torch.cat(blocks) if blocks[0].dim() else blocks[0] for blocks in zip(*upstream_blocks, strict=True)]
    sketches = {key: torch.cat([block[key] for block in sketch_blocks]) for key in sketch_blocks[0]}
    sketches |= {name: _sketch(x.grad) for name, x in shared.items() if x.grad is not None}
    expected = [sketches[i] if g.dim() else sketches[i].sum(0, keepdim=True) for i, g in enumerate(upstream)]
    return _Problem(inputs, upstream, expected + [sketches[name] for name, x in inputs.items() if x.requires_grad])


def _widen(x: Tensor) -> Tensor:
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def _sketch(x: Tensor, rows: int | None = None) -> Tensor:
    """Multiply each row by a few fixed random vectors. The result is small, yet every element's error shows in it."""
    x = x.detach().reshape(rows or math.prod(x.shape[:1]), -1)
    generator = torch.Generator(x.device).manual_seed(0)
    probes = torch.randn(x.shape[1], 8, dtype=torch.float64, device=x.device, generator=generator)
    return torch.cat([block.double() @ probes for block in x.split(max(1, _BLOCK // x.shape[1]))])
