import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attention_cases import check_attention, cuts, means, qkv, written_out
from functorch.compile import make_boxed_func
from harness import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    check,
    close,
    differentiate,
    equal,
    errors,
    kernels_only,
    laid_out,
    poisoned,
    randn,
    tensor,
    widened,
)
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.backends.common import aot_autograd
from torch.utils.flop_counter import FlopCounterMode

import rooftile
from rooftile.bench.timing import peak_memory
from rooftile.ops.attention import op, reference, vendor
from rooftile.ops.attention.reach import Reach, cut_at, cut_where_changed

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 8, 45])
@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("bounds", [None, (0, 3, 3, 100, 131)], ids=str)
def test_every_combination(dtype, causal, window, softcap, sinks, bounds):
    """The third document crosses from one row into the next."""
    inputs = qkv(2, 70, dtype=dtype, sinks=sinks)
    check_attention(inputs, causal=causal, window=window, softcap=softcap, cu_seqlens=bounds and cuts(*bounds))


@given(
    batch=st.integers(1, 2),
    length=st.integers(4, 100),
    heads=st.sampled_from([(1, 1), (3, 1), (2, 2)]),
    window=st.none() | st.integers(3, 110),
    causal=st.booleans(),
    shares=st.lists(st.floats(0, 1), max_size=4),
    layout=st.sampled_from(list(LAYOUTS)),
    scale=st.sampled_from([None, -0.3]),
)
def test_any_shape(batch, length, heads, window, causal, shares, layout, scale):
    # One document is long enough that no gradient is all zeros.
    bounds = [0, 4, *sorted(4 + round(share * (batch * length - 4)) for share in shares)]
    inputs = laid_out(qkv(batch, length, heads), layout)
    check_attention(inputs, window=window, causal=causal, scale=scale, cu_seqlens=cuts(*bounds) if shares else None)


@pytest.mark.parametrize(
    "channels", [(3, 5), (64, 64), (80, 80), (96, 96), (192, 128), (256, 256), (512, 512)], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.thin
def test_head_sizes(channels, dtype):
    check_attention(qkv(1, 70, (2, 1), channels, dtype), cu_seqlens=cuts(0, 30, 70))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [(24, 16), (192, 128)], ids=str)
@pytest.mark.parametrize(("cores", "parts"), [(2, 1), (4, 2), (5, 3), (100, 6)])
@pytest.mark.thin
def test_key_gradients_in_parts(dtype, channels, cores, parts, kernels, profile, launches):
    profile("sm90", cores=cores, key_programs_per_core=1)
    check_attention(qkv(1, 15, (12, 2), channels, dtype), cu_seqlens=cuts(0, 6, 13))
    assert {args[8] for name, _, args in launches if name == "_add_parts"} == {parts} - {1}


def test_fp32_heads_too_wide_for_a_cards_shared_memory(kernels, profile, launches):
    profile("sm89")
    with pytest.warns(UserWarning, match="over 256 channels runs in PyTorch"):
        check_attention(qkv(1, 20, (2, 1), (16, 300), torch.float32), window=9)
    assert not launches


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [64, 128, 256])
@pytest.mark.parametrize(
    "options",
    [{}, {"window": 512}, {"softcap": 5.0}, {"causal": False, "window": 300}, {"cu_seqlens": (0, 300, 2048, 4000)}],
    ids=str,
)
def test_real_sizes(channels, options):
    options = {name: cuts(*x) if name == "cu_seqlens" else x for name, x in options.items()}
    check_attention(qkv(2, 2053, (8, 2), (channels, channels), torch.bfloat16), **options)


def check_unpoisoned(function, definition, inputs, upstream=None):
    """`check` asks for deterministic algorithms, under which PyTorch's kernels are not used."""
    found, upstream = differentiate(function, inputs, upstream)
    exact, theirs = (differentiate(definition, x, upstream)[0] for x in (widened(inputs), inputs))
    allowed = errors(theirs, exact)
    assert all(gap <= 2 * allowed[name] for name, gap in errors(found, exact).items())


@pytest.mark.gpu
@kernels_only
@pytest.mark.parametrize("channels", [64, 80, 128, 256])
@pytest.mark.parametrize("causal", [True, False])
def test_plain_attention_runs_pytorchs_kernels(channels, causal, launches):
    inputs = qkv(2, 1000, (8, 2), (channels, channels), torch.bfloat16)
    check_unpoisoned(partial(rooftile.attention, causal=causal), partial(written_out, causal=causal), inputs)
    assert not launches
    with poisoned():
        rooftile.attention(**inputs, causal=causal)
    rooftile.attention(**laid_out(inputs, "misaligned"), causal=causal)
    assert len(launches) == 2


