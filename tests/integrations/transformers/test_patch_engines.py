"""A patched model under DeepSpeed, FSDP1 and accelerate on two ranks, against the plain one in one process."""

import os
import tempfile
from functools import partial
from importlib.util import find_spec

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from harness import DEVICE
from models import CLASSES, HYBRIDS, batch, hybrid, same, tiny, with_experts
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import rooftile

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("ranks"),
    pytest.mark.skipif(DEVICE.type != "cpu", reason="needs gloo's CPU ops"),
    pytest.mark.parametrize("ranks", [2], indirect=True),
]
needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="`make test-deepspeed` installs it")


def adapted(model):
    config = peft.LoraConfig("CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


MODELS = {
    "Llama": tiny,
    "tied Qwen3": partial(tiny, "Qwen3", tie_word_embeddings=True),
    "Starcoder2": partial(tiny, "Starcoder2"),
    "experts": partial(with_experts, "Qwen3Moe"),
    "LoRA": lambda: adapted(tiny()),
}


def own_batch(rank):
    """Only the first rank's batch is padded, so the ranks take different paths."""
    inputs, mask = batch(8), torch.ones(2, 8, dtype=torch.int64)
    mask[0, 4:] = rank
    tokens = (inputs["input_ids"] + rank) % CLASSES
    return inputs | {"input_ids": tokens, "attention_mask": mask, "labels": inputs["labels"].where(mask > 0, -100)}


def expected_gradients(model):
    ranks = range(dist.get_world_size())
    (sum(model(**own_batch(rank)).loss for rank in ranks) / len(ranks)).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_fused(report, kind, falling_back=frozenset()):
    wanted = {"head", "norm", "rope", "attention"} | {"experts": {"experts"}, "LoRA": {"lora"}}.get(kind, {"mlp"})
    assert wanted - falling_back <= {entry.part for entry in report.ran if entry.note != "cross_entropy"}, report
    # The experts' router logits are returned, so their padding is computed.
    assert {entry.part for entry in report.fell_back if "router_logits" not in entry.note} <= falling_back, report


def as_launched():
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(dist.get_world_size()))
    # The group exists already, so nothing connects to this address.
    os.environ.update(MASTER_ADDR="127.0.0.1", DS_ACCELERATOR="cpu")


def first_fsdp(kind, patch_first, original_parameters, checkpoint=None):
    expected, model = expected_gradients(MODELS[kind]()), MODELS[kind]()
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    report = rooftile.patch(model, checkpoint=checkpoint) if patch_first else None
    layers = ModuleWrapPolicy({type(x) for x in model.modules() if type(x).__name__.endswith("DecoderLayer")})
    model = FullyShardedDataParallel(
        model, auto_wrap_policy=layers, device_id=DEVICE, use_orig_params=original_parameters
    )
    report = report or rooftile.patch(model, checkpoint=checkpoint)
    output = model(**own_batch(dist.get_rank()))
    output.loss.backward()
    assert output.logits is None, report
    # Flat parameters show their gradients only through a step.
    torch.optim.SGD(model.parameters(), 1000.0).step()
    with FullyShardedDataParallel.summon_full_params(model):
        same({name: (before[name] - p) / 1000 for name, p in model.named_parameters() if name in expected}, expected)
    assert_fused(report, kind)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(("kind", "original_parameters"), [("Llama", False), *((kind, True) for kind in MODELS)])
def test_the_first_fsdp(kind, original_parameters, patch_first, ranks):
    ranks.run(first_fsdp, kind, patch_first, original_parameters, backend="torch")


@pytest.mark.parametrize("level", ["mlp", "layers"])
def test_the_first_fsdp_with_checkpointing(level, ranks):
    ranks.run(first_fsdp, "Llama", False, False, level)


def zero_config(stage):
    # By default ZeRO-3 would leave such small parameters whole.
    partitioning = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
    return {"train_micro_batch_size_per_gpu": 2, "zero_optimization": partitioning, "gradient_clipping": 0}


def zero(stage, kind, when, checkpoint=None):
    as_launched()
    import deepspeed
    from deepspeed.utils import safe_get_full_grad
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    config, expected, model = zero_config(stage), expected_gradients(MODELS[kind]()), MODELS[kind]()
    if when == "loaded in parts":
        with tempfile.TemporaryDirectory() as folder:
            model.config.save_pretrained(folder)
            torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
            _kept_alive = HfDeepSpeedConfig(config)
            model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
            unset_hf_deepspeed_config()
        assert model.lm_head.weight.shape == (0,)
    report = None if when == "after" else rooftile.patch(model, checkpoint=checkpoint)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    report = report or rooftile.patch(engine, checkpoint=checkpoint)
    # After the first step, ZeRO-3 fetches parameters in the order that it has recorded.
    for _ in range(3):
        output = engine(**own_batch(dist.get_rank()))
        engine.backward(output.loss)
        assert output.logits is None, report
        same({name: safe_get_full_grad(p) for name, p in model.named_parameters() if p.requires_grad}, expected)
        engine.step()
    engine.destroy()
    # These parts would skip the calls of modules in which ZeRO-3 gathers parameters.
    assert_fused(report, kind, {"residual", "lora", "checkpoint"} if stage == 3 else set())


