"""Steps that the callback has planned on two ranks, against those of the plain trainer on two ranks."""

import os
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from harness import DEVICE
from models import tiny
from torch.distributed.fsdp import MixedPrecisionPolicy
from trainers import RunningOut, merges, plain_trainer, plans_of, rows, trained, trl_trainer

import rooftile
from rooftile.integrations.trainer import RooftileCallback
from rooftile.integrations.transformers.micro_batches import MicroBatch
from rooftile.integrations.transformers.passes import MergedPass

pytestmark = [
    pytest.mark.xdist_group("ranks"),
    pytest.mark.skipif(DEVICE.type != "cpu", reason="Trainer would ask for a GPU for each rank"),
    pytest.mark.parametrize("ranks", [2], indirect=True),
]
ONE_ROW = {"per_device_train_batch_size": 1}
# A sharded layer's memory is measured in the first micro-batch, which therefore runs alone.
MERGED = ["4 micro-batches run as 2", "3 micro-batches run as 1"]


def as_a_rank(check, *args):
    rank = str(dist.get_rank())
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        # FSDP2 loses its hook on a view that the model then changes in place.
        warnings.filterwarnings("error", "FSDP2-wrapped module .* returned a view")
        # The group exists already, so nothing connects to this address.
        environment = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        patch.setattr(os, "environ", dict(os.environ) | environment)
        try:
            check(patch, *args)
        finally:
            forget_accelerates_settings()
            rooftile.unpatch_trl()


def forget_accelerates_settings():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def use_fsdp(patch, **settings):
    """Make accelerate shard with FSDP2, which it offers only on accelerators."""
    initialise = AcceleratorState.__init__

    def with_a_plugin(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        if self.distributed_type != DistributedType.FSDP:
            plugin = FullyShardedDataParallelPlugin(
                fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True, **settings
            )
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, plugin

    patch.setattr(AcceleratorState, "__init__", with_a_plugin)
    patch.setattr(transformers.TrainingArguments, "parallel_mode", transformers.training_args.ParallelMode.DISTRIBUTED)


def with_long_rows_on_the_second_rank(folder, **settings):
    data = rows()
    data["train_dataset"] = [
        {"input_ids": x["input_ids"].repeat(1 + i % 2 * 9)} for i, x in enumerate(data["train_dataset"][:12])
    ]
    return plain_trainer(folder, data=data, train_sampling_strategy="sequential", **ONE_ROW | settings)


def ddp_with_no_room_on_one_rank(patch, folder):
    limit = {"memory_limit": 1} if dist.get_rank() else {}
    plans = plans_of(partial(with_long_rows_on_the_second_rank, folder, ddp_find_unused_parameters=True), **limit)
    assert f"4 micro-batches run as {4 if limit else 1}" in plans[0]


@pytest.mark.slow
def test_under_ddp_each_rank_merges_as_many_as_fit(ranks, tmp_path):
    ranks.run(as_a_rank, ddp_with_no_room_on_one_rank, tmp_path, backend="torch")


def ddp_running_out(patch, folder, failing_micro_batch):
    def fail(trainer):
        if failing_micro_batch == 0:
            return trainer.add_callback(RunningOut(patch, "forward", 2))
        answer = MergedPass.answer

        def failing(self, number):
            rows = answer(self, number)
            if number == failing_micro_batch:
                patch.setattr(MergedPass, "answer", answer)
                raise torch.OutOfMemoryError("CUDA out of memory")
            return rows

        patch.setattr(MergedPass, "answer", failing)

    first, second = plans_of(
        partial(trl_trainer, "SFT", folder, **ONE_ROW), fail if dist.get_rank() else lambda _: None
    )
    assert ("memory ran out" in first) == ("2 recomputed" in first) == bool(dist.get_rank())
    assert second.startswith("3 micro-batches run as 1; nothing is recomputed")


@pytest.mark.parametrize("failing_micro_batch", [0, 2, 3])
def test_under_ddp_a_rank_redoes_a_forward_that_runs_out_of_memory(failing_micro_batch, ranks, tmp_path):
    ranks.run(as_a_rank, ddp_running_out, tmp_path, failing_micro_batch, backend="torch")


def fsdp_merging(patch, folder, kind, tied, settings):
    use_fsdp(patch)

    def build():
        model = tiny(vocab_size=384, tie_word_embeddings=tied)
        if kind == "Trainer":
            return plain_trainer(folder, model, **ONE_ROW)
        return trl_trainer(kind, folder, model=model, **ONE_ROW | settings)

    def is_sharded(trainer):
        assert trainer.is_fsdp_enabled

    assert merges(plans_of(build, is_sharded)) == MERGED


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Trainer", {}),
        ("SFT", {}),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [("SFT", {"lora": True}), ("DPO", {}), ("Reward", {})]),
    ],
    ids=str,
)
def test_merging_under_fsdp(kind, settings, tied, ranks, tmp_path):
    ranks.run(as_a_rank, fsdp_merging, tmp_path, kind, tied, settings, backend="torch")


