"""`moe` and `grouped_linear`, beyond what holds for every op."""

from functools import partial
from unittest.mock import Mock

import pytest
import specs
import torch
from harness import DEVICE, check, close, differentiate, equal, error, kernels_only, laid_out, leaves, randn, tensor
from hypothesis import given
from hypothesis import strategies as st

import rooftile
from rooftile import ExpertActivation
from rooftile.ops.moe import reference, vendor
from rooftile.runtime.devices import profile_for

pytestmark = pytest.mark.usefixtures("backend")
GPT_OSS = ExpertActivation(alpha=1.702, limit=7.0, up_offset=1.0)
ACTIVATIONS = {
    "swiglu": {},
    "geglu-interleaved": {"activation": "geglu", "interleaved": True},
    "clamped": {"activation": GPT_OSS._replace(limit=1.0), "interleaved": True},
    "ungated": {"activation": ExpertActivation("relu_squared", gated=False, alpha=0.5, limit=1.5)},
}
cpu_only = pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU, the assert would end the process")


def agree(inputs, frozen=(), **options):
    return check(partial(rooftile.moe, **options), partial(reference.moe, **options), inputs, frozen)


def biased(inputs):
    stacks = {name: inputs[f"{name}_weight"] for name in ("gate_up", "down")}
    return inputs | {f"{name}_bias": randn(*x.shape[:2], dtype=x.dtype, scale=0.5) for name, x in stacks.items()}


def transposed(inputs):
    return inputs | {name: inputs[name].mT.contiguous().mT for name in ("gate_up_weight", "down_weight")}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.thin
def test_activations_with_biases(name, dtype):
    inputs = specs.routed((41,), 72, dtype, inner=40)
    if name == "ungated":
        inputs["gate_up_weight"] = inputs["gate_up_weight"][:, :40]
    agree(biased(inputs), **ACTIVATIONS[name])


@kernels_only
@pytest.mark.parametrize("name", ["swiglu", pytest.param("clamped", marks=pytest.mark.slow)])
def test_a_cards_own_tiles(name, profile):
    """The matrices span several tiles in each direction, and the last tile is cut short."""
    profile("sm90", cores=2)
    inputs = specs.routed((280,), 272, torch.bfloat16, experts=2, chosen=1, inner=272)
    agree(inputs if name == "swiglu" else transposed(biased(inputs)), **ACTIVATIONS[name])


ROUTINGS = {
    "all on one": lambda ids: torch.full_like(ids, 3),
    "two idle": lambda ids: ids // 2 * 2,
    "named twice": lambda ids: ids[:, :1].expand_as(ids),
    "some skipped": lambda ids: ids * 2,
    "far too large": lambda ids: ids.where(ids < 3, 2**40),
    "all skipped": lambda ids: ids + 5,
    "bytes": lambda ids: (ids * 60).to(torch.uint8),
}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routings(routing):
    inputs = biased(specs.routed((37,), 40, torch.float32, experts=5))
    agree(inputs | {"expert_ids": ROUTINGS[routing](inputs["expert_ids"])})


@kernels_only
@pytest.mark.parametrize("routing", ["two idle", "some skipped", "all skipped"])
@pytest.mark.parametrize("layout", [dict, transposed])
@pytest.mark.thin
def test_weight_gradients_by_the_vendor(routing, layout, profile, monkeypatch):
    profile("sm90")
    if not profile_for(DEVICE).grouped_matmul or rooftile.backend_for("moe", DEVICE) == "torch":
        pytest.skip("PyTorch's grouped matmul is not used here")
    monkeypatch.setattr(vendor, "sum_outer_products", spy := Mock(wraps=vendor.sum_outer_products))
    inputs = layout(specs.routed((37,), 136, torch.bfloat16, experts=5, inner=128))
    agree(inputs | {"expert_ids": ROUTINGS[routing](inputs["expert_ids"])})
    assert spy.call_count >= 2


@kernels_only
@pytest.mark.parametrize("offsets", [[3, 3, 20], [2, 5, 5, 20]], ids=str)
def test_wide_groups_that_leave_rows_out(offsets, profile):
    profile("sm90")
    inputs = {"input": randn(23, 128, dtype=torch.bfloat16), "weight": randn(3, 136, 128, dtype=torch.bfloat16)}
    check(rooftile.grouped_linear, reference.grouped_linear, inputs | {"offsets": tensor(offsets)})


@pytest.mark.parametrize("sizes", [{"rows": (1,)}, {"rows": (0,)}, {"rows": (3,), "chosen": 0}], ids=str)
def test_little_or_nothing(sizes):
    agree(biased(specs.routed(width=40, dtype=torch.float32, **sizes)))


@kernels_only
@given(
    sizes=st.tuples(st.integers(4, 70), st.integers(1, 9), st.integers(1, 3), st.integers(4, 40)),
    tokens=st.integers(1, 20),
    layout=st.sampled_from(["dense", "misaligned", "padded", "reversed"]),
)
def test_any_sizes(sizes, tokens, layout):
    torch.manual_seed(sum(sizes) + tokens)
    # A lone routing weight's gradient is one sum, which may cancel and then has no bound on its relative error.
    frozen = ("expert_weights",) if tokens * sizes[2] == 1 else ()
    agree(laid_out(specs.routed((tokens,), sizes[0], torch.float32, *sizes[1:]), layout), frozen)


