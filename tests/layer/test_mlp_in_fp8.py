"""The FP8 MLP, against its steps apart and against fp64."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, DTYPES, differentiate, equal, error, errors, laid_out, poisoned, randn, widened
from hypothesis import given
from hypothesis import strategies as st

import rooftile
from rooftile.layer.mlp import Mlp, run_mlp
from rooftile.ops.fp8.gated import GatedCast, quantize_gated, quantize_gated_backward
from rooftile.ops.fp8.scaling import scaling
from rooftile.ops.glu import reference
from rooftile.ops.linear.projection import Projection
from rooftile.runtime.devices import fp8_formats

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.skipif(not fp8_formats(DEVICE), reason="this device has no FP8"),
]


def recipe():
    return scaling(rooftile.Fp8Recipe(), "triton", DEVICE)


def operands(dtype, rows=(2, 9), hidden=40, inner=48):
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner), "down_bias": (hidden,)}
    weights = {name: randn(*shape, dtype=dtype, scale=shape[-1] ** -0.5) for name, shape in shapes.items()}
    return {"input": randn(*rows, hidden, dtype=dtype)} | weights


def block(input, gate, up, down, down_bias, op="swiglu"):
    layers = (gate, None), (up, None), (down, down_bias)
    return run_mlp(Mlp(tuple(Projection(*x, recipe=recipe()) for x in layers), op), input)


def apart(input, gate, up, down, down_bias, op="swiglu", linear=rooftile.fp8_linear, ops=rooftile):
    return linear(getattr(ops, op)(linear(input, gate), linear(input, up)), down, down_bias)


def check_block(inputs, op="swiglu", frozen=()):
    """FP8's rounding may cost the block no more than it costs the separate ops."""
    with poisoned():
        found, upstream = differentiate(partial(block, op=op), inputs, frozen=frozen)
    separate, _ = differentiate(partial(apart, op=op), inputs, upstream, frozen)
    exact, _ = differentiate(partial(apart, op=op, linear=F.linear, ops=reference), widened(inputs), upstream, frozen)
    assert [(x.shape, x.dtype) for x in found.values()] == [(x.shape, x.dtype) for x in separate.values()]
    allowed = errors(separate, exact)
    for name, gap in errors(found, separate).items():
        assert gap <= allowed[name] / 4, name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", ["swiglu", "geglu"])
def test_against_the_ops_apart(dtype, op):
    check_block(operands(dtype), op)


@pytest.mark.parametrize(
    "frozen", [["input"], ["gate", "down"], ["gate", "up", "down"], ["input", "gate", "up"]], ids=str
)
@pytest.mark.thin
def test_frozen(frozen):
    check_block(operands(torch.bfloat16), frozen=frozen)


def test_a_strided_input_of_many_tiles():
    check_block(laid_out(operands(torch.bfloat16, (131,), 32, 272), "padded"))


@given(st.integers(1, 140), st.integers(1, 18), st.booleans(), st.integers(0, 2**31))
def test_each_cast_is_within_its_formats_rounding(rows, sixteens, gelu, seed):
    torch.manual_seed(seed)
    gate, up, grad = (randn(rows, 16 * sixteens, dtype=torch.bfloat16) for _ in range(3))
    gating = GatedCast(gelu, recipe().cast, recipe().gradient_cast)
    with poisoned():
        first = quantize_gated("triton", gate, up, gating)
        found = quantize_gated_backward("triton", gate, up, grad, first.amax, gating, [True] * 6)
    exact, _ = differentiate(reference.geglu if gelu else reference.swiglu, widened({"gate": gate, "up": up}), [grad])
    equal(first.data.float(), found[0].data.float())
    for result, expected in zip(found, exact.values(), strict=True):
        theirs = rooftile.quantize_fp8(expected.bfloat16(), result.data.dtype)
        assert error(result.data[:rows].double() * result.scale_inv, expected) <= 2 * error(
            theirs.dequantize(), expected
        )
        assert error(result.amax, expected.abs().max()) <= 2**-7
        assert not result.data[rows:].float().any()
        equal(result.transposed.float(), result.data.float().T)


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_overflow_is_not_clamped_away(value):
    gate, up, grad = (randn(5, 16) for _ in range(3))
    up[4, 15] = grad[0, 0] = value
    gating = GatedCast(False, recipe().cast, recipe().gradient_cast)
    first = quantize_gated("triton", gate, up, gating)
    found = quantize_gated_backward("triton", gate, up, grad, first.amax, gating, [True] * 6)
    assert not any(x.scale_inv.isfinite() for x in (first, *found))


def test_no_tokens():
    found, _ = differentiate(block, operands(torch.bfloat16, (0,)))
    assert found["output 0"].shape == (0, 40) and not any(x.any() for x in found.values())
