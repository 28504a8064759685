"""Steps that the callback has planned, against those of the plain trainer."""

import copy
import os
import subprocess
import sys
from collections import Counter
from unittest.mock import Mock

import emulated_graphs
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from harness import DEVICE
from models import same, tiny, with_experts, with_mamba
from trainers import MERGED, RunningOut, merges, plain_trainer, plans_of, rows, trained, trl_trainer

from rooftile.integrations.trainer import RooftileCallback, known
from rooftile.integrations.trainer.walks import Walks
from rooftile.layer import engine
from rooftile.runtime import memory

pytest_plugins = ["patch_fixtures"]
pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate", "trl_restored"),
    pytest.mark.filterwarnings("ignore:rooftile"),
]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": False}, {"label_smoothing_factor": 0.2}], ids=str)
def test_trainer(side, settings, tmp_path):
    settings = settings | {"include_num_input_tokens_seen": "all"}
    plans = plans_of(lambda: plain_trainer(tmp_path, data=rows(side), **settings))
    assert merges(plans) == MERGED
    assert all(("nothing is recomputed; about" in x) == settings.get("gradient_checkpointing", True) for x in plans)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SFT", {}),
        ("DPO", {"lora": True}),
        ("GRPO", {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("SFT", {"padding_free": True, "max_length": None}),
                ("SFT", {"lora": True, "loss_type": "dft"}),
                ("DPO", {}),
                ("KTO", {"lora": True}),
                ("Reward", {}),
                ("GRPO", {"loss_type": "grpo", "lora": True, "beta": 0.1}),
                ("RLOO", {"beta": 0.0}),
            ]
        ),
    ],
    ids=str,
)
def test_trls_trainers(kind, settings, tmp_path):
    """DPO's last window has a micro-batch of one pair, so a mean over the window's pairs would differ."""
    plans = plans_of(lambda: trl_trainer(kind, tmp_path, **settings))
    assert merges(plans)[0] == MERGED[0] and all("run as 1; nothing is recomputed" in x for x in plans)


def test_the_padding_that_merging_adds_is_not_counted_as_given(tmp_path):
    counts = []
    for merge_batches in False, True:
        (callback := RooftileCallback(merge_batches=merge_batches)).attach(trainer := plain_trainer(tmp_path))
        trainer.train()
        counts.append(callback.report.work.tokens_given)
    assert counts[0] == counts[1] and callback.report.plan.passes == 1


def test_a_merged_pass_ends_where_grpo_generates_again(tmp_path):
    plans = plans_of(lambda: trl_trainer("GRPO", tmp_path, steps_per_generation=2))
    assert merges(plans) == ["4 micro-batches run as 2"] * 2


def test_a_reference_rounds_as_the_policy_does(tmp_path):
    trainer = trl_trainer("DPO", tmp_path, bf16=True, max_steps=1)
    (ours := RooftileCallback()).attach(trainer)
    first = trained(trainer)[1][0]
    assert merges([str(ours.report.plan)]) == MERGED[:1]
    assert first["rewards/chosen"] == first["rewards/rejected"] == 0


def test_with_graphs(tmp_path, monkeypatch):
    if DEVICE.type == "cpu":
        emulated_graphs.install(monkeypatch)
    trainers = []
    plans = plans_of(lambda: plain_trainer(tmp_path, num_train_epochs=3), trainers.append)
    assert merges(plans) == MERGED * 3
    assert "graphs" in {entry.part for entry in trainers[0].pop_callback(RooftileCallback).report.ran}


def test_experts_are_measured_and_then_merged(tmp_path):
    plans = plans_of(lambda: plain_trainer(tmp_path, with_experts("Qwen3Moe", output_router_logits=False)))
    assert merges(plans) == ["4 micro-batches run as 2", MERGED[1]] and "nothing is recomputed" in plans[1]


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss ** 2


class OwnStep(transformers.Trainer):
    def training_step(self, *args):
        return super().training_step(*args)


class Substeps(transformers.TrainerCallback):
    def on_substep_end(self, *args, model, **kwargs):
        model.model.layers[0].mlp.up_proj.weight.grad.mul_(0.5)


def with_hook(add):
    add(model := tiny())
    return model


def with_callback(trainer, callback):
    trainer.add_callback(callback)
    return trainer


