"""`moe(fp8=True)`."""

from functools import partial

import pytest
import specs
import torch
from harness import DEVICE, differentiate, equal, error, errors, kernels_only, poisoned, randn, tensor, widened
from hypothesis import given
from hypothesis import strategies as st

import rooftile
from rooftile.ops import dispatch
from rooftile.ops.fp8 import reference as fp8
from rooftile.ops.moe import reference
from rooftile.ops.moe.operands import Product, SortedRows
from rooftile.ops.moe.stack import Groups
from rooftile.runtime.devices import fp8_formats

pytestmark = [pytest.mark.skipif(not fp8_formats(DEVICE), reason="it has no FP8"), pytest.mark.usefixtures("backend")]
in_fp8 = partial(rooftile.moe, fp8=True)
# Hopper's matrix units keep about 14 bits of a sum of FP8 products.
SUMS = 1e-5 if DEVICE.type == "cpu" else 1e-3


def rounded(x, dims):
    dtype = fp8_formats(DEVICE)[0]
    scale = fp8.scale(x.abs().amax(dims, keepdim=True).float(), dtype)
    return fp8.cast(x, scale, dtype).double() / scale


def check_product(tokens, inputs, outputs, dtype, transposed, direction):
    """Compare with the fp64 product of the rounded operands. The rows' sizes differ, so a wrong scale shows."""
    x = randn(tokens, inputs, dtype=dtype) * randn(tokens, 1, dtype=dtype).exp()
    weight = randn(3, outputs, inputs, dtype=dtype) * randn(3, outputs, 1, dtype=dtype).exp()
    weight = weight.mT.contiguous().mT if transposed else weight
    order, starts = torch.randint(tokens, (2 * tokens,), device=DEVICE), tensor([0, 1, 1, 2 * tokens], torch.int32)
    with poisoned():
        groups = Groups(dispatch.select("moe", x), starts)
        found = groups.multiply(Product(SortedRows(x, order), weight, fp8=direction))
    operands = rounded(x, 1)[order], rounded(weight, (0, 2) if transposed else 2)
    exact = reference.grouped_linear(*operands, starts)
    assert error(found, exact) <= max(SUMS, 2 * error(exact.to(dtype), exact))


@kernels_only
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_product_under_a_cards_own_tiles(transposed, direction, profile):
    profile("sm90", cores=2)
    check_product(70, 272, 272, torch.bfloat16, transposed, direction)


@given(sizes=st.tuples(st.integers(1, 40), st.integers(2, 70), st.integers(2, 70)), transposed=st.booleans())
def test_a_product_of_any_sizes(sizes, transposed):
    torch.manual_seed(sum(sizes))
    check_product(*sizes, torch.float32, transposed, "backward" if transposed else "forward")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.thin
def test_every_gradient_is_off_by_fp8s_rounding_only(dtype, plain):
    inputs = specs.routed((41,), 64, dtype, inner=48)
    inputs["expert_ids"][::5] = 3
    if not plain:
        inputs |= {name: x.mT.contiguous().mT for name, x in inputs.items() if x.dim() == 3}
        inputs |= {"gate_up_bias": randn(3, 96, dtype=dtype), "down_bias": randn(3, 64, dtype=dtype)}
        inputs |= {"a": randn(3, 5, 64, scale=0.1), "b": randn(3, 96, 5, scale=0.1)}

    def run(function, a=None, b=None, **inputs):
        return function(**inputs, interleaved=not plain, gate_up_lora=None if plain else (a, b, 1.5))

    with poisoned():
        found, upstream = differentiate(partial(run, in_fp8), inputs)
    gaps = errors(found, differentiate(partial(run, reference.moe), widened(inputs), upstream)[0])
    assert gaps["output 0"] > 0.01 and all(gap < 0.1 for gap in gaps.values()), gaps


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_reaches_its_tokens_result(value):
    inputs = specs.routed((9,), 32, torch.float32)
    inputs["input"][4, 0] = value
    assert in_fp8(**inputs).isfinite().all(1).tolist() == [i != 4 for i in range(9)]
    inputs = specs.routed((9,), 32, torch.float32)
    inputs["down_weight"][inputs["expert_ids"][0, 0], 0, 0] = value
    assert not in_fp8(**inputs)[0].isfinite().all()


def test_no_tokens():
    results, _ = differentiate(in_fp8, specs.routed((0,), 32, torch.float32))
    assert results["output 0"].shape == (0, 32) and not results["d down_weight"].any()


def test_it_compiles_whole():
    inputs = specs.routed((9,), 32, torch.float32)
    expected, upstream = differentiate(in_fp8, inputs)
    equal(differentiate(torch.compile(in_fp8, fullgraph=True, backend="aot_eager"), inputs, upstream)[0], expected)


def test_a_recipe_is_refused():
    with pytest.raises(ValueError, match="fp8 must be"):
        rooftile.moe(**specs.routed((9,), 32, torch.float32), fp8="row")
