"""Compares an op with its reference."""

import gc
import os
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.utils import _pytree as pytree

from rooftile.runtime.devices import default_device

DEVICE = default_device()
# The language that the suite's kernels are in.
KERNELS = "cutile" if os.environ.get("ROOFTILE_BACKEND") == "cutile" else "triton"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-12}
equal = partial(torch.testing.assert_close, rtol=0, atol=0)
kernels_only = pytest.mark.parametrize("backend", [KERNELS], indirect=True)


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def tensor(values, dtype=None, grad=False):
    return torch.tensor(values, dtype=dtype, device=DEVICE, requires_grad=grad)


def labels(shape, classes, ignored=0.25):
    target = torch.randint(classes, shape, device=DEVICE)
    return target.masked_fill(torch.rand(shape, device=DEVICE) < ignored, -100)


def close(actual, expected, rel=1e-5, abs=0.0):
    expected = torch.as_tensor(expected, dtype=torch.float64, device=actual.device).expand(actual.shape)
    torch.testing.assert_close(actual.detach().double(), expected, rtol=rel, atol=abs)


def error(actual, exact):
    """Return the relative error in the 2-norm."""
    return _error(actual, exact).item()


def _error(actual, exact):
    return (actual.detach().double() - exact).norm() / exact.detach().double().norm().clamp_min(1e-300)


def _worst_row(actual, exact):
    """Return the largest error of a row, relative to its norm or a typical row's. A vector's rows are its elements."""
    if not actual.numel():
        return _error(actual, exact)
    shape = -1, actual.shape[-1] if actual.dim() > 1 else 1
    gaps, sizes = (x.detach().double().reshape(shape).norm(dim=1) for x in (actual.double() - exact, exact))
    return (gaps / sizes.maximum(sizes.square().mean().sqrt()).clamp_min(1e-300)).max()


def errors(results, exact, measure=_error):
    """Return each result's error by name, with one wait for the device, since waits are long on a shared one."""
    gaps = torch.stack([measure(x, exact[name]) for name, x in results.items()]).tolist()
    return dict(zip(results, gaps, strict=True))


@contextmanager
def poisoned():
    """Fill every new tensor with NaN, so that an unwritten element shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def leaves(inputs, frozen=()):
    """Return the inputs as new autograd leaves in the same memory. Some inputs never get a gradient."""
    frozen = (*frozen, "cos", "sin", "advantages", "old_logprobs", "ref_logprobs", "vllm_is_ratio")
    frozen += "teacher_logits", "teacher_hidden", "teacher_weight", "teacher_bias"
    return {name: x.detach().requires_grad_(x.is_floating_point() and name not in frozen) for name, x in inputs.items()}


def differentiate(function, inputs, upstream=None, frozen=()):
    """Return every output and gradient by name, and the incoming gradients, which are random unless given."""
    inputs = leaves(inputs, frozen)
    outputs = pytree.tree_leaves(function(**inputs))
    # A one-element parameter's gradient sums the whole incoming gradient. Around zero, that sum sometimes cancels,
    # which magnifies its relative error without limit.
    mean = 1.0 if any(x.requires_grad and x.numel() == 1 for x in inputs.values()) else 0.0
    upstream = upstream or [(torch.randn(y.shape, device=y.device) + mean).to(y.dtype) for y in outputs]
    results = {f"output {i}": y.detach() for i, y in enumerate(outputs)}
    sources = {name: x for name, x in inputs.items() if x.requires_grad}
    pairs = [(y, g.to(y.dtype)) for y, g in zip(outputs, upstream, strict=True) if y.requires_grad]
    if sources:
        gradients = torch.autograd.grad([y for y, _ in pairs], list(sources.values()), [g for _, g in pairs])
        results |= {f"d {name}": g for name, g in zip(sources, gradients, strict=True)}
    return results, upstream


def captured_and_replayed(function, inputs, fresh):
    """Capture `differentiate` as a CUDA graph, copy the `fresh` values into `inputs`, and replay the graph."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        _, upstream = differentiate(function, inputs)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results, _ = differentiate(function, inputs, upstream)
    for name, x in inputs.items():
        x.copy_(fresh[name])
    graph.replay()
    return results, upstream


