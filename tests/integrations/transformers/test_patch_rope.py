"""Each form of RoPE, and the norms that join it."""

import pytest
import torch
from models import LATENT_ATTENTION, patched, ran, results, same, tiny, with_report

import rooftile

FAMILIES = {"GptOss": {}, "Cohere": {}, "Glm4": {}, "Ernie4_5": {}, "Phi": {}, "StableLm": {}}
FAMILIES["Qwen3_5Text"] = {"layer_types": ["full_attention"] * 2}
OTHERS = {
    "Llama4Text": {"intermediate_size_mlp": 48, "num_local_experts": 2},
    "DeepseekV2": LATENT_ATTENTION | {"first_k_dense_replace": 2},
    "GPTNeoX": {},
}


@pytest.mark.parametrize("family", FAMILIES | OTHERS)
def test_each_form(family, kernels, launches):
    model = tiny(family, **(FAMILIES | OTHERS)[family])
    expected = results(model)
    report = rooftile.patch(model, head=False, norm=False, mlp=False, attention=False, experts=False)
    same(results(model), expected)
    assert ran(report)["rope"] == 2 * (family in FAMILIES) and not report.fell_back
    assert {name for name, _, _ in launches} == ({"_rope"} if family in FAMILIES else set())


@pytest.mark.parametrize("family", ["Qwen3", "Gemma3Text"])
def test_the_norms_join_the_rotation(family, kernels, launches):
    model = patched(tiny(family), head=False, mlp=False, attention=False)
    same(results(model), results(tiny(family)))
    names = [name for name, _, _ in launches]
    assert names.count("_normed_rope") == 4 and "_rope" not in names


def layers_with_joined_norms(launches):
    """Each such layer launches the kernel once in forward and once in backward."""
    return [name for name, _, _ in launches].count("_normed_rope") / 2


def test_a_hook_on_a_norm_gets_a_tensor(kernels, launches):
    plain, (model, report) = tiny("Qwen3"), with_report(tiny("Qwen3"))
    for each in plain, model:
        each.model.layers[0].self_attn.k_norm.register_forward_hook(lambda _, x, y: y * 2 if torch.is_tensor(y) else y)
    same(results(model), results(plain))
    assert layers_with_joined_norms(launches) == 1 and ran(report)["rope"] == 1


def test_norms_of_another_eps_run_apart(kernels, launches):
    plain, model = tiny("Qwen3"), patched(tiny("Qwen3"))
    for each in plain, model:
        each.model.layers[0].self_attn.k_norm.variance_epsilon = 0.5
    same(results(model), results(plain))
    assert layers_with_joined_norms(launches) == 1


def test_a_norm_called_alone_gives_a_tensor():
    model = patched(tiny("Qwen3"))
    results(model)
    norm = model.model.layers[0].self_attn.q_norm
    assert torch.is_tensor(norm(norm.weight.new_ones(1, 2, 3, 16)))


def test_a_layer_that_skips_its_rotation_gives_attention_tensors(kernels, launches):
    plain, model = (tiny("Exaone4", layer_types=["sliding_attention"] * 2) for _ in range(2))
    rooftile.patch(model)
    for each in plain, model:
        each.model.layers[0].self_attn.is_sliding = False
    same(results(model), results(plain))
    assert layers_with_joined_norms(launches) == 1
