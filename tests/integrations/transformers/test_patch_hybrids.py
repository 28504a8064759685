"""Models with recurrent mixers, against the unpatched ones."""

import copy
import pickle
from functools import partial

import emulated_graphs
import peft
import pytest
import torch
import transformers
from harness import DEVICE, equal, error, errors, tensor
from models import CLASSES, HYBRIDS, hybrid, patch_and_compare, same, with_mamba
from trainers import MERGED, merges, plans_of, trl_trainer

import rooftile
from rooftile.integrations.transformers.mixer_forms import _StayingInFp64
from rooftile.sampling import wave

pytest_plugins = ["patch_fixtures"]
pytestmark = [pytest.mark.filterwarnings("ignore:rooftile"), pytest.mark.usefixtures("too_large_for_graphs")]

# A chunk of the delta rule has 64 tokens.
LENGTH = 70
SPANS = {"right": [(0, 70), (0, 2), (0, 30)], "left": [(0, 70), (68, 70), (20, 50)]}


def tokens(*shape):
    return torch.randint(3, CLASSES, shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def batch(side="right"):
    ids, columns = tokens(3, LENGTH), torch.arange(LENGTH, device=DEVICE)
    mask = torch.stack([(start <= columns) & (columns < stop) for start, stop in SPANS[side]])
    mask[0, 5] = False
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100), "use_cache": False}


def results(model, *batches):
    model.zero_grad()
    loss = sum(model(**inputs, num_items_in_batch=100).loss for inputs in batches)
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


compare = partial(patch_and_compare, results)


def mixers(report):
    return sum(entry.part == "mixer" for entry in report.ran)


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize(("side", "computed"), [("right", 102), ("left", 104)])
def test_the_padding_is_skipped(family, side, computed, tmp_path):
    hybrid(family).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE).train()
    # The plain model's own gradient of a step's bias can be 1e-5 off, so both models are held against fp64.
    for parameter in (wide := copy.deepcopy(model)).parameters():
        parameter.data = parameter.data.double()
    wide.set_experts_implementation("eager")
    with _StayingInFp64():
        exact = results(wide, batch(side))
    own_error, report = max(errors(results(model, batch(side)), exact).values()), rooftile.patch(model)
    same(results(model, batch(side)), exact, max(1e-5, 2 * own_error))
    assert (mixers(report), report.work.tokens_computed) == (2, computed)
    assert "rope" in {entry.part for entry in report.ran}


@pytest.mark.parametrize(("family", "value_heads"), [("Qwen3_5Text", 16), ("Qwen3_5Text", 48), ("Qwen3Next", 32)])
def test_mixers_with_the_heads_of_real_checkpoints(family, value_heads):
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads}
    model = hybrid(family, **heads, linear_key_head_dim=128, linear_value_head_dim=128)
    inputs = {name: x[:2, :6] if name != "use_cache" else x for name, x in batch().items()}
    assert mixers(compare(model, inputs)) == 2


@pytest.mark.parametrize("family", HYBRIDS)
def test_logits_at_the_padding_are_the_plain_models(family):
    model, inputs = hybrid(family).eval(), batch("left")
    expected = model(**inputs).logits
    report = rooftile.patch(model)
    same({"logits": model(**inputs).logits}, {"logits": expected})
    assert mixers(report) == 2


def test_left_padding_that_leaves_a_state_is_computed():
    assert compare(hybrid("Lfm2", conv_bias=True), batch("left")).work.tokens_computed == 70 + 70 + 50


def packed(sizes):
    """Return a row of documents, and each of them alone."""
    ids, positions = tokens(1, sum(sizes)), torch.cat([torch.arange(x) for x in sizes]).to(DEVICE)[None]
    alone = [{"input_ids": x, "labels": x, "use_cache": False} for x in ids.split(sizes, 1)]
    return {
        "input_ids": ids,
        "position_ids": positions,
        "labels": ids.where(positions > 0, -100),
        "use_cache": False,
    }, alone


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize("with_offsets", [False, True])
def test_no_state_crosses_a_document(family, with_offsets):
    model, (inputs, alone) = hybrid(family), packed(sizes := [5, 66, 1, 2, 9])
    if with_offsets:
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
        flattened = collator([{"input_ids": x.tolist()} for x in inputs["input_ids"][0].split(sizes)])
        inputs |= {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in flattened.items()}
    expected = results(model, *alone)
    rooftile.patch(model)
    same(results(model, inputs), expected)


@pytest.mark.parametrize("family", HYBRIDS)
def test_nested_prefixes_are_computed_once(family):
    ids = tokens(4, 90)
    ids[:, :66], ids[1, :85], ids[3, :67] = ids[0, :66], ids[0, :85], ids[2, :67]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids, "use_cache": False}
    inputs["attention_mask"][3, 68:] = 0
    inputs["labels"] = ids.where(inputs["attention_mask"] > 0, -100)
    assert compare(hybrid(family), inputs).work.tokens_computed == 66 + 19 + 5 + 5 + 24 + 2


