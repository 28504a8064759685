"""`patch(fp8=...)`. Its oracle is the same model with `Fp8Linear` put in by hand."""

import copy
import pickle

import peft
import pytest
import torch
from harness import DEVICE, equal, errors, tensor
from models import batch, loaded, patched, results, same, tiny, with_experts
from torch.utils.checkpoint import checkpoint
from trainers import trl_trainer

import rooftile
from rooftile import Fp8Recipe
from rooftile.checkpointing import chunks
from rooftile.integrations.trainer import RooftileCallback
from rooftile.integrations.transformers import fp8
from rooftile.runtime.devices import fp8_formats

pytestmark = [
    pytest.mark.skipif(not fp8_formats(DEVICE), reason="this device has no FP8"),
    pytest.mark.usefixtures("too_large_for_graphs"),
]
RECIPES = [Fp8Recipe(), Fp8Recipe("row"), Fp8Recipe("row", "bf16")]
LINEARS = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]


@pytest.fixture(autouse=True)
def _any_size_gains(monkeypatch):
    monkeypatch.setattr(fp8, "BREAK_EVEN", 0)


def by_hand(model, recipe="tensor", names=LINEARS):
    for layer in model.model.layers:
        for name in names:
            layer.set_submodule(name, rooftile.nn.Fp8Linear.from_linear(layer.get_submodule(name), recipe=recipe))
    return model


def notes(entries):
    return {entry.name.removeprefix("model.layers.0."): entry.note for entry in entries if entry.part == "fp8"}


def near(found, plain):
    """Require that FP8 has run, and has moved each gradient by no more than its rounding does."""
    gaps = errors(found, plain)
    assert gaps.pop("loss") < 0.02
    assert 0.01 < max(gaps.values()) < 0.3, gaps


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize("recompute", [False, True])
def test_loss_and_gradients(recipe, recompute, backend, tmp_path):
    model = loaded(tmp_path, attention_bias=False, mlp_bias=True, num_hidden_layers=1).train()
    plain, state = results(copy.deepcopy(model)), model.state_dict(keep_vars=True)
    expected = results(patched(by_hand(copy.deepcopy(model), recipe)))
    report = rooftile.patch(model, fp8=recipe, checkpoint="mlp" if recompute else None)
    same(found := results(model), expected)
    near(found, plain)
    assert notes(report.ran) == dict.fromkeys(LINEARS, "fp8_linear") and not notes(report.fell_back)
    assert notes(report.skipped) == {"lm_head": "it is the head"}
    assert all(x is state[name] for name, x in model.state_dict(keep_vars=True).items())


@pytest.mark.parametrize("watched", [False, True])
def test_an_mlp_is_one_block_unless_a_hook_watches_a_projection(watched, kernels, launches):
    model, twin = patched(tiny(num_hidden_layers=1), fp8=True), patched(by_hand(tiny(num_hidden_layers=1)))
    for each in (model, twin) if watched else ():
        each.model.layers[0].mlp.up_proj.register_forward_hook(lambda *args: 2 * args[2])
    same(results(model), results(twin))
    assert [name for name, *_ in launches].count("_gated_cast") == (0 if watched else 2)


def test_a_padded_batch_of_any_token_count():
    mask = tensor([[1] * 7, [1] * 4 + [0] * 3])
    padded = {"attention_mask": mask, "labels": batch()["labels"].where(mask == 1, -100)}
    report = rooftile.patch(model := tiny(), fp8=True)
    same(results(model, **padded), results(patched(by_hand(tiny())), **padded))
    assert "unpad" in {entry.part for entry in report.ran}


def test_which_layers_gain(monkeypatch):
    monkeypatch.undo()
    sizes = {"hidden_size": 1024, "head_dim": 128, "num_attention_heads": 8, "intermediate_size": 2056}
    report = rooftile.patch(tiny(**sizes, num_hidden_layers=1), fp8="row")
    assert notes(report.patched) == dict.fromkeys(LINEARS[:4:3], "fp8_linear, with a scale for each row")
    assert notes(report.skipped)["self_attn.k_proj"] == "it is too small to gain"
    assert notes(report.skipped)["mlp.up_proj"] == "its sizes are not multiples of 16"