@needs_deepspeed
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed(stage, kind, when, ranks):
    ranks.run(zero, stage, kind, when, backend="torch")


@needs_deepspeed
@pytest.mark.parametrize("checkpoint", [None, "mlp", "layers", "offload"])
def test_a_model_that_deepspeed_loads_in_parts(checkpoint, ranks):
    ranks.run(zero, 3, "Llama", "loaded in parts", checkpoint)


UNLIKE = {name: partial(hybrid, name) for name in HYBRIDS} | {
    "Llama": tiny,
    "LoRA": MODELS["LoRA"],
    "Gemma3": partial(tiny, "Gemma3Text", sliding_window=8),
    "experts": partial(with_experts, "GptOss", output_router_logits=False),
}


def unlike_batch(turn):
    """Return in turn a full batch, a padded one, and one whose rows begin alike."""
    tokens = torch.randint(3, CLASSES, (2, 48), generator=torch.Generator().manual_seed(turn))
    mask = torch.ones_like(tokens)
    if turn % 3 == 1:
        mask[0, 9:] = 0
    if turn % 3 == 2:
        tokens[1, :40] = tokens[0, :40]
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask > 0, -100), "use_cache": False}


def on_unlike_batches(kind, has_deepspeed):
    as_launched()
    plain, model = UNLIKE[kind](), UNLIKE[kind]()
    report = rooftile.patch(model)
    if has_deepspeed:
        import deepspeed
        from deepspeed.utils import safe_get_full_grad as gradient_of

        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.0)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=zero_config(3))
        backward, step = engine.backward, engine.step
    else:
        for unit in *[x for x in model.modules() if type(x).__name__.endswith("DecoderLayer")], model:
            fully_shard(unit)
        engine, backward, step = model, torch.Tensor.backward, model.zero_grad

        def gradient_of(parameter):
            return parameter.grad.full_tensor()

    for turn in range(3):
        plain.zero_grad()
        (sum(plain(**unlike_batch(turn + rank)).loss for rank in range(2)) / 2).backward()
        backward(engine(**unlike_batch(turn + dist.get_rank())).loss)
        found = {name: gradient_of(p) for name, p in model.named_parameters() if p.requires_grad}
        same(found, {name: p.grad for name, p in plain.named_parameters() if p.requires_grad})
        step()
    if has_deepspeed:
        # A parameter that is read outside its own module stays gathered for longer.
        assert not model._external_params
        engine.destroy()
    assert {"head", "unpad", "share_prefixes"} <= {entry.part for entry in report.ran}, report


@pytest.mark.parametrize("kind", UNLIKE)
@pytest.mark.parametrize("engine", ["fsdp2", pytest.param("deepspeed", marks=needs_deepspeed)])
def test_ranks_whose_batches_take_different_paths_make_the_same_collectives(engine, kind, ranks):
    ranks.run(on_unlike_batches, kind, engine == "deepspeed", backend="torch")


def accelerated(patch_first):
    as_launched()
    AcceleratorState._reset_state(reset_partial_state=True)
    expected, model = expected_gradients(tiny()), tiny()
    report = rooftile.patch(model) if patch_first else None
    accelerator = accelerate.Accelerator(cpu=True)
    prepared = accelerator.prepare(model)
    assert isinstance(prepared, torch.nn.parallel.DistributedDataParallel)
    report = report or rooftile.patch(prepared)
    accelerator.backward(prepared(**own_batch(dist.get_rank())).loss)
    same({name: p.grad for name, p in model.named_parameters()}, expected)
    assert_fused(report, "Llama")


@pytest.mark.parametrize("patch_first", [True, False])
def test_accelerate(patch_first, ranks):
    ranks.run(accelerated, patch_first)


def fsdp_with_a_plan_for_each_rank(kind):
    expected, model = expected_gradients(MODELS[kind]()), MODELS[kind]()
    for unit in *model.model.layers, model:
        fully_shard(unit)
    report = rooftile.patch(model, checkpoint="auto", memory_limit=1 if dist.get_rank() else None)
    for _ in range(2):
        model.zero_grad()
        model(**own_batch(dist.get_rank())).loss.backward()
        same({name: p.grad.full_tensor() for name, p in model.named_parameters()}, expected)
    assert report.plan.levels == {"inputs" if dist.get_rank() else "all": 2}


@pytest.mark.parametrize("kind", ["Llama", "experts"])
def test_ranks_under_fsdp_may_keep_different_things(kind, ranks):
    ranks.run(fsdp_with_a_plan_for_each_rank, kind, backend="torch")
