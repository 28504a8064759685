"""The rules that hold for every op, on every back end."""

import itertools
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from harness import (
    DEVICE,
    DTYPES,
    KERNELS,
    LAYOUTS,
    captured_and_replayed,
    check,
    differentiate,
    equal,
    errors,
    kernels_only,
    laid_out,
    leaves,
    randn,
    widened,
)
from hypothesis import assume, given
from hypothesis import strategies as st
from specs import SPECS
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from tuning import SMALL_TILES

import rooftile

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=SPECS)
def op(request, backend):
    op = SPECS[request.param]
    if backend != "torch" and rooftile.backend_for(op.dispatched_as, DEVICE) == "torch":
        pytest.skip("this profile declines the op")
    return op


def first_output(op, inputs):
    return pytree.tree_leaves(op.function(**inputs))[0]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("width", [320, 4099])
def test_matches_reference(op, dtype, width):
    check(op.function, op.reference, op.inputs((3, 5), width, dtype))


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "dense"])
@pytest.mark.parametrize("width", [320, 333])
@pytest.mark.thin
def test_any_strides(op, layout, width):
    check(op.function, op.reference, laid_out(op.inputs((2, 3, 3), width, torch.bfloat16), layout))


@given(
    rows=st.lists(st.integers(1, 3), max_size=3).map(tuple),
    width=st.integers(2, 256),
    layout=st.sampled_from(list(LAYOUTS)),
    seed=st.integers(0, 2**16),
)
@pytest.mark.thin
def test_any_shape(op, rows, width, layout, seed):
    torch.manual_seed(seed)
    # Smaller values keep a row of two or three elements well conditioned.
    inputs = {k: x / 3 if x.is_floating_point() else x for k, x in op.inputs(rows, width, torch.float32).items()}
    inputs = laid_out(inputs, layout)
    # Even so a gradient can cancel, to where no fp32 computation has five digits of it.
    plain, upstream = differentiate(op.reference, inputs)
    exact, _ = differentiate(op.reference, widened(inputs), upstream)
    assume(all(gap < 1e-6 for gap in errors(plain, exact).values()))
    check(op.function, op.reference, inputs, upstream=upstream)


@pytest.mark.parametrize("rows", [(0,), (2, 0)], ids=str)
def test_no_rows(op, rows):
    check(op.function, op.reference, op.inputs(rows, 320, torch.bfloat16))


@kernels_only
@pytest.mark.thin
def test_capped_grid(op, profile, launches):
    profile("sm90", max_programs=2, **SMALL_TILES)
    check(op.function, op.reference, op.inputs((3, 5), 777, torch.bfloat16))
    assert {grid for _, grid, _ in launches} <= {(1,), (2,)}
    assert launches


@kernels_only
@pytest.mark.parametrize("width", [64, 333])
@pytest.mark.thin
def test_later_calls_with_other_tensors(op, width, profile):
    """Such calls skip Triton's dispatch. Each layout comes twice, and after others of the same shape."""
    profile("sm90", **SMALL_TILES)
    for layout in ["dense", "misaligned", "spaced"] * 2:
        check(op.function, op.reference, laid_out(op.inputs((2, 3), width, torch.float32), layout))


@pytest.mark.thin
def test_any_inputs_frozen(op):
    inputs = op.inputs((9,), 320, torch.float32)
    names = [name for name, x in leaves(inputs).items() if x.requires_grad]
    for count in range(len(names) + 1):
        for frozen in itertools.combinations(names, count):
            check(op.function, op.reference, inputs, frozen)


@pytest.mark.parametrize("layout", ["broadcast", "spaced", "reversed"])
@pytest.mark.thin
def test_upstream_is_only_read(op, layout):
    inputs = op.inputs((3, 5), 320, torch.float32)
    _, dense = differentiate(op.function, inputs)
    upstream = list(laid_out(dict(enumerate(dense)), layout).values())
    before = [g.clone() for g in upstream]
    check(op.function, op.reference, inputs, upstream=upstream)
    equal(upstream, before)


@pytest.mark.thin
def test_upstream_of_a_partial_sum(op):
    def summed(function):
        return lambda **inputs: sum(y.sum(0).square().sum() for y in pytree.tree_leaves(function(**inputs)))

    check(summed(op.function), summed(op.reference), op.inputs((3, 5), 320, torch.float32))


@pytest.mark.thin
def test_upstream_of_a_sum(op):
    inputs = op.inputs((3, 5), 320, torch.float32)
    upstream = [randn().expand(g.shape) for g in differentiate(op.function, inputs)[1]]
    dense, _ = differentiate(op.function, inputs, [g.contiguous() for g in upstream])
    torch.testing.assert_close(differentiate(op.function, inputs, upstream)[0], dense)


@pytest.mark.thin
def test_repeated_backward(op):
    inputs = leaves(op.inputs((9,), 320, torch.float32))
    sources = [x for x in inputs.values() if x.requires_grad]
    output = torch.cat([y.flatten() for y in pytree.tree_leaves(op.function(**inputs))])
    upstream = torch.randn_like(output)
    first = torch.autograd.grad(output, sources, upstream, retain_graph=True)
    kept = [g.clone() for g in first]
    second = torch.autograd.grad(output, sources, 2 * upstream)
    equal(first, tuple(kept))
    torch.testing.assert_close(second, tuple(2 * g for g in kept), rtol=1e-4, atol=1e-6)