def test_routers_stay_in_16_bits():
    model = with_experts("Qwen2Moe", num_hidden_layers=1, shared_expert_intermediate_size=16)
    report = rooftile.patch(model, fp8=True)
    assert notes(report.skipped)["mlp.shared_expert_gate"] == "it routes tokens to experts"
    assert "mlp.shared_expert.up_proj" in notes(report.patched)


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_experts_run_in_fp8_where_they_have_tokens_enough(family, kernels, monkeypatch):
    monkeypatch.setattr(fp8, "BREAK_EVEN", 10**9)
    model = with_experts(family, num_hidden_layers=1, intermediate_size=32, moe_intermediate_size=32)
    assert "since FP8 gains nothing at its sizes" in str(rooftile.patch(copy.deepcopy(model), fp8=True))
    monkeypatch.setattr("rooftile.ops.moe.fp8.BREAK_EVEN", 0)
    plain, report = results(copy.deepcopy(model)), rooftile.patch(model, fp8=True)

    def ran():
        return [entry.note for entry in report.ran if entry.part == "experts"]

    same(results(model), plain)
    monkeypatch.setattr("rooftile.ops.moe.fp8.FEWEST_ROWS", 1)
    with torch.no_grad():
        model.eval()(**batch())
    assert ran() == ["moe"]
    near(results(model.train()), plain)
    assert ran() == ["moe", "moe in FP8"]


