"""Experts in NF4 and MXFP4, against plain models whose weights bitsandbytes or transformers has dequantised."""

import copy
import json
import pickle
from types import SimpleNamespace
from unittest.mock import Mock

import accelerate
import peft
import pytest
import safetensors.torch
import specs
import torch
import transformers
from harness import DEVICE, KERNELS, close, equal, errors, memory_of
from models import EXPERT_FAMILIES, batch, results, same, tiny, trainer, with_experts
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import rooftile
from rooftile.integrations.trainer import RooftileCallback
from rooftile.ops.lora import four_bits

bnb = pytest.importorskip("bitsandbytes.functional")
pytest_plugins = ["patch_fixtures"]
pytestmark = [pytest.mark.filterwarnings("error:rooftile"), pytest.mark.usefixtures("too_large_for_graphs")]

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
FORMATS = ["nf4", "mxfp4"]
LINEARS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
either_format = pytest.mark.parametrize("form", FORMATS)


def save(folder, form, family=None, **options):
    """Qwen3's checkpoint has a matrix for each expert, and GPT-OSS's has blocks and scales in place of its stacks."""
    family = family or {"nf4": "Qwen3Moe", "mxfp4": "GptOss"}[form]
    with_experts(family, **{"intermediate_size": 64, "output_router_logits": False} | options).save_pretrained(folder)
    if form == "mxfp4":
        rewrite(folder, in_mxfp4)
        plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        configure(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": plain})
    return folder


def in_mxfp4(tensors):
    for name in [name for name in tensors if name.endswith(tuple(STACKS))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = specs.mxfp4(experts, outputs, inputs // 32)


def rewrite(folder, change):
    change(tensors := safetensors.torch.load((folder / "model.safetensors").read_bytes()))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def load(folder, dtype=torch.float32, **options):
    return rooftile.load_quantized_experts(folder, dtype=dtype, **options).train()


def dequantized(folder, dtype=torch.float32, **options):
    """Build the reference with none of our code."""
    if is_mxfp4 := "mxfp4" in (folder / "config.json").read_text():
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=DEVICE, **options)
    for x in stacks_of(model):
        x.requires_grad = False
        if is_mxfp4:
            x.data = x.to(dtype)
        else:
            x.data = bnb.dequantize_4bit(*bnb.quantize_4bit(x.data, compress_statistics=True, quant_type="nf4"))
    model.set_experts_implementation("eager")
    return model.train()


def stacks_of(model):
    return [x for name, x in model.named_parameters() if "experts" in name and x.dim() == 3]


def adapted(model, targets=STACKS):
    torch.manual_seed(0)
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, "r": 3, "lora_alpha": 2}
    return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", target_parameters=targets, **options)).train()


def padded():
    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long().to(DEVICE)
    return {"attention_mask": mask, "labels": batch()["labels"].where(mask.bool(), -100)}


def ran_moe(report, part="experts"):
    return [x.note for x in report.ran if x.part == part].count("moe")


@pytest.mark.parametrize(("form", "family"), [*(("nf4", x) for x in EXPERT_FAMILIES), ("mxfp4", "GptOss")])
def test_each_family(form, family, tmp_path):
    folder = save(tmp_path, form, family)
    model, plain = load(folder), dequantized(folder)
    for found, expected in zip(stacks_of(model), stacks_of(plain), strict=True):
        assert found.stored_bytes < found.numel() + 2048 and not found.requires_grad
        close(found.dequantize(), expected, rel=1e-6)
    model, plain = adapted(model), adapted(plain)
    report = rooftile.patch(model)
    same(results(model, **padded()), results(plain, **padded()))
    assert ran_moe(report) == ran_moe(report, "lora") == 2
    assert not report.fell_back
    assert report.work.tokens_computed < report.work.tokens_given
    assert {x[:2] for x in report.patched} == {x[:2] for x in rooftile.patch(plain).patched}


@either_format
def test_through_the_kernels(form, tmp_path, kernels, launches):
    folder = save(tmp_path, form, num_hidden_layers=1)
    rooftile.patch(model := load(folder))
    same(results(adapted(model), **padded()), results(adapted(dequantized(folder)), **padded()))
    assert [name for name, *_ in launches].count("_dequantize") == 4


@either_format
def test_the_rest_of_the_model_trains_with_no_adapters(form, tmp_path):
    model = load(folder := save(tmp_path, form))
    report = rooftile.patch(model)
    same(results(model, **padded()), results(dequantized(folder), **padded()))
    assert ran_moe(report) == 2


@either_format
@pytest.mark.parametrize("level", ["mlp", "layers", "offload", "auto", "reentrant", "transformers'"])
@pytest.mark.thin
def test_under_checkpointing(form, level, tmp_path, monkeypatch, request):
    if level == "mlp":
        request.getfixturevalue("kernels")
    monkeypatch.setattr("rooftile.checkpointing.chunks.ELEMENTS", 2**10)
    model, inputs = adapted(load(folder := save(tmp_path, form))), batch(21)
    if is_theirs := level in ("reentrant", "transformers'"):
        model.gradient_checkpointing_enable({"use_reentrant": level == "reentrant"})
        model.enable_input_require_grads()
    report = rooftile.patch(model, checkpoint=None if is_theirs else level)
    same(results(model, **inputs), results(adapted(dequantized(folder)), **inputs))
    assert ran_moe(report, "lora") == 2


@either_format
@pytest.mark.parametrize("how", ["bf16", "autocast", "prepared"])
def test_in_16_bits(form, how, tmp_path):
    """Every token takes every expert, so that no rounding changes a choice."""
    folder = save(tmp_path, form, num_experts_per_tok=4, num_hidden_layers=1)
    dtype = torch.float32 if how == "autocast" else torch.bfloat16
    pair = load(folder, dtype), dequantized(folder, dtype)
    model, plain = (adapted(peft.prepare_model_for_kbit_training(x) if how == "prepared" else x) for x in pair)
    assert all(x.stored_bytes and x.dtype == stacks_of(plain)[0].dtype for x in stacks_of(model))
    # With a few tokens, a small adapter's error is a few roundings, and differs twofold by chance.
    inputs, autocast = batch(96), torch.autocast(DEVICE.type, torch.bfloat16, how != "bf16")
    exact = results(copy.deepcopy(plain).double(), **inputs)
    theirs, report = errors(results(plain, autocast(plain.__call__), **inputs), exact), rooftile.patch(model)
    for name, gap in errors(results(model, autocast(model.__call__), **inputs), exact).items():
        assert gap <= 2 * theirs[name] or (name == "loss" and gap < 2**-8), name
    assert ran_moe(report, "lora") == 1


def test_beside_linear_layers_in_four_bits(tmp_path):
    folder = save(tmp_path, "nf4", hidden_size=64)
    model, plain = (adapted(f(folder, quantization_config=BitsAndBytesConfig(**LINEARS))) for f in (load, dequantized))
    report = rooftile.patch(model)
    same(results(model, **padded()), results(plain, **padded()))
    assert type(model.get_decoder().layers[0].self_attn.q_proj) is peft.tuners.lora.Linear4bit
    assert ran_moe(report, "lora") == 2 and not report.fell_back
    assert json.loads(model.config.to_json_string())["quantization_config"]["linears"]["load_in_4bit"]


def test_mxfp4_beside_linear_layers_in_four_bits(tmp_path):
    model = load(save(tmp_path, "mxfp4", hidden_size=64), quantization_config=BitsAndBytesConfig(**LINEARS))
    assert type(model.model.layers[0].self_attn.k_proj).__name__ == "Linear4bit"
    plain, model = adapted(copy.deepcopy(model).dequantize()), adapted(model)
    assert type(plain.get_decoder().layers[0].self_attn.k_proj) is torch.nn.Linear
    report = rooftile.patch(model)
    same(results(model, **padded()), results(plain, **padded()))
    assert ran_moe(report, "lora") == 2


@either_format
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_with_no_patch(form, implementation, tmp_path):
    model, plain = load(folder := save(tmp_path, form), experts_implementation=implementation), dequantized(folder)
    same(results(model, **padded()), results(plain, **padded()))
    model, plain = adapted(model), adapted(plain)
    expected = results(plain, **padded())
    for _ in range(2):
        same(results(model, **padded()), expected)


@either_format
def test_pefts_code_runs_where_ours_cannot(form, tmp_path):
    model, plain = adapted(load(folder := save(tmp_path, form))), adapted(dequantized(folder))
    report = rooftile.patch(model, checkpoint="auto")
    with model.disable_adapter(), plain.disable_adapter():
        close(model(**batch()).loss, plain(**batch()).loss)
    for each in plain, model:
        torch.manual_seed(1)
        each.add_adapter("second", each.peft_config["default"])
        each.base_model.set_adapter(["default", "second"])
    with pytest.warns(UserWarning, match="several adapters are active"):
        same(results(model), results(plain))
    assert ran_moe(report) == 2


@either_format
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_sampling_and_generation(form, mode, tmp_path):
    model, plain = adapted(load(folder := save(tmp_path, form))).eval(), adapted(dequantized(folder)).eval()
    ids, report = batch()["input_ids"], rooftile.patch(model)
    greedy = {"input_ids": ids, "max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    expected = plain.generate(**greedy)
    with mode():
        equal(rooftile.sample(model, ids, max_new_tokens=4, top_k=1, eos_token_id=[]).tokens, expected[:, 7:])
        assert ran_moe(report, "lora") == 2
        equal(model.generate(**greedy), expected)


@either_format
@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.thin
def test_adapters_from_a_trainer_load_in_plain_peft(form, tmp_path):
    folder, arguments = save(tmp_path / "base", form), {"gradient_checkpointing": True}
    model, plain, callback = adapted(load(folder)), adapted(dequantized(folder)), RooftileCallback()
    trainer(model, tmp_path / "ours", arguments, callbacks=[callback]).train()
    trainer(plain, tmp_path / "theirs", arguments).train()
    assert ran_moe(callback.report, "lora") == 2
    saved = tmp_path / "ours" / "checkpoint-2"
    restored = peft.PeftModel.from_pretrained(dequantized(folder), saved)
    same(peft.get_peft_model_state_dict(restored), peft.get_peft_model_state_dict(plain))
    expected = {"logits": model.eval()(batch()["input_ids"]).logits}
    for other in restored, peft.PeftModel.from_pretrained(load(folder), saved):
        same({"logits": other.eval()(batch()["input_ids"]).logits}, expected)
    same({"logits": restored.merge_and_unload()(batch()["input_ids"]).logits}, expected)


def test_adapters_that_transformers_holds_are_saved(tmp_path):
    model = load(save(tmp_path / "base", "mxfp4"))
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], target_parameters=STACKS))
    model.save_pretrained(tmp_path / "adapter")
    assert len(safetensors.torch.load_file(tmp_path / "adapter" / "adapter_model.safetensors")) == 12


