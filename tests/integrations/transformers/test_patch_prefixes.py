"""Rows that begin alike, against the unpatched model."""

import warnings
from functools import partial

import emulated_graphs
import peft
import pytest
import torch
import transformers
from harness import DEVICE
from hypothesis import given
from hypothesis import strategies as st
from models import CLASSES, patch_and_compare, same, tiny, with_experts

import rooftile
from rooftile.bench.training import in_four_bits

pytestmark = pytest.mark.filterwarnings("error:rooftile(?!.*save nothing)")


def text(length, seed):
    """Texts of different seeds begin with different tokens."""
    rest = torch.randint(3, CLASSES, (length,), generator=torch.Generator().manual_seed(seed))
    return [3 + seed % (CLASSES - 3), *rest.tolist()][:length]


SYSTEM, FIRST, SECOND = text(20, 0), text(18, 1), text(18, 2)
# Both prompts follow one system prompt. One row is the beginning of others, and two are equal.
ROWS = [
    SYSTEM + FIRST + text(5, 3),
    SYSTEM + SECOND + text(9, 4),
    SYSTEM + FIRST + text(7, 5),
    SYSTEM + SECOND,
    SYSTEM + SECOND + text(9, 4),
]
DISTINCT = 20 + 18 + 18 + 5 + 9 + 7 + 9


def batch(rows=ROWS, kind="right"):
    """Under "left", all rows get the same padding on the left, as a prompt's samples do."""
    if kind == "packed":
        tokens = torch.tensor([[x for row in rows for x in row]])
        positions = torch.tensor([[i for row in rows for i in range(len(row))]])
        inputs = {"input_ids": tokens, "position_ids": positions, "labels": tokens.where(positions > 0, -100)}
    else:
        longest = max(map(len, rows))
        tokens = torch.tensor([[0] * 3 * (kind == "left") + row + [0] * (longest - len(row)) for row in rows])
        inputs = {"input_ids": tokens, "labels": tokens.where((tokens > 0).cumsum(1) * tokens.sign() > 1, -100)}
        inputs |= {} if kind == "bare" else {"attention_mask": tokens.sign()}
    return {name: x.to(DEVICE) for name, x in inputs.items()} | {"use_cache": False}


def results(model, inputs):
    """The loss also reads each of the other results, with random weights."""
    model.zero_grad()
    torch.manual_seed(0)
    output = model(**inputs)
    found = {name: x for name, x in output.items() if isinstance(x, torch.Tensor)}
    found.pop("logits" if "labels" in inputs else "", None)
    generator = torch.Generator().manual_seed(0)
    sum((x * torch.randn(x.shape, generator=generator).to(DEVICE)).sum() for x in found.values()).backward()
    return found | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


checked = partial(patch_and_compare, results)


def has_shared(report):
    return any(entry.part == "share_prefixes" for entry in report.ran)


