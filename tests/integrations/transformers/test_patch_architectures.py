"""Models with images or recurrences, and others that are easy to get wrong. tools/architectures.py tries them all."""

import pickle

import pytest
import torch
from any_model import MODEL_TYPES, image_batch, results, sampled_and_scored, text_batches, tiny
from harness import DEVICE
from models import same

import rooftile

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="these models are built on the CPU")


def fused_and_equal(model_type, batches, prepare=lambda model: None):
    """Require the plain model's loss and gradients from the patched one, and return its report."""
    if model_type not in MODEL_TYPES:
        pytest.skip("this transformers lacks it")
    plain, model = tiny(model_type), tiny(model_type)
    prepare(plain), prepare(model)
    report = rooftile.patch(model)
    for batch in batches(plain):
        found, expected = (dict(zip(("loss", "gradients"), results(x, batch), strict=True)) for x in (model, plain))
        same(found, expected, 1e-4)
    return report


def texts(model):
    return text_batches().values()


@pytest.mark.parametrize(
    ("model_type", "in_the_tower"),
    [
        ("qwen2_5_vl", {"rms_norm", "swiglu", "add_rms_norm"}),
        ("qwen3_vl", {"layer_norm", "add_layer_norm"}),
        ("gemma3", {"layer_norm", "add_layer_norm"}),
        ("llava", {"layer_norm", "add_layer_norm"}),
    ],
)
def test_a_vision_language_model(model_type, in_the_tower):
    report = fused_and_equal(model_type, lambda model: [image_batch(model)])
    assert in_the_tower <= {entry.note for entry in report.ran if ".vis" in entry.name}
    assert {"norm", "residual", "mlp", "rope"} <= {entry.part for entry in report.ran if "language_model" in entry.name}
    assert "linear_cross_entropy" in {entry.note for entry in report.ran}


def test_gemma3s_text_batches_get_our_attention():
    report = fused_and_equal("gemma3", texts)
    assert {"attention", "unpad"} <= {entry.part for entry in report.ran} and not report.fell_back


def test_a_multimodal_model_can_be_pickled():
    model, batch = tiny("gemma3"), text_batches()["padded"]
    rooftile.patch(model)
    torch.testing.assert_close(results(pickle.loads(pickle.dumps(model)), batch), results(model, batch))


@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5_text"])
def test_a_hybrid(model_type):
    report = fused_and_equal(model_type, lambda model: [text_batches()[kind] for kind in ("plain", "padded")])
    assert {"head", "layer", "norm", "residual", "mlp", "attention", "mixer"} <= {entry.part for entry in report.ran}
    assert any(entry.kind.endswith("RMSNormGated") for entry in report.ran)


@pytest.mark.parametrize("model_type", ["t5gemma2", "zaya"])
def test_a_decoder_that_computes_with_its_mask_keeps_its_attention(model_type):
    if model_type not in MODEL_TYPES:
        pytest.skip("this transformers lacks it")
    assert "attention" in {entry.part for entry in fused_and_equal(model_type, texts).skipped}


@pytest.mark.parametrize("model_type", ["paligemma", "llama4_text", "falcon"])
def test_what_stubs_do_not_show(model_type):
    """With no mask PaliGemma is not causal, Llama 4's experts flatten their tokens, and Falcon is parallel."""
    assert "norm" in {entry.part for entry in fused_and_equal(model_type, texts).ran}


@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_5_vl", "opt"])
def test_samples_have_the_plain_models_probabilities(model_type):
    rooftile.patch(model := tiny(model_type))
    torch.testing.assert_close(*sampled_and_scored(model, tiny(model_type)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("model_type", "reason"), [("paligemma", "not causal"), ("ctrl", "no usual layers")])
def test_what_cannot_be_sampled(model_type, reason):
    rooftile.patch(model := tiny(model_type))
    with pytest.raises(ValueError, match=reason):
        sampled_and_scored(model, model)


def test_a_part_that_liger_runs_is_left_to_it():
    def as_liger_would(model):
        def forward(x):
            return type(mlp).forward(mlp, x) * 2

        mlp, forward.__module__ = model.model.layers[0].mlp, "liger_kernel.transformers.swiglu"
        mlp.forward = forward

    report = fused_and_equal("llama", texts, as_liger_would)
    assert {(x.name, x.note) for x in report.skipped} == {("model.layers.0.mlp", "Liger-Kernel already runs it")}
