"""`lora_linear`, the blocks that share its code, and an adapter on a fused head."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICE,
    DTYPES,
    check,
    close,
    differentiate,
    equal,
    error,
    errors,
    labels,
    laid_out,
    matmul_work,
    randn,
    tensor,
    widened,
)
from hypothesis import given
from hypothesis import strategies as st
from specs import SPECS, adapted

import rooftile
from rooftile.layer.mlp import Mlp, run_mlp
from rooftile.ops.glu import reference as glu
from rooftile.ops.linear.op import project
from rooftile.ops.linear.projection import Projection
from rooftile.ops.lora import reference
from rooftile.ops.lora.adapter import Adapter

SCALES = {"first": 2.0, "second": 0.5, "third": 1.0}


def layers(dtype, sizes, bare=()):
    """Make named tensors for layers of (inputs, outputs, rank). The `bare` ones have no adapter."""
    found = {}
    for name, (inputs, outputs, rank) in zip(SCALES, sizes, strict=False):
        tensors = adapted((), inputs, dtype, outputs, rank)
        kept = ["weight"] if name in bare else ["weight", "bias", "lora_a", "lora_b"]
        found |= {f"{name} {part}": tensors[part] for part in kept}
    return found | {"input": randn(2, 9, sizes[0][0], dtype=dtype)}


def projection(tensors, name, dropout=0.0):
    weight, bias, a, b = (tensors.get(f"{name} {part}") for part in ("weight", "bias", "lora_a", "lora_b"))
    return Projection(weight, bias, None if a is None else Adapter(a, b, SCALES[name], dropout))


def plainly(x, layer):
    weight, bias, adapter = layer[:3]
    if adapter is None:
        return F.linear(x, weight, bias)
    return reference.lora_linear(x, weight, *adapter[:3], bias=bias)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bare", [(), ("second",)], ids=str)
@pytest.mark.parametrize("frozen", [(), ("input", "first lora_a", "third lora_b", "first weight")], ids=["all", "some"])
def test_layers_on_one_input(dtype, bare, frozen, backend):
    check(
        lambda input, **tensors: project(input, [projection(tensors, name) for name in SCALES]),
        lambda input, **tensors: [plainly(input, projection(tensors, name)) for name in SCALES],
        layers(dtype, [(40, 32, 8), (40, 16, 3), (40, 24, 8)], bare),
        frozen,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.thin
def test_one_token_in_each_row_shares_out_the_columns(dtype, rows, kernels, profile, launches):
    profile("sm90")
    inputs = layers(dtype, [(300, 200, 16), (300, 16, 3)]) | {"input": randn(rows, 1, 300, dtype=dtype)}
    check(
        lambda input, **tensors: project(input, [projection(tensors, name) for name in ("first", "second")]),
        lambda input, **tensors: [plainly(input, projection(tensors, name)) for name in ("first", "second")],
        inputs,
    )
    assert [name for name, *_ in launches].count("_lora_update") == 4


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", ["swiglu", "geglu"])
@pytest.mark.parametrize("form", ["apart", "packed", "bare down"])
def test_a_gated_mlp(dtype, op, form, backend):
    sizes = [(24, 80, 4), (40, 24, 8)] if form == "packed" else [(24, 40, 4), (24, 40, 8), (40, 24, 8)]
    *gate_up, down = list(SCALES)[: len(sizes)]

    def ours(input, **tensors):
        return run_mlp(Mlp(tuple(projection(tensors, name) for name in (*gate_up, down)), op), input)

    def theirs(input, **tensors):
        both = torch.cat([plainly(input, projection(tensors, name)) for name in gate_up], -1)
        return plainly(getattr(glu, op)(*both.chunk(2, -1)), projection(tensors, down))

    inputs = layers(dtype, sizes, ["third"] if form == "bare down" else [])
    check(ours, theirs, inputs, frozen=[f"{down} weight"])


def test_large_layers_drop_what_small_ones_do(kernels, profile):
    def results(large_work):
        profile("sm90", large_work=large_work, cores=8)
        torch.manual_seed(0)
        inputs = adapted((150,), 328, torch.bfloat16, outputs=264)
        return differentiate(partial(rooftile.lora_linear, dropout=0.5), inputs)[0]

    # The two results differ only in the order of their sums, and so in a few roundings.
    assert max(errors(results(0), results(2**62)).values()) < 2e-3


@pytest.mark.parametrize("frozen", [(), ("input",)], ids=["all", "no input"])
def test_large_layers_share_their_columns_out(frozen, kernels, profile, launches):
    profile("sm90", large_work=0, cores=8)
    inputs = layers(torch.bfloat16, [(328, 400, 8), (328, 16, 3), (328, 136, 16)])
    inputs["input"] = randn(150, 328, dtype=torch.bfloat16)
    check(
        lambda input, **tensors: project(input, [projection(tensors, name) for name in SCALES]),
        lambda input, **tensors: [plainly(input, projection(tensors, name)) for name in SCALES],
        inputs,
        frozen,
    )
    phases = {x for _, _, args in launches for x in args if isinstance(x, str)}
    assert phases == ({"reduce", "expand"} if rooftile.backend_for("lora_linear", DEVICE) == "triton" else set())


def test_an_mlp_saves_its_input_once_in_16_bits_and_not_its_product(kernels):
    tensors = layers(torch.bfloat16, [(24, 40, 4), (24, 40, 4), (40, 24, 4)])
    tensors, saved = {name: x.requires_grad_("lora" in name or name == "input") for name, x in tensors.items()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        first, second, third = (projection(tensors, name) for name in SCALES)
        run_mlp(Mlp((first, second, third), "swiglu"), tensors["input"])
    activations = [x for x in saved if x.dim() == 3]
    assert sorted(x.numel() // 18 for x in activations) == [4, 8, 24, 40, 40]
    assert {x.dtype for x in activations} == {torch.bfloat16}


@given(
    tokens=st.integers(1, 150),
    inputs=st.integers(8, 300),
    outputs=st.lists(st.tuples(st.integers(8, 300), st.integers(1, 32)), min_size=1, max_size=3),
    layout=st.sampled_from(["dense", "misaligned", "padded", "reversed"]),
)
@pytest.mark.slow
def test_any_group(tokens, inputs, outputs, layout, kernels, profile):
    profile("sm90", max_programs=5)
    names, tensors = list(SCALES)[: len(outputs)], layers(torch.float32, [(inputs, *sizes) for sizes in outputs])
    check(
        lambda input, **tensors: project(input, [projection(tensors, name) for name in names]),
        lambda input, **tensors: [plainly(input, projection(tensors, name)) for name in names],
        laid_out(tensors | {"input": randn(tokens, inputs)}, layout),
    )


@pytest.mark.parametrize(("rank", "count"), [(32, 3), (33, 0), (0, 0)])
def test_a_high_rank_goes_to_the_vendors_matmuls(rank, count, kernels, launches):
    check(rooftile.lora_linear, reference.lora_linear, adapted((70,), 96, torch.bfloat16, 80, rank))
    assert len(launches) == count


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_a_frozen_weight_costs_no_matmul(backend):
    inputs, (tokens, width, outputs, rank) = adapted((7,), 32, torch.float32), (7, 32, 24, 5)
    work = matmul_work(lambda: differentiate(rooftile.lora_linear, inputs, frozen=["weight"]))
    assert work == tokens * (2 * width * outputs + 3 * rank * (width + outputs))


def test_dropout_reaches_the_inputs_gradient(backend):
    x, weight, a, b = tensor([[1.0, 5]] * 64, grad=True), tensor([[0.0, 0]]), tensor([[1.0, 1]]), tensor([[1.0]])
    output = rooftile.lora_linear(x, weight, a.requires_grad_(), b, dropout=0.5)
    output.sum().backward()
    # Each output tells which of its two inputs were kept.
    kept = torch.stack([output[:, 0] % 10 == 2, output[:, 0] >= 10], 1)
    assert len(output.unique()) == 4
    close(x.grad, 2 * kept)
    close(a.grad[0], (2 * kept * x).sum(0).detach())


def test_dropping_everything_leaves_the_layer(backend):
    inputs = adapted((7,), 32, torch.float32)
    found, _ = differentiate(partial(rooftile.lora_linear, dropout=1.0), inputs)
    equal(found["output 0"], F.linear(inputs["input"], inputs["weight"], inputs["bias"]))
    assert not found["d lora_a"].any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_new_adapter_changes_no_bit(dtype, backend):
    inputs = adapted((3, 50), 256, dtype, outputs=128, rank=16)
    inputs["lora_b"].zero_()
    equal(rooftile.lora_linear(**inputs), F.linear(inputs["input"], inputs["weight"], inputs["bias"]))


def test_a_small_gradient_survives_fp16_without_autocast(backend):
    inputs = adapted((7,), 32, torch.float16)
    inputs["lora_b"] *= 1e-5
    upstream = [randn(7, 24, dtype=torch.float16, scale=1e-3)]
    found, _ = differentiate(rooftile.lora_linear, inputs, upstream)
    exact, _ = differentiate(reference.lora_linear, {name: x.double() for name, x in inputs.items()}, upstream)
    assert error(found["d lora_a"], exact["d lora_a"]) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype, backend):
    inputs = adapted((3, 5), 64, torch.float32)
    exact, upstream = differentiate(reference.lora_linear, inputs)
    ours, theirs = (
        differentiate(torch.autocast(DEVICE.type, dtype)(function), inputs, upstream)[0]
        for function in (rooftile.lora_linear, reference.lora_linear)
    )
    for name, found in ours.items():
        assert found.dtype == theirs[name].dtype
        assert error(found, exact[name]) <= 2 * error(theirs[name], exact[name]), name


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"weight": torch.ones(24, 31)}, ValueError),
        ({"weight": torch.ones(24, 32, dtype=torch.bfloat16)}, TypeError),
        ({"lora_a": torch.ones(32, 5)}, ValueError),
        ({"lora_a": None}, TypeError),
        ({"lora_b": torch.ones(24, 4)}, ValueError),
        ({"bias": torch.ones(23)}, ValueError),
        ({"scale": float("nan")}, ValueError),
        ({"dropout": 1.5}, ValueError),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_a_bad_argument_is_named(change, kind):
    change = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in change.items()}
    with pytest.raises(kind, match=f"^{next(iter(change))} "):
        rooftile.lora_linear(**adapted((7,), 32, torch.float32) | change)


def head_with_adapter(name, dtype, classes=83):
    """Return our op, its reference, and their inputs."""
    op, adapter = SPECS[name], adapted((), 40, dtype, classes)

    def ours(lora_a, lora_b, **inputs):
        return op.function(**inputs, lora=(lora_a, lora_b, 0.7), max_workspace_bytes=6 * 128 * dtype.itemsize)

    def theirs(input, linear_weight, lora_a, lora_b, linear_bias=None, **inputs):
        logits = reference.lora_linear(input, linear_weight, lora_a, lora_b, 0.7, bias=linear_bias)
        return op.reference(logits, torch.eye(classes, dtype=logits.dtype, device=DEVICE), **inputs)

    return ours, theirs, op.inputs((3, 7), classes, dtype) | {name: adapter[name] for name in ("lora_a", "lora_b")}


@pytest.mark.parametrize("name", ["linear_cross_entropy-none", "linear_token_logprobs"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("frozen", [(), ("linear_weight",), ("input", "linear_weight", "lora_a")], ids=len)
def test_an_adapter_on_a_head(name, dtype, frozen, backend):
    check(*head_with_adapter(name, dtype), frozen)


@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_grpo_loss"])
def test_an_adapter_on_a_head_whose_loss_is_a_scalar(name, backend):
    check(*head_with_adapter(name, torch.float32), ["linear_weight"])


def test_a_mean_loss_gives_an_adapter_its_gradients_in_16_bits(backend):
    """The loss is one number, whose rounding error is luck."""
    ours, theirs, inputs = head_with_adapter("linear_cross_entropy", torch.bfloat16)
    exact, upstream = differentiate(theirs, widened(inputs))
    found, allowed = (errors(differentiate(function, inputs, upstream)[0], exact) for function in (ours, theirs))
    assert all(gap <= 2 * allowed[part] for part, gap in found.items() if part.startswith("d "))


def test_an_adapter_on_a_compiled_head():
    ours, theirs, inputs = head_with_adapter("linear_cross_entropy", torch.float32)
    check(torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs, inputs, ["linear_weight"])


@pytest.mark.parametrize("skip_ignored", [True, False])
def test_only_a_kept_tokens_nan_reaches_a_heads_adapter(skip_ignored):
    def loss(input, weight, lora_a, lora_b, bias):
        return rooftile.linear_cross_entropy(input, weight, target, lora=(lora_a, lora_b, 2), skip_ignored=skip_ignored)

    inputs, target = adapted((6,), 32, torch.float32), labels((6,), 24, ignored=0)
    inputs["input"][2] = torch.nan
    frozen = ["bias"]
    assert differentiate(loss, inputs, frozen=frozen)[0]["d lora_a"].isnan().all()
    target[2] = -100
    assert all(x.isfinite().all() for x in differentiate(loss, inputs, frozen=frozen)[0].values())


def test_a_head_refuses_a_bad_adapter():
    x, weight, a, b, _ = adapted((6,), 32, torch.float32).values()
    with pytest.raises(TypeError, match=r"lora must be \(a, b, scale\)"):
        rooftile.linear_cross_entropy(x, weight, labels((6,), 24), lora=(a, b))
    with pytest.raises(ValueError, match="lora_a must have shape"):
        rooftile.linear_cross_entropy(x, weight, labels((6,), 24), lora=(b, a, 1.0))
