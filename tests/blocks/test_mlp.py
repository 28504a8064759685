"""`glu_linear` under each recipe, against the same two steps apart."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, DTYPES, check, differentiate, equal, randn

import rooftile
from rooftile.blocks.mlp import glu_linear
from rooftile.matmul.dense import Dense
from rooftile.ops.fp8.scaling import scaling
from rooftile.ops.glu import reference
from rooftile.ops.glu.op import GEGLU, SWIGLU
from rooftile.runtime.devices import fp8_formats

pytestmark = pytest.mark.usefixtures("kernels")


def operands(dtype):
    shapes = {"gate": (2, 9, 40), "up": (2, 9, 40), "weight": (24, 40), "bias": (24,)}
    return {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("frozen", [(), ("gate", "bias")], ids=str)
def test_dense(dtype, frozen):
    check(
        lambda **x: glu_linear(*x.values(), GEGLU, Dense(dtype)),
        lambda gate, up, weight, bias: F.linear(reference.geglu(gate, up), weight, bias),
        operands(dtype),
        frozen,
    )


def test_compiled():
    check(
        torch.compile(lambda **x: glu_linear(*x.values(), SWIGLU, Dense(torch.float32)), backend="aot_eager"),
        lambda gate, up, weight, bias: F.linear(reference.swiglu(gate, up), weight, bias),
        operands(torch.float32),
    )


@pytest.mark.skipif(not fp8_formats(DEVICE), reason="this device has no FP8")
@pytest.mark.parametrize("recipe", [rooftile.Fp8Recipe(), rooftile.Fp8Recipe("row", "bf16")], ids=str)
def test_fp8(recipe):
    def apart(gate, up, weight, bias):
        return rooftile.fp8_linear(rooftile.swiglu(gate, up), weight, bias, recipe=recipe)

    inputs = operands(torch.bfloat16)
    expected, upstream = differentiate(apart, inputs)
    matmuls = scaling(recipe, rooftile.backend_for("fp8_linear", DEVICE), DEVICE)
    equal(differentiate(lambda **x: glu_linear(*x.values(), SWIGLU, matmuls), inputs, upstream)[0], expected)
