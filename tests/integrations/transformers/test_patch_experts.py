"""Patched experts against the model's own, with and without adapters."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from harness import DEVICE, equal, errors
from models import EXPERT_FAMILIES, batch, results, same, tiny, with_experts

import rooftile
from rooftile.integrations.transformers import experts

pytestmark = pytest.mark.usefixtures("too_large_for_graphs")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def notes(entries, part="experts"):
    return [entry.note for entry in entries if entry.part == part]


def only_experts(model):
    return rooftile.patch(model, head=False, norm=False, mlp=False, rope=False, attention=False)


@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_each_family_from_disk(family, tmp_path):
    with_experts(family).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE).train()
    (exact := copy.deepcopy(model).double()).set_experts_implementation("eager")
    expected, config = results(exact), model.config.to_dict()
    report = rooftile.patch(model)
    same(results(model), expected)
    assert notes(report.ran) == ["moe"] * 2
    assert not notes(report.fell_back)
    assert model.config.to_dict() == config


@pytest.mark.parametrize("reentrant", [True, False])
def test_under_checkpointing_with_padding(reentrant, kernels, launches):
    model = with_experts("GptOss", num_hidden_layers=1)
    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long().to(DEVICE)
    inputs = {"attention_mask": mask, "labels": batch()["labels"].where(mask.bool(), -100)}
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected = results(model, **inputs)
    rooftile.patch(model)
    same(results(model, **inputs), expected)
    assert [name for name, *_ in launches].count("_grouped_outer_products") == 4


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_in_16_bits(weights, kernels):
    """Every token takes every expert, so that no rounding changes a choice."""
    model = with_experts("Qwen3Moe", num_experts_per_tok=4, num_hidden_layers=1).to(weights)
    model.set_experts_implementation("eager")
    exact = results(copy.deepcopy(model).double())
    call = torch.autocast(DEVICE.type, torch.bfloat16)(model.__call__)
    theirs = errors(results(model, call), exact)
    report = only_experts(model)
    for name, gap in errors(results(model, call), exact).items():
        assert gap <= 2 * theirs[name] or (name == "loss" and gap < 2**-8), name
    assert notes(report.ran) == ["moe"]


def test_generation_and_a_model_that_shares_the_config_are_left_alone(monkeypatch):
    model = with_experts("Mixtral", output_router_logits=False)
    other = type(model)(model.config).to(DEVICE).train()
    rooftile.patch(model)
    monkeypatch.setattr(experts, "moe", None)
    assert results(other)["loss"] > 0
    assert model.eval().generate(batch()["input_ids"], max_new_tokens=2).shape == (2, 9)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_runs_its_own_weights(clone):
    model = with_experts("GptOss", output_router_logits=False)
    rooftile.patch(model)
    twin = clone(model)
    twin.model.layers[0].mlp.experts.down_proj.data *= 2
    found = results(twin)
    rooftile.unpatch(twin)
    same(found, results(twin))


CHANGES = {
    "its limit has changed": lambda module: setattr(module, "limit", 0.1),
    "its code has changed": lambda module: setattr(module, "_apply_gate", lambda x: x[..., ::2] * x[..., 1::2]),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_later_change_falls_back(reason):
    plain, model = with_experts("GptOss"), with_experts("GptOss")
    report = rooftile.patch(model)
    for each in plain, model:
        CHANGES[reason](each.model.layers[0].mlp.experts)
    with pytest.warns(UserWarning, match=reason):
        same(results(model), results(plain))
    assert notes(report.fell_back) == [reason]


def test_weights_of_another_dtype_fall_back():
    model = with_experts("Mixtral")
    model.set_experts_implementation("grouped_mm")
    model.model.layers[0].mlp.experts.bfloat16()
    expected, report = results(model), only_experts(model)
    with pytest.warns(UserWarning, match="another dtype"):
        same(results(model), expected, 1e-2)
    assert notes(report.ran) == ["moe"]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: with_experts("Mixtral", hidden_act="gelu"), "its activation is none that moe has"),
        (lambda: tiny("Llama4Text", intermediate_size_mlp=48), "it does not use transformers' experts interface"),
    ],
)
def test_other_experts_are_skipped(build, reason):
    assert notes(rooftile.patch(build()).skipped) == [reason] * 2


def adapted(model, targets=STACKS, **options):
    torch.manual_seed(0)
    options = {"target_modules": ["q_proj"], "init_lora_weights": False, "r": 3, "lora_alpha": 2} | options
    return peft.get_peft_model(model, peft.LoraConfig(target_parameters=targets, **options))


@pytest.fixture
def merges(monkeypatch):
    """Collect the calls in which PEFT adds an adapter to a whole stack of experts."""
    seen, real = [], torch.nn.utils.parametrize.register_parametrization
    monkeypatch.setattr("torch.nn.utils.parametrize.register_parametrization", lambda *x: seen.append(x) or real(*x))
    return seen


@pytest.mark.parametrize(
    ("family", "targets", "patch_first"),
    [("Qwen3Moe", STACKS, False), ("GptOss", STACKS, True), ("Mixtral", STACKS[1:], True)],
)
@pytest.mark.thin
def test_adapters_equal_pefts(family, targets, patch_first, merges, backend):
    if backend == "torch" and DEVICE.type != "cpu":
        pytest.skip("without our kernels, a GPU runs the model's own experts")
    expected, model = results(adapted(with_experts(family), targets)), with_experts(family)
    assert merges
    merges.clear()
    report = rooftile.patch(model) if patch_first else None
    model = adapted(model, targets)
    report = report or rooftile.patch(model)
    same(results(model), expected)
    assert notes(report.ran, "lora").count("moe") == len(notes(report.ran)) == 2
    assert not merges and not report.fell_back


def test_peft_keeps_owning_the_adapters():
    plain, model = adapted(with_experts("Mixtral")), adapted(with_experts("Mixtral"))
    report = rooftile.patch(model)

    def agree():
        torch.testing.assert_close(model(**batch()).loss, plain(**batch()).loss)

    with plain.disable_adapter(), model.disable_adapter():
        agree()
    for change in "merge_adapter", "unmerge_adapter":
        getattr(plain, change)(), getattr(model, change)()
        agree()
    assert not report.fell_back
    plain, model = plain.merge_and_unload(), model.merge_and_unload()
    agree()


def test_several_adapters_run_pefts_code():
    plain, model = adapted(with_experts("Mixtral")), adapted(with_experts("Mixtral"))
    for each in plain, model:
        torch.manual_seed(1)
        each.add_adapter("second", each.peft_config["default"])
        each.base_model.set_adapter(["default", "second"])
    report = rooftile.patch(model)
    with pytest.warns(UserWarning, match="several adapters are active"):
        same(results(model), results(plain))
    assert notes(report.ran) == ["moe"] * 2


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_block_compiles_whole(lora, kernels):
    model = with_experts("GptOss", num_hidden_layers=1, output_router_logits=False)
    block, model = model.model.layers[0].mlp, adapted(model) if lora else model
    only_experts(model)
    expected = results(model)
    block.compile(fullgraph=True, backend="aot_eager")
    equal(results(model), expected)