DYNAMIC = {"max_position_embeddings": 5, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}}
NOT_MERGED = {
    "balancing loss": lambda x: plain_trainer(x, with_experts("Mixtral", output_router_logits=True)),
    "own compute_loss": lambda x: plain_trainer(x, kind=OwnLoss),
    "own training_step": lambda x: plain_trainer(x, kind=OwnStep),
    "on_substep_end": lambda x: with_callback(plain_trainer(x), Substeps()),
    "NEFTune": lambda x: plain_trainer(x, neftune_noise_alpha=5.0),
    "would see them together": lambda x: plain_trainer(
        x, with_hook(lambda m: m.model.norm.register_forward_hook(lambda _, args, y: y - y.mean(0) / 2))
    ),
    "watches a parameter's gradient": lambda x: plain_trainer(
        x, with_hook(lambda m: m.model.norm.weight.register_hook(torch.sign))
    ),
    "depends on the padding": lambda x: plain_trainer(x, data=rows(labelled_padding=True)),
    "a label depends": lambda x: plain_trainer(x, tiny(attn_implementation="eager"), data=rows("left")),
    "RoPE's frequencies": lambda x: plain_trainer(x, tiny(**DYNAMIC)),
    "mix tokens": lambda x: plain_trainer(x, with_mamba()),
}


@pytest.mark.parametrize("reason", NOT_MERGED)
def test_what_would_change_is_not_merged(reason, tmp_path):
    plan = plans_of(lambda: NOT_MERGED[reason](tmp_path))[0]
    assert plan.startswith("4 micro-batches run as 4, because") and reason in plan


def test_a_micro_batch_that_turns_out_to_differ_runs_by_itself(tmp_path):
    def build():
        data, calls = rows(), Counter()

        def collate(batch):
            calls["all"] += 1
            return rows(labelled_padding=calls["all"] in (3, 7))["data_collator"](batch)

        return plain_trainer(tmp_path, data=data | {"data_collator": collate}, per_device_train_batch_size=2)

    assert merges(plans_of(build))[0] == "4 micro-batches run as 3"


def test_the_switches(tmp_path):
    plans = plans_of(lambda: plain_trainer(tmp_path), merge_batches=False, checkpoint=None)
    assert plans == ["4 micro-batches run as 4", "3 micro-batches run as 3"]
    with pytest.raises(TypeError, match="merge_batches must be True or False"):
        RooftileCallback(merge_batches="no")


def test_a_limit_that_nothing_meets_gives_the_leanest_plan(tmp_path):
    plan = plans_of(lambda: plain_trainer(tmp_path), memory_limit="1kB")[0]
    assert "run as 4, because two might not fit in memory; of 2 layers, 2 recomputed" in plan


def test_resuming(tmp_path):
    def build():
        return plain_trainer(tmp_path, num_train_epochs=2, save_strategy="steps", save_steps=1)

    (plain := build()).train()
    RooftileCallback().attach(resumed := build())
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    same(resumed.model.state_dict(), plain.model.state_dict())


@pytest.mark.usefixtures("too_large_for_graphs")
@pytest.mark.parametrize("kind", ["SFT", "GRPO"])
@pytest.mark.parametrize(
    ("place", "call", "merge"), [("forward", 2, True), ("backward", 1, True), ("backward", 3, False)]
)
def test_a_step_that_runs_out_of_memory_is_done_again(kind, place, call, merge, tmp_path, monkeypatch):
    """The last case fails halfway through the second micro-batch's backward."""
    failing = RunningOut(monkeypatch, place, call)
    first, second = plans_of(
        lambda: trl_trainer(kind, tmp_path), lambda x: x.add_callback(failing), merge_batches=merge
    )
    assert "run as 4, because memory ran out; of 2 layers, 2 recomputed" in first
    assert "nothing is recomputed" in second and "memory ran out in 1 of the steps" in second


def test_memory_that_runs_out_under_the_leanest_plan_too_is_an_error(tmp_path, monkeypatch):
    RooftileCallback().attach(
        trainer := with_callback(plain_trainer(tmp_path), RunningOut(monkeypatch, "forward", 1, 4))
    )
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()


def test_memory_that_another_process_takes_midway(tmp_path, monkeypatch):
    class Taking(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            monkeypatch.setattr(memory, "of", lambda device: memory.Memory(0, 1000, 2**30))

    first, second = plans_of(lambda: plain_trainer(tmp_path), lambda trainer: trainer.add_callback(Taking()))
    assert "run as 1; nothing" in first and "run as 3, because two might not fit in memory; of 2 layers" in second


def _with_long_last_rows(folder):
    data = rows()
    data["train_dataset"][8:] = [{"input_ids": (torch.arange(3000) + i) % 40 + 3} for i in range(5)]
    model = tiny(hidden_size=512, intermediate_size=2048, num_hidden_layers=12, num_attention_heads=8)
    return plain_trainer(folder, model, data=data, train_sampling_strategy="sequential", learning_rate=0.05)


@pytest.mark.gpu
def test_a_real_allocator_that_has_less_than_it_said(tmp_path, monkeypatch):
    """The last window's rows are very long, and the plan takes the whole card to be free."""

    def shrink(trainer):
        seen = memory.of(DEVICE)
        monkeypatch.setattr(memory, "of", lambda device: seen)
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**31) / seen.total)

    try:
        assert "because memory ran out" in plans_of(lambda: _with_long_last_rows(tmp_path), shrink)[1]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