@kernels_only
@pytest.mark.thin
def test_double_backward_raises(op):
    inputs = leaves(op.inputs((9,), 320, torch.float32))
    x = next(iter(inputs.values()))
    total = first_output(op, inputs).sum()
    (gradient,) = torch.autograd.grad(total, x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"double backward .* unsupported"):
        gradient.sum().backward(retain_graph=True)
    # Where the gradient depends on the input, asking for that input alone must not drop the term.
    if op.function.func not in (rooftile.rope, rooftile.tvd):
        with pytest.raises(RuntimeError, match=r"double backward .* unsupported"):
            torch.autograd.grad(total + gradient.square().sum(), x)


@pytest.mark.thin
def test_same_bits_every_run(op):
    # Width makes room for races, and the interpreter has none.
    inputs = op.inputs((3, 5), 333 if DEVICE.type == "cpu" else 4099, torch.bfloat16)
    first, upstream = differentiate(op.function, inputs)
    equal(differentiate(op.function, inputs, upstream)[0], first)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.thin
def test_without_gradients(op, mode):
    inputs = leaves(op.inputs((9,), 320, torch.bfloat16))
    with mode():
        output = first_output(op, inputs)
    assert not output.requires_grad
    equal(output, first_output(op, inputs).detach())


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
@pytest.mark.thin
def test_checkpointing(op, kind):
    inputs = op.inputs((9,), 320, torch.float32)
    name, x = next(iter(inputs.items()))
    mix = randn(x.shape[-1], x.shape[-1], scale=x.shape[-1] ** -0.5)

    def block(x, mix):
        return first_output(op, inputs | {name: x @ mix}).square().sum()

    def keep_costly(ctx, function, *args, **kwargs):
        costly = function.namespace == "rooftile" or function is torch.ops.aten.mm.default
        return CheckpointPolicy.MUST_SAVE if costly else CheckpointPolicy.PREFER_RECOMPUTE

    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = partial(create_selective_checkpoint_contexts, keep_costly)
    gradients = []
    for function in block, partial(checkpoint, block, **options):
        sources = x.clone().requires_grad_(), mix.clone().requires_grad_()
        function(*sources).backward()
        gradients.append([source.grad for source in sources])
    equal(*gradients)


@kernels_only
@pytest.mark.thin
def test_fullgraph_inductor(op):
    compiled = torch.compile(lambda **inputs: op.function(**inputs), fullgraph=True)
    check(compiled, op.reference, op.inputs((3, 5), 320, torch.bfloat16))


@pytest.mark.thin
def test_compiles_once_for_all_lengths(op):
    compiled = torch.compile(lambda **inputs: op.function(**inputs), fullgraph=True, backend="aot_eager")
    for length in range(3, 8):
        # The first length compiles as a constant, and the second as a symbol.
        with torch.compiler.set_stance("fail_on_recompile") if length > 4 else nullcontext():
            check(compiled, op.reference, op.inputs((2, length), 320, torch.float32))


@kernels_only
@pytest.mark.thin
def test_opcheck(op):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "rooftile":
                calls.append((function, pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
            return function(*args, **kwargs or {})

    with Record():
        differentiate(op.function, op.inputs((3, 5), 320, torch.float32))
    assert calls
    for function, args in calls:
        assert set(torch.library.opcheck(function, args).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_cuda_graph_replay(op):
    inputs, fresh = (op.inputs((3, 5), 320, torch.bfloat16) for _ in range(2))
    replayed, upstream = captured_and_replayed(op.function, inputs, fresh)
    equal(replayed, differentiate(partial(op.function, **no_waiting(op)), fresh, upstream)[0])


@pytest.mark.gpu
def test_never_waits_for_the_gpu(op):
    inputs = laid_out(op.inputs((3, 5), 320, torch.bfloat16), "sliced")
    expected, upstream = differentiate(partial(op.function, **no_waiting(op)), inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results, _ = differentiate(partial(op.function, **no_waiting(op)), inputs, upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    equal(results, expected)


def no_waiting(op):
    return {"skip_ignored": False} if "skip_ignored" in (op.function.func.__kwdefaults__ or {}) else {}


@pytest.mark.gpu
@kernels_only
def test_few_kernel_variants_for_many_lengths(op, monkeypatch):
    from triton import knobs

    compiled = []
    if KERNELS == "cutile":
        from cuda.tile import kernel

        build = kernel._compile
        monkeypatch.setattr(kernel, "_compile", lambda k, *args: compiled.append(k._pyfunc.__name__) or build(k, *args))
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["fn"].name))
    # A group norm's last dimensions are what it normalises, as a width is. So there the count of samples varies.
    inner = (5,) if op.function.func is rooftile.group_norm else ()
    for length in range(1, 101):
        differentiate(op.function, op.inputs((length, *inner), 320, torch.bfloat16))
    # A layer of experts has four different matmuls, each a variant of one kernel at any length.
    assert all(compiled.count(name) <= (4 if name == "_grouped_product" else 3) for name in compiled), compiled


@pytest.mark.gpu
@pytest.mark.skipif(torch.accelerator.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device(op):
    inputs = op.inputs((9,), 320, torch.float32)
    check(op.function, op.reference, {name: x.to(f"{DEVICE.type}:1") for name, x in inputs.items()})
