"""The oracle is fp64 matmuls of the quantized operands."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    captured_and_replayed,
    differentiate,
    equal,
    error,
    kernels_only,
    laid_out,
    leaves,
    poisoned,
    randn,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import rooftile
from rooftile.ops.fp8 import reference
from rooftile.runtime.devices import fp8_formats

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.skipif(not fp8_formats(DEVICE), reason="this device has no FP8"),
]
RECIPES = [rooftile.Fp8Recipe(scaling, gradient) for gradient in ("fp8", "bf16") for scaling in ("tensor", "row")]
each_recipe = pytest.mark.parametrize(
    "recipe", RECIPES, ids=lambda recipe: f"{recipe.scaling}-{recipe.weight_gradient}"
)


def layer(rows=(3, 7), inputs=40, outputs=24, dtype=torch.float32):
    return {
        "input": randn(*rows, inputs, dtype=dtype),
        "weight": randn(outputs, inputs, dtype=dtype),
        "bias": randn(outputs, dtype=dtype),
    }


def products(inputs, upstream, matmul, recipe):
    """Compute the output and two gradients with `matmul(a, b, bias, is_forward)`, which is a @ b.T + bias."""
    e4m3, e5m2 = fp8_formats(DEVICE)[:2]
    narrow, wide = ((kind, recipe.scaling) for kind in (e4m3, e5m2 if recipe.scaling == "tensor" else e4m3))
    x, w, g = (t.reshape(-1, t.shape[-1]) for t in (inputs["input"], inputs["weight"], upstream))
    last = (wide, narrow) if recipe.weight_gradient == "fp8" else [(torch.bfloat16, None)] * 2
    return {
        "output 0": matmul((x, *narrow), (w, *narrow), inputs.get("bias"), True).reshape(upstream.shape),
        "d input": matmul((g, *wide), (w.T, *narrow), None, False).reshape(inputs["input"].shape),
        "d weight": matmul((g.T, *last[0]), (x.T, *last[1]), None, False),
    }


def rounded(x, kind, scaling):
    """Return the rounded data and its scale."""
    if scaling == "row":
        data, scales = zip(*(reference.quantize_fp8(row, kind) for row in x), strict=True)
        return torch.stack([row.view(torch.uint8) for row in data]).view(kind), torch.stack(scales)[:, None]
    return reference.quantize_fp8(x, kind) if scaling else (x.to(kind), 1)


def in_fp64(a, b, bias, is_forward):
    (a, a_scale), (b, b_scale) = rounded(*a), rounded(*b)
    return F.linear(a.double() * a_scale, b.double() * b_scale, None if bias is None else bias.double())


def in_pytorch(dtype, a, b, bias, is_forward):
    rows, cols, scaling = len(a[0]), len(b[0]), a[2]
    if scaling is None:
        return F.linear(a[0].bfloat16(), b[0].bfloat16())
    if DEVICE.type == "cpu" or dtype == torch.float64:
        return in_fp64(a, b, bias, is_forward).to(dtype)
    (a, a_scale), (b, b_scale) = (
        rounded(F.pad(x, (0, -x.shape[1] % 16, 0, -len(x) % 16)).contiguous(), *how) for x, *how in (a, b)
    )
    b_scale, dtype = (b_scale.view(1, -1), torch.bfloat16) if scaling == "row" else (b_scale, dtype)
    product = torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=dtype, use_fast_accum=is_forward)[:rows, :cols]
    return product if bias is None else product + bias.to(dtype)


def check_linear(inputs, frozen=(), function=rooftile.fp8_linear, recipe=RECIPES[0]):
    """The matrix units keep narrow sums of FP8 products, so in every dtype the bound is twice PyTorch's own error."""
    with poisoned():
        ours, (upstream,) = differentiate(partial(function, recipe=recipe), inputs, frozen=frozen)
    exact, theirs = (products(inputs, upstream, f, recipe) for f in (in_fp64, partial(in_pytorch, upstream.dtype)))
    exact["d bias"] = upstream.double().reshape(-1, upstream.shape[-1]).sum(0)
    theirs["d bias"] = exact["d bias"].to(upstream.dtype)
    assert ours.keys() == {"output 0"} | {f"d {name}" for name in inputs if name not in frozen}
    for name, result in ours.items():
        assert result.shape == exact[name].shape
        assert error(result, exact[name]) <= max(1e-5, 2 * error(theirs[name], exact[name])), name
    return ours


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [((2, 32), 48, 160), ((131,), 77, 35), ((), 16, 16)], ids=str)
@each_recipe
def test_matches_the_oracle(dtype, shape, recipe):
    assert {x.dtype for x in check_linear(layer(*shape, dtype), recipe=recipe).values()} == {dtype}


