"""`linear_cross_entropy` with a recipe, against fp64 arithmetic on the operands as FP8 rounds them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICE,
    close,
    differentiate,
    equal,
    error,
    errors,
    kernels_only,
    labels,
    memory_of,
    poisoned,
    randn,
    widened,
)
from hypothesis import given
from hypothesis import strategies as st

import rooftile
from rooftile import Fp8Recipe
from rooftile.ops.cross_entropy.reference import linear_cross_entropy
from rooftile.ops.fp8 import reference
from rooftile.ops.head import fp8
from rooftile.runtime.devices import fp8_formats

pytestmark = [
    pytest.mark.skipif(not fp8_formats(DEVICE), reason="this device has no FP8"),
]
RECIPES = [Fp8Recipe(scaling, gradient) for gradient in ("fp8", "bf16") for scaling in ("tensor", "row")]
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda x: f"{x.scaling}-{x.weight_gradient}")
# The matrix units keep narrow sums of FP8 products, and under "row" they round the logits to bf16.
LOSS_BOUND = 1e-5 if DEVICE.type == "cpu" else 5e-3


@pytest.fixture(autouse=True)
def _several_parts(monkeypatch):
    monkeypatch.setattr(fp8, "CLASSES_AT_ONCE", 32)


def head(tokens=37, width=24, classes=75, dtype=torch.float32):
    return {
        "input": randn(tokens, width, dtype=dtype),
        "linear_weight": randn(classes, width, dtype=dtype, scale=width**-0.5),
        "linear_bias": randn(classes, dtype=dtype),
        "target": labels((tokens,), classes),
    }


def rounded(x, recipe):
    """Return the values that FP8 gives x, with x's own gradient."""
    kind, rows = fp8_formats(DEVICE)[0], x.detach().float()
    largest = reference.row_amax(rows)[:, None] if recipe.scaling == "row" else reference.amax(rows)
    scale = reference.scale(largest, kind)
    return x + (reference.cast(rows, scale, kind).double() * scale.reciprocal() - x).detach()


def oracle(input, linear_weight, linear_bias, target, recipe, **options):
    input = input.double().where((target != -100)[:, None], 0)
    logits = F.linear(rounded(input, recipe), rounded(linear_weight.double(), recipe), linear_bias.double())
    return F.cross_entropy(logits, target, **options)


def unfused(input, linear_weight, linear_bias, target, recipe, **options):
    input = input.where((target != -100)[:, None], 0)
    return F.cross_entropy(
        rooftile.fp8_linear(input, linear_weight, linear_bias, recipe=recipe).float(), target, **options
    )


def check_head(inputs, recipe, frozen=(), settings=(), **options):
    """The loss must be the oracle's. A gradient may be twice as far from the unrounded one as `fp8_linear`'s is."""
    with poisoned():
        function = partial(rooftile.linear_cross_entropy, recipe=recipe, **dict(settings), **options)
        ours, upstream = differentiate(function, inputs, frozen=frozen)
    loss_bound = max(LOSS_BOUND, torch.finfo(inputs["input"].dtype).eps)
    assert error(ours.pop("output 0"), oracle(**inputs, recipe=recipe, **options)) <= loss_bound
    exact, _ = differentiate(partial(linear_cross_entropy, **options), widened(inputs), upstream, frozen)
    theirs, _ = differentiate(partial(unfused, recipe=recipe, **options), inputs, upstream, frozen)
    for name, gradient in ours.items():
        assert gradient.dtype == inputs[name[2:]].dtype
        assert error(gradient, exact[name]) <= 2 * error(theirs[name], exact[name]), name


@pytest.mark.thin
@each_recipe
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("workspace", [None, 5000])
def test_matches_the_oracle(recipe, dtype, reduction, workspace):
    check_head(head(dtype=dtype), recipe, settings={"max_workspace_bytes": workspace}, reduction=reduction)


@kernels_only
@pytest.mark.thin
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("frozen", [(), ("input",), ("linear_weight",)], ids=str)
@pytest.mark.parametrize("classes", [75, 96])
def test_with_no_bias_to_train_the_gradient_goes_straight_to_fp8(dtype, reduction, frozen, classes, launches):
    inputs, settings = head(classes=classes, dtype=dtype), {"max_workspace_bytes": 5000}
    check_head(inputs, RECIPES[0], (*frozen, "linear_bias"), settings, reduction=reduction)
    names = {name for name, *_ in launches}
    assert "_cast_gradient" in names and "_backward" not in names