@either_format
def test_the_whole_model_is_saved_only_once_dequantised(form, tmp_path):
    model = load(save(tmp_path / "base", form))
    with pytest.raises(ValueError, match="cannot be saved whole"):
        model.save_pretrained(tmp_path / "whole")
    with pytest.raises(RuntimeError):
        safetensors.torch.save_file(model.state_dict(), tmp_path / "tensors")
    assert not list(tmp_path.glob("whole/*")) and not (tmp_path / "tensors").exists()
    model, ids = adapted(model).eval(), batch()["input_ids"]
    expected = {"logits": model(ids).logits}
    for safe in False, True:
        with pytest.raises(RuntimeError, match="merge them into the plain checkpoint"):
            model.merge_and_unload(safe_merge=safe)
        same({"logits": model(ids).logits}, expected)
    model.dequantize()
    model.merge_and_unload().save_pretrained(tmp_path / "whole")
    same({"logits": AutoModelForCausalLM.from_pretrained(tmp_path / "whole").to(DEVICE)(ids).logits}, expected)


@either_format
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_stays_packed(form, clone, tmp_path):
    rooftile.patch(model := load(save(tmp_path, form)))
    twin = clone(model).to(DEVICE, torch.float64).to(torch.float32)
    twin.load_state_dict(model.state_dict())
    assert [x.stored_bytes for x in stacks_of(twin)] == [x.stored_bytes for x in stacks_of(model)]
    same(results(twin), results(model))
    assert all(x.is_meta and x.stored_bytes for x in stacks_of(twin.to("meta")))