def adapted(model, **options):
    config = peft.LoraConfig("CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).train()


MODELS = {
    "Qwen3": lambda: tiny("Qwen3"),
    "a window": lambda: tiny("Gemma3Text", sliding_window=25),
    "a softcap": lambda: tiny("Gemma2", attn_implementation="eager"),
    "sinks and experts": lambda: with_experts("GptOss", sliding_window=25),
    "a balancing loss": lambda: with_experts("Qwen3Moe"),
    "parallel layers": lambda: tiny("Cohere"),
    "latent attention": lambda: tiny("DeepseekV3"),
    "LoRA": lambda: adapted(tiny()),
    "QLoRA": lambda: adapted(in_four_bits(tiny(hidden_size=64, intermediate_size=64), torch.float32)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", ["right", "packed", "bare"])
@pytest.mark.parametrize("checkpoint", [None, "mlp", "layers"])
def test_nested_prefixes(name, kind, checkpoint):
    model = MODELS[name]()
    # In transformers 5.17, GPT-OSS takes a packed row for one document.
    is_one_document = kind == "packed" and "sinks" in name and transformers.__version__.startswith("5.17.")
    assert has_shared(checked(model, batch(kind=kind), checkpoint=checkpoint)) != is_one_document


@pytest.mark.parametrize(("kind", "tokens"), [("right", DISTINCT), ("packed", DISTINCT), ("left", DISTINCT)])
def test_each_common_token_is_computed_once(kind, tokens):
    """A remainder of under 16 tokens is not shared."""
    assert checked(tiny(), batch(kind=kind)).work.tokens_computed == tokens


def test_with_our_kernels(kernels):
    assert has_shared(checked(tiny(num_hidden_layers=1), batch(ROWS[:3], "left")))


PATHS = st.lists(st.tuples(st.sampled_from([7, 17, 24]), st.integers(0, 1)), min_size=1, max_size=3)


@given(st.lists(PATHS, min_size=2, max_size=6), st.sampled_from(["right", "left", "packed", "bare"]))
def test_any_forest(paths, kind):
    rows = [[token for length, seed in path for token in text(length, seed)] for path in paths]
    checked(tiny("Mistral", sliding_window=30, num_hidden_layers=2), batch(rows, kind))


@pytest.mark.parametrize("kind", ["right", "left"])
def test_logits_are_right_at_every_position(kind):
    inputs = batch(kind=kind)
    del inputs["labels"]
    with pytest.warns(UserWarning, match="gets no labels"):
        assert has_shared(checked(tiny(), inputs))


def test_one_position_has_two_labels():
    model, inputs = tiny(), batch([[*SYSTEM, 7], [*SYSTEM, 8]])
    inputs["labels"][:, :-2] = -100
    terms = -model(**inputs).logits[:, -3:-1].log_softmax(2).gather(2, inputs["labels"][:, -2:, None])
    assert has_shared(checked(model, inputs)) and terms.numel() == 4
    torch.testing.assert_close(model(**inputs).loss, terms.mean())


def test_a_reward_model():
    model = transformers.AutoModelForSequenceClassification.from_config(tiny(num_labels=1).config).to(DEVICE).train()
    inputs = batch()
    del inputs["labels"]
    assert has_shared(checked(model, inputs))


def test_positions_decide_under_left_padding():
    rows = [SYSTEM + FIRST + text(length, length) for length in (4, 9)]
    tokens = torch.tensor([[0] * (47 - len(row)) + row for row in rows], device=DEVICE)
    positions = (tokens.sign().cumsum(1) - 1).clamp_min(0)
    inputs = {"input_ids": tokens, "attention_mask": tokens.sign(), "labels": tokens.where(positions > 0, -100)}
    assert not has_shared(checked(tiny(), inputs))
    assert checked(tiny(), inputs | {"position_ids": positions}).work.tokens_computed == 38 + 4 + 9


def test_graphs_replay_changing_forests(monkeypatch):
    if DEVICE.type == "cpu":
        emulated_graphs.install(monkeypatch)
    report, plain = rooftile.patch(model := tiny()), tiny()
    for rows in ROWS, ROWS, ROWS, ROWS[1:4], [FIRST, SECOND[:9]], ROWS[::-1] * 4:
        same(results(model, batch(rows)), results(plain, batch(rows)))
    assert {"graphs", "share_prefixes"} <= {entry.part for entry in report.ran}


def _with_hook(module_of, hook):
    module_of(model := tiny()).register_forward_hook(hook)
    return model


def _by_row(_, args, output):
    return output * torch.arange(1, len(output) + 1, device=output.device)[:, None, None]


class ScaledByRow(torch.nn.Embedding):
    def forward(self, ids):
        return _by_row(self, ids, super().forward(ids))


def _with_own_embeddings():
    (model := tiny()).model.embed_tokens.__class__ = ScaledByRow
    return model


DROPOUTS = {
    "adapters": lambda: adapted(tiny(), lora_dropout=0.1),
    "residuals": lambda: tiny("Phi3", resid_pdrop=0.1),
    "attention": lambda: tiny(attention_dropout=0.1),
    "a router's jitter": lambda: with_experts("Mixtral", router_jitter_noise=0.1),
}


@pytest.mark.usefixtures("recwarn")
@pytest.mark.parametrize("name", DROPOUTS)
def test_rows_under_an_active_dropout_are_not_shared(name):
    report = rooftile.patch(model := DROPOUTS[name]())
    logits = model(**batch(), skip_logits=False).logits
    assert not has_shared(report) and "a dropout is active" in str(report)
    assert not torch.allclose(logits[0, :20], logits[1, :20])
    model.eval()(**batch())
    assert has_shared(report)


@pytest.mark.parametrize("family", ["Llama", "Cohere"])
def test_a_dropout_that_changes_after_patch(family):
    report = rooftile.patch(model := adapted(tiny(family), lora_dropout=0.1))
    for share in 0.0, 0.1, 0.0:
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = share
        before = report.work.tokens_computed
        model(**batch())
        assert (report.work.tokens_computed - before == DISTINCT) == (share == 0)


NOT_SHARED = {
    "NEFTune": (lambda: _with_hook(lambda x: x.model.embed_tokens, _by_row), {}),
    "in its own way": (lambda: _with_hook(lambda x: x.model.layers[0], _by_row), {}),
    "ScaledByRow": (_with_own_embeddings, {}),
    "results are returned": (tiny, {"output_hidden_states": True}),
    "fills a cache": (tiny, {"use_cache": True}),
}


@pytest.mark.usefixtures("recwarn")
@pytest.mark.parametrize("reason", NOT_SHARED)
def test_what_could_tell_the_rows_apart_is_reported(reason):
    make, changes = NOT_SHARED[reason]
    report = checked(make(), batch() | changes)
    assert not has_shared(report) and any(x.part == "share_prefixes" and reason in x.note for x in report.fell_back)


def test_equal_embeddings_each_get_their_own_gradient():
    def gradient(model):
        inputs = batch()
        embeddings = model.get_input_embeddings()(inputs.pop("input_ids")).detach().requires_grad_()
        model(**inputs, inputs_embeds=embeddings).loss.backward()
        return {"embeddings": embeddings.grad}

    report = rooftile.patch(model := tiny())
    same(gradient(model), gradient(tiny()))
    assert not has_shared(report)


def test_equal_ids_with_different_images():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **vision)
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny().config, image_token_index=1)
    model = transformers.LlavaForConditionalGeneration(config).to(DEVICE).train()
    model.model.vision_tower.requires_grad_(False)
    images = {"pixel_values": torch.randn(2, 3, 8, 8, device=DEVICE)}
    assert not has_shared(checked(model, batch([[1] * 4 + SYSTEM + FIRST] * 2) | images))


def test_a_small_saving_is_left_and_the_switch_turns_it_off():
    assert not has_shared(checked(tiny(), batch([SYSTEM[:16] + text(250, seed) for seed in (1, 2)])))
    assert not has_shared(checked(tiny(), batch(), share_prefixes=False))
    with pytest.raises(ValueError, match="share_prefixes must be True or False"):
        rooftile.patch(tiny(), share_prefixes="no")


def test_a_batch_with_no_mask_is_read_only_after_one_that_could_share():
    report, computed = rooftile.patch(model := tiny()), []
    for rows in [FIRST, SECOND], [FIRST, FIRST], [SECOND, SECOND], [FIRST, SECOND]:
        before = report.work.tokens_computed
        same(results(model, batch(rows, "bare")), results(tiny(), batch(rows, "bare")))
        computed.append(report.work.tokens_computed - before)
    assert computed == [36, 36, 18, 36]


@pytest.mark.usefixtures("too_large_for_graphs")
@pytest.mark.parametrize("checkpoint", [None, "layers"])
@pytest.mark.parametrize("rows", [ROWS, [FIRST, SECOND], [FIRST, SYSTEM]], ids=["shared", "whole", "padded"])
def test_the_last_layer_finishes_only_the_tokens_that_are_read(rows, checkpoint):
    def work(first_label):
        inputs = batch(rows)
        inputs["labels"][:, :first_label] = -100
        checked(model := tiny(), inputs, checkpoint=checkpoint)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as trace:
            model(**inputs)
        # Only the MLP's down projection has 48 inputs.
        return [x.input_shapes[0][0] for x in trace.events() if x.name == "aten::mm" and x.input_shapes[0][1] == 48]

    (whole, also_whole), (first, last) = work(0), work(15)
    assert whole == also_whole == first and last == first - 14 * (1 if rows is ROWS else 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "rows"), [("right", ROWS), ("bare", [FIRST, SECOND]), ("packed", [FIRST, SECOND])])
def test_looking_for_prefixes_adds_no_wait(kind, rows):
    def waits(**options):
        rooftile.patch(model := tiny(), graphs=False, **options)
        results(model, inputs := batch(rows, kind))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as seen:
                model(**inputs).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(x.message) for x in seen)

    assert waits() == waits(share_prefixes=False) == (kind != "bare")


def test_a_call_on_fake_tensors_leaves_no_trace():
    model, tokens = tiny().eval(), torch.randint(3, CLASSES, (3, 40), device=DEVICE)
    rooftile.patch(model)
    expected = model(input_ids=tokens, use_cache=False).logits
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), pytest.warns(match="not a plain"):
        model(input_ids=tokens, use_cache=False)
    torch.testing.assert_close(model(input_ids=tokens, use_cache=False).logits, expected)