@pytest.mark.parametrize("frozen", [("input",), ("linear_weight",), ("input", "linear_weight")], ids=str)
def test_frozen_operands(frozen):
    check_head(head(), RECIPES[0], frozen, label_smoothing=0.1)


@given(st.integers(16, 40), st.integers(16, 40), st.integers(16, 80), st.sampled_from(RECIPES), st.booleans())
def test_any_shape(tokens, width, classes, recipe, skips):
    check_head(head(tokens, width, classes), recipe, settings={"max_workspace_bytes": 8000, "skip_ignored": skips})


@each_recipe
def test_small_probabilities_reach_the_weights_gradient(recipe, monkeypatch):
    """Each class but the first two has a probability of 1e-7, which e4m3 would round to zero beside the label's."""
    monkeypatch.undo()
    inputs = head(16, 32, 48) | {"target": torch.zeros(16, dtype=torch.long, device=DEVICE)}
    inputs["linear_bias"] = torch.tensor([0.0, 0.0] + [-15.4] * 46, device=DEVICE)
    inputs["linear_weight"].abs_()[:2] = 0
    inputs["linear_weight"][2:, 1:] = inputs["input"][:, 0] = 0
    ours, upstream = differentiate(partial(rooftile.linear_cross_entropy, recipe=recipe), inputs)
    exact, _ = differentiate(partial(oracle, recipe=recipe), inputs, upstream)
    # With two bits of mantissa, e5m2 is at most an eighth off. Only the small classes' weights give the input's.
    assert error(ours["d input"], exact["d input"]) < 0.15
    assert error(ours["d linear_weight"][2:], exact["d linear_weight"][2:]) < 0.15


@each_recipe
@pytest.mark.parametrize("skips", [False, True])
def test_a_tokens_loss_depends_neither_on_the_chunks_nor_on_ignored_rows(recipe, skips):
    inputs, losses = head(), partial(rooftile.linear_cross_entropy, recipe=recipe, reduction="none")
    expected = losses(**inputs)
    inputs["input"][inputs["target"] == -100] = torch.nan
    found, _ = differentiate(partial(losses, max_workspace_bytes=3000, skip_ignored=skips), inputs)
    close(found["output 0"], expected, rel=LOSS_BOUND)
    assert all(x.isfinite().all() for x in found.values())


def test_an_adapter_stays_in_its_own_dtype():
    inputs = head() | {"a": randn(4, 24, scale=0.2), "b": randn(75, 4)}

    def ours(a, b, **others):
        return rooftile.linear_cross_entropy(**others, lora=(a, b, 0.5), recipe="row")

    def exact(a, b, linear_bias, **others):
        beside = others["input"].double() @ a.double().T @ b.double().T * 0.5 + linear_bias
        return oracle(**others, linear_bias=beside, recipe=RECIPES[1])

    found, upstream = differentiate(ours, inputs)
    gaps = errors(found, differentiate(exact, inputs, upstream)[0])
    assert max(gaps["output 0"], gaps["d a"], gaps["d b"]) <= 4 * LOSS_BOUND


def test_no_token_has_a_label():
    inputs = head() | {"target": torch.full((37,), -100, device=DEVICE)}
    found, _ = differentiate(partial(rooftile.linear_cross_entropy, recipe="tensor"), inputs)
    assert not any(x.any() for x in found.values())


def test_compiled():
    inputs, function = head(), partial(rooftile.linear_cross_entropy, recipe=RECIPES[3])
    expected, upstream = differentiate(function, inputs)
    equal(differentiate(torch.compile(function, fullgraph=True, backend="aot_eager"), inputs, upstream)[0], expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_only_one_chunks_logits_are_held(reduction, monkeypatch):
    monkeypatch.setattr(fp8, "CLASSES_AT_ONCE", 256)
    if DEVICE.type == "cpu":
        # A CPU's FP8 matmul makes a second copy of its result.
        monkeypatch.setattr(torch, "_scaled_mm", lambda a, b, *_, out_dtype, **__: a.to(out_dtype) @ b.to(out_dtype))
    inputs, workspace = head(1024, 16, 4096), 256 * 4096 * 4
    del inputs["linear_bias"]
    options = {"recipe": "tensor", "reduction": reduction, "max_workspace_bytes": workspace, "skip_ignored": False}
    peaks = [
        memory_of(partial(differentiate, partial(rooftile.linear_cross_entropy, **options | own), inputs))[1]
        for own in ({}, {"recipe": None})
    ]
    assert peaks[0] < peaks[1] + workspace / 2


def test_a_bad_recipe():
    with pytest.raises(ValueError, match="recipe must be"):
        rooftile.linear_cross_entropy(**head(), recipe="rows")