def widened(inputs):
    return {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


def check(function, reference, inputs, frozen=(), upstream=None):
    """Require results near the fp64 reference's. With 16-bit inputs, the bound is twice PyTorch's own error."""
    before = {name: x.clone() for name, x in inputs.items()}
    with poisoned():
        ours, upstream = differentiate(function, inputs, upstream, frozen)
    intact = [((x == before[name]) | (x.isnan() & before[name].isnan())).all() for name, x in inputs.items()]
    exact, _ = differentiate(reference, widened(inputs), upstream, frozen)
    theirs, _ = differentiate(reference, inputs, upstream, frozen)
    for name, result in ours.items():
        assert (result.shape, result.dtype) == (theirs[name].shape, theirs[name].dtype), name
    assert torch.stack(intact).all(), "an input was written"
    narrow = any(x.is_floating_point() and x.itemsize == 2 for x in inputs.values())
    allowed = errors(theirs, exact) if narrow else dict.fromkeys(ours, 0)
    bounds = {
        name: max(TOLERANCE.get(x.dtype, TOLERANCE[torch.float32]), 2 * allowed[name]) for name, x in ours.items()
    }
    for name, gap in errors(ours, exact).items():
        assert gap <= bounds[name], name
    # Among many rows, a wrong one hardly moves the whole tensor's error.
    our_worst, their_worst = errors(ours, exact, _worst_row), errors(theirs, exact, _worst_row)
    for name in [name for name, gap in our_worst.items() if not gap <= max(4 * bounds[name], 2 * their_worst[name])]:
        assert narrow, f"a row of {name}"
        assert our_worst[name] <= 2 * max(_worst_rows_nearby(reference, inputs, upstream, frozen, name)), (
            f"a row of {name}"
        )
    return ours


def _worst_rows_nearby(reference, inputs, upstream, frozen, name):
    """Yield PyTorch's worst row's error on slightly changed inputs, since one logit's rounding can decide a row."""
    first, x = next(iter(inputs.items()))
    for steps in range(1, 5):
        moved = inputs | {first: x * (1 + steps * torch.finfo(x.dtype).eps)}
        theirs, exact = (differentiate(reference, each, upstream, frozen)[0] for each in (moved, widened(moved)))
        yield _worst_row(theirs[name], exact[name]).item()


def memory_of(step):
    """Return the bytes that `step` leaves allocated while its result lives, and its peak."""
    gc.collect()
    if DEVICE.type != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before, _result = torch.accelerator.memory_allocated(), step()
        return torch.accelerator.memory_allocated() - before, torch.accelerator.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as trace:
        _result = step()
        # The interpreter's frames hold tensors in cycles.
        gc.collect()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    totals = [0, *accumulate(event.nbytes() for event in events if event.name() == "[memory]")]
    return totals[-1], max(totals)


def matmul_work(step):
    """Count the multiplications in the PyTorch matmuls that `step` runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as trace:
        step()
    first_operand = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
    operands = [e.input_shapes[first_operand[e.name] :] for e in trace.events() if e.name in first_operand]
    return sum(a[0] * a[1] * b[1] for a, b, *_ in operands)


def _inside_nan(x, shape, view):
    """Copy x into a view of a larger tensor whose other elements would spoil any result."""
    return view(x.new_full(shape, float("nan") if x.is_floating_point() else 2**30)).copy_(x)


LAYOUTS = {
    "dense": lambda x: x,
    "misaligned": lambda x: _inside_nan(x, [x.numel() + 2], lambda b: b[1:-1].view(x.shape)),
    "padded": lambda x: _inside_nan(x, [*x.shape[:-1], x.shape[-1] + 3], lambda b: b[..., :-3]),
    "sliced": lambda x: _inside_nan(x, [n + 1 for n in x.shape[:-1]] + [x.shape[-1]], _corner(x.shape)),
    "spaced": lambda x: _inside_nan(x, [*x.shape[:-1], 2 * x.shape[-1]], lambda b: b[..., ::2]),
    "reversed": lambda x: _inside_nan(x, x.shape[::-1], lambda b: b.permute(*range(x.dim())[::-1])),
    "broadcast": lambda x: x[:1].expand(x.shape) if x.dim() > 1 else x,
}


def _corner(shape):
    return lambda buffer: buffer[tuple(map(slice, shape))]


def laid_out(inputs, layout):
    # Only the first input is broadcast: equal rows in a weight would cancel some gradients, leaving no relative error.
    names = list(inputs)[:1] if layout == "broadcast" else inputs
    return inputs | {name: LAYOUTS[layout](inputs[name]) for name in names if inputs[name].dim()}
