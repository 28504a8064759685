"""Patched attention and unpadding, against the unpatched model."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
import transformers
from harness import DEVICE, close, equal, error, tensor
from models import CLASSES, loaded, patch_and_compare, patched, same, tiny, with_report
from torch.utils._python_dispatch import TorchDispatchMode

import rooftile
from rooftile.integrations.transformers import decoder_call, masks
from rooftile.ops.attention import op

pytestmark = [pytest.mark.filterwarnings("ignore:rooftile"), pytest.mark.usefixtures("too_large_for_graphs")]

LENGTH = 11
MASKS = {
    "right": [[1] * 11, [1] * 4 + [0] * 7, [1] * 8 + [0] * 3],
    "left": [[0] * 5 + [1] * 6, [1] * 11, [0] * 2 + [1] * 7 + [0] * 2],
    "holes": [[1, 1, 0, 1, 0, 1, 1, 1, 0, 0, 0], [1] * 11, [1, 0, 1] + [0] * 8],
    "empty row": [[1] * 6 + [0] * 5, [0] * 11, [1] * 11],
}
POSITIONS = [[0, 1, 2, 0, 1, 2, 3, 4, 5, 6, 0], [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10], [4, 5, 0, 1, 2, 3, 4, 0, 1, 2, 3]]
FAMILIES = {
    "Llama": {},
    "Mistral": {"sliding_window": 3},
    "Gemma2": {"sliding_window": 3, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "GptOss": {"sliding_window": 3, "output_router_logits": False},
    "Qwen3Moe": {"output_router_logits": False},
    "DeepseekV3": {},
    "OPT": {},
}


def batch(kind="plain"):
    tokens = torch.randint(3, CLASSES, (3, LENGTH), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    if kind in MASKS:
        mask = tensor(MASKS[kind])
        return inputs | {"attention_mask": mask, "labels": tokens.where(mask > 0, -100)}
    return inputs | ({"position_ids": tensor(POSITIONS)} if kind == "packed" else {})


def results(model, inputs):
    model.zero_grad()
    torch.manual_seed(0)
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


compare = partial(patch_and_compare, results)


def ran(report, part):
    return {entry.note for entry in report.ran if entry.part == part}


def reasons(report, part):
    return " ".join(entry.note for entry in (*report.fell_back, *report.skipped) if entry.part == part)


@pytest.fixture
def shapes(monkeypatch):
    """Collect the batch size and length of each call of our op."""
    seen, attend = [], op.attend
    monkeypatch.setattr(op, "attend", lambda qkv, *rest: seen.append(qkv[0].shape[0:3:2]) or attend(qkv, *rest))
    return seen


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["plain", "packed", *MASKS])
@pytest.mark.parametrize("unpad", [True, False])
def test_loss_and_gradients(family, kind, unpad, shapes):
    report = compare(tiny(family, **FAMILIES[family]), batch(kind), unpad=unpad)
    has_window = "sliding_window" in FAMILIES[family]
    if (family, kind) == ("Gemma2", "left"):
        assert "eager attention reads the future" in reasons(report, "attention") and not shapes
    elif (kind == "plain" and not has_window) or ((family, kind) == ("OPT", "packed") and not shapes):
        # In transformers 5.17, OPT's mask takes no notice of documents.
        assert ran(report, "attention") == {"scaled_dot_product_attention"}
    else:
        unpadded = unpad and kind in MASKS
        assert [rows for rows, _ in shapes] == [1 if unpadded else 3] * 2
        assert bool(ran(report, "unpad")) == unpadded and not report.fell_back


@pytest.mark.parametrize(("family", "kind"), [("GptOss", "left"), ("Gemma2", "packed"), ("Llama", "right")])
def test_through_the_kernels(family, kind, tmp_path, kernels, launches):
    options = {name: x for name, x in FAMILIES[family].items() if name != "attn_implementation"}
    model = loaded(tmp_path, family, **options).train()
    model.set_attn_implementation("sdpa" if family == "Llama" else "eager")
    compare(model, batch(kind), head=False, norm=False, mlp=False, rope=False)
    assert [name for name, _, _ in launches].count("_attend") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Llama", "GptOss"])
@pytest.mark.parametrize("kind", ["plain", "packed", "right"])
def test_under_autocast(family, kind):
    def run(model):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return torch.cat([x.flatten() for x in results(model, batch(kind)).values()])

    options = {"num_experts_per_tok": 3} if family == "GptOss" else {}
    exact = torch.cat([x.flatten() for x in results(tiny(family, **options), batch(kind)).values()]).double()
    assert error(run(patched(tiny(family, **options))), exact) <= 2 * error(run(tiny(family, **options)), exact)


@pytest.mark.parametrize(("kind", "tokens"), [("right", 23), ("left", 26), ("holes", 22), ("empty row", 18)])
def test_only_the_tokens_that_matter_reach_the_layers(kind, tokens, shapes):
    """Those are the real tokens, the holes between them, and the position before each row's first."""
    compare(tiny(), batch(kind))
    assert shapes == [(1, tokens)] * 2


