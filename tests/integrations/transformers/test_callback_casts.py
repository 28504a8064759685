"""fp32 weights under autocast, in steps that the callback has planned."""

import os
from functools import partial
from types import MethodType

import pytest
import torch
import torch.distributed as dist
import transformers
from harness import DEVICE, error
from models import tiny
from trainers import plain_trainer, trained, trl_trainer

from rooftile.integrations.trainer import RooftileCallback

pytest_plugins = ["patch_fixtures"]
pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate", "trl_restored", "too_large_for_graphs"),
    pytest.mark.filterwarnings("ignore:rooftile"),
]
# The tiny model has two layers, each with a down projection of this shape.
DOWN = [32, 48]


def profiled(trainer):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as trace:
        moves, _ = trained(trainer)
    events = trace.profiler.kineto_results.events()
    update = min(x.start_ns() for x in events if x.name().startswith("Optimizer.step"))
    return moves, [(x.name(), x.shapes()[0]) for x in events if x.dtypes()[:1] == ["float"] and x.start_ns() < update]


def check(build, **options):
    """Require at most twice the plain trainer's error. Return what one step of four micro-batches does to fp32."""
    from accelerate.state import AcceleratorState

    exact, _ = trained(build(max_steps=1))
    AcceleratorState._reset_state(reset_partial_state=True)
    theirs, _ = trained(build(max_steps=1, bf16=True))
    RooftileCallback(**options).attach(trainer := build(max_steps=1, bf16=True))
    ours, operations = profiled(trainer)
    assert error(ours, exact) <= 2 * error(theirs, exact)
    return operations


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_each_weight_is_cast_once_and_its_gradient_is_added_in_the_matmul(merge, tied, tmp_path):
    operations = check(lambda **x: plain_trainer(tmp_path, tiny(tie_word_embeddings=tied), **x), merge_batches=merge)
    assert operations.count(("aten::_to_copy", [50, 32])) == 1
    assert operations.count(("aten::add_", DOWN)) == 0
    assert operations.count(("aten::_to_copy", DOWN)) == 2


@pytest.mark.parametrize("kind", ["SFT", pytest.param("DPO", marks=pytest.mark.slow)])
def test_frozen_weights_are_cast_once(kind, tmp_path):
    operations = check(lambda **x: trl_trainer(kind, tmp_path, lora=True, **x), merge_batches=False)
    assert operations.count(("aten::_to_copy", DOWN)) == 2 and operations.count(("aten::_to_copy", [384, 32])) == 1


def test_layers_that_recompute_keep_no_cast(tmp_path):
    operations = check(lambda **x: plain_trainer(tmp_path, **x), memory_limit=1)
    assert operations.count(("aten::_to_copy", DOWN)) >= 2 * 4 and operations.count(("aten::add_", DOWN)) == 0


def _shrink(model, *_):
    model.model.layers[0].mlp.down_proj.weight.data.mul_(0.5)


class Shrinking(transformers.TrainerCallback):
    def on_substep_end(self, *args, model, **kwargs):
        _shrink(model)


class ShrinkingModel(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels, **kwargs):
        _shrink(self)
        return super().forward(input_ids, attention_mask, labels=labels, **kwargs)


class AdversarialModel(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels, **kwargs):
        loss = partial(super().forward, attention_mask=attention_mask, labels=labels, **kwargs)
        embedded = self.get_input_embeddings()(input_ids)
        (slope,) = torch.autograd.grad(loss(inputs_embeds=embedded).loss, embedded)
        return loss(inputs_embeds=embedded + 1e-3 * slope)


def _shrink_in_forward(trainer):
    def forward(model, input_ids, attention_mask, labels, **kwargs):
        _shrink(model)
        return type(model).forward(model, input_ids, attention_mask, labels=labels, **kwargs)

    trainer.model.forward = MethodType(forward, trainer.model)


CHANGES = {
    "a class's forward changes a weight": lambda trainer: setattr(trainer.model, "__class__", ShrinkingModel),
    "an instance's forward changes a weight": _shrink_in_forward,
    "a forward takes a gradient": lambda trainer: setattr(trainer.model, "__class__", AdversarialModel),
    "a hook changes a weight": lambda trainer: trainer.model.register_forward_pre_hook(_shrink),
    "a callback changes a weight": lambda trainer: trainer.add_callback(Shrinking()),
    "a hook changes a gradient": lambda x: x.model.model.layers[0].mlp.down_proj.weight.register_hook(torch.neg),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_programs_own_code_within_a_step_has_its_effect(change, tmp_path):
    def build(**settings):
        CHANGES[change](trainer := plain_trainer(tmp_path, **settings))
        return trainer

    check(build, merge_batches="forward" in change)


def on_two_ranks(folder):
    rank = str(dist.get_rank())
    # The group exists already, so nothing connects to this address.
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    for find_unused in False, True:
        build = lambda find=find_unused, **x: plain_trainer(folder, ddp_find_unused_parameters=find, **x)  # noqa: E731
        assert check(build, merge_batches=False).count(("aten::add_", DOWN)) == 0
        transformers.trainer.Accelerator().state._reset_state(reset_partial_state=True)


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.skipif(DEVICE.type != "cpu", reason="Trainer would ask for a GPU for each rank")
@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_ddp_reduces_gradients_that_were_added_in_place(ranks, tmp_path):
    ranks.run(on_two_ranks, tmp_path, backend="torch")