@pytest.mark.parametrize(("elements", "note"), [(2**27, "moe in FP8"), (1, "moe")])
def test_checkpointed_experts_count_the_tokens_of_a_chunk(elements, note, kernels, monkeypatch):
    model = with_experts("Qwen3Moe", num_hidden_layers=1, intermediate_size=32, moe_intermediate_size=32)
    inputs, config = batch(16), model.config
    monkeypatch.setattr(fp8, "BREAK_EVEN", 10**9)
    monkeypatch.setattr("rooftile.ops.moe.fp8.BREAK_EVEN", 0)
    monkeypatch.setattr("rooftile.ops.moe.fp8.FEWEST_ROWS", 32 * config.num_experts_per_tok // config.num_experts)
    monkeypatch.setattr(chunks, "ELEMENTS", elements)
    whole = results(patched(copy.deepcopy(model), fp8=True) if "FP8" in note else copy.deepcopy(model), **inputs)
    report = rooftile.patch(model, fp8=True, checkpoint="layers")
    same(results(model, **inputs), whole)
    assert [entry.note for entry in report.ran if entry.part == "experts"] == [note]


def test_neither_weight_nor_activation_is_saved_in_fp8(kernels):
    model, saved = patched(tiny(num_hidden_layers=1), fp8=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(**batch())
    in_fp8 = {x.data_ptr(): x.numel() for x in saved if x.dtype in fp8_formats(DEVICE)}
    # Three inputs are held in FP8: that of q, k and v, the output projection's, and the MLP's.
    assert sum(in_fp8.values()) == 16 * 3 * 32


@pytest.mark.parametrize("frozen", ["q_proj", "v_proj"])
def test_siblings_of_which_one_is_frozen(frozen):
    models = patched(tiny(), fp8=True), patched(by_hand(tiny()))
    for model in models:
        model.model.layers[0].self_attn.get_submodule(frozen).requires_grad_(False)
    same(*map(results, models))


def test_a_hook_that_changes_the_shared_input_in_place():
    models = patched(tiny(), fp8=True), patched(by_hand(tiny()))
    for model in models:
        model.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    with torch.no_grad():
        equal(*(model(batch()["input_ids"], use_cache=False).logits for model in models))


def test_a_weight_is_never_stale():
    layer = patched(tiny(hidden_size=16, intermediate_size=16), fp8=True).model.layers[0].mlp.down_proj
    layer.weight.data.fill_(0.25)
    x = torch.ones(3, 16, device=DEVICE, requires_grad=True)
    for expected in 4, 8:
        for y in [checkpoint(layer, x, use_reentrant=False) for _ in range(2)]:
            found = torch.cat([y, *torch.autograd.grad(y.sum(), x)])
            torch.testing.assert_close(found, torch.full_like(found, expected))
        layer.weight.data.mul_(2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_accumulation(reentrant):
    model = patched(tiny(), fp8=True)
    expected = {name: 2 * x for name, x in results(model).items() if name != "loss"}
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.zero_grad()
    for _ in range(2):
        model(**batch()).loss.backward()
    same({name: p.grad for name, p in model.named_parameters()}, expected)


def test_autocast():
    with torch.autocast(DEVICE.type, torch.bfloat16):
        same(results(patched(tiny(), fp8=True)), results(patched(by_hand(tiny()))))


@pytest.mark.parametrize("recipe", [RECIPES[0], pytest.param(RECIPES[2], marks=pytest.mark.slow)], ids=str)
@pytest.mark.thin
def test_compiled_layers(recipe, backend):
    model = patched(tiny(), fp8=recipe)
    expected = results(model)
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    same(results(model), expected)


def adapted(model, targets="all-linear"):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets, init_lora_weights=False))


@pytest.mark.parametrize("recipe", ["tensor", "row"])
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.thin
def test_under_adapters(recipe, patch_first, backend):
    def one_layer():
        return tiny(num_hidden_layers=1)

    model = one_layer() if patch_first else adapted(one_layer())
    report = rooftile.patch(model, fp8=recipe)
    found = results(adapted(model) if patch_first else model)
    same(found, results(patched(adapted(by_hand(one_layer(), recipe)), lora=False)))
    near(found, results(adapted(one_layer())))
    assert len(notes(report.ran)) == len(notes(report.patched)) == 7 and not report.fell_back
    assert "lora_linear" in {entry.note for entry in report.ran}


@pytest.mark.slow
def test_compiled_adapters_beside_a_layer_that_is_too_small(monkeypatch):
    monkeypatch.setattr(fp8, "BREAK_EVEN", 12)
    names = [name for name in LINEARS if name[-6] not in "kv"]
    model = patched(adapted(tiny()), fp8=True)
    for layer in model.get_base_model().model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    same(results(model), results(patched(adapted(by_hand(tiny(), names=names)), lora=False)))


def with_fp8_head(model):
    model.lm_head = rooftile.nn.Fp8Linear.from_linear(model.lm_head)
    return patched(by_hand(model), head=False)


def test_the_head_is_fused():
    model, inputs = tiny(vocab_size=64).eval(), {"shift_labels": batch()["labels"]}
    report = rooftile.patch(model, fp8=Fp8Recipe(head=True))
    same(results(model.train(), **inputs), results(with_fp8_head(tiny(vocab_size=64)), **inputs))
    assert model(**batch()).logits is None
    assert notes(report.ran)["lm_head"] == "linear_cross_entropy in FP8" and not report.fell_back


def test_a_head_whose_logits_are_asked_for():
    model, twin = tiny(vocab_size=64), with_fp8_head(tiny(vocab_size=64))
    report = rooftile.patch(model, fp8=Fp8Recipe(head=True))
    same(*({"logits": x(**batch(), **own).logits} for x, own in [(model, {"skip_logits": False}), (twin, {})]))
    assert notes(report.ran)["lm_head"] == "fp8_linear"


def test_the_fused_head_evaluates_in_16_bits():
    model = patched(tiny(vocab_size=64), fp8=Fp8Recipe(head=True), skip_eval_logits=True)
    same(*({"loss": x.eval()(**batch()).loss} for x in (model, tiny(vocab_size=64))))


@pytest.mark.parametrize("config", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_a_head_that_peft_trains(config):
    def build():
        return peft.get_peft_model(tiny(vocab_size=64), peft.LoraConfig(**config, init_lora_weights=False))

    report = rooftile.patch(model := build(), fp8=Fp8Recipe(head=True))
    near(results(model), results(build()))
    assert "linear_cross_entropy in FP8" in notes(report.ran).values()


def test_trls_head_stays_in_16_bits_and_says_so(tmp_path):
    trainer = trl_trainer("SFT", tmp_path, max_steps=1)
    (callback := RooftileCallback(fp8=Fp8Recipe(head=True))).attach(trainer)
    with pytest.warns(UserWarning, match="TRL's trainers take their log-probabilities from a 16-bit head"):
        trainer.train()
    assert "lm_head" in notes(callback.report.fell_back)


def test_evaluation_copies_and_unpatching():
    model, plain = patched(tiny(), fp8=True), tiny()
    expected = results(model)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        same(results(twin), expected)
    same(*({"logits": x.eval()(**batch()).logits} for x in (model, plain)))
    rooftile.unpatch(model)
    same(results(model.train()), results(plain.train()))


def test_an_overflow_reaches_the_gradients():
    model = patched(tiny(), fp8=True)
    model.model.layers[1].mlp.register_full_backward_pre_hook(lambda _, grads: (grads[0].abs().add(1) / 0,))
    assert not results(model)["model.layers.1.mlp.down_proj.weight"].isfinite().any()


def test_a_bad_request_leaves_the_last_patch(monkeypatch):
    model = patched(tiny(), fp8=True)
    expected = results(model)
    with pytest.raises(ValueError, match="fp8 must be 'tensor', 'row' or an Fp8Recipe, got 'block'"):
        rooftile.patch(model, fp8="block")
    with pytest.raises(ValueError, match="weight_gradient must be"):
        rooftile.patch(model, fp8=Fp8Recipe(weight_gradient="fp16"))
    with monkeypatch.context() as context, pytest.raises(ValueError, match="fp8 needs a device that has FP8"):
        context.setenv("ROOFTILE_PROFILE", "sm80")
        rooftile.patch(model, fp8=True)
    same(results(model), expected)