def test_labels_on_padding(shapes):
    inputs = batch("right")
    inputs["labels"][1, 6] = 7
    compare(tiny(), inputs)
    assert shapes == [(1, 26)] * 2
    shifted = torch.nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=-100)
    compare(tiny(), batch("right") | {"shift_labels": shifted})
    compare(tiny(), inputs | {"labels": inputs["input_ids"]})
    assert shapes[-1] == (3, LENGTH)


def test_hidden_states_keep_their_shape():
    inputs = {name: x for name, x in batch("left").items() if name != "labels"} | {"output_hidden_states": True}
    expected, found = (model.model(**inputs).hidden_states for model in (tiny(), patched(tiny(), unpad="always")))
    real = inputs["attention_mask"].bool()
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours[real], theirs[real])


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("kind", ["packed", "left"])
def test_checkpointing(reentrant, kind, shapes):
    model = tiny("Mistral", sliding_window=4)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert not compare(model, batch(kind)).fell_back
    assert len(shapes) == 4


def test_lora(shapes):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = patched(tiny())
    plain = tiny()
    adapted = [(torch.manual_seed(0), peft.get_peft_model(x, config).train())[1] for x in (model, plain)]
    same(*(results(x, batch("left")) for x in adapted))
    assert shapes == [(1, 26)] * 2


class TestKnownValues:
    """One layer whose attention has q = k = 0, and whose first channel of v is the token's own number."""

    @staticmethod
    def means(values, patch=True, **inputs):
        model, seen = tiny(num_hidden_layers=1), []
        attention = model.model.layers[0].self_attn
        torch.nn.init.zeros_(attention.q_proj.weight)
        attention.v_proj.register_forward_hook(lambda _, x, v: tensor(values, v.dtype)[None, :, None].expand_as(v))
        attention.o_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0][0, :, 0]))
        if patch:
            rooftile.patch(model, unpad=False)
        model(tensor([[3] * len(values)]), use_cache=False, **{name: tensor(x) for name, x in inputs.items()})
        return seen[0]

    def test_packing(self):
        close(self.means([1, 3, 10, 30], position_ids=[[0, 1, 0, 1]]), [1, 2, 10, 20])

    def test_packing_under_a_mask_of_ones(self):
        inputs = {"position_ids": [[0, 1, 0, 1]], "attention_mask": [[1] * 4]}
        close(self.means([1, 3, 10, 30], **inputs), self.means([1, 3, 10, 30], False, **inputs))

    def test_padding(self):
        close(self.means([100, 1, 3], attention_mask=[[0, 1, 1]]), [0, 1, 2])

    def test_positions_that_start_late(self):
        close(self.means([1, 3, 5], position_ids=[[5, 6, 7]]), [1, 2, 3])


def test_no_label_crosses_rows():
    tokens, model = tensor([[5, 6, 7], [8, 9, 0]]), tiny()
    mask = (tokens > 0).long()
    logits = model(tokens, mask).logits
    expected = torch.nn.functional.cross_entropy(logits[[0, 0, 1], [0, 1, 0]], tensor([6, 7, 9]))
    close(patched(model)(tokens, mask, labels=tokens.where(mask > 0, -100), use_cache=False).loss, expected.item())


def _dense_mask(inputs):
    seen = torch.rand(3, 1, LENGTH, LENGTH, device=DEVICE) < 0.5
    inputs["attention_mask"] = seen | torch.eye(LENGTH, dtype=torch.bool, device=DEVICE)


def _first_attention(model):
    return model.model.layers[0].self_attn


FALLBACKS = {
    "4-D mask": (lambda model, inputs: _dense_mask(inputs), "attention", "finished mask"),
    "dropout": (lambda model, _: setattr(_first_attention(model), "attention_dropout", 0.5), "attention", "dropout"),
    "weights": (
        lambda model, inputs: (model.set_attn_implementation("eager"), inputs.update(output_attentions=True)),
        "attention",
        "weights are asked for",
    ),
    "bidirectional": (lambda model, _: setattr(model.config, "is_causal", False), "attention", "not causal"),
    "hook on the mask": (
        lambda model, _: _first_attention(model).register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"attention_mask": kwargs["attention_mask"].clone()}),
            with_kwargs=True,
        ),
        "attention",
        "a hook watches its mask",
    ),
    "new attention": (
        lambda model, _: setattr(model.model.layers[0], "self_attn", _first_attention(tiny())),
        "attention",
        "has been replaced",
    ),
    "cache": (lambda _, inputs: inputs.update(use_cache=True), "unpad", "pass use_cache=False"),
    "hook inside": (
        lambda model, _: model.model.layers[1].mlp.register_forward_hook(lambda _, x, y: y.roll(1, 1)),
        "unpad",
        "a hook or another forward watches",
    ),
}


@pytest.mark.parametrize(("change", "part", "reason"), FALLBACKS.values(), ids=FALLBACKS)
def test_what_cannot_be_expressed_falls_back(change, part, reason):
    found = []
    for model in tiny(), tiny():
        inputs, report = batch("right"), found and rooftile.patch(model)
        torch.manual_seed(0)
        change(model, inputs)
        found.append(results(model, inputs))
    same(*found)
    assert reason in reasons(report, part)


