"""A patch from `patch` to `unpatch`: other instances, modes, copies and wrappers."""

import copy
import inspect
import pickle
from functools import partial

import pytest
import torch
from harness import DEVICE
from models import EVERYTHING, batch, patched, results, same, tiny

import rooftile

pytest_plugins = ["patch_fixtures"]


def test_other_instances_and_unpatch(calls):
    model, other = tiny(), tiny()
    attributes, signature = [set(vars(m)) for m in model.modules()], inspect.signature(model.forward)
    assert rooftile.patch(model) == rooftile.patch(model)
    assert list(inspect.signature(model.forward).parameters) == list(signature.parameters)
    expected = results(other)
    assert not calls
    results(model)
    assert calls == EVERYTHING
    rooftile.unpatch(model)
    same(results(model), expected, 0)
    assert calls == EVERYTHING
    assert [set(vars(m)) - {"_output_capturing_hooks_installed"} for m in model.modules()] == attributes


def test_unpatch_under_anothers_wrapper(calls):
    model = patched(tiny())
    model.forward = partial(torch.autocast(DEVICE.type, enabled=False)(model.forward))
    rooftile.unpatch(model)
    same(results(model), results(tiny()), 0)
    assert not calls


def test_patching_again_under_anothers_wrapper(calls):
    model = patched(tiny())
    model.forward = partial(torch.autocast(DEVICE.type, enabled=False)(model.forward))
    same(results(patched(model)), results(tiny()))
    assert calls == EVERYTHING


def test_parts_can_be_left_out(calls):
    same(results(patched(tiny(), head=False, rope=False)), results(tiny()))
    assert set(calls) == {"norm", "residual", "mlp"}


def test_evaluation_and_generation(calls):
    plain, model = tiny().eval(), patched(tiny()).eval()
    expected = plain(**batch())
    assert torch.equal(model(**batch()).logits, expected.logits)
    prompts = batch()["input_ids"]
    assert torch.equal(*(m.generate(prompts, max_new_tokens=4, do_sample=False) for m in (model, plain)))
    assert calls == {"loss": 1}
    for output in model(**batch(), skip_logits=True), patched(model, skip_eval_logits=True)(**batch()):
        assert output.logits is None
        torch.testing.assert_close(output.loss, expected.loss)
    assert model.train()(**batch()).logits is None
    torch.testing.assert_close(model(**batch(), skip_logits=False).logits, expected.logits)
    torch.testing.assert_close(model(prompts).logits, expected.logits)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_duplicate_runs_on_its_own_parameters(duplicate, calls):
    model = patched(tiny())
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    same(results(twin), results(tiny()))
    assert calls == EVERYTHING


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant, calls):
    model = patched(tiny())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    same(results(model), results(tiny()))
    assert calls["rope"] == calls["residual"] == 4
