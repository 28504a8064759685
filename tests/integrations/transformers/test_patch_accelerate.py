"""A patched model as Accelerator and Trainer prepare it."""

import copy
import functools
import inspect
import pickle

import accelerate
import pytest
import torch
import transformers
from harness import DEVICE, equal
from models import EVERYTHING, batch, loaded, patched, results, same, tiny, trainer

import rooftile

pytest_plugins = ["patch_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_accelerate")


@pytest.fixture
def accelerator():
    return accelerate.Accelerator(mixed_precision="bf16", cpu=DEVICE.type == "cpu")


@pytest.fixture(params=["patch first", "prepare first", "patch twice"])
def prepared(request, accelerator, tmp_path):
    model = loaded(tmp_path).train()
    model = accelerator.prepare(model if request.param == "prepare first" else patched(model))
    return model if request.param == "patch first" else patched(model)


def zero(model):
    for parameter in model.parameters():
        parameter.data.zero_()


def test_a_copy_keeps_its_own_weights(prepared, calls):
    reference, twin = patched(tiny()), copy.deepcopy(prepared)
    zero(prepared)
    found = results(twin)
    assert calls == EVERYTHING
    autocast = torch.autocast(DEVICE.type, torch.bfloat16)
    same(found, results(reference, autocast(reference)))
    equal(twin(**batch(), skip_logits=False).logits, autocast(reference)(**batch(), skip_logits=False).logits.float())
    assert twin(**batch()).logits is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_unwrapping(prepared, accelerator, duplicate, calls):
    model = accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)
    twin, expected = duplicate(model), results(tiny())
    same(results(model), expected)
    zero(model)
    same(results(twin), expected)
    assert calls == {part: 2 * count for part, count in EVERYTHING.items()}
    assert list(inspect.signature(twin.forward).parameters) == list(inspect.signature(tiny().forward).parameters)


def test_unpatching(prepared, accelerator, calls):
    rooftile.unpatch(prepared)
    same(results(prepared), results(accelerator.prepare(tiny())))
    model = accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)
    same(results(pickle.loads(pickle.dumps(model))), results(tiny()))
    assert not calls


def test_a_wrapper_around_the_patch_is_kept(accelerator, calls):
    model, seen = patched(tiny()), []
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda **inputs: seen.append(1) or inner(**inputs))
    results(accelerator.prepare(model))
    assert (seen, calls) == ([1], EVERYTHING)


def test_the_trainer(tmp_path, calls):
    def train(model):
        run = trainer(model, tmp_path / "trained", compute_metrics=lambda p: {"top": p.predictions.max()})
        loss, metrics = run.train().training_loss, run.evaluate()
        run.save_model()
        weights = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained").state_dict()
        return weights | {"figures": torch.tensor([loss, metrics["eval_loss"], metrics["eval_top"]])}

    same(train(patched(loaded(tmp_path / "ours"))), train(loaded(tmp_path / "theirs")))
    # Four batches are trained on, and two are evaluated.
    assert calls == {part: 6 * count for part, count in EVERYTHING.items()} | {"head": 4, "loss": 2}


def test_the_trainer_in_bf16_with_evaluation_between_steps(tmp_path, calls):
    model = loaded(tmp_path)
    report = rooftile.patch(model)
    trainer(model, tmp_path, {"bf16": True, "eval_strategy": "steps", "eval_steps": 1}).train()
    assert calls == {part: 8 * count for part, count in EVERYTHING.items()} | {"head": 4, "loss": 4}
    assert not report.fell_back