def upstreams_of_each_layout(q):
    grad = randn(*q.shape, dtype=q.dtype)
    return [grad, torch.empty_like(q).copy_(grad), grad[:1].expand_as(grad), laid_out({"q": grad}, "misaligned")["q"]]


def test_pytorchs_kernels_get_upstreams_of_one_layout():
    inputs, seen = qkv(2, 40, dtype=torch.bfloat16), []

    def attend(q, k, v):
        output = vendor.attend(q, k, v, True, 0.25)
        output.grad_fn.register_hook(lambda _, upstreams: seen.append(upstreams[0].stride() == output.stride()))
        return output

    for grad in upstreams_of_each_layout(inputs["q"]):
        differentiate(attend, inputs, [grad])
    assert seen == [True] * 4


@pytest.mark.gpu
@kernels_only
@pytest.mark.parametrize(("length", "ours_first"), [(392, False), (408, True)])
def test_gradients_are_right_after_upstreams_of_other_layouts(length, ours_first, launches):
    """PyTorch's own calls at that shape must stay right too."""
    inputs = qkv(2, length, (8, 2), (64, 64), torch.bfloat16)
    grads = upstreams_of_each_layout(inputs["q"])
    sdpa = (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)), grads[0]
    for function, grad in [sdpa] * (not ours_first) + [(rooftile.attention, grad) for grad in grads] + [sdpa]:
        check_unpoisoned(function, written_out, inputs, [grad])
    assert not launches


def test_compiled_calls_give_pytorchs_kernels_upstreams_of_one_layout():
    inputs, seen = qkv(2, 40, dtype=torch.bfloat16), []

    class Watch(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if "attention" in str(target) and "backward" in str(target):
                seen.append(args[0].stride())
            return super().call_function(target, args, kwargs)

    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(Watch(graph).run))
    attend = partial(vendor.attend, causal=True, scale=0.25)
    # The doubling gives each layout to the attention inside the graph.
    for layout in lambda y: y.contiguous() * 2, lambda y: y * 2:
        function = lambda layout=layout, **inputs: layout(attend(**inputs))  # noqa: E731
        found, upstream = differentiate(torch.compile(function, fullgraph=True, backend=backend), inputs)
        torch.testing.assert_close(found, differentiate(function, inputs, upstream)[0])
    assert len(seen) == 2 and seen[0] == seen[1]


@pytest.mark.gpu
@kernels_only
def test_compiled_gradients_are_right_after_upstreams_of_other_layouts():
    inputs = qkv(2, 424, (8, 2), (64, 64), torch.bfloat16)
    for layout in lambda y: y.contiguous() * 2, lambda y: y * 2:
        ours = torch.compile(lambda layout=layout, **inputs: layout(rooftile.attention(**inputs)), fullgraph=True)
        check_unpoisoned(ours, lambda **inputs: written_out(**inputs) * 2, inputs)
        check_unpoisoned(rooftile.attention, written_out, inputs)


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
class TestManyDocumentsInPyTorch:
    @pytest.mark.parametrize("options", [{}, {"causal": False, "window": 20}, {"softcap": 3.0}], ids=str)
    def test_results(self, options):
        options = options | {"cu_seqlens": cuts(3, 40, 40, 100, 131, 700, 701, 900, 990)}
        check(partial(rooftile.attention, **options), partial(written_out, **options), qkv(2, 500, sinks=True))

    def test_work_is_linear_in_the_count_of_documents(self):
        def work(documents):
            attend = partial(rooftile.attention, cu_seqlens=cuts(*range(0, 64 * documents + 1, 64)))
            with FlopCounterMode(display=False) as counter:
                differentiate(attend, qkv(documents, 64))
            return counter.get_total_flops()

        assert work(80) <= 4 * work(20) <= 2 * 80 * work(1)


def test_the_reference_takes_blocks(monkeypatch):
    monkeypatch.setattr(reference, "_BLOCK", 16)
    options = {"window": 20, "cu_seqlens": cuts(0, 9, 50)}
    check(partial(reference.attention, **options), partial(written_out, **options), qkv(2, 27, sinks=True))


