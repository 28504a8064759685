"""Hybrids whose layers are replayed from graphs. With no GPU the graphs are emulated, and so is the delta rule."""

import emulated_graphs
import pytest
import torch
from harness import DEVICE, equal, errors
from models import hybrid, same
from test_patch_graphs import adapted, batch, replayed, results, warmed

import rooftile
from rooftile.layer.recurrent import delta_rule
from rooftile.layer.recurrent.delta_rule import DeltaOperands

pytestmark = pytest.mark.filterwarnings("ignore:rooftile")
BATCHES = [(50, 31), (7, 30), (66, 2, 3), (20, 11)]


def token_by_token(operands, cu_seqlens, chunk_indices=None, **_):
    """Stand in for flash-linear-attention, with no shape and no branch that depends on the documents."""
    q, k, v, decay, strength = (x[0] for x in delta_rule._prepared(DeltaOperands(*operands)))
    goes_on, state, outputs = (torch.arange(len(q))[:, None] != cu_seqlens).all(1), 0, []
    for t in range(len(q)):
        state = state * (decay[t].exp() * goes_on[t])[:, None, None]
        state = state + k[t, :, :, None] * (strength[t, :, None] * (v[t] - (k[t, :, :, None] * state).sum(1)))[:, None]
        outputs.append((q[t, :, :, None] * state).sum(1))
    return torch.stack(outputs)[None].to(operands.v.dtype), None


@pytest.fixture
def emulated(monkeypatch):
    if DEVICE.type != "cpu":
        pytest.skip("the real graphs are tested in 16 bits")
    emulated_graphs.install(monkeypatch)
    monkeypatch.setattr(delta_rule, "runs_in_fla", lambda like: True)
    monkeypatch.setattr(delta_rule, "in_fla", token_by_token)


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize(
    ("family", "checkpoint"),
    [
        ("Lfm2", None),
        ("Lfm2", "layers"),
        ("Qwen3_5Text", None),
        pytest.param("Qwen3_5Text", "layers", marks=pytest.mark.slow),
    ],
)
def test_changing_batches(family, checkpoint):
    model, plain = hybrid(family), hybrid(family)
    report = warmed(model, checkpoint=checkpoint)
    for inputs in batch(66, 2, 3), batch(7, 30, kind="left"), batch(12, kind="plain"):
        same(results(model, inputs), results(plain, inputs), 1e-4)
    assert not [entry for entry in report.fell_back if entry.part == "graphs"]


@pytest.mark.usefixtures("emulated")
def test_no_state_crosses_a_packed_document():
    model, eager, inputs = hybrid("Lfm2"), hybrid("Lfm2"), batch(25, 25, kind="packed")
    rooftile.patch(eager, graphs=False)
    warmed(model)
    same(results(model, inputs), results(eager, inputs))


@pytest.mark.usefixtures("emulated")
def test_a_shared_prefix_runs_eagerly():
    model, inputs = hybrid("Lfm2"), batch(200, 200, 200)
    inputs["input_ids"][:, :190] = inputs["labels"][:, :190] = inputs["input_ids"][0, :190].clone()
    expected, report = results(model, inputs), warmed(model)
    same(results(model, inputs), expected)
    assert "recurrent mixers start from a shared prefix" in str(report)


def test_the_delta_rule_in_pytorch_runs_eagerly(monkeypatch):
    if DEVICE.type == "cpu":
        emulated_graphs.install(monkeypatch)
    monkeypatch.setattr(delta_rule, "runs_in_fla", lambda like: False)
    report = rooftile.patch(model := hybrid("Qwen3_5Text"))
    for _ in range(3):
        results(model, batch(20, 11))
    assert not replayed(report) and "the delta rule runs in plain PyTorch" in str(report)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Lfm2", "Qwen3_5Text"])
@pytest.mark.parametrize(("lora", "checkpoint"), [(False, None), (True, None), (True, "layers")])
def test_real_graphs_in_16_bits(family, lora, checkpoint):
    def build(dtype):
        heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if family != "Lfm2" else {}
        model = hybrid(family, **heads).bfloat16()
        return (adapted(model) if lora else model).to(dtype)

    model, eager, exact = build(torch.bfloat16), build(torch.bfloat16), build(torch.float32)
    if family != "Lfm2" and (reason := delta_rule.why_in_pytorch(next(model.parameters()))):
        pytest.skip(reason)
    rooftile.patch(eager, graphs=False, checkpoint=checkpoint)
    rooftile.patch(exact, graphs=False)
    report = warmed(model, checkpoint=checkpoint)
    for lengths in *BATCHES, (130, 64, 1 + 64, 9), (200, 61, 3, 5):
        inputs = batch(*lengths)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(delta_rule, "runs_in_fla", lambda like: False)
            expected = results(exact, inputs)
        found = results(model, inputs)
        assert max(errors(found, expected).values()) <= 2 * max(errors(results(eager, inputs), expected).values())
        equal(results(model, inputs), found)
    assert not [entry for entry in report.fell_back if entry.part == "graphs"]