def test_under_the_hooks_of_a_device_map(tmp_path):
    model = load(folder := save(tmp_path, "mxfp4"))
    model = adapted(accelerate.dispatch_model(model, {"model": DEVICE, "lm_head": DEVICE}, force_hooks=True))
    report = rooftile.patch(model)
    same(results(model), results(adapted(dequantized(folder))))
    assert ran_moe(report, "lora") == 2


def test_the_experts_cannot_be_changed(tmp_path):
    model = load(folder := save(tmp_path, "nf4"))
    stack = stacks_of(model)[0]
    changes = [
        lambda: model.load_state_dict(AutoModelForCausalLM.from_pretrained(folder).state_dict()),
        lambda: stack.data.mul_(2),
        lambda: stack[1].zero_(),
        lambda: stack.__setitem__((0, 0), 1.0),
        lambda: setattr(stack, "data", torch.zeros(stack.shape, device=DEVICE)),
        lambda: (results(model.requires_grad_()), torch.optim.SGD(model.parameters()).step()),
    ]
    for change in changes:
        with pytest.raises(RuntimeError, match="quantised experts are frozen"):
            change()


@pytest.mark.slow
@either_format
def test_a_compiled_block(form, tmp_path):
    model = adapted(load(save(tmp_path, form, num_hidden_layers=1)))
    rooftile.patch(model)
    expected = results(model)
    model.get_decoder().layers[0].mlp.compile(backend="aot_eager")
    same(results(model), expected)