def test_cached_keys_fall_back():
    def second_half(model):
        tokens, mask = batch()["input_ids"], tensor(MASKS["left"])
        cache = transformers.DynamicCache()
        # The cache goes by position, because its keyword has had two names.
        model.model(tokens[:, :6], mask[:, :6], None, cache, use_cache=True)
        return model.model(tokens[:, 6:], mask, None, cache, use_cache=True)[0]

    model = tiny()
    expected, report = second_half(model), rooftile.patch(model)
    torch.testing.assert_close(second_half(model), expected)
    assert "cached keys" in reasons(report, "attention")


def test_a_replaced_sdpa_is_left_to_run(monkeypatch):
    model, calls = tiny(), []
    report, own = rooftile.patch(model), torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention", lambda *a, **k: calls.append(1) or own(*a, **k)
    )
    results(model, batch("packed"))
    assert len(calls) == 2 and "context parallelism" in reasons(report, "attention")


def test_an_unknown_mask_function_is_not_read():
    known = transformers.masking_utils
    for function in known.chunked_overlay(4, tensor([0])), lambda *_: True:
        assert masks.pattern_of(known.and_masks(known.causal_mask_function, function), masks.Pattern()) is None
    assert masks.pattern_of(known.or_masks(known.causal_mask_function, lambda *_: True), masks.Pattern()) is None


def test_no_square_mask_is_built(kernels):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **kwargs or {})
            seen.append(getattr(output, "shape", ())[-2:])
            return output

    model = patched(tiny("Mistral", sliding_window=3, num_hidden_layers=1), norm=False, mlp=False, head=False)
    for kind in "packed", "left":
        seen = []
        with Shapes():
            model(**batch(kind))
        assert seen and (LENGTH, LENGTH) not in seen


def test_a_shared_config_and_a_saved_one_are_unchanged(tmp_path, shapes):
    model = tiny()
    other, before = type(model)(model.config).to(DEVICE).train(), model.config.to_json_string()
    results(patched(model), batch("right"))
    with pytest.raises(ValueError):
        model(use_cache=False)
    assert all(getattr(x, "config", model.config) is other.config for x in model.modules())
    shapes.clear()
    results(other, batch("right"))
    assert not shapes and model.config.to_json_string() == before and model.config._attn_implementation == "sdpa"


def test_generation_is_unchanged(shapes):
    inputs = {name: batch("left")[name] for name in ("input_ids", "attention_mask")}
    expected, found = (
        x.eval().generate(**inputs, max_new_tokens=3, do_sample=False) for x in (tiny(), patched(tiny()))
    )
    equal(found, expected)
    assert not shapes


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
def test_a_copy_stays_patched(clone, shapes):
    model, report = with_report(tiny())
    twin, twins_report = clone((model, report))
    expected = results(model, batch("left"))
    for parameter in model.parameters():
        parameter.data.zero_()
    same(results(twin, batch("left")), expected)
    assert shapes == [(1, 26)] * 4 and ran(report, "mlp") == {"swiglu"} and twins_report.ran == report.ran


def test_unpatch(shapes):
    model = patched(tiny())
    rooftile.unpatch(model)
    results(model, batch("left"))
    assert not shapes and not any("forward" in vars(x) for x in model.modules())


def test_compiled_layers_run_our_attention(kernels, launches):
    model = tiny("Mistral", sliding_window=4)
    expected = results(model, batch("packed"))
    rooftile.patch(model, head=False, norm=False, mlp=False, rope=False)
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    results(model, batch("packed"))
    launches.clear()
    with torch.compiler.set_stance("fail_on_recompile"):
        same(results(model, batch("packed")), expected)
    assert [name for name, _, _ in launches].count("_attend") == 2


@pytest.mark.parametrize("family", ["Llama", "GptOss", "Mistral", "Qwen3Moe"])
def test_a_bare_batch_is_not_searched_for_documents(family, monkeypatch):
    model = tiny(family, **FAMILIES[family])
    expected = results(model, batch())
    rooftile.patch(model)
    results(model, batch())
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", None)
    monkeypatch.setattr(decoder_call, "Fetch", None)
    same(results(model, batch()), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "count"), [("left", 1), ("packed", 1), ("plain", 0)])
def test_waits_for_the_gpu_at_most_once(kind, count):
    model, inputs = patched(tiny("Mistral", sliding_window=4)), batch(kind)
    results(model, inputs)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as waits:
            model(**inputs).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(x.message) for x in waits) == count


@pytest.mark.gpu
def test_a_captured_graph_follows_the_padding():
    model, inputs = patched(tiny()), batch("right")
    with torch.no_grad():
        graph, mask = torch.cuda.CUDAGraph(), inputs["attention_mask"]
        model.model(inputs["input_ids"], mask, use_cache=False)
        with torch.cuda.graph(graph):
            hidden = model.model(inputs["input_ids"], mask, use_cache=False)[0]
        mask.copy_(tensor(MASKS["left"]))
        graph.replay()
        torch.testing.assert_close(hidden, tiny().model(inputs["input_ids"], mask, use_cache=False)[0])