HOG = """if True:
    import torch
    print(torch.cuda.mem_get_info(), flush=True)
    input()
    held = torch.empty(torch.cuda.mem_get_info()[0] - 2**31, dtype=torch.uint8, device="cuda")
    print(flush=True)
    input()
"""


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it fills the card")
def test_another_process_that_fills_the_card_after_the_plan_is_made(tmp_path):
    class Filling(transformers.TrainerCallback):
        def on_step_end(self, args, state, *_, **kwargs):
            if state.global_step == 1:
                torch.cuda.empty_cache()
                patch.setattr(engine, "_enter", self.entering)

        def entering(self, *args, enter=engine._enter):
            patch.undo()
            hog.stdin.write("\n"), hog.stdin.flush(), hog.stdout.readline()
            return enter(*args)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOG], **pipes) as hog, pytest.MonkeyPatch.context() as patch:
        try:
            hog.stdout.readline()
            plans = plans_of(lambda: _with_long_last_rows(tmp_path), lambda trainer: trainer.add_callback(Filling()))
        finally:
            hog.kill()
    assert "because memory ran out" in plans[1]


@pytest.mark.gpu
def test_fsdp_as_a_launcher_sets_it_up_on_one_rank_of_nccl(tmp_path, monkeypatch):
    settings = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
    monkeypatch.setattr(os, "environ", os.environ | settings | {"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"})
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        # A sharded layer's memory is measured in the first micro-batch, which therefore runs alone.
        assert merges(plans_of(lambda: trl_trainer("SFT", tmp_path))) == ["4 micro-batches run as 2", MERGED[1]]
    finally:
        dist.destroy_process_group()


def test_a_second_call_in_a_micro_batch_leaves_the_first_its_gradient(tmp_path, monkeypatch):
    class CallingTwice(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            first = super().compute_loss(model, dict(inputs), **kwargs)
            return first + super().compute_loss(model, {name: x[:, :3] for name, x in inputs.items()}, **kwargs)

    monkeypatch.setattr(known, "own_code_among", lambda *_: None)
    plans_of(lambda: plain_trainer(tmp_path, kind=CallingTwice))


@pytest.mark.parametrize("disabled", [0, 1, 14], ids=["none", "one", "all"])
def test_pefts_status_is_its_own_within_a_step(disabled, monkeypatch):
    model, walks = peft.get_peft_model(tiny(), peft.LoraConfig(target_modules="all-linear")), Walks()
    for layer in [x for x in model.modules() if isinstance(x, peft.tuners.lora.LoraLayer)][:disabled]:
        layer.enable_adapters(False)
    expected = model.get_model_status()
    monkeypatch.setattr(peft.peft_model, "get_model_status", describe := Mock(wraps=peft.peft_model.get_model_status))
    walks.begin_step(list(model.modules()))
    with walks.remembered():
        status = model.get_model_status()
        assert (status.enabled, describe.called) == (expected.enabled, bool(disabled))
        assert status.trainable_params == expected.trainable_params


@pytest.mark.parametrize("is_watched", [False, True])
def test_gradients_are_cleared_with_no_walk_unless_a_callback_may_see_the_model(is_watched, tmp_path, monkeypatch):
    class Copying(transformers.TrainerCallback):
        def on_optimizer_step(self, *args, model, **kwargs):
            assert "zero_grad" not in vars(copy.deepcopy(model))

    class Checking(transformers.TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            assert "zero_grad" not in vars(model) and all(x.grad is None for x in model.parameters())

    def prepare(trainer):
        monkeypatch.setattr(Walks, "_zero_grad", lambda *args: quick.append(zero_grad(*args)))
        for callback in [Checking()] + [Copying()] * is_watched:
            trainer.add_callback(callback)

    quick, zero_grad = [], Walks._zero_grad
    plans_of(lambda: plain_trainer(tmp_path), prepare)
    assert len(quick) == (0 if is_watched else 2)


class Swapping(transformers.TrainerCallback):
    def on_step_end(self, *args, model, **kwargs):
        """Clipping and the trainer's own lists must find the new module, and set its mode."""
        model.model.norm = torch.nn.Sequential(model.model.norm, torch.nn.PReLU(device=DEVICE).eval())


def test_a_module_that_is_added_between_steps_is_seen(tmp_path):
    def norms(with_callback_of_ours):
        trainer = with_callback(plain_trainer(tmp_path), Swapping())
        if with_callback_of_ours:
            RooftileCallback().attach(trainer)
        trainer.train()
        assert trainer.model.model.norm[0][1].training
        return [step["grad_norm"] for step in trainer.state.log_history[:2]]

    assert norms(True) == pytest.approx(norms(False), rel=1e-5)