def _under_ddp(folder):
    model = adapted(load(folder))
    report = rooftile.patch(model)
    same(results(model, torch.nn.parallel.DistributedDataParallel(model)), results(adapted(dequantized(folder))))
    assert ran_moe(report, "lora") == 2 and all(x.stored_bytes for x in stacks_of(model))


@pytest.mark.slow
@either_format
@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_under_ddp(form, ranks, tmp_path):
    ranks.run(_under_ddp, save(tmp_path, form), backend="torch" if DEVICE.type == "cpu" else KERNELS)


WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 32, "num_hidden_layers": 4}
# In 16 bits, a layer's experts take three times this many bytes, and their larger stack twice.
UNIT = 32 * 256 * 256 * 2


@pytest.fixture(scope="module", params=FORMATS)
def wide(request, tmp_path_factory):
    family = {"nf4": "Mixtral", "mxfp4": "GptOss"}[request.param]
    return request.param, save(tmp_path_factory.mktemp("wide"), request.param, family, **WIDE)


def test_loading_holds_one_stack_and_its_parts(wide):
    form, folder = wide
    stored = sum(x.stored_bytes for x in stacks_of(load(folder)))
    assert stored < 0.27 * 12 * UNIT
    # On a CPU, the mapping of the file counts too.
    mapped = (folder / "model.safetensors").stat().st_size * (DEVICE.type == "cpu")
    peak = memory_of(lambda: load(folder, torch.bfloat16))[1]
    assert peak - mapped - stored < (4 if form == "nf4" else 1.5) * UNIT


