"""A patched model under DDP, FSDP2 and tensor parallelism, against the plain one on every rank's batch."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from harness import DEVICE
from models import CLASSES, batch, same, tiny, with_experts
from ranks import collectives, mesh
from safetensors.torch import save_file
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, SequenceParallel, parallelize_module

import rooftile
from rooftile.integrations.transformers import fp8

# gloo cannot reduce-scatter on a GPU, and NCCL needs one for each rank.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("ranks"),
    pytest.mark.skipif(DEVICE.type != "cpu", reason="needs gloo's CPU ops"),
]


def own_batch(rank):
    """The last rank's labels are all ignored."""
    inputs = batch(6)
    inputs["input_ids"] = (inputs["input_ids"] + rank) % CLASSES
    return (
        inputs
        | {"num_items_in_batch": 9}
        | ({"labels": inputs["labels"] * 0 - 100} if rank == dist.get_world_size() - 1 else {})
    )


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in found.items()}


def data_parallel(how, tied, patch_first, family="Llama", checkpoint=None):
    plain, model = (tiny(family, tie_word_embeddings=tied) for _ in range(2))
    losses = [plain(**own_batch(rank)).loss for rank in range(dist.get_world_size())]
    (sum(losses) / len(losses)).backward()
    if how == "root":
        model.gradient_checkpointing_enable()
    if patch_first:
        rooftile.patch(model, checkpoint=checkpoint)
    if how != "ddp":
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh())
        if how == "grouped":
            fully_shard([model.model.embed_tokens if tied else model.model.norm, model.lm_head], mesh=mesh())
        if how == "own":
            fully_shard(model.lm_head, mesh=mesh())
        fully_shard(model, mesh=mesh())
    call = torch.nn.parallel.DistributedDataParallel(model) if how == "ddp" else model
    if not patch_first:
        report = rooftile.patch(call)
        assert not report.skipped
        assert report.patched[0].note == "linear_cross_entropy"
    for _ in range(2):
        model.zero_grad()
        output = call(**own_batch(dist.get_rank()))
        output.loss.backward()
        assert output.logits is None
        assert "skip_logits" in repr(output[1])
        torch.testing.assert_close(output.loss, losses[dist.get_rank()])
        same(gradients(model), gradients(plain))


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("how", "tied"), [("own", False), *((how, tied) for how in ("ddp", "root", "grouped") for tied in (True, False))]
)
def test_data_parallel(how, tied, patch_first, ranks):
    ranks.run(data_parallel, how, tied, patch_first, **{"backend": "torch"} if ranks.size == 3 else {})


@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_a_capped_head_as_its_own_unit(ranks):
    ranks.run(data_parallel, "own", False, True, "Gemma2")


@pytest.mark.parametrize("ranks", [2], indirect=True)
@pytest.mark.parametrize(("how", "level"), [("root", "mlp"), ("root", "offload"), ("ddp", "layers")])
def test_checkpointing(how, level, ranks):
    ranks.run(data_parallel, how, False, True, "Qwen3", level)


def with_adapters(how, checkpoint):
    def adapted():
        model, targets = tiny(), ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj", "lm_head"]
        return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", target_modules=targets, init_lora_weights=False))

    plain, model = adapted(), adapted()
    (sum(plain(**own_batch(rank)).loss for rank in range(dist.get_world_size())) / dist.get_world_size()).backward()
    report = rooftile.patch(model, checkpoint=checkpoint)
    for unit in [*model.base_model.model.model.layers, model] if how == "fsdp" else []:
        fully_shard(unit, mesh=mesh())
    call = torch.nn.parallel.DistributedDataParallel(model) if how == "ddp" else model
    for _ in range(2):
        model.zero_grad()
        call(**own_batch(dist.get_rank())).loss.backward()
        same(gradients(model), gradients(plain))
    assert {"lora_linear", "linear_cross_entropy"} <= {entry.note for entry in report.ran}
    assert not report.fell_back


@pytest.mark.parametrize("ranks", [2], indirect=True)
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
@pytest.mark.parametrize("checkpoint", [None, "offload"])
def test_with_adapters(how, checkpoint, ranks):
    ranks.run(with_adapters, how, checkpoint)


@mock.patch.object(fp8, "BREAK_EVEN", 0)
def in_fp8(how, patch_first, head):
    """Each rank has its own scales, so the oracle takes the ranks' batches in turn."""
    alone, model, recipe = tiny(vocab_size=64), tiny(vocab_size=64), rooftile.Fp8Recipe(head=head)
    rooftile.patch(alone, fp8=recipe)
    for rank in range(dist.get_world_size()):
        alone(**own_batch(rank)).loss.backward()
    if patch_first:
        report = rooftile.patch(model, fp8=recipe)
    for module in [*model.model.layers, model] if how == "fsdp" else ():
        fully_shard(module, mesh=mesh())
    call = torch.nn.parallel.DistributedDataParallel(model) if how == "ddp" else model
    if not patch_first:
        report = rooftile.patch(call, fp8=recipe)
    call(**own_batch(dist.get_rank())).loss.backward()
    same({name: grad * dist.get_world_size() for name, grad in gradients(model).items()}, gradients(alone))
    assert sum(entry.part == "fp8" for entry in report.ran) == 14 + head and not report.fell_back


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
@pytest.mark.parametrize("head", [False, True])
def test_fp8(how, patch_first, head, ranks):
    ranks.run(in_fp8, how, patch_first, head)


