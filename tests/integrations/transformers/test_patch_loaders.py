"""Models that are loaded in other ways than whole onto one device."""

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from harness import DEVICE
from models import EVERYTHING, ran, results, same, tiny, with_report
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

import rooftile

pytestmark = pytest.mark.usefixtures("too_large_for_graphs")


def dispatched(model):
    """Give the model the hooks that it would have on several devices."""
    parts = "model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"
    return accelerate.dispatch_model(model, dict.fromkeys(parts, str(DEVICE)), force_hooks=True)


@pytest.mark.parametrize("steps", ["hook patch", "patch hook", "hook remove patch", "hook patch remove"])
def test_a_device_map(steps):
    model = tiny()
    for step in steps.split():
        if step == "patch":
            report = rooftile.patch(model)
        else:
            (dispatched if step == "hook" else accelerate.hooks.remove_hook_from_submodules)(model)
    assert hasattr(model.model.layers[0].mlp, "_hf_hook") == ("remove" not in steps)
    same(results(model), results(tiny()))
    assert ran(report) == EVERYTHING and not report.fell_back and not report.skipped
    report = rooftile.patch(model)
    rooftile.unpatch(model)
    same(results(model), results(tiny()), 0)
    assert not report.ran


def test_weights_that_are_offloaded_to_disk(tmp_path):
    tokens = torch.arange(9, device=DEVICE)[None]
    model = accelerate.disk_offload(tiny().eval(), tmp_path, DEVICE)
    report = rooftile.patch(model)
    with torch.no_grad():
        torch.testing.assert_close(model(tokens, labels=tokens).loss, tiny().eval()(tokens, labels=tokens).loss)
    assert "norm" in {entry.part for entry in report.skipped} and not ran(report)["norm"]


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Starcoder2"])
def test_patching_on_the_meta_device(family):
    plain = tiny(family)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(plain.config)
    report = rooftile.patch(model)
    assert report.patched == rooftile.patch(tiny(family)).patched
    model.to_empty(device=DEVICE).load_state_dict(plain.state_dict())
    model.tie_weights()
    for name, buffer in plain.named_buffers():
        model.get_buffer(name).copy_(buffer)
    same(results(model), results(plain))
    assert {"head", "norm", "mlp", "rope"} <= {entry.part for entry in report.ran} and not report.fell_back


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["ddp", "fsdp", "first fsdp"])
def test_one_rank_of_nccl(how, tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model, report = with_report(tiny())
        call = model
        if how == "fsdp":
            for unit in *model.model.layers, model:
                fully_shard(unit)
        elif how == "ddp":
            call = torch.nn.parallel.DistributedDataParallel(model)
        else:
            call = FullyShardedDataParallel(model, use_orig_params=True)
        found, expected = results(model, call), results(tiny())
        whole = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}
        same({name: x.view_as(expected[name]) for name, x in whole.items()}, expected)
        assert ran(report) == EVERYTHING
    finally:
        dist.destroy_process_group()
