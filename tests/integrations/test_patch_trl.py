"""TRL's real trainers, with their own head and with ours."""

import pytest
import torch
import transformers
from harness import close
from models import same, tiny

import rooftile
from rooftile.integrations import trl as hook

datasets = pytest.importorskip("datasets", reason="TRL's trainers need it")
import trl  # noqa: E402

TEXTS = ["one two three", "four five", "six seven eight nine", "ten"]


@pytest.fixture
def calls(monkeypatch):
    seen, apply = [], hook.head.apply
    monkeypatch.setattr(hook.head, "apply", lambda *args: seen.append(args) or apply(*args))
    yield seen
    rooftile.unpatch_trl()


def train(kind, folder, patch):
    model = tiny("Gemma2", vocab_size=384, num_hidden_layers=1)
    if patch:
        rooftile.patch(model)
        rooftile.patch_trl()
    options = {"output_dir": folder, "max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "bf16": False}
    options |= {"per_device_train_batch_size": 4, "logging_steps": 1, "report_to": [], "disable_tqdm": True}
    shared = {"model": model, "processing_class": transformers.ByT5Tokenizer()}
    if kind == "sft":
        data = datasets.Dataset.from_dict({"text": TEXTS})
        trainer = trl.SFTTrainer(args=trl.SFTConfig(**options), train_dataset=data, **shared)
    else:
        trainer = trl.GRPOTrainer(
            args=trl.GRPOConfig(**options, num_generations=2, max_completion_length=4, temperature=0.8),
            reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
            train_dataset=datasets.Dataset.from_dict({"prompt": TEXTS}),
            **shared,
        )
    before = [p.detach().clone() for p in model.parameters()]
    trainer.train()
    moves = torch.cat([(p.detach() - old).flatten() for p, old in zip(model.parameters(), before, strict=True)])
    names = "loss", "grad_norm", "entropy", "mean_token_accuracy"
    return moves, torch.tensor([[step.get(name, 0) for name in names] for step in trainer.state.log_history[:2]])


@pytest.mark.parametrize("kind", ["sft", "grpo"])
def test_a_trainer(kind, tmp_path, calls):
    expected_moves, expected_logs = train(kind, tmp_path, False)
    assert not calls and expected_moves.any()
    moves, logs = train(kind, tmp_path, True)
    assert len(calls) == 2
    close(logs, expected_logs, abs=1e-6)
    # A move is the difference of two rounded weights.
    same({"moves": moves}, {"moves": expected_moves}, 1e-3)


def test_another_version(monkeypatch):
    monkeypatch.setattr(hook.metadata, "version", lambda name: "1.21.0")
    with pytest.raises(RuntimeError, match=r"needs TRL 1\.20\.x, got 1\.21\.0"):
        rooftile.patch_trl()
