from functools import partial

import pytest
import torch
from harness import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    check,
    close,
    differentiate,
    error,
    kernels_only,
    laid_out,
    randn,
    widened,
)
from hypothesis import assume, given
from hypothesis import strategies as st
from specs import masked_attention

import rooftile
from rooftile.bench.timing import peak_memory
from rooftile.ops.neighborhood import reference

pytestmark = pytest.mark.usefixtures("backend")
RULES = {"truncate": {}, "shift": {"border": "shift"}, "causal": {"causal": True}}


@pytest.fixture(autouse=True)
def _hoppers_tiles(profile, backend):
    if DEVICE.type == "cpu":
        profile("sm90")
    if backend != "torch" and rooftile.backend_for("neighborhood_attention", DEVICE) == "torch":
        pytest.skip("this profile declines the op")


def qkv(*shape, dtype=torch.float32):
    return {name: randn(*shape, dtype=dtype) for name in "qkv"}


def check_attention(inputs, **options):
    return check(partial(rooftile.neighborhood_attention, **options), partial(masked_attention, **options), inputs)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("length", "kernel_size", "dilation"), [(75, 7, 1), (101, 5, 3), (200, 71, 1), (131, 33, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rules(rule, length, kernel_size, dilation, dtype):
    check_attention(qkv(1, 2, length, 32, dtype=dtype), kernel_size=kernel_size, dilation=dilation, **RULES[rule])


@given(
    length=st.integers(2, 70),
    reach=st.integers(1, 20),
    dilation=st.integers(1, 4),
    rule=st.sampled_from(list(RULES)),
    layout=st.sampled_from(list(LAYOUTS)),
)
def test_any_window(length, reach, dilation, rule, layout):
    assume(length >= (2 * reach + 1 if rule == "shift" else 2) * dilation)
    inputs = laid_out(qkv(1, 1, length, 16), layout)
    check_attention(inputs, kernel_size=2 * reach + 1, dilation=dilation, scale=-0.3, **RULES[rule])


@pytest.mark.parametrize("channels", [3, 64, 72, 128, 200, 256])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_head_sizes(channels, dtype):
    """The bound comes from fp32 rounded once, which is stricter than PyTorch's fused kernels."""
    check(rooftile.neighborhood_attention, reference.neighborhood_attention, qkv(1, 2, 70, channels, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel_size", "dilation", "rule"), [(7, 1, "truncate"), (129, 1, "causal"), (513, 3, "shift")]
)
def test_real_sizes(kernel_size, dilation, rule):
    inputs = qkv(2, 3, 2053, 64, dtype=torch.bfloat16)
    check_attention(inputs, kernel_size=kernel_size, dilation=dilation, **RULES[rule])


def test_known_values():
    """With equal scores, the output is the mean of the positions seen."""
    v = torch.arange(6.0, device=DEVICE).view(1, 1, 6, 1)
    means = partial(rooftile.neighborhood_attention, torch.zeros_like(v), v, v, 3)
    close(means().flatten(), [0.5, 1, 2, 3, 4, 4.5])
    close(means(border="shift").flatten(), [1, 1, 2, 3, 4, 4])
    close(means(causal=True, border="shift").flatten(), [0, 0.5, 1, 2, 3, 4])
    close(means(2).flatten(), [1, 2, 2, 3, 3, 4])
    close(means(2, border="shift").flatten(), [2, 3, 2, 3, 2, 3])


@pytest.mark.parametrize(("length", "options"), [(1, {}), (9, {"kernel_size": 1}), (9, {"dilation": 2**40})])
def test_a_query_that_sees_only_itself(length, options):
    inputs = qkv(1, 2, length, 16)
    results, upstream = differentiate(partial(rooftile.neighborhood_attention, **options), inputs)
    close(results["output 0"], inputs["v"])
    close(results["d v"], upstream[0])
    close(results["d q"], 0, abs=1e-5)


def test_a_window_wider_than_the_sequence():
    check(
        partial(rooftile.neighborhood_attention, kernel_size=2**40 + 1),
        partial(masked_attention, kernel_size=41),
        qkv(1, 1, 20, 16),
    )


def test_large_scores():
    inputs = qkv(1, 1, 40, 16)
    found, _ = differentiate(partial(rooftile.neighborhood_attention, scale=300), inputs)
    assert all(x.isfinite().all() for x in found.values())
    assert error(found["output 0"], masked_attention(**widened(inputs), scale=300)) < 1e-5


def test_autocast():
    inputs = qkv(1, 2, 20, 16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found, _ = differentiate(rooftile.neighborhood_attention, inputs)
    assert [x.dtype for x in found.values()] == [torch.bfloat16] + [torch.float32] * 3
    assert error(found["output 0"], reference.neighborhood_attention(**widened(inputs))) < 2**-6


@kernels_only
def test_saves_only_its_operands_and_a_number_for_each_row():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        rooftile.neighborhood_attention(*(x.requires_grad_() for x in qkv(1, 1, 20, 16).values()))
    assert saved == [320] * 4 + [20]


def test_memory_is_linear(backend):
    if backend != "torch" and DEVICE.type == "cpu":
        pytest.skip("too slow in the interpreter")
    steps = [partial(differentiate, rooftile.neighborhood_attention, qkv(1, 1, length, 16)) for length in (1024, 8192)]
    steps[0]()
    short, long = (peak_memory(step, DEVICE) for step in steps)
    assert long <= 8.5 * short


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"kernel_size": 4}, ValueError, "kernel_size must be odd, got 4"),
        ({"kernel_size": -1}, ValueError, "kernel_size must be .* at least 1"),
        ({"dilation": 0}, ValueError, "dilation must be .* at least 1"),
        ({"border": "wrap"}, ValueError, "border must be one of 'truncate', 'shift'"),
        ({"border": "shift", "dilation": 2}, ValueError, r"at least kernel_size \* dilation = 14, got 13"),
        ({"k": randn(1, 1, 12, 4)}, ValueError, r"k must have shape \(1, 1, 13, 4\)"),
        ({"v": randn(1, 1, 13, 4).half()}, TypeError, "v must have dtype torch.float32"),
        ({"q": randn(13, 4)}, ValueError, r"q must have shape \(batch, heads, .* got \(13, 4\)"),
        (qkv(1, 1, 2, 257), ValueError, "channels <= 256"),
    ],
)
def test_bad_arguments(change, kind, message, launches):
    with pytest.raises(kind, match=message):
        rooftile.neighborhood_attention(**qkv(1, 1, 13, 4) | change)
    assert not launches
