"""transformers gives some layers a forward from the Hub, or their own again, at each change of mode."""

import copy
import pickle
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import DEVICE
from models import EVERYTHING, loaded, patched, ran, results, same, tiny, with_report
from transformers.models.llama import modeling_llama

import rooftile


@pytest.mark.parametrize(
    "steps",
    [
        "patch train",
        "train patch",
        "patch train eval train eval train",
        "train patch eval patch train",
        "patch copy train",
    ],
)
def test_changes_of_mode(steps, tmp_path):
    model, report = loaded(tmp_path), None
    for step in steps.split():
        if step == "patch":
            report = rooftile.patch(model)
        elif step == "copy":
            model, report = copy.deepcopy((model, report))
        else:
            model.train(step == "train")
    same(results(model), results(tiny()))
    assert ran(report) == EVERYTHING
    report = rooftile.patch(model)
    rooftile.unpatch(model)
    same(results(model), results(tiny()))
    same(results(model.eval().train()), results(tiny()))
    assert not report.ran


def test_only_the_backbone_is_patched(tmp_path):
    model = loaded(tmp_path)
    report = rooftile.patch(model.model)
    same(results(model.train()), results(tiny()))
    assert ran(report) == Counter(EVERYTHING | {"head": 0})


def test_a_pickle_is_loaded_where_nothing_has_been_patched(tmp_path, monkeypatch):
    saved = pickle.dumps(with_report(loaded(tmp_path)))
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "kernel_condition", None, raising=False)
    model, report = pickle.loads(saved)
    same(results(model.train()), results(tiny()))
    assert ran(report) == EVERYTHING


HUB_CALLS = Counter()


class HubNorm(torch.nn.Module):
    def forward(self, hidden_states):
        HUB_CALLS["norm"] += 1
        return F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class HubSilu(torch.nn.Module):
    def forward(self, input):
        HUB_CALLS["silu"] += 1
        return F.silu(input)


class Repository:
    """Stands in for a repository on the Hub, with no download."""

    def __init__(self, layer):
        self.layer, self.layer_name = layer, layer.__name__

    def load(self):
        return self.layer


@pytest.fixture
def with_hub_layers(tmp_path):
    """Return a function that builds a model with layers from the Hub, as it would have on a GPU."""
    kernels = pytest.importorskip("kernels", minversion="0.19")
    mapping = {"RMSNorm": {DEVICE.type: Repository(HubNorm)}, "SiLU": {DEVICE.type: Repository(HubSilu)}}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(transformers.integrations.hub_kernels, "register_kernel_mapping_transformers", lambda: None)
        HUB_CALLS.clear()
        yield partial(loaded, tmp_path)


def test_layers_from_the_hub(with_hub_layers):
    (model, report), other, expected = with_report(with_hub_layers()), with_hub_layers(), results(tiny())
    same(results(model.train().eval().train()), expected)
    assert (ran(report), HUB_CALLS) == (EVERYTHING, {})
    same(results(other.train()), expected)
    assert HUB_CALLS == {"norm": 5, "silu": 2}
    rooftile.unpatch(model)
    same(results(model.eval().train()), expected)
    assert HUB_CALLS == {"norm": 10, "silu": 4}


def test_compiling_over_layers_from_the_hub(with_hub_layers):
    mlp = patched(with_hub_layers()).train().model.layers[0].mlp
    x = torch.randn(3, 32, device=DEVICE)
    torch.testing.assert_close(torch.compile(mlp, fullgraph=True, backend="eager")(x), tiny().model.layers[0].mlp(x))
    assert not HUB_CALLS
