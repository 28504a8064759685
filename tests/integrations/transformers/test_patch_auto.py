"""`checkpoint="auto"` and `memory_limit`."""

import copy
import pickle
from contextlib import nullcontext

import peft
import pytest
import torch
from harness import DEVICE, memory_of
from hypothesis import given
from hypothesis import strategies as st
from models import batch, results, same, tiny, with_experts

import rooftile
from rooftile.layer import costs
from rooftile.runtime import memory

pytestmark = [pytest.mark.filterwarnings("error:rooftile"), pytest.mark.usefixtures("too_large_for_graphs")]
DEEP = {"num_hidden_layers": 16, "hidden_size": 64, "intermediate_size": 192}
MODELS = {
    "Qwen3": lambda: tiny("Qwen3", **DEEP),
    "Gemma3": lambda: tiny("Gemma3Text", layer_types=["sliding_attention", "full_attention"] * 8, **DEEP),
    "LoRA": lambda: peft.get_peft_model(tiny(**DEEP), peft.LoraConfig(target_modules="all-linear", r=4)).train(),
    "experts": lambda: with_experts("Mixtral", output_router_logits=False, **DEEP),
    "parallel layers": lambda: tiny("Cohere", **DEEP),
}


def long_batch():
    tokens = torch.randint(3, 40, (8, 64), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    return {"input_ids": tokens, "labels": tokens}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_step_stays_within_its_limit_and_recomputes_no_more_than_it_must(name, autocast):
    model, inputs = MODELS[name](), long_batch()

    def step():
        model.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16) if autocast else nullcontext():
            loss = model(**inputs).loss
        loss.backward()

    def peak(**options):
        report = rooftile.patch(model, **options)
        step()
        model.zero_grad()
        return memory_of(step)[1], report.plan

    whole, plan = peak(checkpoint="auto")
    assert "nothing is recomputed" in str(plan)
    model.zero_grad()
    held = memory.of(DEVICE).used or sum(x.nbytes for x in model.parameters())
    assert whole <= plan.peak_bytes - held <= 3 * whole
    found, plan = peak(memory_limit=held + int(0.8 * whole))
    assert found <= 0.8 * whole and 0 < plan.levels["layers"] < 16, plan


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("theirs", [False, True])
def test_any_plan_equals_the_unpatched_model(name, limit, theirs):
    model = MODELS[name]()
    expected = results(model)
    if theirs:
        model.gradient_checkpointing_enable()
    report = rooftile.patch(model, checkpoint="auto", memory_limit=limit)
    for _ in range(2):
        same(results(model), expected)
    assert (report.plan.levels["all"] == 16) == (limit is None) and "checkpoint" in {x.part for x in report.ran}


def test_a_long_batch_after_short_ones_is_planned_anew():
    model = MODELS["Qwen3"]()
    # A first step allocates cuBLAS's workspaces, which are larger than the limit's margin.
    model(**batch()).loss.backward()
    model.zero_grad()
    report = rooftile.patch(model, memory_limit=(memory.of(DEVICE).used or 0) + 18 * 2**20)
    for inputs, recomputes in (batch(), False), (long_batch(), True), (batch(), False):
        model(**inputs).loss.backward()
        assert ("nothing is recomputed" not in str(report)) == recomputes, report


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_plans_for_itself(clone):
    report = rooftile.patch(model := tiny(), checkpoint="auto")
    same(results(clone(model)), results(tiny()))
    assert not report.plan.levels


@pytest.mark.parametrize(
    ("size", "count"), [("40GiB", 40 * 2**30), ("1.5 gb", 1_500_000_000), (2e9, 2 * 10**9), ("7", 7)]
)
def test_sizes(size, count):
    report = rooftile.patch(model := tiny(), memory_limit=size)
    results(model)
    assert report.plan.total_bytes == min(count, memory.of(DEVICE).total)


@pytest.mark.parametrize("size", ["40G", "GiB", "-1GiB", 0, 0.8, float("nan"), True, [1]])
def test_a_bad_size_changes_nothing(size):
    report = rooftile.patch(model := tiny())
    with pytest.raises((TypeError, ValueError), match=r'memory_limit must be .* such as "40GiB"'):
        rooftile.patch(model, memory_limit=size)
    results(model)
    assert report.ran


@given(st.lists(st.tuples(*[st.integers(1, 99)] * 4), min_size=1, max_size=9), st.integers(0, 999))
def test_levels_fit_if_any_do_and_give_up_no_layer_too_many(sizes, room):
    layers = [costs.Cost(*sorted(x, reverse=True), 0) for x in sizes]
    levels = costs.levels_within(layers, room, "inputs")
    kept = costs.kept_bytes(layers, levels)
    assert kept <= max(room, sum(x.inputs for x in layers))
    assert set(levels) == {"all"} or kept > room - max(x.all for x in layers)
