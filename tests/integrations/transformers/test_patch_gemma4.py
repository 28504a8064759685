"""Gemma 4, whose layers take inputs of their own and share keys and values, against the unpatched model."""

import copy
from functools import partial

import emulated_graphs
import peft
import pytest
import torch
import transformers
from harness import DEVICE, equal, errors
from models import CLASSES, patch_and_compare, ran, same, tiny
from trainers import MERGED, merges, plans_of, trl_trainer

import rooftile

pytest_plugins = ["patch_fixtures"]
pytestmark = pytest.mark.filterwarnings("ignore:rooftile")

COMMON = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 4}
COMMON |= {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 30.0, "hidden_size_per_layer_input": 0}
# The structure of each real checkpoint.
SIZES = {
    "E2B": {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "31B": {"attention_k_eq_v": True, "num_key_value_heads": 2, "num_global_key_value_heads": 1},
    "26B": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
}


def gemma(size="E2B", vocab_size=CLASSES):
    """Gemma 4 does not scale attention, so smaller queries keep fp32's rounding from being magnified."""
    model = tiny("Gemma4Text", **COMMON | SIZES[size], vocab_size=vocab_size, vocab_size_per_layer_input=vocab_size)
    for number, layer in enumerate(model.model.layers):
        layer.layer_scalar.fill_(0.7 + number / 10)
        layer.self_attn.q_norm.weight.data /= 4
    return model


def batch(side="right", common=0):
    ids = torch.randint(3, CLASSES, (3, 12 + common), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    ids[:, :common] = ids[0, :common]
    mask = torch.arange(12 + common, device=DEVICE) < common + torch.tensor([[12], [7], [4]], device=DEVICE)
    mask = mask if side == "right" else mask.flip(1)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100), "use_cache": False}


def results(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


compare = partial(patch_and_compare, results)


@pytest.mark.usefixtures("too_large_for_graphs")
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("side", "computed"), [("right", 23), ("left", 25)])
def test_the_engine_skips_the_padding(size, side, computed, tmp_path):
    gemma(size).save_pretrained(tmp_path)
    report = compare(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE).train(), batch(side))
    assert report.work.tokens_computed == computed
    assert ran(report, ["layer", "rope"]) == {"rope": 4} | ({} if size == "26B" else {"layer": 4})


def test_through_the_kernels(kernels, launches):
    compare(gemma(), batch(), head=False, mlp=False, attention=False)
    assert [name for name, _, _ in launches].count("_normed_rope") == 2 * 4


@pytest.mark.parametrize("how", ["auto", "mlp", "layers", "offload", "transformers"])
def test_adapters_under_checkpointing(how):
    config = peft.LoraConfig("CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(gemma(), config).train()
    expected = results(model, batch())
    if how == "transformers":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    report = rooftile.patch(model, checkpoint=None if how == "transformers" else how)
    same(results(model, batch()), expected)
    assert report.work.tokens_computed == 23 and ran(report, ["layer"])["layer"] == 4


def test_a_backward_that_is_repeated_under_checkpointing():
    plain, model = gemma(), gemma()
    rooftile.patch(model, checkpoint="layers")
    for loss in (x(**batch()).loss for x in (plain, model)):
        loss.backward(retain_graph=True)
        loss.backward()
    same(*({name: x.grad for name, x in each.named_parameters()} for each in (model, plain)))


def test_shared_keys_and_values_that_are_returned_are_whole():
    inputs = batch() | {"return_shared_kv_states": True}
    expected = gemma()(**inputs).shared_kv_states
    rooftile.patch(model := gemma())
    torch.testing.assert_close(dict(model(**inputs).shared_kv_states), dict(expected), rtol=1e-4, atol=1e-4)


def test_a_hook_on_the_layer_that_leaves_its_keys():
    model = gemma()
    model.model.layers[1].self_attn.k_norm.register_forward_hook(lambda _, x, y: y.flip(1))
    assert compare(model, batch()).work.tokens_computed == 36


def test_rows_that_begin_alike():
    """With rows this long the plain model's own fp32 gradients can be 1e-5 off, so both are held against fp64."""
    inputs = batch(common=20)
    exact, report = results(gemma().double(), inputs), rooftile.patch(model := gemma())
    same(results(model, inputs), exact, max(1e-5, 2 * max(errors(results(gemma(), inputs), exact).values())))
    assert report.work.tokens_computed == 43


def test_under_autocast():
    exact = results(gemma(), batch())
    rooftile.patch(model := gemma())
    with torch.autocast(DEVICE.type, torch.bfloat16):
        ours, theirs = (errors(results(x, batch()), exact) for x in (model, gemma()))
    assert sum(ours.values()) <= 2 * sum(theirs.values())


@pytest.mark.parametrize("checkpoint", [None, "mlp", "layers"])
@pytest.mark.parametrize(
    ("size", "adapted"), [("E2B", None), ("31B", None), ("E2B", "all-linear"), ("E2B", ["o_proj"])]
)
def test_layers_are_replayed_from_graphs(size, adapted, checkpoint, monkeypatch):
    if DEVICE.type == "cpu":
        emulated_graphs.install(monkeypatch)
    model = gemma(size)
    if adapted:
        model = peft.get_peft_model(
            model, peft.LoraConfig("CAUSAL_LM", target_modules=adapted, init_lora_weights=False)
        )
    plain, report = copy.deepcopy(model), rooftile.patch(model, checkpoint=checkpoint)
    for scale in 0.5, 0.6, 0.7, 0.8:
        inputs = batch() | {"input_ids": batch()["input_ids"].roll(int(10 * scale), 1)}
        for each in model, plain:
            next(x for name, x in each.named_buffers() if name.endswith("layer_scalar")).fill_(scale)
        same(results(model, inputs), results(plain, inputs))
    assert ran(report, ["graphs"]) and "graphs" not in [x.part for x in report.fell_back]


def test_replayed_calls_whose_backwards_come_after_both_forwards(monkeypatch):
    if DEVICE.type == "cpu":
        emulated_graphs.install(monkeypatch)
    plain, report = gemma(), rooftile.patch(model := gemma(), checkpoint="layers")
    for each in [plain, model] * 3:
        each.zero_grad()
        (each(**batch()).loss + 2 * each(**batch(common=3)).loss).backward()
    same(*({name: x.grad for name, x in each.named_parameters()} for each in (model, plain)))
    assert ran(report, ["graphs"])


def test_the_likeliest_tokens_are_those_of_generate():
    model, inputs = gemma().eval(), {name: batch("left")[name] for name in ("input_ids", "attention_mask")}
    expected = model.generate(**inputs, max_new_tokens=8, do_sample=False, eos_token_id=None)[:, 12:]
    rooftile.patch(model)
    equal(rooftile.sample(model, **inputs, max_new_tokens=8, top_k=1, eos_token_id=[]).tokens, expected)


@pytest.mark.usefixtures("fresh_accelerate", "trl_restored")
def test_micro_batches_are_merged(tmp_path):
    plans = plans_of(lambda: trl_trainer("SFT", tmp_path, lora=True, model=gemma(vocab_size=384)))
    assert merges(plans)[1] == MERGED[1]
