"""Tiny trainers, and how one with the callback is compared with the plain one."""

import peft
import pytest
import torch
import transformers
from harness import DEVICE
from models import CLASSES, same, tiny

from rooftile.integrations.trainer import RooftileCallback
from rooftile.layer import engine
from rooftile.runtime import library
from rooftile.runtime.checks import is_dtensor

datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")

TEXTS = [f"{i} " + "ab cd " * (1 + i * 5 % 7) for i in range(13)]
QUIET = {"logging_steps": 1, "report_to": [], "disable_tqdm": True, "bf16": False, "use_cpu": DEVICE.type == "cpu"}
# Thirteen rows make a window of four micro-batches, and then one of three, of which the last has a single row.
STEPS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_train_epochs": 1}
STEPS |= {"optim": "sgd", "learning_rate": 0.5, "gradient_checkpointing": True, "save_strategy": "no"}


def rows(side="right", labelled_padding=False):
    """Return a data set and its collator."""

    def collate(rows):
        tokens = torch.nn.utils.rnn.pad_sequence([x["input_ids"] for x in rows], True, 0, side)
        labels = tokens if labelled_padding else tokens.where(tokens > 0, -100)
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}

    generator = torch.Generator().manual_seed(0)
    data = [{"input_ids": torch.randint(3, CLASSES, (4 + i * 5 % 11,), generator=generator)} for i in range(13)]
    return {"train_dataset": data, "data_collator": collate}


def plain_trainer(folder, model=None, kind=transformers.Trainer, data=None, **settings):
    arguments = transformers.TrainingArguments(folder, **QUIET | STEPS | settings)
    return kind(tiny() if model is None else model, arguments, **data or rows())


def trl_trainer(kind, folder, lora=False, prompts=TEXTS, model=None, keywords=(), **settings):
    model, keywords = model or tiny(vocab_size=384), dict(keywords, processing_class=transformers.ByT5Tokenizer())
    pairs = {"chosen": TEXTS[::-1], "rejected": TEXTS}
    columns = {
        "SFT": {"text": TEXTS},
        "DPO": {"prompt": prompts} | pairs,
        "KTO": {"prompt": prompts[:12], "completion": TEXTS[:0:-1], "label": [True, False, False] * 4},
        "Reward": pairs if prompts is TEXTS else {"prompt": prompts} | pairs,
    }
    if kind in ("GRPO", "RLOO"):
        settings = {"max_completion_length": 5, "num_generations": 2, "max_steps": 2} | settings
        keywords.setdefault("reward_funcs", lambda completion_ids, **_: [sum(ids) / 1000 for ids in completion_ids])
    elif kind == "Reward":
        model.config.num_labels = 1
        model = transformers.AutoModelForSequenceClassification.from_config(model.config).to(DEVICE)
    elif kind != "SFT" and not lora:
        keywords["ref_model"] = tiny(vocab_size=384)
    if kind in ("GRPO", "RLOO") and settings.get("beta", kind == "RLOO") and not lora:
        # The trainer loads its reference by the model's name.
        model.save_pretrained(folder)
        model.config.name_or_path = str(folder)
    if lora:
        keywords["peft_config"] = peft.LoraConfig("CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    arguments = getattr(trl, f"{kind}Config")(folder, **QUIET | STEPS | settings)
    data = datasets.Dataset.from_dict(columns.get(kind, {"prompt": prompts}))
    return getattr(trl, f"{kind}Trainer")(model=model, args=arguments, train_dataset=data, **keywords)


class Plans(transformers.TrainerCallback):
    def __init__(self, ours):
        self.ours, self.said = ours, []

    def on_step_end(self, *args, **kwargs):
        self.said.append(str(self.ours.report.plan))


class RunningOut(transformers.TrainerCallback):
    """Memory runs out at these calls of the layers' forward, or as their backward ends."""

    def __init__(self, monkeypatch, place, *failing):
        self.monkeypatch, self.place, self.failing = monkeypatch, place, failing
        self.calls, self.enter = 0, engine._enter

    def on_step_begin(self, *args, **kwargs):
        self.monkeypatch.setattr(engine, "_enter", self.entering)

    def entering(self, branch, hidden, pending):
        if pending is None and hidden.requires_grad and not library.is_in_backward():
            self.count() if self.place == "forward" else hidden.register_hook(self.count)
        return self.enter(branch, hidden, pending)

    def count(self, *_):
        self.calls += 1
        if self.calls in self.failing:
            raise torch.OutOfMemoryError("CUDA out of memory")


def _weights(trainer):
    return [x.detach().full_tensor() if is_dtensor(x) else x.detach().clone() for x in trainer.model.parameters()]


def trained(trainer, **resuming):
    before = _weights(trainer)
    trainer.train(**resuming)
    moves = torch.cat([(x - old).flatten() for x, old in zip(_weights(trainer), before, strict=True)])
    assert moves.any()
    logs = [{k: v for k, v in x.items() if "time" not in k and "second" not in k} for x in trainer.state.log_history]
    return moves, logs


def plans_of(build, prepare=lambda trainer: None, **options):
    """Train with and without the callback, require the same result, and return each step's plan."""
    expected_moves, expected_logs = trained(build())
    # Our sampling draws other random numbers than `generate` does.
    (ours := RooftileCallback(**{"sampling": False} | options)).attach(trainer := build())
    trainer.add_callback(plans := Plans(ours))
    prepare(trainer)
    moves, logs = trained(trainer)
    # DPO's rewards are differences of sums near 100.
    assert logs == [pytest.approx(step, rel=1e-4, abs=1e-5) for step in expected_logs], (logs, expected_logs)
    # A move is the difference of two rounded weights.
    same({"moves": moves}, {"moves": expected_moves}, 1e-3)
    replaced = {name for name in vars(trainer) if callable(getattr(type(trainer), name, None))}
    assert replaced <= {"get_optimizer_cls_and_kwargs"}
    assert not any(
        {"named_modules", "get_model_status", "train", "zero_grad"} & vars(x).keys() for x in trainer.model.modules()
    )
    return plans.said


def merges(plans):
    return [x.partition(";")[0] for x in plans]


MERGED = ["4 micro-batches run as 1", "3 micro-batches run as 1"]
