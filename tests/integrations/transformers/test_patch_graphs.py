"""Layers that are replayed from graphs, against the unpatched model. With no GPU the graphs are emulated."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import emulated_graphs
import peft
import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, equal, errors
from hypothesis import given
from hypothesis import strategies as st
from models import CLASSES, same, tiny
from peft.helpers import rescale_adapter_scale
from torch.nn.parallel import DistributedDataParallel

import rooftile
from rooftile.bench.training import in_four_bits
from rooftile.layer import graphs
from rooftile.ops.attention import vendor

pytestmark = pytest.mark.filterwarnings("error:rooftile(?!.*save nothing)")


@pytest.fixture(autouse=True)
def _graphs(monkeypatch):
    if DEVICE.type == "cpu":
        emulated_graphs.install(monkeypatch)


def batch(*lengths, kind="right", seed=0):
    generator, longest = torch.Generator().manual_seed(seed + sum(lengths)), max(lengths)
    tokens = torch.randint(3, CLASSES, (len(lengths), longest), generator=generator).to(DEVICE)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    positions = torch.arange(longest, device=DEVICE)
    if kind in ("plain", "packed"):
        return inputs | ({"position_ids": (positions % 9).expand_as(tokens)} if kind == "packed" else {})
    mask = positions < torch.tensor(lengths, device=DEVICE)[:, None]
    mask = mask.flip(1) if kind == "left" else mask
    return inputs | {"attention_mask": mask.long(), "labels": tokens.where(mask & (mask.cumsum(1) > 1), -100)}


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def results(model, inputs, seed=0):
    model.zero_grad()
    torch.manual_seed(seed)
    (loss := model(**inputs).loss).backward()
    return {"loss": loss.detach()} | gradients(model)


def adapted(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig("CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).train()


def replayed(report):
    return any(entry.part == "graphs" for entry in report.ran)


def warmed(model, inputs=None, **options):
    """Patch the model, and call it until its layers are replayed."""
    report = rooftile.patch(model, **options)
    for _ in range(3):
        assert not replayed(report)
        results(model, inputs or batch(20, 11))
    assert replayed(report), report
    return report


MODELS = {
    "Qwen3": lambda: tiny("Qwen3"),
    "Qwen2, with biases": lambda: tiny("Qwen2").requires_grad_(False).apply(_train_all_but_key_biases),
    "Gemma3, with two kinds of layer": lambda: tiny("Gemma3Text", sliding_window=5),
    "Phi3, with packed weights": lambda: tiny("Phi3"),
    "LoRA": lambda: adapted(tiny("Qwen3")),
    "QLoRA": lambda: adapted(in_four_bits(tiny(hidden_size=64, intermediate_size=64), torch.float32)),
}


def _train_all_but_key_biases(module):
    """A bias on the keys gets a gradient of almost zero, which has no relative error."""
    for name, parameter in module.named_parameters():
        parameter.requires_grad_("k_proj.bias" not in name)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("checkpoint", [None, "mlp", "layers", "transformers'"])
def test_changing_batches(name, checkpoint):
    model, plain = MODELS[name](), MODELS[name]()
    if checkpoint == "transformers'":
        model.gradient_checkpointing_enable()
    report = warmed(model, checkpoint=None if checkpoint == "transformers'" else checkpoint)
    for inputs in batch(90, 70), batch(7, 30, kind="left"), batch(25, 25, kind="packed"), batch(12, kind="plain"):
        same(results(model, inputs), results(plain, inputs))
    assert not [entry for entry in report.fell_back if entry.part == "graphs"]


@given(st.lists(st.integers(4, 40), min_size=1, max_size=20), st.sampled_from(["right", "left", "packed", "plain"]))
@pytest.mark.slow
def test_any_batch(lengths, kind):
    model, inputs = tiny(num_hidden_layers=1), batch(*lengths, kind=kind)
    expected = results(model, inputs)
    warmed(model, inputs)
    same(results(model, inputs), expected)


def test_a_nan_does_not_stay_in_the_tail():
    model, plain = tiny(), tiny()
    warmed(model)
    poisoned = batch(100, kind="plain")
    embeddings = model.get_input_embeddings()(poisoned.pop("input_ids")).detach()
    embeddings[0, 80:] = torch.nan
    assert results(model, poisoned | {"inputs_embeds": embeddings.requires_grad_()})["loss"].isnan()
    same(results(model, batch(70, kind="plain")), results(plain, batch(70, kind="plain")))


@pytest.mark.parametrize("checkpoint", [None, "layers"])
def test_calls_in_any_order(checkpoint):
    def found(model):
        model.zero_grad()
        first, second = (model(**batch(20, 11, seed=seed)).loss for seed in (1, 2))
        for _ in range(3):
            with torch.no_grad():
                scored = model(**batch(15, 14, seed=3)).loss
        model(**batch(9, 8))
        first.backward(retain_graph=True)
        (second + first).backward()
        return {"first": first.detach(), "second": second.detach(), "scored": scored} | gradients(model)

    warmed(model := tiny(), checkpoint=checkpoint)
    same(found(model), found(tiny()))


def _assign(model):
    model.load_state_dict({name: 1.1 * x for name, x in model.state_dict().items()}, assign=True)


def _another_adapter(model):
    torch.manual_seed(1)
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    model.set_adapter("other")


def _new_memory(model):
    for parameter in model.parameters():
        parameter.data = 0.9 * parameter.data


CHANGES = {
    "assign": _assign,
    "new memory": _new_memory,
    "in place": lambda model: [parameter.data.mul_(0.9) for parameter in model.parameters()],
    "another adapter": _another_adapter,
    "scale": lambda model: [x.set_scale("default", 3) for x in model.modules() if hasattr(x, "set_scale")],
    "frozen": lambda model: model.base_model.model.model.layers[0].requires_grad_(False),
    "eps": lambda model: setattr(model.base_model.model.model.layers[1].input_layernorm, "variance_epsilon", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_is_baked_in(change):
    model, plain = adapted(tiny()), adapted(tiny())
    warmed(model)
    CHANGES[change](model), CHANGES[change](plain)
    expected = results(plain, batch(20, 11))
    for _ in range(4):
        same(results(model, batch(20, 11)), expected)


def test_a_scale_that_holds_for_one_forward():
    def found(model):
        for _ in range(3):
            model.zero_grad()
            with rescale_adapter_scale(model, 3.0):
                loss = model(**batch(20, 11)).loss
            loss.backward()
        return gradients(model)

    warmed(model := adapted(tiny()), checkpoint="layers")
    same(found(model), found(adapted(tiny())))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_training_with_accumulation(set_to_none):
    def trained(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            optimizer.zero_grad(set_to_none)
            for length in 10, 20:
                model(**batch(length, 5 + step)).loss.backward()
            optimizer.step()
        return model.state_dict()

    report = rooftile.patch(model := tiny())
    same(trained(model), trained(tiny()))
    assert replayed(report)


@pytest.mark.parametrize("checkpoint", [None, "layers", "transformers'"])
def test_dropout_draws_anew_and_backward_uses_the_same_masks(checkpoint):
    model, inputs = adapted(tiny("Phi3", resid_pdrop=0.2), lora_dropout=0.3), batch(20, 11)
    if checkpoint == "transformers'":
        model.gradient_checkpointing_enable()
    report = rooftile.patch(model, checkpoint="layers" if checkpoint == "layers" else None)
    eager = [results(model, inputs, seed) for seed in (1, 2)]
    assert not replayed(report) and eager[0]["loss"] != eager[1]["loss"]
    for seed, expected in zip((1, 2), eager, strict=True):
        same(results(model, inputs, seed), expected)
    assert replayed(report) and model(**inputs).loss != model(**inputs).loss


def test_under_autocast_a_replay_equals_an_eager_call_to_the_bit():
    model, inputs = tiny("Qwen3"), batch(20, 11)
    report, call = rooftile.patch(model), torch.autocast(DEVICE.type, torch.bfloat16)(model)

    def step():
        model.zero_grad()
        (loss := call(**inputs).loss).backward()
        return {"loss": loss.detach()} | {name: x for name, x in gradients(model).items() if "embed" not in name}

    first, *_, last = (step() for _ in range(4))
    equal(last, first)
    exact = results(plain := tiny("Qwen3"), inputs)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        theirs = errors(results(plain, inputs), exact)
    assert replayed(report) and max(errors(last, {x: exact[x] for x in last}).values()) <= 2 * max(theirs.values())


def test_hidden_states_and_hooks_on_layers_see_the_batch():
    def found(model):
        seen = []
        with model.model.layers[0].register_forward_hook(lambda _, args, output: seen.append(output)):
            for _ in range(4):
                output = model(**batch(20, 11), output_hidden_states=True)
        return *output.hidden_states, seen[-1]

    report = rooftile.patch(model := tiny())
    torch.testing.assert_close(found(model), found(tiny()))
    assert replayed(report)


def _under_hooks(model, **inputs):
    with torch.autograd.graph.save_on_cpu():
        return model(**inputs)


EAGER = {
    "experts": (lambda: tiny("Qwen3Moe"), {}, None, "calls modules of its own"),
    "offload": (tiny, {"checkpoint": "offload"}, None, "copies to the host"),
    "saved-tensor hooks": (tiny, {}, _under_hooks, "something else"),
}


@pytest.mark.parametrize("name", EAGER)
def test_what_a_graph_cannot_do_runs_eagerly_and_is_reported(name):
    make, options, call, reason = EAGER[name]
    report, expected = rooftile.patch(model := make(), **options), results(make(), batch(20, 11))
    for _ in range(4):
        model.zero_grad()
        (loss := (call(model, **batch(20, 11)) if call else model(**batch(20, 11))).loss).backward()
        same({"loss": loss.detach()} | gradients(model), expected)
    assert not replayed(report) and reason in str(report)


@pytest.mark.parametrize(("limit", "value"), [("MOST_CAPTURES", 2), ("MOST_SECONDS", 0), ("MOST_MEMORY", 0)])
def test_capturing_is_bounded(limit, value, monkeypatch):
    report = warmed(model := tiny())
    monkeypatch.setattr(graphs, limit, value)
    same(results(model, batch(90, 70)), results(tiny(), batch(90, 70)))
    assert "run eagerly" in str(report)


@pytest.mark.parametrize("options", [{"graphs": False}, {}], ids=["turned off", "bound by the GPU"])
def test_no_graphs(options, monkeypatch):
    monkeypatch.setattr(graphs, "HOST_BOUND_WORK", graphs.HOST_BOUND_WORK if options else 1)
    report = rooftile.patch(model := tiny(), **options)
    for _ in range(4):
        results(model, batch(20, 11))
    assert not replayed(report) and not report.fell_back


def test_copies_and_threads():
    warmed(model := tiny())
    batches = [batch(20, 11, seed=seed) for seed in range(8)]
    expected = [results(tiny(), inputs) for inputs in batches]
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        same(results(twin, batches[0]), expected[0])

    def found(inputs):
        loss, weight = model(**inputs).loss, model.model.layers[0].mlp.up_proj.weight
        return {"loss": loss.detach(), "model.layers.0.mlp.up_proj.weight": torch.autograd.grad(loss, weight)[0]}

    with ThreadPoolExecutor(3) as pool:
        for ours, theirs in zip(pool.map(found, batches), expected, strict=True):
            same(ours, {name: theirs[name] for name in ours})


def test_a_weight_that_changes_before_backward_is_an_error():
    warmed(model := tiny())
    loss = model(**batch(20, 11)).loss
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("checkpoint", [None, "layers"])
def test_abandoned_steps_leave_no_memory_behind(checkpoint):
    warmed(model := tiny(), checkpoint=checkpoint)
    gc.collect()
    gc.disable()
    try:
        used = []
        for step in range(24):
            loss = model(**batch(20, 5 + step % 6)).loss
            if step % 3:
                loss.backward()
            del loss
            used.append(torch.cuda.memory_allocated())
    finally:
        gc.enable()
    assert used[-1] == used[5]


def under_ddp(name, as_views):
    def own_batch(rank, call):
        return batch(20 + 60 * rank, 11 + call, seed=rank)

    model, plain, ranks = MODELS[name](), MODELS[name](), dist.get_world_size()
    with pytest.MonkeyPatch.context() as monkeypatch:
        if DEVICE.type == "cpu":
            emulated_graphs.install(monkeypatch)
        report, wrapped = rooftile.patch(model), DistributedDataParallel(model, gradient_as_bucket_view=as_views)
        for call in 0, 2, 4:
            model.zero_grad()
            with wrapped.no_sync():
                wrapped(**own_batch(dist.get_rank(), call)).loss.backward()
            wrapped(**own_batch(dist.get_rank(), call + 1)).loss.backward()
    (sum(plain(**own_batch(rank, call)).loss for rank in range(ranks) for call in (4, 5)) / ranks).backward()
    same(gradients(model), gradients(plain))
    assert replayed(report), report


@pytest.mark.parametrize("ranks", [2], indirect=True)
@pytest.mark.parametrize(("name", "as_views"), [("Qwen3", True), ("LoRA", False)])
@pytest.mark.thin
def test_ddp_with_accumulation_and_a_size_for_each_rank(name, as_views, ranks):
    ranks.run(under_ddp, name, as_views, backend="torch" if DEVICE.type == "cpu" else "triton")


@pytest.mark.parametrize("with_graphs", [False, True])
def test_a_users_capture_runs_pytorchs_attention_only_if_the_warm_up_did(with_graphs, monkeypatch):
    model, inputs = tiny(), batch(9, 9, kind="plain")
    expected = results(model, inputs)
    monkeypatch.setattr(vendor, "_warm_calls", set())
    monkeypatch.setattr(vendor, "attend", attend := Mock(wraps=vendor.attend))
    rooftile.patch(model, graphs=with_graphs)
    results(model, inputs)
    assert attend.called != with_graphs
    attend.reset_mock()
    monkeypatch.setattr(torch.get_device_module(DEVICE), "is_current_stream_capturing", lambda: True, raising=False)
    same(results(model, inputs), expected)
    assert attend.called != with_graphs