def fsdp_with_one_rank_that_cannot(patch, folder, cause):
    use_fsdp(patch)
    options, is_hindered = {}, bool(dist.get_rank())

    def hinder(trainer):
        if cause == "hook" and is_hindered:
            trainer.model.model.layers[0].register_forward_hook(lambda *_: None)
        elif cause == "gradient hook" and is_hindered:
            trainer.add_callback(
                type("Watching", (transformers.TrainerCallback,), {"on_substep_end": lambda *_, **k: None})
            )

    if cause == "memory" and is_hindered:
        options["memory_limit"] = 1
    plan = plans_of(partial(with_long_rows_on_the_second_rank, folder), hinder, **options)[0]
    assert "run as 4, because" in plan and ("another rank cannot" in plan) != is_hindered


@pytest.mark.parametrize("cause", ["memory", "hook", "gradient hook"])
def test_under_fsdp_no_rank_merges_if_one_cannot(cause, ranks, tmp_path):
    ranks.run(as_a_rank, fsdp_with_one_rank_that_cannot, tmp_path, cause, backend="torch")


def fsdp_with_an_unforeseen_call(patch, folder, tied, hindered_call):
    use_fsdp(patch)
    answers = iter([not dist.get_rank() or call != hindered_call for call in range(8)])
    patch.setattr(MicroBatch, "foresaw", lambda *_: next(answers))
    plans = plans_of(lambda: plain_trainer(folder, tiny(tie_word_embeddings=tied), **ONE_ROW))
    passes = [int(x.partition("run as ")[2][0]) for x in plans]
    assert passes == ([3, 1] if hindered_call == 3 else [2, 3])


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("hindered_call", [3, 5], ids=["the last of a step", "the middle of a step"])
def test_under_fsdp_a_merged_pass_that_one_rank_leaves_loses_no_gradient(tied, hindered_call, ranks, tmp_path):
    ranks.run(as_a_rank, fsdp_with_an_unforeseen_call, tmp_path, tied, hindered_call, backend="torch")


def fsdp_in_mixed_precision(patch, folder, tied):
    def build():
        return plain_trainer(folder, tiny(tie_word_embeddings=tied), **ONE_ROW)

    with pytest.MonkeyPatch.context() as in_fp32:
        use_fsdp(in_fp32)
        exact, _ = trained(build())
    forget_accelerates_settings()
    use_fsdp(patch, mixed_precision_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    plain, _ = trained(build())
    (ours := RooftileCallback()).attach(trainer := build())
    merged, _ = trained(trainer)
    assert merges([str(ours.report.plan)]) == MERGED[1:]
    assert (merged - exact).norm() <= 2 * (plain - exact).norm()


@pytest.mark.parametrize("tied", [False, True])
def test_merging_under_fsdp_in_mixed_precision(tied, ranks, tmp_path):
    ranks.run(as_a_rank, fsdp_in_mixed_precision, tmp_path, tied, backend="torch")