@pytest.mark.parametrize("how", ["auto", "mlp", "layers", "offload", "reentrant", "plain"])
def test_adapters_under_checkpointing(how):
    config = peft.LoraConfig("CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model, theirs = peft.get_peft_model(hybrid(), config).train(), how in ("reentrant", "plain")
    if theirs:
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
        model.enable_input_require_grads()
    report = compare(model, batch("left"), checkpoint=None if theirs else how)
    assert report.work.tokens_computed == 104
    assert sum(entry.part == "lora" and "linear_attn" in entry.name for entry in report.ran) == 2


def test_under_autocast():
    def run(model, dtype=torch.bfloat16):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            return torch.cat([x.flatten() for x in results(model, batch()).values()])

    rooftile.patch(model := hybrid())
    exact = run(hybrid(), torch.float32).double()
    assert error(run(model), exact) <= 2 * error(run(hybrid()), exact)


def test_through_the_kernels(kernels):
    inputs = {name: x[:, :9] if torch.is_tensor(x) else x for name, x in batch().items()}
    assert mixers(compare(hybrid(), inputs, head=False, mlp=False, rope=False)) == 2


def _first(model):
    return model.model.layers[0].linear_attn


class Summing(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).cumsum(1)


def _watch_keywords(model, seen):
    _first(model).register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["attention_mask"]), with_kwargs=True
    )


CHANGES = {
    "another activation": lambda model, _: setattr(_first(model), "activation", "gelu"),
    "a projection that mixes tokens": lambda model, _: setattr(_first(model).in_proj_z, "__class__", Summing),
    "a hook on a projection": lambda model, seen: _first(model).out_proj.register_forward_hook(
        lambda *x: seen.append(x[2])
    ),
    "a hook on the mask": _watch_keywords,
    "a replaced mixer": lambda model, _: setattr(model.model.layers[0], "linear_attn", _first(hybrid())),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("after_patch", [False, True])
def test_a_changed_mixer_gets_the_batch_as_it_is(change, after_patch):
    plain, model, expected, seen = hybrid(), hybrid(), [], []
    CHANGES[change](plain, expected)
    report = rooftile.patch(model) if after_patch else None
    CHANGES[change](model, seen)
    report = report or rooftile.patch(model)
    same(results(model, batch("left")), results(plain, batch("left")))
    torch.testing.assert_close(seen, expected, rtol=1e-4, atol=1e-4)
    assert report.work.tokens_computed == (104 if change == "a replaced mixer" and not after_patch else 210)


def test_a_mixer_that_we_do_not_have_keeps_its_padding():
    report = compare(with_mamba(), batch())
    assert report.work.tokens_computed == 210 and "may mix tokens" in str(report)


def test_a_cache_is_filled_by_the_models_own_code():
    model, ids = hybrid().eval(), tokens(2, 9)
    expected = model(ids).logits[:, -1]
    rooftile.patch(model)
    cache = model(ids[:, :-1], use_cache=True).past_key_values
    same({"logits": model(ids[:, -1:], past_key_values=cache).logits[:, 0]}, {"logits": expected})


def test_copies_run_our_mixers():
    rooftile.patch(model := hybrid())
    inputs, alone = packed([5, 7])
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        same(results(other, inputs), results(hybrid(), *alone))


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize("graphs", [False, True])
def test_the_likeliest_tokens_are_those_of_generate(family, graphs, monkeypatch):
    if graphs and DEVICE.type == "cpu":
        emulated_graphs.install(monkeypatch)
    monkeypatch.setattr(wave, "PREFILL_TOKENS", 12)
    model, ids = hybrid(family).eval(), tokens(4, 9)
    mask = (torch.arange(9, device=DEVICE) >= tensor([[0], [8], [5], [7]])).long()
    # The second row ends at once, so that the others' states move.
    options = {"max_new_tokens": 12, "eos_token_id": int(model(ids[1:2, -1:]).logits.argmax())}
    expected = model.generate(input_ids=ids, attention_mask=mask, do_sample=False, **options)[:, 9:]
    rooftile.patch(model, graphs=graphs)
    found = rooftile.sample(model, ids, mask, num_samples=2, top_k=1, **options)
    equal(found.tokens, expected.repeat_interleave(2, 0))
    assert found.mask.sum(1).min() <= wave.CHECK_EVERY < found.mask.sum(1).max()


@pytest.mark.usefixtures("fresh_accelerate", "trl_restored")
@pytest.mark.parametrize("kind", ["SFT", pytest.param("DPO", marks=pytest.mark.slow)])
def test_micro_batches_are_merged(kind, tmp_path):
    plans = plans_of(lambda: trl_trainer(kind, tmp_path, lora=True, model=hybrid(vocab_size=384)))
    # The first step measures how much such a layer saves.
    assert merges(plans)[1] == MERGED[1]