@given(
    sizes=st.tuples(*[st.integers(4, 40)] * 3), layout=st.sampled_from(list(LAYOUTS)), recipe=st.sampled_from(RECIPES)
)
def test_any_shape(sizes, layout, recipe):
    check_linear(laid_out(layer((2, sizes[0]), *sizes[1:], torch.bfloat16), layout), recipe=recipe)


def test_rows_of_many_tiles_and_every_size(profile):
    """One scale for the tensor would flush the small rows to zero."""
    profile("sm90")
    inputs = layer((2200,), 150, 20)
    inputs["input"] *= torch.logspace(-8, 8, 2200, device=DEVICE)[:, None]
    del inputs["bias"]
    output = check_linear(inputs, recipe=RECIPES[1])["output 0"]
    assert error(output[:50], F.linear(inputs["input"][:50], inputs["weight"]).double()) < 0.05


@each_recipe
@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("where", ["input", "weight", "upstream"])
def test_what_is_not_finite_is_never_clamped_away(where, value, recipe):
    inputs, upstream = layer((5,)), randn(5, 24)
    (inputs | {"upstream": upstream})[where][2, 3] = value
    ours, _ = differentiate(partial(rooftile.fp8_linear, recipe=recipe), inputs, [upstream])
    for name, plain in differentiate(F.linear, inputs, [upstream])[0].items():
        assert not (ours[name].isfinite() & ~plain.isfinite()).any(), name


@each_recipe
def test_padding_adds_nothing_to_the_weights_gradient(recipe):
    linear = rooftile.nn.Fp8Linear(16, 16, device=DEVICE, recipe=recipe)
    for tokens in 5, 1:
        linear.zero_grad()
        linear(torch.ones(tokens, 16, device=DEVICE)).sum().backward()
        torch.testing.assert_close(linear.weight.grad, torch.full_like(linear.weight, tokens))


def test_near_the_plain_layer():
    inputs = layer((64,), 128, 64)
    ours, upstream = differentiate(rooftile.fp8_linear, inputs)
    plain, _ = differentiate(F.linear, inputs, upstream)
    # Rounding to 3 and to 2 bits costs 2.7% and 5.3%.
    assert 0.02 < error(ours["output 0"], plain["output 0"].double()) < 0.045
    assert all(0.045 < error(ours[name], plain[name].double()) < 0.07 for name in ("d input", "d weight"))


@each_recipe
@pytest.mark.thin
def test_any_inputs_frozen_and_no_bias(recipe):
    for count in range(4):
        for frozen in itertools.combinations(layer(), count):
            check_linear(layer(), frozen, recipe=recipe)
    check_linear({name: x for name, x in layer().items() if name != "bias"}, recipe=recipe)


@each_recipe
@pytest.mark.parametrize("shape", [((0,), 16, 16), ((3,), 0, 5), ((3,), 5, 0)], ids=str)
def test_empty(shape, recipe):
    inputs = layer(*shape)
    ours, upstream = differentiate(partial(rooftile.fp8_linear, recipe=recipe), inputs)
    torch.testing.assert_close(ours, differentiate(F.linear, inputs, upstream)[0])