@pytest.mark.parametrize(
    ("level", "autocast"), [(None, False), *(pytest.param(x, True, marks=pytest.mark.slow) for x in ("layers", "auto"))]
)
@pytest.mark.thin
def test_a_step_holds_one_stack_at_a_time(wide, level, autocast, monkeypatch):
    monkeypatch.setattr(four_bits, "_PIECE", 2**16)
    model = adapted(load(wide[1], torch.float32 if autocast else torch.bfloat16))
    report = rooftile.patch(model, checkpoint=level)
    forward = torch.autocast(DEVICE.type, torch.bfloat16, autocast)(lambda: model(**batch(4)).loss)
    forward().backward()
    assert memory_of(forward)[0] < UNIT
    assert 2 * UNIT < memory_of(lambda: forward().backward())[1] < 3 * UNIT
    assert ran_moe(report, "lora") == 4
    if level == "auto":
        weights = sum(getattr(x, "stored_bytes", x.nbytes) for x in model.parameters())
        assert report.plan.peak_bytes - weights > 2 * UNIT


def test_nothing_dequantised_is_saved(wide):
    model = load(wide[1], torch.bfloat16, experts_implementation="eager")
    assert memory_of(lambda: model(**batch(4)).loss)[0] < UNIT
    rooftile.patch(model)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(2 * x.numel()) or x, lambda x: x):
        model(**batch(4))
    assert max(sizes) < UNIT


def test_options_reach_from_pretrained(tmp_path):
    save(tmp_path / "inner", "mxfp4")
    options = {"subfolder": "inner", "attn_implementation": "eager", "use_cache": False, "device_map": "auto"}
    model = load(tmp_path, torch.bfloat16, auto_class=transformers.GptOssModel, **options)
    assert type(model) is transformers.GptOssModel and not model.config.use_cache
    assert all(x.stored_bytes and x.dtype == torch.bfloat16 for x in stacks_of(model))
    config = transformers.AutoConfig.from_pretrained(tmp_path / "inner")
    load(tmp_path / "inner", config=config)
    assert config.quantization_config["quant_method"] == "mxfp4"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantization_config": transformers.Mxfp4Config()}, TypeError, "must be a BitsAndBytesConfig"),
        ({"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}, ValueError, "load_in_4bit=True"),
        ({"config": 3}, TypeError, "must name a checkpoint or a config"),
        ({"tp_plan": "auto"}, ValueError, "cannot be sharded"),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, ValueError, "cannot be offloaded"),
        ({"hidden_size": 36, "moe_intermediate_size": 7}, ValueError, "a multiple of 64 elements"),
        ({"moe_intermediate_size": 48}, ValueError, "no weights of shape"),
    ],
)
def test_bad_options(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        load(save(tmp_path, "nf4"), **options)


@pytest.mark.parametrize(("form", "linears"), [("nf4", None), ("mxfp4", BitsAndBytesConfig(**LINEARS))])
def test_bitsandbytes_quantises_only_on_the_default_stream(form, linears, tmp_path, monkeypatch):
    folder, cuda = save(tmp_path, form), Mock(**{"default_stream.return_value": 0, "current_stream.return_value": 1})
    monkeypatch.setattr("rooftile.integrations.bitsandbytes.torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    with pytest.raises(RuntimeError, match="only on the default CUDA stream"):
        load(folder, quantization_config=linears)
    cuda.current_stream.return_value = 0
    assert load(folder, quantization_config=linears).is_quantized


def test_bad_checkpoints(tmp_path):
    tiny().save_pretrained(tmp_path / "dense")
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        load(tmp_path / "dense")
    configure(save(tmp_path / "fp8", "nf4"), quantization_config={"quant_method": "fp8"})
    with pytest.raises(ValueError, match="quantised with fp8"):
        load(tmp_path / "fp8")
    configure(save(tmp_path / "plain", "nf4", "GptOss"), quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(ValueError, match="no weights of shape"):
        load(tmp_path / "plain")
    name = "model.layers.1.mlp.experts.down_proj"
    rewrite(folder := save(tmp_path / "cut", "mxfp4"), lambda tensors: tensors.pop(f"{name}_scales"))
    with pytest.raises(RuntimeError, match="conversion"):
        load(folder)
    rewrite(folder, lambda tensors: tensors.pop(f"{name}_blocks"))
    with pytest.raises(ValueError, match=f"no weights of shape .* for {name}"):
        load(folder)
