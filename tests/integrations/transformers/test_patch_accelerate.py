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
from models import EVERYTHING, batch, loaded, patched, ran, results, same, tiny, trainer, with_report

import rooftile

pytest_plugins = ["patch_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_accelerate")


@pytest.fixture
def accelerator():
    return accelerate.Accelerator(mixed_precision="bf16", cpu=DEVICE.type == "cpu")


@pytest.fixture(params=["patch first", "prepare first", "patch twice"])
def prepared(request, accelerator, tmp_path):
    """Return the model, and the report of its last patch."""
    model = loaded(tmp_path).train()
    report = None if request.param == "prepare first" else rooftile.patch(model)
    model = accelerator.prepare(model)
    return (model, report) if request.param == "patch first" else with_report(model)


def zero(model):
    for parameter in model.parameters():
        parameter.data.zero_()


def test_a_copy_keeps_its_own_weights(prepared):
    reference, (twin, report) = patched(tiny()), copy.deepcopy(prepared)
    zero(prepared[0])
    found = results(twin)
    assert ran(report) == EVERYTHING
    autocast = torch.autocast(DEVICE.type, torch.bfloat16)
    same(found, results(reference, autocast(reference)))
    equal(twin(**batch(), skip_logits=False).logits, autocast(reference)(**batch(), skip_logits=False).logits.float())
    assert twin(**batch()).logits is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_unwrapping(prepared, accelerator, duplicate):
    model, report = prepared
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    (twin, twins_report), expected = duplicate((model, report)), results(tiny())
    same(results(model), expected)
    zero(model)
    same(results(twin), expected)
    assert ran(report) == ran(twins_report) == EVERYTHING
    assert list(inspect.signature(twin.forward).parameters) == list(inspect.signature(tiny().forward).parameters)


def test_unpatching(prepared, accelerator):
    model, report = prepared
    rooftile.unpatch(model)
    same(results(model), results(accelerator.prepare(tiny())))
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    twin, twins_report = pickle.loads(pickle.dumps((model, report)))
    same(results(twin), results(tiny()))
    assert not report.ran and not twins_report.ran


def test_a_wrapper_around_the_patch_is_kept(accelerator):
    (model, report), seen = with_report(tiny()), []
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda **inputs: seen.append(1) or inner(**inputs))
    results(accelerator.prepare(model))
    assert (seen, ran(report)) == ([1], EVERYTHING)


def test_the_trainer(tmp_path):
    def train(model):
        run = trainer(model, tmp_path / "trained", compute_metrics=lambda p: {"top": p.predictions.max()})
        loss, metrics = run.train().training_loss, run.evaluate()
        run.save_model()
        weights = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained").state_dict()
        return weights | {"figures": torch.tensor([loss, metrics["eval_loss"], metrics["eval_top"]])}

    model, report = with_report(loaded(tmp_path / "ours"))
    same(train(model), train(loaded(tmp_path / "theirs")))
    # The head keeps its logits in evaluation.
    assert ran(report) == EVERYTHING | {"loss": 1} and not report.fell_back


def test_the_trainer_in_bf16_with_evaluation_between_steps(tmp_path):
    model = loaded(tmp_path)
    report = rooftile.patch(model)
    trainer(model, tmp_path, {"bf16": True, "eval_strategy": "steps", "eval_steps": 1}).train()
    assert ran(report) == EVERYTHING | {"loss": 1}
    assert not report.fell_back
