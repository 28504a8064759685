"""A patched model's LoRA layers, against PEFT's own code."""

import copy
import pickle
from collections import Counter

import peft
import pytest
import torch
import transformers
from harness import DEVICE, close, equal, errors, tensor
from models import batch, patched, results, same, tiny, trainer

import rooftile
from rooftile.ops.linear import group

pytestmark = [pytest.mark.filterwarnings("error:rooftile"), pytest.mark.usefixtures("too_large_for_graphs")]
#: A tiny Llama's groups of adapted layers in a step, by how many layers share an input.
EVERY_BLOCK = {3: 2, 2: 2, 1: 4}


@pytest.fixture
def blocks(monkeypatch):
    """The report cannot tell which layers ran together."""
    seen, forward = Counter(), group.forward

    def counting(x, *args, **options):
        seen.update([len(x.scales)] * bool(x.scales))
        return forward(x, *args, **options)

    monkeypatch.setattr(group, "forward", counting)
    return seen


@pytest.fixture(autouse=True)
def _dropout_draws_as_we_do(monkeypatch):
    """PyTorch's fused dropout turns the same seed into another mask."""

    def dropout(x, p=0.5, training=True, inplace=False):
        return x * torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p) / (1 - p) if p and training else x

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)


def config(**options):
    return peft.LoraConfig("CAUSAL_LM", **{"target_modules": "all-linear", "init_lora_weights": False} | options)


def adapted(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, config(**options))


def pair(family="Llama", model_options=None, **options):
    """Return the patched model and the plain one."""
    plain = adapted(tiny(family, **model_options or {}), **options)
    return patched(copy.deepcopy(plain)), plain


def seeded_results(model, **changes):
    torch.manual_seed(1)
    return results(model, **changes)


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("Llama", {}, EVERY_BLOCK),
        ("Llama", {"target_modules": ["q_proj", "v_proj"]}, {2: 2}),
        ("Llama", {"target_modules": ["up_proj"]}, {1: 2}),
        ("Qwen3", {"rank_pattern": {"k_proj": 3, "up_proj": 12}, "use_rslora": True}, EVERY_BLOCK),
        ("Qwen2", {"bias": "all"}, EVERY_BLOCK),
        ("Qwen2", {"lora_bias": True, "target_modules": ["q_proj", "k_proj"]}, {2: 2}),
        ("Gemma2", {"lora_dropout": 0.3}, EVERY_BLOCK),
        ("Phi3", {}, {1: 8}),
        ("GPTNeoX", {}, {1: 8}),
    ],
    ids=["all", "q v", "up", "ranks", "biases", "b's bias", "dropout", "packed", "ungated"],
)
@pytest.mark.thin
def test_equals_peft(family, options, expected, blocks, backend):
    model, plain = pair(family, **options)
    same(seeded_results(model), seeded_results(plain))
    assert blocks == expected


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.thin
def test_fp32_adapters_on_16_bit_weights(dtype, autocast, blocks, backend):
    plain = adapted(tiny().to(dtype))
    exact, model = results(copy.deepcopy(plain).double()), patched(copy.deepcopy(plain))
    ours, theirs = (results(x, torch.autocast(DEVICE.type, dtype, enabled=autocast)(x)) for x in (model, plain))
    assert {x.dtype for x in ours.values()} == {torch.float32}
    allowed = max(errors(theirs, exact).values())
    assert max(errors(ours, exact).values()) <= 2 * allowed
    assert blocks == EVERY_BLOCK


@pytest.mark.parametrize("reentrant", [True, False])
def test_dropout_under_checkpointing(reentrant, blocks, kernels):
    model, plain = pair(lora_dropout=0.3)
    model.enable_input_require_grads()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    same(seeded_results(model), seeded_results(plain))
    assert blocks[3] == 4


def test_a_padded_batch():
    model, plain = pair()
    mask = tensor([[1] * 7, [1] * 4 + [0] * 3])
    padded = {"attention_mask": mask, "labels": batch()["labels"].where(mask == 1, -100)}
    same(results(model, **padded), results(plain, **padded))