def sharded_experts(how, family):
    plain, model = (with_experts(family, output_router_logits=False) for _ in range(2))
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    batches = [own_batch(i) for i in ranks] if how != "experts" else [batch()] * len(ranks)
    (sum(plain(**inputs).loss for inputs in batches) / len(ranks)).backward()
    if how == "experts":
        model = expert_parallel(model)
    report = rooftile.patch(model)
    if how != "experts":
        own_units = [layer.mlp.experts for layer in model.model.layers] if how == "own units" else []
        for unit in *own_units, *model.model.layers, model:
            fully_shard(unit, mesh=mesh())
    model(**batches[rank]).loss.backward()
    same(gradients(model), gradients(plain))
    assert [entry.note for entry in report.ran if entry.part == "experts"] == ["moe"] * 2
    assert not report.fell_back


def expert_parallel(model):
    """Test a model that is loaded from disk under its own plan for sharding the experts."""
    from transformers.distributed import DistributedConfig

    size = dist.get_world_size()
    options = (
        {"ep_size": size, "tp_plan": {}} if hasattr(DistributedConfig, "ep_size") else {"enable_expert_parallel": True}
    )
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE=str(size))
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        save_file(model.state_dict(), f"{folder}/model.safetensors")
        model = type(model).from_pretrained(folder, distributed_config=DistributedConfig(tp_size=size, **options))
    assert len(model.model.layers[0].mlp.experts.down_proj.to_local()) == 2
    return model.train()


@pytest.mark.parametrize("ranks", [2], indirect=True)
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
@pytest.mark.parametrize("how", ["layers", "own units", "experts"])
def test_experts(how, family, ranks):
    ranks.run(sharded_experts, how, family)


def mixed_precision():
    losses = []
    for patch in rooftile.unpatch, rooftile.patch:
        model = tiny()
        for unit in *model.model.layers, model.lm_head, model:
            fully_shard(unit, mesh=mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        report = patch(model)
        loss = model(**batch()).loss
        loss.backward()
        losses.append({"loss": loss.detach()} | gradients(model))
    same(*losses, 0.05)
    # The batch has no padding to skip.
    assert {entry[:2] for entry in report.patched} - {entry[:2] for entry in report.ran} == {("unpad", "model")}
    assert not report.fell_back


@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_mixed_precision(ranks):
    ranks.run(mixed_precision)


def tensor_parallel(style, patch_first):
    plain, model = tiny("Gemma2", tie_word_embeddings=False), tiny("Gemma2", tie_word_embeddings=False)
    expected = plain(**batch(6)).loss
    expected.backward()
    if patch_first:
        rooftile.patch(model)
    if style == "transformers":
        from transformers.distributed import tensor_parallel

        colwise = tensor_parallel.ColwiseParallel(output_layouts=Replicate())
        colwise.shard_param(model.lm_head, "weight", mesh())
        colwise.install_forward(model.lm_head, mesh())
    else:
        layout = {"output_layouts": Replicate()} if style == "gathering" else {"use_local_output": False}
        parallelize_module(model.lm_head, mesh(), ColwiseParallel(**layout))
    if style == "sequence":
        parallelize_module(model.model.norm, mesh(), SequenceParallel())
        model.model.norm.register_forward_pre_hook(
            lambda _, x: DTensor.from_local(x[0], mesh(), [Replicate()]).redistribute(placements=[Shard(1)]),
            prepend=True,
        )
    if not patch_first:
        rooftile.patch(model)
    with collectives() as seen:
        output = model(**batch(6))
        output.loss.backward()
    assert output.logits is None
    if style != "sequence":
        assert seen == [("all_gather", 16 * (1 + 2 * 4)), ("all_reduce", 4 * 2 * 6 * 32)], seen
    torch.testing.assert_close(output.loss, expected)
    same(gradients(model), gradients(plain))
    if style == "sharded":
        torch.testing.assert_close(model(**batch(6), skip_logits=False).loss, expected)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("style", ["gathering", "sharded", "sequence", "transformers"])
def test_tensor_parallel(style, patch_first, ranks):
    ranks.run(tensor_parallel, style, patch_first)


def compiled_whole(how):
    plain, model = tiny(num_hidden_layers=1), tiny(num_hidden_layers=1)
    expected = plain(**batch(6)).loss
    expected.backward()
    if how == "fsdp":
        for unit in model.lm_head, model:
            fully_shard(unit, mesh=mesh())
    else:
        parallelize_module(model.lm_head, mesh(), ColwiseParallel(use_local_output=False))
    rooftile.patch(model)
    loss = torch.compile(lambda **inputs: model(**inputs).loss, backend="aot_eager")(**batch(6))
    loss.backward()
    torch.testing.assert_close(loss, expected)
    same(gradients(model), gradients(plain))


@pytest.mark.parametrize("how", ["fsdp", "colwise"])
@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_compiled_whole(how, ranks):
    ranks.run(compiled_whole, how, backend="torch")


def test_the_example_trains():
    example = Path(__file__).parents[3] / "examples" / "fsdp.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run = subprocess.run([*launcher, "--nproc-per-node=2", example, "--steps=12"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    losses = [float(line.split()[-1]) for line in run.stdout.splitlines() if line.startswith("step")]
    assert losses[-1] < 0.7 * losses[0]
