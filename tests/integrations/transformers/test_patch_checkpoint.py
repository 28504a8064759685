"""`patch(checkpoint=...)`, against the same model with none."""

import copy
import gc
import inspect
import pickle
import warnings
import weakref
from collections import Counter
from contextlib import suppress

import peft
import pytest
import torch
import transformers
from harness import DEVICE, errors, matmul_work, memory_of
from models import batch, loaded, patched, results, same, tiny, trainer, with_experts

import rooftile
from rooftile.bench.training import in_four_bits
from rooftile.checkpointing import chunks, replay
from rooftile.integrations.transformers import fp8
from rooftile.runtime.devices import fp8_formats

pytest_plugins = ["patch_fixtures"]
pytestmark = [pytest.mark.filterwarnings("error:rooftile"), pytest.mark.usefixtures("too_large_for_graphs")]
LEVELS = "mlp", "layers", "offload"
# Two rows of 20 tokens make three chunks.
LONG = batch(20)
PADDED = {"attention_mask": (torch.arange(20, device=DEVICE) < torch.tensor([[20], [15]], device=DEVICE)).long()}
PADDED["labels"] = LONG["labels"].where(PADDED["attention_mask"] > 0, -100)
PACKED = {"position_ids": (torch.arange(20, device=DEVICE) % 7).expand(2, -1)}
# What PyTorch's attention saves in fp32 differs between devices.
OUR_ATTENTION = {"attn_implementation": "eager"}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "ELEMENTS", 16 * 48)


def adapted(model, **options):
    torch.manual_seed(0)
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", **options))


def seeded(model, **changes):
    torch.manual_seed(1)
    return results(model, **LONG | changes)


def ran(report):
    return {entry.note for entry in report.ran if entry.part == "checkpoint"}


JOBS = {
    "dense": (lambda: tiny("Qwen3"), {}),
    "padded": (lambda: tiny("Qwen3"), PADDED),
    "packed": (tiny, PACKED),
    "norm after the MLP": (lambda: tiny("Gemma3Text", sliding_window=4), {}),
    "dropout": (lambda: tiny("Phi3", resid_pdrop=0.2), {}),
    "lora": (lambda: adapted(tiny("Qwen3"), lora_dropout=0.3), {}),
    "lora on attention": (lambda: adapted(tiny(), target_modules=["q_proj", "v_proj"]), PACKED),
    "qlora": (lambda: adapted(in_four_bits(tiny(hidden_size=64, intermediate_size=64), torch.float32)), {}),
    "shared experts": (lambda: with_experts("Qwen2Moe", qkv_bias=False), {}),
    "lora on experts": (
        lambda: adapted(with_experts("GptOss"), target_modules=[], target_parameters=["experts.down_proj"]),
        PADDED,
    ),
}


def compare(job, level):
    make, changes = JOBS[job]
    expected, model = seeded(patched(make()), **changes), make()
    report = rooftile.patch(model, checkpoint=level)
    same(seeded(model, **changes), expected)
    return ran(report)


@pytest.mark.parametrize("level", ["layers", "offload"])
@pytest.mark.parametrize("job", JOBS)
def test_loss_and_gradients(job, level):
    assert {level, "MLP in chunks"} <= compare(job, level)


@pytest.mark.parametrize("level", ["mlp", "offload"])
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow
def test_loss_and_gradients_on_the_kernels(job, level, kernels):
    assert compare(job, level) == {level, *([] if level == "mlp" else ["attention runs once", "MLP in chunks"])}


def test_cheap_results_are_recomputed(kernels, launches):
    model, plain = (tiny("Qwen3", num_hidden_layers=1, **OUR_ATTENTION) for _ in range(2))
    report = rooftile.patch(model, checkpoint="mlp")
    same(results(model), results(plain))
    counts = Counter(name for name, *_ in launches)
    assert (ran(report), counts["_rms_forward"], counts["_normed_rope"], counts["_glu"]) == ({"mlp"}, 3 + 2, 3, 2)


@pytest.mark.parametrize("family", ["Llama", "OPT", "Mamba", "GPTNeoX", "Lfm2"])
@pytest.mark.filterwarnings("ignore:rooftile.*dropout")
def test_any_model_equals_the_unpatched_one(family):
    plain, model = (tiny(family, attention_dropout=0.2) for _ in range(2))
    report = rooftile.patch(model, checkpoint="offload")
    same(seeded(model, use_cache=None), seeded(plain))
    assert "offload" in ran(report)