def test_adapters_that_come_later_are_fused_and_reported(blocks):
    report = rooftile.patch(model := tiny())
    assert not report.skipped and "lora" not in str(report)
    same(results(adapted(model)), results(adapted(tiny())))
    assert blocks == EVERY_BLOCK
    assert [entry.note for entry in report.ran if entry.part == "lora"] == ["lora_linear"] * 4


@pytest.mark.parametrize("how", [{"lora": False}, "unpatch"], ids=str)
def test_turned_off(how, blocks):
    model, plain = pair()
    rooftile.unpatch(model) if how == "unpatch" else rooftile.patch(model, **how)
    same(results(model), results(plain))
    assert not blocks


def test_without_the_mlp_patch_each_layer_is_still_fused(blocks):
    model, plain = pair()
    same(results(patched(model, mlp=False)), results(plain))
    assert blocks == {3: 2, 1: 8}


def test_disabled_between_forward_and_backward():
    found = []
    for model in pair():
        loss = model(**batch()).loss
        with torch.no_grad(), model.disable_adapter():
            reference = model(**batch()).loss
        loss.backward()
        found.append({"reference": reference} | {n: p.grad for n, p in model.named_parameters() if p.requires_grad})
    same(*found)


def test_a_new_adapter_equals_its_reference_model_to_the_bit(backend):
    model, tokens = patched(adapted(tiny().bfloat16(), init_lora_weights=True)), batch()["input_ids"]
    policy = model(tokens, skip_logits=False).logits
    with torch.no_grad(), model.disable_adapter():
        equal(model(tokens).logits, policy)


def test_switching_merging_and_unloading(blocks):
    models = pair()
    for change in (
        lambda model: model.add_adapter("other", config(r=4, target_modules=["k_proj", "down_proj"])),
        lambda model: model.set_adapter("other"),
        lambda model: model.set_adapter("default"),
    ):
        for model in models:
            torch.manual_seed(2)
            change(model)
        same(*map(results, models))
    assert blocks[3] == 4
    expected = models[1](**batch()).loss.item()
    models[0].merge_adapter()
    close(models[0](**batch()).loss, expected)
    with pytest.warns(UserWarning, match="about to unmerge"), models[0].disable_adapter():
        close(models[0](**batch()).loss, tiny()(**batch()).loss.item())
    close(models[0].merge_and_unload()(**batch()).loss, expected)


def test_trained_saved_and_loaded(tmp_path, blocks):
    models = pair()
    for number, model in enumerate(models):
        trainer(model, tmp_path).train()
        model.save_pretrained(tmp_path / str(number))
    assert blocks[3] == 8
    same(*(peft.load_peft_weights(str(tmp_path / name)) for name in "01"))
    loaded = peft.PeftModel.from_pretrained(patched(tiny()), tmp_path / "0", is_trainable=True).train()
    same(results(loaded), results(models[1]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_has_its_own_adapters(duplicate, blocks):
    model, plain = pair()
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    same(results(twin), results(plain))
    assert blocks == EVERY_BLOCK


def two_active(model):
    model.add_adapter("other", config())
    model.base_model.set_adapter(["default", "other"])


def hooked(name):
    def change(model):
        for layer in model.base_model.model.model.layers:
            layer.get_submodule(name).register_forward_hook(lambda module, args, output: 2 * output)

    return change


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"use_dora": True}, None, "DoRA"),
        ({}, two_active, "several adapters"),
        ({}, hooked("self_attn.k_proj"), "a hook"),
        ({}, hooked("mlp.up_proj.base_layer"), "a hook"),
        ({}, hooked("mlp.down_proj.lora_A.default"), "a hook"),
    ],
    ids=["dora", "two", "layer", "base", "a"],
)
def test_what_is_left_to_peft_is_reported(options, change, reason):
    model, plain = pair(**options)
    report = rooftile.patch(model)
    for each in (model, plain) if change else ():
        torch.manual_seed(2)
        change(each)
    with pytest.warns(UserWarning, match=reason):
        same(results(model), results(plain))
    assert all(reason in entry.note for entry in report.fell_back)
    assert f"not fused for now: {report.fell_back[0].note}" in str(rooftile.patch(model))


def test_another_method_is_left_to_peft():
    plain = peft.get_peft_model(tiny(), peft.IA3Config(task_type="CAUSAL_LM"))
    with pytest.warns(UserWarning, match="ia3"):
        same(results(patched(copy.deepcopy(plain))), results(plain))