class TestKnownValues:
    """With q = k = 0, an output is the mean of the values that it sees."""

    def test_a_window(self):
        close(means([1, 2, 4, 8], window=2)["output 0"], [1, 1.5, 3, 6])
        close(means([1, 2, 6, 8], window=2, causal=False)["output 0"], [1.5, 3, 16 / 3, 7])
        close(means([1, 3, 5], window=2**62)["output 0"], [1, 2, 3])

    def test_a_sink(self):
        found = means([1], sinks=[0.0])
        close(torch.cat([found["output 0"], found["d v"], found["d sinks"]]), [0.5, 0.5, -0.25])

    def test_a_sink_of_minus_infinity_is_no_sink(self):
        found = means([1, 3], sinks=[-math.inf])
        close(torch.cat([found["output 0"], found["d sinks"]]), [1, 2, 0])

    def test_an_empty_document_and_a_tail(self):
        found = means([1, 3, 5, math.nan], cu_seqlens=cuts(0, 2, 2, 3))
        close(found["output 0"], [1, 2, 5, 0])
        close(found["d v"], [1.5, 0.5, 1, 0])
        close(torch.cat([found["d q"], found["d k"]]), 0)

    def test_tokens_before_the_first_document(self):
        close(means([1, 3, 5], cu_seqlens=cuts(1, 3))["output 0"], [0, 3, 4])
        close(means([1, 3, 5], cu_seqlens=cuts(0))["output 0"], 0)

    def test_a_query_that_sees_no_key(self):
        def attend(q, k, v):
            return op.attend((q, k, v), None, Reach(present=tensor([[False, True]])), 1.0, None)

        found = means([7, 3], torch.float16, attend, [0, 1])
        close(found["output 0"], [0, 3])
        close(found["d v"], [0, 1])
        assert found["d q"].isfinite().all() and found["d k"].isfinite().all()

    def test_a_softcap(self):
        q, k, v = (tensor(x, torch.float32).view(1, 1, 2, 1) for x in ([10, 10], [0, 10], [0, 1]))
        close(rooftile.attention(q, k, v, scale=1, softcap=2).flatten(), [0, 0.8808], rel=1e-4)

    def test_a_scale_of_zero(self):
        v = tensor([1.0, 3.0]).view(1, 1, 2, 1)
        close(rooftile.attention(v, v, v, scale=0).flatten(), [1, 2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("documents", [False, True])
@pytest.mark.thin
def test_absent_keys(dtype, documents):
    present = torch.rand(2, 70, device=DEVICE) < 0.7
    present[0, :40] = False
    reach = Reach(True, 50, *(cut_at(cuts(0, 70, 90, 140), 140) if documents else (None, None)), present)
    ours, theirs = (
        lambda q, k, v, sinks, module=module: module.attend((q, k, v), sinks, reach, 0.3, None)
        for module in (op, reference)
    )
    check(ours, theirs, qkv(2, 70, dtype=dtype, sinks=True))


def test_documents_from_labels():
    """There are more documents than the grid has room for, and than a kernel searches at once."""
    sizes = [1] * 255 + [3, 2, 40]
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(DEVICE)[None]
    reach = Reach(True, None, *cut_where_changed(labels))
    check(
        lambda q, k, v: op.attend((q, k, v), None, reach, 0.25, None),
        partial(written_out, cu_seqlens=cuts(0, *itertools.accumulate(sizes))),
        qkv(1, 300, (1, 1)),
        frozen=() if DEVICE.type != "cpu" else "qkv",
    )


def test_a_new_row_starts_a_new_document():
    bounds, documents = cut_where_changed(tensor([[0, 1, 1], [1, 1, 2]]))
    assert bounds[: documents.item() + 1].tolist() == [0, 0, 1, 3, 5, 6, 6]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.thin
def test_changing_one_document_leaves_the_others_bits(causal, backend):
    inputs = qkv(1, 150, dtype=torch.bfloat16)
    attend = partial(rooftile.attention, causal=causal, cu_seqlens=cuts(0, 37, 100, 150))
    before, upstream = differentiate(attend, inputs)
    for x in *inputs.values(), *upstream:
        x[:, :, 37:100] = 9.0 if backend == "torch" else math.nan
    after, _ = differentiate(attend, inputs, upstream)
    for part in slice(37), slice(100, None):
        equal(*({name: x[:, :, part] for name, x in found.items()} for found in (after, before)))


BAD_BOUNDS = [(0, 9, 3), (0, 21), (-1, 5), (0, 2**31 - 1)]


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device's assert would end the process")
@pytest.mark.parametrize("bounds", BAD_BOUNDS, ids=str)
def test_bad_bounds_raise(bounds):
    with pytest.raises(ValueError, match="cu_seqlens must not decrease"):
        rooftile.attention(**qkv(1, 20), cu_seqlens=cuts(*bounds))


@pytest.mark.parametrize("bounds", BAD_BOUNDS, ids=str)
def test_bad_bounds_read_nothing_outside(bounds, monkeypatch):
    """On a GPU, kernels may run before the assert stops the stream. The tensors are surrounded by NaNs."""
    monkeypatch.setattr("rooftile.runtime.checks.require", lambda *_: None)
    with poisoned():
        found, _ = differentiate(partial(rooftile.attention, cu_seqlens=cuts(*bounds)), laid_out(qkv(1, 20), "sliced"))
    assert all(x.isfinite().all() for x in found.values())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": (4, 5, 8)}, ValueError, r"q must have shape \(batch, heads"),
        ({"q": (1, 3, 5, 8)}, ValueError, "k must have a count of heads that divides q's 3, got 2"),
        ({"k": (1, 2, 6, 8)}, ValueError, r"k must have shape \(1, 2, 5, 8\)"),
        ({"v": (1, 1, 5, 8)}, ValueError, r"v must have shape \(1, 2, 5, 8\)"),
        ({"v": (1, 2, 5, 513)}, ValueError, "channels <= 512"),
        ({"sinks": (2,)}, ValueError, r"sinks must have shape \(4,\)"),
        ({"cu_seqlens": (2,)}, TypeError, "cu_seqlens must have dtype torch.int32"),
        ({"cu_seqlens": [0, 5]}, TypeError, "cu_seqlens must be a tensor"),
        ({"window": 0}, ValueError, "window must be .* at least 1"),
        ({"window": 2.5}, TypeError, "window must be an int"),
        ({"softcap": 0}, ValueError, "softcap must be"),
        ({"scale": math.nan}, ValueError, "scale must be"),
        ({"causal": "no"}, TypeError, "causal must be a bool"),
        ({"max_seqlen": -1}, ValueError, "max_seqlen must be"),
    ],
)
def test_bad_arguments(change, error, message, launches):
    change = {name: randn(*x) if isinstance(x, tuple) else x for name, x in change.items()}
    with pytest.raises(error, match=message):
        rooftile.attention(**qkv(1, 5, channels=(8, 8)) | change)
    assert not launches


def test_autocast():
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found, _ = differentiate(rooftile.attention, qkv(1, 20, sinks=True))
    assert [x.dtype for x in found.values()] == [torch.bfloat16] + [torch.float32] * 4


def test_agrees_with_pytorchs_attention():
    theirs = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    check(rooftile.attention, lambda q, k, v: theirs(q, k, v), qkv(2, 40))


def test_the_output_needs_no_copy_to_join_its_heads(backend):
    output = rooftile.attention(**qkv(2, 9), cu_seqlens=cuts(0, 4, 18))
    assert output.transpose(1, 2).is_contiguous() or backend == "torch"


@kernels_only
def test_unseen_blocks_cost_nothing(monkeypatch):
    if DEVICE.type != "cpu":
        pytest.skip("it counts the interpreter's matmuls")
    from triton.runtime.interpreter import InterpreterBuilder

    def matmuls(length, **options):
        calls, dot = [], InterpreterBuilder.create_dot
        with monkeypatch.context() as patch:
            patch.setattr(InterpreterBuilder, "create_dot", lambda *args: calls.append(1) or dot(*args))
            differentiate(partial(rooftile.attention, **options), qkv(1, length, (1, 1), dtype=torch.bfloat16))
        return len(calls)

    assert matmuls(192, cu_seqlens=cuts(0, 64, 128, 192)) == 3 * matmuls(64)
    # Six tiles meet two blocks each, but for the first, in nine matmuls.
    assert matmuls(192, window=33) == 11 * 9


@pytest.mark.gpu
@pytest.mark.xdist_group("memory")
def test_memory_is_linear_in_the_length():
    short, long = (
        peak_memory(partial(differentiate, partial(rooftile.attention, softcap=9.0), qkv(1, n, (2, 1))), DEVICE)
        for n in (4096, 16384)
    )
    assert long < 5 * short


@kernels_only
def test_new_documents_compile_nothing(launches):
    compiled = torch.compile(rooftile.attention, fullgraph=True, backend="aot_eager")
    for number, bounds in enumerate([(0, 9, 40), (0, 5, 21, 40), (0, 1, 2, 16, 33), (0, 16, 32, 33, 34, 40)]):
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            options = {"cu_seqlens": cuts(*bounds)}
            check(partial(compiled, **options), partial(written_out, **options), qkv(1, 40, (2, 1)))
    constants = {(name, *(x for x in args if not isinstance(x, torch.Tensor))) for name, _, args in launches}
    assert len(constants) == len({name for name, *_ in launches}) >= 3