def test_upstream_of_a_sum_and_repeated_backward():
    inputs = leaves(layer())
    total = rooftile.fp8_linear(**inputs).sum()
    first = torch.autograd.grad(total, list(inputs.values()), retain_graph=True)
    equal(torch.autograd.grad(total, list(inputs.values())), first)
    equal(
        tuple(differentiate(rooftile.fp8_linear, inputs, [torch.ones(3, 7, 24, device=DEVICE)])[0].values())[1:], first
    )


def test_double_backward_raises():
    inputs = leaves(layer())
    with pytest.raises(RuntimeError, match=r"double backward .* unsupported"):
        torch.autograd.grad(rooftile.fp8_linear(**inputs).sum(), inputs["input"], create_graph=True)


def test_checkpointing():
    inputs = layer()
    expected, upstream = differentiate(rooftile.fp8_linear, inputs)
    equal(differentiate(partial(checkpoint, rooftile.fp8_linear, use_reentrant=False), inputs, upstream)[0], expected)


def test_autocast():
    def under_autocast(**inputs):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return rooftile.fp8_linear(**inputs)

    inputs = layer()
    inputs["input"] = inputs["input"].bfloat16()
    dtypes = [x.dtype for x in check_linear(inputs, function=under_autocast).values()]
    assert dtypes == [torch.bfloat16, torch.bfloat16, torch.float32, torch.float32]


@kernels_only
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("recipe", [RECIPES[0], RECIPES[3]], ids=["tensor", "row"])
@pytest.mark.thin
def test_compiles_once_for_all_lengths(compiler, recipe):
    compiled = torch.compile(lambda **inputs: rooftile.fp8_linear(**inputs), fullgraph=True, backend=compiler)
    for tokens in 19, 21, 32, 45:
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 32 else "default"):
            check_linear(layer((tokens,), dtype=torch.bfloat16), function=compiled, recipe=recipe)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("outputs", [24, 32])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.thin
def test_compiled_gradients(dtype, outputs, bias):
    inputs = {name: x for name, x in layer(outputs=outputs, dtype=dtype).items() if bias or name != "bias"}
    check_linear(inputs, function=torch.compile(rooftile.fp8_linear, fullgraph=True, backend="aot_eager"))


@pytest.mark.gpu
def test_cuda_graph_replay():
    inputs, fresh = (layer(dtype=torch.bfloat16) for _ in range(2))
    replayed, upstream = captured_and_replayed(rooftile.fp8_linear, inputs, {k: x / 4 for k, x in fresh.items()})
    equal(replayed, differentiate(rooftile.fp8_linear, inputs, upstream)[0])


@pytest.mark.parametrize("bias", [True, False])
def test_the_module(bias):
    plain, x = torch.nn.Linear(40, 24, bias, DEVICE).eval(), randn(3, 40)
    shared, loaded = rooftile.nn.Fp8Linear.from_linear(plain), rooftile.nn.Fp8Linear(40, 24, bias, DEVICE)
    by_row = rooftile.nn.Fp8Linear.from_linear(plain, recipe="row")
    equal(by_row(x), rooftile.fp8_linear(x, plain.weight, plain.bias, recipe=rooftile.Fp8Recipe("row")))
    loaded.load_state_dict(plain.state_dict())
    assert shared.weight is plain.weight and shared.bias is plain.bias and not shared.training
    assert shared.state_dict().keys() == plain.state_dict().keys()
    equal([shared(x), loaded(x)], [rooftile.fp8_linear(x, plain.weight, plain.bias)] * 2)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"weight": randn(24, 41)}, ValueError, r"weight must have shape \(outputs, 40\), got \(24, 41\)"),
        ({"weight": randn(24, 40).half()}, TypeError, "weight must have dtype torch.float32, got torch.float16"),
        ({"recipe": "block"}, ValueError, "recipe must be 'tensor', 'row' or an Fp8Recipe, got 'block'"),
        ({"bias": randn(40)}, ValueError, r"bias must have shape \(24,\)"),
    ],
)
def test_bad_arguments(change, kind, message, launches):
    with pytest.raises(kind, match=message):
        rooftile.fp8_linear(**layer() | change)
    assert not launches
