"""The matmuls in Gluon, at sizes that no tile divides. On a CPU their formulas stand in for them."""

import math
from functools import partial

import emulated_gluon
import pytest
import specs
import torch
import torch.nn.functional as F
from harness import DEVICE, KERNELS, captured_and_replayed, check, differentiate, equal, laid_out, randn
from hypothesis import given, settings
from hypothesis import strategies as st
from tuning import ALL_IN_GLUON

import rooftile
from rooftile.layer.keeping import run_keeping
from rooftile.layer.mlp import Mlp, run_mlp
from rooftile.ops import dispatch
from rooftile.ops.glu import reference as glu
from rooftile.ops.linear.op import project
from rooftile.ops.linear.projection import Projection
from rooftile.ops.lora import fused
from rooftile.ops.lora.adapter import Adapter
from rooftile.ops.moe import reference as experts
from rooftile.runtime import hopper

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.skipif(KERNELS != "triton", reason="Gluon is Triton's")]
GLUON = {"_adapted_outputs", "_gated_outputs", "_input_gradient", "_sorted_products", "_sorted_outer_products"}
DTYPES = [torch.bfloat16, torch.float16]


@pytest.fixture
def on_hopper(monkeypatch):
    if DEVICE.type == "cpu":
        emulated_gluon.install(monkeypatch)
    elif not hopper.runs_on(dispatch.LORA.launcher("triton", DEVICE)):
        pytest.skip("needs Hopper, and a Triton whose Gluon is known")


@pytest.fixture
def ran(on_hopper, profile, request):
    """Send matmuls of any size to Gluon, and give a function that names those that have run."""
    profile("sm90", **ALL_IN_GLUON)
    launches = request.getfixturevalue("launches")
    return lambda: {name for name, *_ in launches} & GLUON


def layers(tokens, sizes, ranks, dtype):
    """Return an input, and the tensors of layers with these outputs, inputs and ranks. A rank of 0 means no adapter."""
    shapes = {}
    for i, ((outputs, inputs), rank) in enumerate(zip(sizes, ranks, strict=True)):
        shapes |= {f"w{i}": (outputs, inputs)} | ({f"a{i}": (rank, inputs), f"b{i}": (outputs, rank)} if rank else {})
    tensors = {name: randn(*shape, dtype=dtype, scale=shape[1] ** -0.5) for name, shape in shapes.items()}
    return {"input": randn(*tokens, sizes[0][1], dtype=dtype)} | tensors


def projections(tensors, dropout=0.0):
    def one(i):
        adapter = Adapter(tensors[f"a{i}"], tensors[f"b{i}"], 0.5 + i, dropout) if f"a{i}" in tensors else None
        return Projection(tensors[f"w{i}"], tensors.get(f"bias{i}"), adapter)

    return tuple(one(i) for i in range(3) if f"w{i}" in tensors)


def plainly(layer, x):
    y = F.linear(x, layer.weight, layer.bias)
    return y if layer.adapter is None else y + layer.adapter.scale * (x @ layer.adapter.a.T @ layer.adapter.b.T)


def side_by_side(input, **tensors):
    return project(input, projections(tensors))


def each_plainly(input, **tensors):
    return [plainly(layer, input) for layer in projections(tensors)]


def mlp(input, op="swiglu", level=None, dropout=0.0, **tensors):
    return run_keeping(level, partial(run_mlp, Mlp(projections(tensors, dropout), op)), input).output


def mlp_plainly(input, op="swiglu", **tensors):
    gate, up, down = projections(tensors)
    return plainly(down, getattr(glu, op)(plainly(gate, input), plainly(up, input)))


def mlp_layers(ranks, dtype=torch.bfloat16, tokens=(3, 99), hidden=328, inner=392):
    return layers(tokens, [(inner, hidden), (inner, hidden), (hidden, inner)], ranks, dtype)


