"""What `patch` leaves alone, and what its report says."""

from collections import Counter

import pytest
import torch
import transformers
from models import CLASSES, batch, ran, results, same, tiny
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import rooftile

pytestmark = pytest.mark.usefixtures("too_large_for_graphs")


def _adds_in_place(self, h, **_):
    h += self.mlp(self.input_layernorm(h))
    return h + self.self_attn(self.post_attention_layernorm(h))


def _adds_in_fp32(self, h, **_):
    h = h + self.mlp(self.input_layernorm(h)).float()
    return h + self.self_attn(self.post_attention_layernorm(h))


def _has_an_untried_path(self, h, encoded=None, **_):
    h = h + self.mlp(self.input_layernorm(h))
    return h if encoded is None else h + self.self_attn(h, encoded)


def _adds_only_at_the_end(self, h, **_):
    return h + self.mlp(self.input_layernorm(h)) + self.self_attn(self.post_attention_layernorm(h))


@pytest.mark.parametrize("forward", [_adds_in_place, _adds_in_fp32, _has_an_untried_path, _adds_only_at_the_end])
def test_residuals_of_other_forms_are_skipped(forward, monkeypatch):
    model = tiny()
    monkeypatch.setattr(type(model.model.layers[0]), "forward", forward)
    assert [entry.part for entry in rooftile.patch(model, attention=False).skipped if entry.name != "model"] == [
        *["layer"] * 2,
        *["residual"] * 2,
    ]


def test_layers_of_other_formulas_are_skipped(monkeypatch):
    model = tiny(hidden_act="tanh")
    norm = type(model.model.norm)
    monkeypatch.setattr(norm, "forward", lambda self, x, forward=norm.forward: forward(self, x))
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    report = rooftile.patch(model)
    assert [entry.part for entry in report.patched] == ["head", "layer", "layer", "attention", "unpad"]
    assert "skipped: mlp in 2 x LlamaMLP, because its results differ" in str(report)
    assert "a rotation that rope takes" in str(report)
    original = norm.forward
    monkeypatch.setattr(norm, "forward", lambda self, x: original(self, x.abs()))
    assert "5 x LlamaRMSNorm, because its results differ" in str(rooftile.patch(model))


def test_a_module_whose_trial_gives_nan_is_skipped():
    class RootedNorm(LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x) * (self.weight.min().sqrt() + 1)

    model, x = torch.nn.Sequential(RootedNorm(64)), torch.randn(3, 64)
    expected = model(x)
    assert [entry.kind for entry in rooftile.patch(model).skipped if entry.part == "norm"] == ["RootedNorm"]
    torch.testing.assert_close(model(x), expected)


def test_dropout_is_found_in_evaluation_mode():
    model = tiny()
    model.model.layers[0].mlp.act_fn = torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Dropout(0.5))
    assert [entry.name for entry in rooftile.patch(model.eval()).skipped] == ["model.layers.0.mlp"]


@pytest.mark.parametrize(
    ("family", "options", "layers"),
    [
        ("DeepseekV3", {}, []),
        ("SmolLM3", {"no_rope_layers": [0, 1]}, [1]),
    ],
)
def test_rope_is_listed_where_the_settings_lead_to_it(family, options, layers):
    model = tiny(family, **options)
    report = rooftile.patch(model)
    same(results(model), results(tiny(family, **options)))
    assert [e.name for e in report.patched if e.part == "rope"] == [f"model.layers.{i}.self_attn" for i in layers]
    assert ran(report)["rope"] == len(layers)


def test_what_really_ran():
    model = tiny()
    report = rooftile.patch(model)
    assert (report.ran, report.fell_back) == ((), ())
    assert {line.split()[0] for line in str(report).splitlines()} == {"patched:"}
    model.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    with pytest.warns(UserWarning, match="a patched mlp is not fused, because its act_fn has changed") as caught:
        for _ in range(2):
            model(batch()["input_ids"], skip_logits=False, use_cache=False)
    assert sum("rooftile" in str(warning.message) for warning in caught) == 1
    assert report.fell_back == (("mlp", "model.layers.0.mlp", "LlamaMLP", "its act_fn has changed"),)
    assert Counter(part for part, _, _, _ in report.ran) == {
        "norm": 5,
        "layer": 2,
        "residual": 2,
        "mlp": 1,
        "rope": 2,
        "attention": 1,
    }
    assert "fell back: mlp in 1 x LlamaMLP, because its act_fn has changed" in str(report)
    assert "not run: head (linear_cross_entropy), unpad" in str(report)
    results(model)
    assert report.ran[0] == ("head", "", "LlamaForCausalLM", "linear_cross_entropy")
    assert "not run: unpad (real tokens only)" in str(report).splitlines()


def test_an_obstacle_that_is_there_already():
    model = tiny()
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: pytest.fail("a trial ran the user's hook"))
    notes = [entry.note for entry in rooftile.patch(model).patched if entry.part == "mlp"]
    assert notes == ["not fused for now: a hook watches its act_fn", "swiglu"]


def test_a_model_it_cannot_help():
    config = transformers.T5Config(vocab_size=CLASSES, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    assert "does not compute its loss through" in str(rooftile.patch(transformers.T5ForConditionalGeneration(config)))
    assert str(rooftile.patch(torch.nn.Linear(2, 2))).startswith("rooftile has nothing for this model")
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        rooftile.patch("gpt2")
