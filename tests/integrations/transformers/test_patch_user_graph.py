"""A patched model's whole step in a CUDA graph that the user captures. With no GPU the capture is emulated."""

import emulated_graphs
import pytest
import torch
from harness import DEVICE, errors
from models import hybrid, same
from test_patch_graphs import MODELS, batch, results
from test_patch_hybrid_graphs import token_by_token

import rooftile
from rooftile.layer.recurrent import delta_rule
from rooftile.runtime import checks

pytestmark = pytest.mark.filterwarnings("ignore:rooftile")
LENGTH = 70


def batches(kind):
    """Return the batch of the capture and that of the replay. They have one shape, and other documents or padding."""
    found = []
    for sizes in ([70], [40, 30]), ([1, 63, 2, 4], [66, 4]):
        inputs = batch(LENGTH, sizes[1][0], kind=kind)
        if kind == "packed":
            rows = [torch.cat([torch.arange(size) for size in row]) for row in sizes]
            inputs["position_ids"] = torch.stack(rows).to(DEVICE)
        found.append(inputs)
    return found


def emulated_capture(step):
    step()
    with pytest.MonkeyPatch.context() as patch:
        # transformers asks CUDA whether a graph is being captured, whatever the device.
        for module in torch.cpu, torch.cuda:
            patch.setattr(module, "is_current_stream_capturing", lambda: True, raising=False)
        # On a GPU the checks of values are asynchronous.
        patch.setattr(checks, "require", lambda *_: None)
        return emulated_graphs.Recorder(DEVICE).capture(step)


def real_capture(step):
    # Models are built before this, because bitsandbytes quantises on the default stream whichever one is current.
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step()
    return graph.replay


def replayed_on(later, model, first):
    """Warm the model up and capture its step on the first batch. Return the results of a replay on the later one."""
    inputs, found = {name: x.clone() for name, x in first.items() if torch.is_tensor(x)}, {}

    def step():
        model.zero_grad()
        (loss := model(**inputs, use_cache=False).loss).backward()
        found.update({name: p.grad for name, p in model.named_parameters() if p.grad is not None}, loss=loss.detach())

    replay = (emulated_capture if DEVICE.type == "cpu" else real_capture)(step)
    for name, x in inputs.items():
        x.copy_(later[name])
    replay()
    return found


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", ["plain", "packed", "right", "left"])
@pytest.mark.parametrize("checkpoint", [None, "layers"])
def test_a_replay_follows_the_new_batch(name, kind, checkpoint):
    (first, later), model = batches(kind), MODELS[name]()
    expected = results(model, later)
    report = rooftile.patch(model, checkpoint=checkpoint)
    same(replayed_on(later, model, first), expected)
    assert any(entry.part == "layer" for entry in report.ran)


@pytest.mark.parametrize("family", ["Lfm2", "Qwen3_5Text", "Qwen3_5Text in flash-linear-attention"])
@pytest.mark.parametrize("kind", ["plain", "packed", "right", "left"])
@pytest.mark.parametrize("checkpoint", [None, "layers"])
def test_a_hybrid_keeps_its_documents_apart_as_in_an_eager_step(family, kind, checkpoint, monkeypatch):
    (first, later), (family, _, library) = batches(kind), family.partition(" in ")
    if library and DEVICE.type != "cpu":
        pytest.skip("the real library is tested in 16 bits")
    monkeypatch.setattr(delta_rule, "runs_in_fla", lambda like: bool(library))
    monkeypatch.setattr(delta_rule, "in_fla", token_by_token)
    model, eager = hybrid(family), hybrid(family)
    rooftile.patch(eager, graphs=False)
    report = rooftile.patch(model, checkpoint=checkpoint)
    same(replayed_on(later, model, first), results(eager, later), 1e-4)
    assert any(entry.part == "mixer" for entry in report.ran)
    assert all("plain PyTorch" in entry.note for entry in report.fell_back if entry.part == "mixer")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "packed", "left"])
def test_flash_linear_attention_in_16_bits(kind):
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    (first, later), (model, eager, exact) = batches(kind), (hybrid(**heads).bfloat16() for _ in range(3))
    if reason := delta_rule.why_in_pytorch(next(model.parameters())):
        pytest.skip(reason)
    for each in model, eager, exact.float():
        rooftile.patch(each, graphs=each is model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delta_rule, "runs_in_fla", lambda like: False)
        expected = results(exact, later)
    found = replayed_on(later, model, first)
    assert max(errors(found, expected).values()) <= 2 * max(errors(results(eager, later), expected).values())