def with_adapters(function, **options):
    def adapted(up_a, up_b, down_a, down_b, **inputs):
        return function(**inputs, gate_up_lora=(up_a, up_b, 1.5), down_lora=(down_a, down_b, 0.5), **options)

    return adapted


@pytest.mark.parametrize(
    ("dtype", "name", "frozen"),
    [
        (torch.float32, "clamped", ()),
        (torch.float32, "swiglu", ("input", "gate_up_weight", "down_weight", "up_a", "down_b")),
        (torch.bfloat16, "swiglu", ("gate_up_weight", "down_weight")),
    ],
)
@pytest.mark.thin
def test_adapters(dtype, name, frozen):
    inputs = biased(specs.routed((41,), 72, dtype, inner=40))
    inputs["expert_ids"][::5] = 3
    shapes = {"up_a": (5, 72), "up_b": (80, 5), "down_a": (20, 40), "down_b": (72, 20)}
    inputs |= {key: randn(3, *shape, scale=0.1) for key, shape in shapes.items()}
    check(*(with_adapters(f, **ACTIVATIONS[name]) for f in (rooftile.moe, reference.moe)), inputs, frozen)


@pytest.mark.parametrize("only", ["gate_up_bias", "down_bias", "expert_weights"])
def test_one_small_operand_trains(only):
    inputs = biased(specs.routed((9,), 40, torch.float32))
    agree(inputs, [name for name in inputs if name != only])


def test_an_unused_expert_has_a_gradient_of_zero():
    inputs = {"input": tensor([[1.0] * 4] * 3), "weight": randn(3, 2, 4), "offsets": tensor([1, 1, 3])}
    results = check(rooftile.grouped_linear, reference.grouped_linear, inputs, upstream=[tensor([[1.0] * 2] * 3)])
    equal(results["d weight"], tensor([1.0, 0.0, 2.0])[:, None, None].expand(3, 2, 4))


@pytest.mark.parametrize("weight", [0.0, torch.nan])
def test_a_skipped_slot_adds_nothing(weight):
    inputs = specs.routed((1,), 8, torch.float32, experts=2)
    found = agree(inputs | {"expert_ids": tensor([[0, 2]]), "expert_weights": tensor([[1.0, 0.0]])})
    inputs |= {"expert_ids": tensor([[0]]), "expert_weights": tensor([[1.0]])}
    equal(found["output 0"], rooftile.moe(**inputs))
    inputs |= {"expert_ids": tensor([[0, 2]]), "expert_weights": tensor([[1.0, weight]])}
    equal(found["output 0"], rooftile.moe(**inputs))


@pytest.mark.parametrize(
    ("options", "expected"), [({"activation": GPT_OSS, "interleaved": True}, [2.537, -42.0]), ({}, [7.311, -17.616])]
)
def test_each_familys_layout(options, expected):
    first = tensor([[[1.0, 0], [2, 0], [10, 0], [-10, 0]]])
    routing = tensor([[0]]), tensor([[1.0]])
    found = rooftile.moe(tensor([[1.0, 0]]), *routing, first, torch.eye(2, device=DEVICE)[None], **options)
    close(found[0], expected, rel=2e-4)


def test_a_nan_stays_with_its_token_and_its_expert():
    inputs = specs.routed((9,), 40, torch.float32, chosen=1)
    inputs["expert_ids"][:, 0] = torch.arange(9) % 3
    inputs["input"][4, 0] = torch.nan
    results, _ = differentiate(partial(rooftile.moe, activation=GPT_OSS), inputs)
    assert results["output 0"].isnan().any(1).tolist() == [i == 4 for i in range(9)]
    assert results["d down_weight"].flatten(1).isnan().any(1).tolist() == [False, True, False]