@pytest.mark.parametrize("ranks", [(16,), (8, 0), (0, 5, 0), (32, 32, 32), (16, 4, 16)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_adapters(ranks, dtype, ran):
    sizes = [(outputs, 264) for outputs in (520, 72, 256)[: len(ranks)]]
    check(side_by_side, each_plainly, layers((3, 99), sizes, ranks, dtype))
    assert ran() == {"_adapted_outputs", "_input_gradient"}


@pytest.mark.parametrize("ranks", [(0, 0, 0), (16, 16, 16), (8, 0, 0), (0, 0, 8)], ids=str)
@pytest.mark.parametrize(("op", "dtype"), [("swiglu", torch.bfloat16), ("geglu", torch.float16)], ids=str)
@pytest.mark.parametrize("level", [None, "layers"])
def test_an_mlp(ranks, op, dtype, level, ran):
    check(partial(mlp, op=op, level=level), partial(mlp_plainly, op=op), mlp_layers(ranks, dtype))
    assert ran() >= {"_gated_outputs", "_input_gradient"}


def test_an_mlp_with_no_backward_writes_only_the_activation(ran, launches):
    inputs = mlp_layers((16, 16, 16))
    with torch.no_grad():
        found = mlp(**inputs)
    assert [args[5:7] for name, _, args in launches if name == "_gated_outputs"] == [(None, None)]
    equal(found, differentiate(mlp, inputs)[0]["output 0"])


def test_frozen_weights_and_fp32_adapters(ran):
    inputs = {name: x.float() if name[0] in "ab" else x for name, x in mlp_layers((16, 16, 16)).items()}

    def under_autocast(function, **tensors):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return function(**tensors)

    check(partial(under_autocast, mlp), partial(under_autocast, mlp_plainly), inputs, frozen=("w0", "w1", "w2"))
    assert ran() == {"_gated_outputs", "_adapted_outputs", "_input_gradient"}


def test_dropout_draws_the_masks_of_the_other_kernels(ran, monkeypatch):
    inputs = mlp_layers((16, 16, 16))

    def seeded(**tensors):
        torch.manual_seed(1)
        return mlp(**tensors, dropout=0.5)

    found, upstream = differentiate(seeded, inputs)
    assert ran() == {"_gated_outputs", "_adapted_outputs"}
    monkeypatch.setattr(hopper, "_can_compile", lambda device: False)
    for name, x in differentiate(seeded, inputs, upstream)[0].items():
        assert (found[name] - x).float().norm() <= 2 * torch.finfo(x.dtype).eps * x.float().norm(), name


@pytest.mark.parametrize("change", ["only up is adapted", "bias", "odd width", "misaligned", "spaced"])
def test_what_does_not_suit_goes_to_the_other_kernels(change, ran):
    inputs = mlp_layers((0, 8, 0) if "adapted" in change else (8, 8, 0), inner=392 - 4 * (change == "odd width"))
    inputs |= {"bias1": randn(392, dtype=torch.bfloat16)} if change == "bias" else {}
    if change in ("misaligned", "spaced"):
        inputs |= laid_out({"w0": inputs["w0"]}, change)
    check(mlp, mlp_plainly, inputs)
    assert "_gated_outputs" not in ran()


@given(st.integers(1, 400), st.integers(1, 70), st.integers(1, 70), st.sampled_from([0, 3, 16]))
@settings(max_examples=6)
def test_any_sizes(ran, tokens, hidden, inner, rank):
    check(mlp, mlp_plainly, mlp_layers([rank] * 3, tokens=(tokens + 8,), hidden=8 * hidden + 8, inner=8 * inner + 8))
    assert ran() >= {"_gated_outputs", "_input_gradient"}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("stored", ["by output", "by input, with biases"])
def test_experts(stored, dtype, ran):
    """One expert has no rows, and some of the ids name none."""
    inputs = specs.routed((300,), 320, dtype, experts=5, chosen=2, inner=192)
    inputs["expert_ids"] = inputs["expert_ids"].where(inputs["expert_ids"] != 2, 7)
    if stored != "by output":
        inputs |= {name: inputs[name].mT.contiguous().mT for name in ("gate_up_weight", "down_weight")}
        inputs |= {"gate_up_bias": randn(5, 384, dtype=dtype), "down_bias": randn(5, 320, dtype=dtype)}
    check(rooftile.moe, experts.moe, inputs)
    assert ran() == {"_sorted_products", "_sorted_outer_products"}


@given(st.lists(st.integers(0, 200), min_size=3, max_size=7))
@settings(max_examples=6)
def test_no_group_reads_anothers_rows(ran, sizes):
    """The rows before the first group and after the last are NaN."""
    offsets = torch.tensor(sizes, device=DEVICE).cumsum(0) + 1
    x, weight = randn(sum(sizes) + 9, 136, dtype=torch.bfloat16), randn(len(sizes) - 1, 320, 136, dtype=torch.bfloat16)
    found, upstream = differentiate(partial(rooftile.grouped_linear, offsets=offsets), {"input": x, "weight": weight})
    inputs = {"input": x, "weight": weight, "offsets": offsets}
    check(rooftile.grouped_linear, experts.grouped_linear, inputs) if sum(sizes[1:]) else None
    for rows in x, upstream[0]:
        rows[: offsets[0]] = rows[offsets[-1] :] = math.nan
    equal(differentiate(rooftile.grouped_linear, inputs, upstream)[0], found)
    assert ran() == {"_sorted_products", "_sorted_outer_products"}


@pytest.mark.gpu
@pytest.mark.usefixtures("on_hopper")
@pytest.mark.parametrize("tokens", [4096, 8300])
def test_adapters_of_zeros_change_no_bit(tokens, launches, monkeypatch):
    """DPO's first loss, and GRPO's first KL, subtract a pass with no adapters from one with new ones."""
    qkv = layers((tokens,), [(4096, 4096), (1024, 4096), (1024, 4096)], [16] * 3, torch.bfloat16)
    for function, inputs in (side_by_side, qkv), (mlp, mlp_layers([16] * 3, tokens=(tokens,), hidden=4096, inner=6144)):
        found = function(**{name: x * (name[0] != "b") for name, x in inputs.items()})
        bare = {name: x for name, x in inputs.items() if name[0] not in "ab"}
        equal(found, function(**bare))
        with monkeypatch.context() as patch:
            patch.setattr(hopper, "_can_compile", lambda device: False)
            equal(found, function(**bare))
    assert {name for name, *_ in launches} >= {"_adapted_outputs", "_gated_outputs"}


@pytest.mark.gpu
@pytest.mark.usefixtures("on_hopper")
def test_a_replayed_graph_and_repeated_launches_give_the_same_bits(profile):
    profile("sm90", **ALL_IN_GLUON | {"cores": 100})
    inputs, fresh = (mlp_layers([16] * 3, tokens=(5000,), hidden=1096, inner=2056) for _ in range(2))
    found, upstream = captured_and_replayed(mlp, inputs, fresh)
    for _ in range(5):
        equal(differentiate(mlp, fresh, upstream)[0], found)


@pytest.mark.usefixtures("on_hopper")
@pytest.mark.parametrize(
    ("tokens", "is_ours"),
    [(4096, True), (4224, True), (4352, False), (256, False)],
    ids=["4 waves", "4 full", "5", "few"],
)
def test_our_matmul_is_chosen_only_where_its_tiles_fill_the_device(tokens, is_ours, profile):
    profile("sm90", cores=132)
    x = torch.empty(tokens, 4096, device="meta")
    assert bool(fused._plan(dispatch.LORA.launcher("triton", DEVICE), x, 4096, 16, 4096, 2)) == is_ours


def test_a_triton_whose_gluon_is_unknown_runs_the_other_kernels(monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setattr(triton, "__version__", "3.99.0")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert not hopper._can_compile.__wrapped__(DEVICE)