@pytest.mark.parametrize("level", ["mlp", "layers"])
@pytest.mark.slow
def test_under_autocast(level, kernels):
    def found(model):
        return results(model, torch.autocast(DEVICE.type, torch.bfloat16)(model), **LONG)

    exact, model = results(tiny("Qwen3"), **LONG), patched(tiny("Qwen3"), checkpoint=level)
    ours, theirs = errors(found(model), exact), errors(found(tiny("Qwen3")), exact)
    assert all(ours[name] <= 2 * max(theirs.values()) for name in ours)


@pytest.mark.skipif(not fp8_formats(DEVICE), reason="this device has no FP8")
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.slow
def test_fp8(level, lora, kernels, monkeypatch):
    """The MLP runs in one chunk, since each chunk would have its own scales."""
    monkeypatch.setattr(fp8, "BREAK_EVEN", 0)
    monkeypatch.setattr(chunks, "ELEMENTS", 2**20)
    model, other = (
        (adapted if lora else copy.copy)(tiny("Qwen3", num_hidden_layers=1, **OUR_ATTENTION)) for _ in range(2)
    )
    report = rooftile.patch(model, fp8=True, checkpoint=level)
    same(seeded(model), seeded(patched(other, fp8=True)))
    assert level == "mlp" or "MLP in chunks" in ran(report)


def layer_work(model):
    """Count the multiplications in one pass over the layers, and those of the down projections alone."""
    weights = {name: p.numel() * 40 for name, p in model.model.layers.named_parameters() if p.dim() == 2}
    return sum(weights.values()), sum(x for name, x in weights.items() if "down" in name)


@pytest.mark.parametrize(
    ("family", "level", "theirs"),
    [("Llama", "mlp", "not reentrant"), ("Llama", "layers", "reentrant"), ("Gemma3Text", "offload", None)],
)
@pytest.mark.slow
def test_what_runs_again(family, level, theirs, kernels, launches):
    model, other = patched(tiny(family), checkpoint=level), patched(tiny(family))
    if theirs:
        model.gradient_checkpointing_enable({"use_reentrant": theirs == "reentrant"})
    whole, down = layer_work(model)
    baseline = matmul_work(lambda: seeded(other, **PACKED))
    attention = Counter(name for name, *_ in launches)["_attend"]
    launches.clear()
    assert matmul_work(lambda: seeded(model, **PACKED)) - baseline == (0 if level == "mlp" else whole - down)
    assert Counter(name for name, *_ in launches)["_attend"] == attention == 2
    assert all(layer.gradient_checkpointing == bool(theirs) for layer in model.model.layers)


def test_the_vendors_attention_runs_once():
    model = patched(tiny().to(torch.float32 if DEVICE.type == "cpu" else torch.bfloat16), checkpoint="layers")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        results(model)
    names = [event.name for event in trace.events() if event.name.startswith("aten::_scaled_dot_product")]
    # The profiler counts each call as it enters, and again if it goes on to its kernel.
    assert Counter("backward" in name for name in names) == {False: 2 * 2 + 2, True: 2}


@pytest.mark.parametrize(
    ("level", "per_token"),
    # A layer saves both norms' inputs, q and k before their norms, v, attention's output, gate and up.
    [("mlp", 2 * 32 + 48 + 16 + 32 + 2 * 48), ("layers", 32 + 32)],
)
@pytest.mark.slow
def test_what_a_layer_keeps(level, per_token, kernels):
    def kept(layers):
        model = patched(tiny("Qwen3", num_hidden_layers=layers, **OUR_ATTENTION), checkpoint=level).model
        return memory_of(lambda: model(batch(64)["input_ids"]))[0]

    # Attention also keeps a number for each head, and a checkpoint the random generator's state.
    assert per_token <= (kept(2) - kept(1)) / (128 * 4) <= per_token + 12


@pytest.mark.parametrize("level", ["layers", "offload"])
def test_two_forwards_and_two_backwards(level):
    def twice(model):
        loss = model(**LONG).loss + model(**batch()).loss
        loss.backward(retain_graph=True)
        loss.backward()
        return {name: p.grad for name, p in model.named_parameters()}

    same(twice(patched(tiny(), checkpoint=level)), twice(tiny()))


