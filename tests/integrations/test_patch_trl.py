"""TRL's real trainers, with their own head and with ours."""

from unittest import mock

import pytest
import torch
import transformers
from models import same, tiny

import rooftile
from rooftile.integrations import trainer as callback
from rooftile.integrations.trainer import RooftileCallback
from rooftile.ops.head import autograd as head

datasets = pytest.importorskip("datasets", reason="TRL's trainers need it")
import trl  # noqa: E402

OTHERS = "KTO", "GRPO", "RLOO", "Distillation"
TEXTS = ["one two three", "four five", "six seven eight nine", "ten"]


@pytest.fixture
def calls(monkeypatch):
    """The layers that our head has run on."""
    seen, apply = [], head.apply
    monkeypatch.setattr(head, "apply", lambda *args: seen.append(args[1]) or apply(*args))
    yield seen
    rooftile.unpatch_trl()


def train(kind, folder, patch):
    model = tiny("Gemma2", vocab_size=384, num_hidden_layers=1)
    if patch is True:
        rooftile.patch(model)
        rooftile.patch_trl()
    options = {"output_dir": folder, "max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "bf16": False}
    options |= {"per_device_train_batch_size": 4, "logging_steps": 1, "report_to": [], "disable_tqdm": True}
    shared = {"model": model, "processing_class": transformers.ByT5Tokenizer()}
    shared["callbacks"] = [patch] if isinstance(patch, RooftileCallback) else None
    prompts, sampling = {"prompt": TEXTS}, {"max_completion_length": 4, "temperature": 0.8}
    if kind in ("GRPO", "RLOO"):
        options |= sampling | {"num_generations": 2, "beta": 0.0}
        shared["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]
    elif kind == "Distillation":
        options |= sampling | {"beta": 0.5}
        shared["teacher_model"] = tiny("Gemma2", vocab_size=384, num_hidden_layers=1, hidden_size=48)
    elif kind != "SFT":
        shared["ref_model"] = tiny("Gemma2", vocab_size=384, num_hidden_layers=1)
    columns = {
        "SFT": {"text": TEXTS},
        "DPO": prompts | {"chosen": TEXTS[::-1], "rejected": TEXTS},
        "KTO": prompts | {"completion": TEXTS[::-1], "label": [True, False, True, False]},
    }
    data = datasets.Dataset.from_dict(columns.get(kind, prompts))
    trainer = getattr(trl, f"{kind}Trainer")(
        args=getattr(trl, f"{kind}Config")(**options), train_dataset=data, **shared
    )
    before = [p.detach().clone() for p in model.parameters()]
    trainer.train()
    moves = torch.cat([(p.detach() - old).flatten() for p, old in zip(model.parameters(), before, strict=True)])
    steps = trainer.state.log_history[:2]
    return moves, [{name: value for name, value in step.items() if "time" not in name} for step in steps]


@pytest.mark.parametrize("kind", ["SFT", "DPO", *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)])
@pytest.mark.filterwarnings("error:rooftile. TRL runs its own head")
def test_a_trainer(kind, tmp_path, calls):
    expected_moves, expected_logs = train(kind, tmp_path, False)
    assert not calls and expected_moves.any()
    moves, logs = train(kind, tmp_path, True)
    assert sum(layer.input.requires_grad and len(layer.weight) == 384 for layer in calls) == 2
    assert logs == [pytest.approx(step, rel=1e-5, abs=1e-6) for step in expected_logs]
    # A move is the difference of two rounded weights.
    same({"moves": moves}, {"moves": expected_moves}, 1e-3)


@pytest.mark.parametrize("kind", ["DPO", *(pytest.param(x, marks=pytest.mark.slow) for x in ("SFT", *OTHERS))])
# transformers 5.17 runs Gemma 2 on SDPA, without its softcap.
@pytest.mark.filterwarnings("error:rooftile", "ignore:rooftile.*sdpa leaves its softcap")
def test_the_callback_hooks_trl_and_patches_every_model(kind, tmp_path, calls, capsys):
    expected_moves, expected_logs = train(kind, tmp_path, False)
    moves, logs = train(kind, tmp_path, RooftileCallback())
    assert calls and logs == [pytest.approx(step, rel=1e-5, abs=1e-6) for step in expected_logs]
    same({"moves": moves}, {"moves": expected_moves}, 1e-3)
    printed = capsys.readouterr().err
    assert "ran     mlp" in printed and "not run head" not in printed
    assert ("rooftile: its " in printed) == (kind in ("DPO", "KTO", "Distillation"))


def test_the_callback_leaves_the_head_to_an_unknown_trl(tmp_path, calls, capsys, monkeypatch):
    monkeypatch.setattr(callback, "patch_trl", mock.Mock(side_effect=RuntimeError("this TRL differs")))
    train("SFT", tmp_path, RooftileCallback())
    printed = capsys.readouterr().err
    assert not calls and "ran     mlp" in printed and "not fused, because this TRL differs" in printed