def test_what_is_saved():
    inputs, saved = leaves(specs.routed((50,), 64, torch.bfloat16)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        rooftile.moe(**inputs)
    given_ = {x.data_ptr() for x in inputs.values()}
    assert [tuple(x.shape) for x in saved if x.is_floating_point() and x.data_ptr() not in given_] == [(100, 48)]


@kernels_only
def test_frozen_experts_cost_no_weight_gradient(launches):
    differentiate(rooftile.moe, specs.routed((9,), 40, torch.float32), frozen=("gate_up_weight", "down_weight"))
    assert {name for name, *_ in launches} == {"_grouped_product", "_differentiate", "_combine"}


def test_gradients_lie_as_their_weights_do():
    inputs = transposed(specs.routed((9,), 40, torch.float32))
    results, _ = differentiate(rooftile.moe, inputs)
    assert all(results[f"d {name}"].stride() == inputs[name].stride() for name in ("gate_up_weight", "down_weight"))


def test_autocast():
    inputs = specs.routed((41,), 72, torch.float32)
    narrow = {name: x.bfloat16() if name.endswith(("input", "weight")) else x for name, x in inputs.items()}
    expected, upstream = differentiate(rooftile.moe, narrow)
    found, _ = differentiate(torch.autocast(DEVICE.type, torch.bfloat16)(rooftile.moe), inputs, upstream)
    equal(found, expected | {name: x.float() for name, x in expected.items() if name.startswith("d ")})


@pytest.mark.parametrize("offsets", [[2, 5, 7], [1, 4, 4, 8], [0, 0, 0]], ids=str)
def test_rows_in_no_group(offsets):
    inputs = specs.grouped((9,), 40, torch.float32) | {"offsets": tensor(offsets)}
    assert not check(rooftile.grouped_linear, reference.grouped_linear, inputs)["output 0"][8].any()


@cpu_only
@pytest.mark.parametrize("offsets", [[5, 3, 9], [-1, 3, 9], [3, 5, 10]], ids=str)
def test_bad_offsets_raise(offsets):
    with pytest.raises(ValueError, match="offsets must not decrease"):
        rooftile.grouped_linear(**specs.grouped((9,), 8, torch.float32) | {"offsets": tensor(offsets)})


@cpu_only
def test_a_negative_id_raises():
    inputs = specs.routed((9,), 8, torch.float32)
    with pytest.raises(ValueError, match="expert_ids must not be negative"):
        rooftile.moe(**inputs | {"expert_ids": inputs["expert_ids"] - 1})


def test_until_the_error_comes_nothing_is_read_out_of_bounds(monkeypatch):
    monkeypatch.setattr("rooftile.runtime.checks.require", lambda *_: None)
    inputs = biased(specs.routed((9,), 40, torch.float32))
    ids = inputs["expert_ids"]
    expected, upstream = differentiate(rooftile.moe, inputs | {"expert_ids": ids.where(ids > 0, 3)})
    equal(differentiate(rooftile.moe, inputs | {"expert_ids": ids.where(ids > 0, -(2**40))}, upstream)[0], expected)
    inputs = specs.grouped((9,), 40, torch.float32)
    wrong, mended = (rooftile.grouped_linear(**inputs | {"offsets": tensor(x)}) for x in ([4, -7, 2**40], [4, 4, 9]))
    equal(wrong, mended)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda x: {"expert_ids": x["expert_ids"].float()}, TypeError, "expert_ids must have dtype"),
        (lambda x: {"expert_ids": x["expert_ids"][1:]}, ValueError, "expert_ids must have the input's leading shape"),
        (lambda x: {"expert_weights": x["expert_weights"][:, :1]}, ValueError, "expert_weights must have shape"),
        (lambda x: {"gate_up_weight": x["gate_up_weight"].mT}, ValueError, r"gate_up_weight .* \(3, 48, 8\)"),
        (lambda x: {"down_weight": x["down_weight"].mT}, ValueError, "down_weight must have shape"),
        (lambda x: {"down_weight": x["down_weight"][0]}, ValueError, r"down_weight .* \(experts, outputs, inputs\)"),
        (lambda x: {"down_weight": x["down_weight"].half()}, TypeError, "down_weight must have the input's dtype"),
        (lambda x: {"down_bias": randn(8)}, ValueError, r"down_bias must have shape \(3, 8\)"),
        (lambda x: {"down_lora": (randn(3, 2, 8), randn(3, 8, 2), 1)}, ValueError, "down_lora's a must have shape"),
        (lambda x: {"down_lora": (randn(3, 2, 24), randn(3, 8, 2), 1e39)}, ValueError, "down_lora's scale"),
        (lambda x: {"activation": "relu"}, ValueError, "activation must be"),
        (lambda x: {"activation": ExpertActivation("tanh")}, ValueError, "function must be one of"),
        (lambda x: {"activation": ExpertActivation(limit=-1)}, ValueError, "limit must be"),
        (lambda x: {"activation": ExpertActivation(gated=False), "interleaved": True}, ValueError, "need a gated"),
    ],
)
@kernels_only
def test_bad_arguments_raise_before_any_launch(change, kind, message, launches):
    inputs = specs.routed((9,), 8, torch.float32)
    with pytest.raises(kind, match=message):
        rooftile.moe(**inputs | change(inputs))
    assert not launches


@pytest.mark.gpu
@pytest.mark.xdist_group("memory")
@kernels_only
def test_weights_past_32_bits():
    """The last expert must give what it gives as a layer of its own."""
    experts, width = 2**31 // 2048**2 + 2, 2048
    inputs = specs.routed((200,), width, torch.bfloat16, experts=1, inner=width)
    alone, upstream = differentiate(rooftile.moe, inputs)
    names = "gate_up_weight", "down_weight"
    stacks = {name: torch.nn.functional.pad(inputs[name], (0, 0, 0, 0, experts - 1, 0)) for name in names}
    whole, _ = differentiate(
        rooftile.moe, inputs | stacks | {"expert_ids": inputs["expert_ids"] + experts - 1}, upstream
    )
    for name, result in whole.items():
        assert error(result[-len(alone[name]) :], alone[name].double()) == 0, name
    assert not whole["d down_weight"][:-1].any()