@pytest.mark.parametrize("ending", ["backward", "none", "error in forward", "error in backward"])
def test_nothing_outlives_a_step(ending, monkeypatch):
    model, made, start = patched(tiny(), checkpoint="offload"), weakref.WeakSet(), replay.Replay.__init__
    monkeypatch.setattr(replay.Replay, "__init__", lambda self, *args: made.add(self) or start(self, *args))

    def fail(*_):
        raise KeyError

    def watch(layer, args, output):
        if ending == "error in forward":
            fail()
        if ending == "error in backward":
            args[0].register_hook(fail)

    def step():
        with model.model.layers[1].register_forward_hook(watch):
            loss = model(**LONG).loss
        assert len(made) == 2
        if ending != "none":
            loss.backward()

    gc.disable()
    try:
        with suppress(KeyError):
            step()
        # A GPU's autograd thread lets go of a failed pass by the time that it has run another.
        torch.ones(1, device=DEVICE, requires_grad=True).sum().backward()
        assert not made
    finally:
        gc.enable()
    same(seeded(model), seeded(tiny()))


def test_a_step_can_be_tried_again_while_its_error_is_held():
    model = patched(tiny(), checkpoint="layers")
    with (
        model.model.layers[1].mlp.register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError) as held,
    ):
        model(**LONG)
    same(seeded(model), seeded(tiny()))
    assert held.traceback


@pytest.mark.slow
def test_a_trainer_with_its_own_checkpointing(tmp_path, fresh_accelerate):
    plain, model = loaded(tmp_path), loaded(tmp_path)
    report = rooftile.patch(model, checkpoint="offload")
    for x in plain, model:
        trainer(x, tmp_path, {"gradient_checkpointing": True}).train()
    same(model.state_dict(), plain.state_dict())
    assert "MLP in chunks" in ran(report)


def under_hooks(model, **inputs):
    with torch.autograd.graph.save_on_cpu():
        return model(**inputs)


@pytest.mark.parametrize(
    ("call", "reason"),
    [(lambda model, **x: model(**x | {"use_cache": True}), "fills a cache"), (under_hooks, "something else")],
)
def test_it_says_when_it_does_not_run(call, reason):
    report = rooftile.patch(model := tiny(), checkpoint="layers")
    with pytest.warns(UserWarning, match=reason):
        same(results(model, lambda **inputs: call(model, **inputs)), results(tiny()))
    assert not ran(report)


@pytest.mark.parametrize("name", ["past_key_values", "cache"])
def test_a_given_cache_leaves_transformers_checkpointing_on(name):
    report = rooftile.patch(model := tiny(), checkpoint="layers")
    if name == "cache" and name not in inspect.signature(model.forward).parameters:
        pytest.skip("this transformers has only the older name")
    model.gradient_checkpointing_enable()
    cache = transformers.DynamicCache()
    with warnings.catch_warnings(record=True, action="always") as caught:
        same(results(model, **{name: cache}), results(tiny()))
    # A layer that transformers checkpoints does not write to the cache. Version 5.17 takes it away before we see it.
    assert cache.get_seq_length() == 0
    assert bool(ran(report)) != any("patched checkpoint is not fused" in str(x.message) for x in caught)


def test_a_watched_mlp_is_not_cut():
    rooftile.patch(model := tiny(), checkpoint="layers")
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, output: output.flip(1))
    (plain := tiny()).model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, output: output.flip(1))
    with pytest.warns(UserWarning, match="does not run in chunks"):
        same(seeded(model), seeded(plain))


def test_copies_generation_and_undoing():
    model, expected, prompt = patched(tiny(), checkpoint="offload"), results(tiny()), batch()["input_ids"]
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        same(results(other), expected)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.eval().generate(prompt, **options), tiny().eval().generate(prompt, **options))
    rooftile.unpatch(model)
    assert not any("forward" in vars(x) for x in model.modules())


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_compiled_model_is_still_checkpointed(whole):
    report = rooftile.patch(model := tiny(), checkpoint="layers")
    for part in [model] if whole else model.model.layers:
        part.compile(backend="aot_eager")
    same(results(model), results(tiny()))
    assert "MLP in chunks" in ran(report)


@pytest.mark.parametrize("level", [True, "all"])
def test_a_wrong_level_changes_nothing(level):
    report = rooftile.patch(model := tiny())
    with pytest.raises(ValueError, match="checkpoint must be one of 'mlp', 'layers', 'offload'"):
        rooftile.patch(model, checkpoint=level)
    results(model)
    assert report.ran