def test_dora_is_not_run_as_lora():
    owner = type("TinyMLP", (torch.nn.Module,), {"forward": lambda self, x: self.up(x)})()
    owner.up = torch.nn.Linear(2, 1, bias=False, device=DEVICE)
    owner.up.weight.data = tensor([[3.0, 4]])
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up"], use_dora=True), patched(owner))
    owner.up.lora_magnitude_vector["default"].weight.data.fill_(10)
    with pytest.warns(UserWarning, match="DoRA"):
        close(owner(tensor([[1.0, 1]])), 14)


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["lm_head"], "lora_dropout": 0.3}, {"modules_to_save": ["lm_head"]}],
    ids=["adapter", "saved"],
)
def test_the_head_holds_no_logits(options):
    model, plain = pair("Gemma2", {"tie_word_embeddings": False}, **options)
    report = rooftile.patch(model)
    same(seeded_results(model), seeded_results(plain))
    assert [entry.note for entry in report.ran if entry.part == "head"] == ["linear_cross_entropy"]
    with model.disable_adapter(), plain.disable_adapter():
        close(model(**batch()).loss, plain(**batch()).loss.item())


def four_bit(folder, dtype, **options):
    pytest.importorskip("bitsandbytes")
    tiny(hidden_size=64, intermediate_size=128, attention_bias=True).save_pretrained(folder)
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype} | options
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return adapted(load(folder, dtype=dtype, quantization_config=quantization, device_map=str(DEVICE))).train()


@pytest.mark.parametrize("double", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_four_bit_weights_of_three_dtypes(double, tmp_path, blocks, kernels):
    for dtype, bound in {torch.bfloat16: 0.05, torch.float32: 1e-5, torch.float16: 0.01}.items():
        model = four_bit(tmp_path, dtype, bnb_4bit_use_double_quant=double)
        expected, saved = results(model), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x) or x, lambda x: x):
            same(results(patched(model)), expected, bound)
        assert not any(x.shape in [(128, 64), (64, 128)] for x in saved)
    assert blocks[3] == 6


def test_four_bit_weights_that_were_bf16_and_compute_in_fp32(tmp_path, blocks, backend):
    """bitsandbytes dequantises these to fp32 in forward, and to bf16 in backward."""
    model = peft.prepare_model_for_kbit_training(four_bit(tmp_path, torch.bfloat16).unload())
    model = adapted(model).train()
    for layer in [x for x in model.modules() if hasattr(x, "compute_dtype")]:
        layer.compute_dtype = torch.float32
    expected = results(model)
    same(results(patched(model)), expected, 1e-5)
    assert blocks[3] == 4


def test_four_bit_weights_as_peft_prepares_them(tmp_path, blocks):
    model = peft.prepare_model_for_kbit_training(four_bit(tmp_path, torch.bfloat16).unload())
    model = adapted(model).train()
    call = torch.autocast(DEVICE.type, torch.bfloat16)(model)
    expected = results(model, call)
    same(results(patched(model), call), expected, 0.05)
    assert blocks[3] == 4


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"lora_dropout": 0.3}, marks=pytest.mark.slow), pytest.param("4 bits", marks=pytest.mark.slow)],
    ids=str,
)
def test_compiled_layers_share_one_graph(options, tmp_path, kernels):
    plain, graphs = four_bit(tmp_path, torch.float32) if options == "4 bits" else adapted(tiny("Qwen3"), **options), []
    # Otherwise the first layer differs from the others, in that its input needs no gradient.
    plain.enable_input_require_grads()
    expected, model = seeded_results(plain), patched(plain)

    def backend(graph, inputs):
        graphs.append({str(node.target) for part in graph.modules() for node in part.graph.nodes})
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for layer in model.base_model.model.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    for _ in range(2):
        same(seeded_results(model), expected)
    assert len(graphs) == 1
    assert "rooftile.lora_forward.default" in graphs[0]


@pytest.mark.slow
def test_compiled_whole_by_inductor(kernels):
    model, plain = pair(model_options={"num_hidden_layers": 1}, modules_to_save=["lm_head"])
    same(results(model, torch.compile(model, fullgraph=True)), results(plain))
