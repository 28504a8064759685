"""GRPO and RLOO with our sampling."""

from types import SimpleNamespace

import pytest
import torch
from trainers import plans_of, trained, trl_trainer

from rooftile.integrations.trainer import RooftileCallback, rollouts
from rooftile.runtime import memory

pytest_plugins = ["patch_fixtures"]
pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate", "trl_restored"),
    pytest.mark.filterwarnings("ignore:rooftile"),
]


@pytest.mark.parametrize(("kind", "lora"), [("GRPO", True), pytest.param("RLOO", False, marks=pytest.mark.slow)])
def test_the_likeliest_completions_are_those_of_generate(kind, lora, tmp_path):
    def completions(callback):
        trainer, seen = trl_trainer(kind, tmp_path, lora, top_k=1, max_completion_length=12, beta=0.0), []
        trainer.reward_funcs[0] = lambda completion_ids, **_: seen.extend(completion_ids) or [0.0] * len(completion_ids)
        # A fifth of the classes end a row.
        trainer.eos_token_ids = trainer.generation_config.eos_token_id = list(range(1, 384, 5))
        callback.attach(trainer)
        trainer.train()
        assert "generate" not in vars(trainer.model) and "_generate_single_turn" not in vars(trainer)
        return seen, "sample" in {entry.part for entry in callback.report.ran}

    (found, ran), (expected, also_ran) = (completions(RooftileCallback(sampling=x)) for x in (True, False))
    assert found == expected and len({len(x) for x in found}) > 1 and ran and not also_ran


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"repetition_penalty": 1.3}, "sets repetition_penalty"),
        ({"generation_kwargs": {"top_p": 1.5}}, "got 1.5"),
        pytest.param({"generation_kwargs": {"suppress_tokens": [5]}}, "sets suppress_tokens", marks=pytest.mark.slow),
    ],
)
def test_what_we_cannot_do_goes_to_generate(settings, reason, tmp_path):
    trainers = []
    plans_of(lambda: trl_trainer("GRPO", tmp_path, **settings), trainers.append, sampling=True)
    assert f"{reason}, so generate runs" in str(trainers[0].pop_callback(RooftileCallback).report)


@pytest.mark.slow
def test_the_reward_rises_as_it_does_with_generate(tmp_path):
    def rewards(sampling):
        steps = {"max_steps": 40, "optim": "adamw_torch", "learning_rate": 3e-3, "num_generations": 8}
        steps |= {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 32, "lr_scheduler_type": "constant"}
        trainer = trl_trainer("GRPO", tmp_path, **steps)
        trainer.reward_funcs[0] = lambda completion_ids, **_: [sum(x < 128 for x in ids) / 5 for ids in completion_ids]
        if sampling:
            RooftileCallback().attach(trainer)
        found = torch.tensor([step["reward"] for step in trained(trainer)[1][:-1]])
        return found[:3].mean(), found[-5:].mean()

    (first, last), (plain_first, plain_last) = rewards(True), rewards(False)
    assert abs(first - plain_first) < 0.1 and abs(last - plain_last) < 0.1 and last > first + 0.3


@pytest.mark.parametrize(("free", "keeps_graphs"), [(60, True), (30, False)])
def test_a_colocated_vllm_gets_its_memory_back(free, keeps_graphs, monkeypatch):
    events = []
    monkeypatch.setattr(memory, "of", lambda device: memory.Memory(0, free, 100))
    monkeypatch.setattr(memory, "give_back", lambda device: events.append("given back"))
    monkeypatch.setattr(rollouts.decoder, "drop_graphs", lambda model: events.append("graphs dropped"))
    settings = {"vllm_mode": "colocate", "vllm_enable_sleep_mode": True, "vllm_gpu_memory_utilization": 0.3}
    trainer = SimpleNamespace(
        args=SimpleNamespace(num_generations=2, device=None, **settings), use_vllm=True, model=None
    )
    trainer._generate_single_turn = events.append
    rollouts.wrapper_for(trainer, True)("vLLM")
    assert events == ["graphs dropped"] * (not keeps_graphs) + ["given back", "vLLM"]


def test_a_bad_switch():
    with pytest.raises(TypeError, match="sampling must be True or False"):
        RooftileCallback(sampling="no")
