"""TRL's real trainers, with their own head and with ours."""

from unittest import mock

import pytest
import torch
import transformers
from harness import DEVICE
from models import ran, same, tiny

import rooftile
from rooftile.integrations.trainer import RooftileCallback, callback

pytestmark = pytest.mark.usefixtures("too_large_for_graphs")

datasets = pytest.importorskip("datasets", reason="TRL's trainers need it")
import trl  # noqa: E402

OTHERS = "KTO", "GRPO", "RLOO", "Distillation"
TEXTS = ["one two three", "four five", "six seven eight nine", "ten"]
GEMMA = {"vocab_size": 384, "num_hidden_layers": 1, "attn_logit_softcapping": None}
QUIET = {"logging_steps": 1, "report_to": [], "disable_tqdm": True, "bf16": False, "optim": "sgd", "learning_rate": 0.1}


@pytest.fixture(autouse=True)
def _unhooked():
    yield
    rooftile.unpatch_trl()


def head_ran(report):
    return any(entry.part == "head" and "for TRL" in entry.note for entry in report.ran)


def train(kind, folder, patch):
    """`patch` is a callback, or a function that patches the model and its reference before the trainer is built."""
    model = tiny("Gemma2", **GEMMA)
    if callable(patch):
        patch(model)
    options = QUIET | {"output_dir": folder, "max_steps": 2, "per_device_train_batch_size": 4}
    shared = {"model": model, "processing_class": transformers.ByT5Tokenizer()}
    shared["callbacks"] = [patch] if isinstance(patch, RooftileCallback) else None
    prompts, sampling = {"prompt": TEXTS}, {"max_completion_length": 4, "temperature": 0.8}
    if kind in ("GRPO", "RLOO"):
        options |= sampling | {"num_generations": 2, "beta": 0.0}
        shared["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]
    elif kind == "Distillation":
        options |= sampling | {"beta": 0.5}
        shared["teacher_model"] = tiny("Gemma2", **GEMMA, hidden_size=48)
    elif kind != "SFT":
        shared["ref_model"] = tiny("Gemma2", **GEMMA)
        if callable(patch):
            patch(shared["ref_model"])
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
@pytest.mark.filterwarnings("error:rooftile", "ignore:rooftile.*eager attention reads the future")
def test_a_trainer(kind, tmp_path):
    expected_moves, expected_logs = train(kind, tmp_path, None)
    assert expected_moves.any()
    reports = []
    moves, logs = train(kind, tmp_path, lambda model: (reports.append(rooftile.patch(model)), rooftile.patch_trl()))
    assert head_ran(reports[0]) and (ran(reports[0], ["unpad"]) or kind == "Distillation")
    assert logs == [pytest.approx(step, rel=1e-5, abs=1e-6) for step in expected_logs]
    # A move is the difference of two rounded weights.
    same({"moves": moves}, {"moves": expected_moves}, 1e-3)


@pytest.mark.parametrize("kind", ["DPO", *(pytest.param(x, marks=pytest.mark.slow) for x in ("SFT", *OTHERS))])
@pytest.mark.filterwarnings("error:rooftile", "ignore:rooftile.*eager attention reads the future")
def test_the_callback_hooks_trl_and_patches_every_model(kind, tmp_path, capsys):
    expected_moves, expected_logs = train(kind, tmp_path, None)
    # Our sampling draws other random numbers than `generate` does.
    moves, logs = train(kind, tmp_path, ours := RooftileCallback(sampling=False))
    assert head_ran(ours.report) and logs == [pytest.approx(step, rel=1e-5, abs=1e-6) for step in expected_logs]
    assert ran(ours.report, ["unpad"]) or kind == "Distillation"
    same({"moves": moves}, {"moves": expected_moves}, 1e-3)
    printed = capsys.readouterr().err
    assert "for TRL" in printed
    assert ("rooftile: its " in printed) == (kind in ("DPO", "KTO", "Distillation"))


def test_the_callback_leaves_the_head_to_an_unknown_trl(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(callback, "patch_trl", mock.Mock(side_effect=RuntimeError("this TRL differs")))
    train("SFT", tmp_path, ours := RooftileCallback())
    assert ran(ours.report)["mlp"] and not head_ran(ours.report)
    assert "not fused, because this TRL differs" in capsys.readouterr().err


@pytest.mark.parametrize("patched_first", [True, False])
def test_labels_on_padding_reach_the_decoder_through_trls_head(patched_first):
    def results(patch):
        model, tokens = tiny(), torch.randint(3, 50, (3, 12), generator=torch.Generator().manual_seed(0)).to(DEVICE)
        mask = (torch.arange(12) < torch.tensor([[12], [7], [4]])).long().to(DEVICE)
        report = rooftile.patch(model) if patch and patched_first else None
        trl.trainer.utils.add_fused_lm_head(model)
        report = rooftile.patch(model) if patch and not patched_first else report
        labels = tokens.where(mask.roll(2, 1).bool() | mask.bool(), -100)
        loss = model(input_ids=tokens, attention_mask=mask, labels=labels, fused_lm_head=True).loss
        loss.backward()
        return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()}, report

    expected, _ = results(False)
    rooftile.patch_trl()
    found, report = results(True)
    same(found, expected)
    assert head_ran(report) and ran(report, ["unpad"])


@pytest.mark.parametrize("kind", ["ORPO", pytest.param("CPO", marks=pytest.mark.slow), "Reward"])
@pytest.mark.filterwarnings("ignore:rooftile")
def test_a_trainer_that_does_not_use_trls_head(kind, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    home = trl if kind == "Reward" else pytest.importorskip(f"trl.experimental.{kind.lower()}")

    def logs(callbacks):
        model = tiny(vocab_size=384, num_labels=1)
        model = transformers.LlamaForSequenceClassification(model.config).to(DEVICE) if kind == "Reward" else model
        data = datasets.Dataset.from_dict({"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": TEXTS})
        args = getattr(home, f"{kind}Config")(output_dir=tmp_path, max_steps=2, per_device_train_batch_size=4, **QUIET)
        tokenizer = transformers.ByT5Tokenizer(bos_token="<unk>")
        build = getattr(home, f"{kind}Trainer")
        trainer = build(model=model, args=args, train_dataset=data, processing_class=tokenizer, callbacks=callbacks)
        trainer.train()
        return trainer.state.log_history[:2]

    expected = logs([])
    assert logs([ours := RooftileCallback()]) == [pytest.approx(step, rel=1e-4, abs=1e-6) for step in expected]
    assert ran(ours.report)["mlp"] and not head_ran(ours.report) and "hooked" not in capsys.readouterr().err


@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_kl_starts_at_zero_when_only_some_batches_have_padding(bf16, tmp_path, kernels):
    """The reference scores each prompt's samples together. The policy gets them shuffled, so that some are padded."""
    tiny(vocab_size=384, num_hidden_layers=1, eos_token_id=None).save_pretrained(tmp_path)
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_generations": 2, "beta": 0.1}
    args = trl.GRPOConfig(tmp_path, max_steps=1, max_completion_length=3, **options, **QUIET | {"bf16": bf16})
    trainer = trl.GRPOTrainer(
        str(tmp_path),
        lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
        args,
        datasets.Dataset.from_dict({"prompt": ["one two three", "four"]}),
        processing_class=transformers.ByT5Tokenizer(),
        callbacks=[ours := RooftileCallback()],
    )
    trainer.train()
    assert trainer.state.log_history[0]["kl"] == 0
    assert {entry.note for entry in ours.report.ran if entry.part == "attention"} == {"attention"}
