"""Arguments that no op can take, tried on every op."""

import inspect

import pytest
import specs
import torch
from harness import DEVICE, differentiate, equal, randn, tensor
from specs import SPECS

import rooftile
from rooftile.ops import dispatch

# A bound past fp32's range binds nothing, as it should.
UNBOUNDED = {"epsilon", "epsilon_high", "delta", "max_workspace_bytes"}
ADAPTERS = {"gate_up_lora", "down_lora"}
NEEDS = {"vespo_k_pos": {"loss_type": "vespo"}, "vespo_k_neg": {"loss_type": "vespo"}, "normalizer": {}}


def float_options(op):
    parameters = inspect.signature(op.function.func).parameters.values()
    return [p.name for p in parameters if "float" in str(p.annotation) and p.name not in UNBOUNDED | ADAPTERS]


@pytest.mark.parametrize("name", SPECS)
def test_numbers_past_fp32s_range(name, kernels, launches):
    op = SPECS[name]
    inputs = op.inputs((3,), 8, torch.float32)
    for option in float_options(op):
        for value in [1e39, -1e39] + [1e-45] * (option == "softcap" or "temperature" in option):
            with pytest.raises(ValueError, match=option):
                op.function(**inputs, **NEEDS.get(option, {}), **{option: value})
    assert not launches


def test_options_that_overflow_together():
    logits, tokens = randn(2, 4), tensor([0, 1])
    with pytest.raises(ValueError, match="logit_scale / temperature"):
        rooftile.token_logprobs(logits, tokens, logit_scale=1e30, temperature=1e-30)
    with pytest.raises(ValueError, match="softcap / temperature"):
        rooftile.token_logprobs(logits, tokens, softcap=1e-30, temperature=1e30)


def test_a_negative_kl_weight():
    with pytest.raises(ValueError, match=r"beta must be .* got -1"):
        rooftile.grpo_loss(**specs.completions(specs.logits, (2, 3), 8, torch.float32), beta=-1)


def test_bounds_past_fp32s_range_bind_nothing(backend):
    inputs = specs.completions(specs.logits, (2, 3), 8, torch.float32)
    wide, wider = (rooftile.grpo_loss(**inputs, epsilon=x, epsilon_high=x, delta=x).loss for x in (1e9, 1e39))
    equal(wide, wider)


@pytest.mark.parametrize("name", SPECS)
def test_sparse_tensors(name):
    op = SPECS[name]
    inputs = op.inputs((3,), 8, torch.float32)
    for argument, x in inputs.items():
        with pytest.raises(TypeError, match=f"{argument} must be a dense tensor, got torch.sparse_coo"):
            op.function(**inputs | {argument: x.to_sparse()})


@pytest.mark.parametrize("name", SPECS)
def test_a_declined_op_launches_nothing(name, kernels, launches, monkeypatch):
    op = SPECS[name]
    op_name = op.dispatched_as
    monkeypatch.setitem(dispatch.OPS, op_name, dispatch.OPS[op_name]._replace(obstacle=lambda profile: "not today"))
    differentiate(op.function, op.inputs((3,), 8, torch.float32))
    backend, reason = dispatch.explain(op_name, DEVICE, torch.float32)
    assert (backend, launches) == (rooftile.backend_for(op_name, DEVICE), []) == ("torch", [])
    assert reason.endswith("declines it: not today")
