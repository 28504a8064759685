"""`sample`, against the unpatched model's `generate` and its logits."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import emulated_graphs
import peft
import pytest
import torch
import transformers
from harness import DEVICE, close, equal, error
from models import CLASSES, tiny, with_experts, with_mamba

import rooftile
from rooftile.bench.training import in_four_bits
from rooftile.runtime import memory
from rooftile.sampling import cache, wave

pytestmark = pytest.mark.filterwarnings("error:rooftile")


@pytest.fixture
def graphs(monkeypatch):
    if DEVICE.type == "cpu":
        emulated_graphs.install(monkeypatch)


def prompts(side="left", lengths=(9, 4, 1)):
    """The last prompt repeats the first."""
    rows = [torch.randint(3, CLASSES, (n,), generator=torch.Generator().manual_seed(n)) for n in (*lengths, lengths[0])]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, 0, side).to(DEVICE)
    return ids, ids.sign()


def adapted(model, **options):
    config = peft.LoraConfig("CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).train()


def greedy(model, count=12, **options):
    ids, mask = prompts()
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None} | options
    return model.generate(input_ids=ids, attention_mask=mask, **settings)[:, ids.shape[1] :]


def scored(model, found, samples=1, temperature=1.0):
    """Return the tokens' log-probabilities in a training pass."""
    ids, mask = (x.repeat_interleave(samples, 0) for x in prompts())
    ids, mask = torch.cat([ids, found.tokens], 1), torch.cat([mask, found.mask], 1)
    logits = model(input_ids=ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits.float()
    logprobs = (logits[:, -found.tokens.shape[1] - 1 : -1] / temperature).log_softmax(2)
    return logprobs.gather(2, found.tokens[..., None])[..., 0].detach() * found.mask


def seeded(seed=0):
    return torch.Generator(DEVICE).manual_seed(seed)


MODELS = {
    "Llama": tiny,
    "Qwen3": lambda: tiny("Qwen3"),
    "windows": lambda: tiny("Gemma3Text", sliding_window=5),
    "softcaps": lambda: tiny("Gemma2", attn_implementation="eager", attn_logit_softcapping=0.5, sliding_window=5),
    "sinks and experts": lambda: with_experts("GptOss", sliding_window=5, output_router_logits=False),
    "experts": lambda: with_experts("Qwen3Moe"),
    "a logit scale, and parallel layers": lambda: tiny("Cohere"),
    "latent attention": lambda: tiny("DeepseekV3"),
    "LoRA": lambda: adapted(tiny("Qwen3")),
    "QLoRA": lambda: adapted(in_four_bits(tiny(hidden_size=64, intermediate_size=64), torch.float32)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_likeliest_tokens_are_those_of_generate(name, side, graphs):
    plain, report = MODELS[name](), rooftile.patch(model := MODELS[name]())
    plain.config.output_router_logits = False
    found = rooftile.sample(model, *prompts(side), max_new_tokens=12, top_k=1, eos_token_id=[])
    equal(found.tokens, greedy(plain))
    assert error(found.logprobs, scored(plain, found)) < 1e-5 and found.mask.all()
    assert "sample" in {entry.part for entry in report.ran}
    assert "from CUDA graphs" in str(report) or ("experts" in name and DEVICE.type == "cpu"), report
    equal(greedy(model.eval(), output_router_logits=False) if "experts" in name else greedy(model), greedy(plain))


@pytest.mark.parametrize("name", ["LoRA", pytest.param("sinks and experts", marks=pytest.mark.slow)])
def test_with_our_kernels(name, kernels, launches):
    rooftile.patch(model := MODELS[name](), graphs=False)
    found = rooftile.sample(model, *prompts(), max_new_tokens=3, top_k=1, eos_token_id=[])
    equal(found.tokens, greedy(MODELS[name](), 3))
    assert {"_splits", "_join"} <= {name for name, *_ in launches}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_logprobs_are_tempered_and_unfiltered(checkpointing, graphs):
    report = rooftile.patch(model := tiny())
    if checkpointing:
        model.gradient_checkpointing_enable()
    found = rooftile.sample(model, *prompts(), max_new_tokens=20, num_samples=3, temperature=0.7, top_k=9, top_p=0.9)
    assert error(found.logprobs, scored(tiny(), found, 3, 0.7)) < 1e-5 and len(found.tokens.unique(dim=0)) == 12
    assert model.training and not found.logprobs.requires_grad and "from CUDA graphs" in str(report)


@pytest.mark.parametrize("name", ["Qwen3", "LoRA"])
def test_under_autocast(name, graphs):
    rooftile.patch(model := MODELS[name]())
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found = rooftile.sample(model, *prompts(), max_new_tokens=20, num_samples=4)
        theirs = scored(MODELS[name](), found, 4)
    exact = scored(MODELS[name](), found, 4)
    assert error(found.logprobs, exact) <= 2 * error(theirs, exact)


FILTERS = [{}, {"temperature": 0.3}, {"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.4}, {"top_p": 0.0}, {"top_k": 999}]
FILTERS += [{"temperature": 1.5, "top_k": 20, "top_p": 0.7, "min_p": 0.5}]


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_frequencies_follow_the_filtered_distribution(filters):
    model, ids, draws = tiny(vocab_size=300), prompts()[0][:1], 20000
    scores = model(ids).logits[:, -1].detach()
    for name, value in filters.items():
        kind = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}[name]
        scores = getattr(transformers, f"{kind}LogitsWarper")(value)(ids, scores)
    expected = scores.softmax(1)[0] * draws
    rooftile.patch(model)
    found = rooftile.sample(model, ids, max_new_tokens=1, num_samples=draws, generator=seeded(), **filters)
    counts = found.tokens[:, 0].bincount(minlength=300)
    assert not counts[expected == 0].any() and ((counts - expected).abs() <= 5 * expected.sqrt() + 2).all()


def test_a_seed_repeats_in_any_waves_and_with_or_without_graphs(graphs, monkeypatch):
    def sampled(seed, **options):
        report = rooftile.patch(model := tiny(), **options)
        state = torch.get_rng_state()
        found = rooftile.sample(model, *prompts(), max_new_tokens=10, num_samples=2, generator=seeded(seed))
        assert state.equal(torch.get_rng_state())
        return found.tokens.tolist(), report.work.tokens_computed

    first, work = sampled(1)
    assert first == sampled(1, graphs=False)[0] != sampled(2)[0] and work == 9 + 4 + 1 + 8 * 9
    in_waves, more_work = sampled(1, memory_limit=1)
    assert in_waves == first and more_work > work
    monkeypatch.setattr(wave, "PREFILL_TOKENS", 5)
    assert sampled(1) == (first, work)


@pytest.mark.parametrize("ends", [None, list(range(3, 8))], ids=str)
def test_rows_end(ends, graphs):
    model = tiny()
    model.generation_config.eos_token_id = [5, 6, 9]
    report, listed = rooftile.patch(model), torch.tensor([5, 6, 9] if ends is None else ends, device=DEVICE)
    found = rooftile.sample(model, *prompts(), max_new_tokens=80, num_samples=32, eos_token_id=ends)
    is_end = torch.isin(found.tokens, listed) & (found.mask == 1)
    equal(found.mask, (is_end.cumsum(1) - is_end.long() == 0).long())
    assert found.mask[:, -1].any() and not (found.tokens * (1 - found.mask)).any()
    assert error(found.logprobs, scored(tiny(), found, 32)) < 1e-5
    assert report.work.tokens_computed < 0.6 * found.mask.numel()


def test_one_end_token():
    rooftile.patch(model := tiny())
    expected = greedy(tiny(), eos_token_id=(end := int(greedy(tiny())[0, 3])), pad_token_id=0)
    equal(rooftile.sample(model, *prompts(), max_new_tokens=12, top_k=1, eos_token_id=end).tokens, expected)


def test_it_reads_the_weights_and_the_adapter_of_the_moment(graphs):
    rooftile.patch(model := adapted(tiny()))
    likeliest = lambda: rooftile.sample(model, *prompts(), max_new_tokens=12, top_k=1, eos_token_id=[]).tokens  # noqa: E731
    before, optimizer = likeliest(), torch.optim.SGD(model.parameters(), 5.0)
    model(prompts()[0], labels=prompts()[0]).loss.backward()
    optimizer.step()
    equal(likeliest(), greedy(model))
    assert not likeliest().equal(before)
    with model.disable_adapter():
        equal(likeliest(), greedy(tiny()))


def test_an_adapter_is_not_merged_into_16_bits():
    """Each row of the weight is 1 and -1 in turn, and the adapter adds 0.001 to each entry. Its input is all ones."""
    model = tiny(hidden_size=1024, num_hidden_layers=1).bfloat16()
    model = peft.get_peft_model(model, peft.LoraConfig(r=1, lora_alpha=1, target_modules=["v_proj"]))
    decoder, attention = model.get_decoder(), model.get_decoder().layers[0].self_attn
    with torch.no_grad():
        for ones in decoder.embed_tokens, decoder.layers[0].input_layernorm, attention.v_proj.lora_A.default:
            ones.weight.fill_(1)
        attention.v_proj.base_layer.weight.copy_(torch.tensor([1, -1]).repeat(512))
        attention.v_proj.lora_B.default.weight.fill_(0.001)
    rooftile.patch(model, graphs=False)
    values, attend = [], cache.Cache.attend
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache.Cache, "attend", lambda *args: values.append(args[-1]) or attend(*args))
        rooftile.sample(model, *prompts(), max_new_tokens=2)
    close(torch.cat([x.flatten() for x in values]), 1.024, rel=0.01)


def test_a_step_that_cannot_be_captured_runs_eagerly(graphs):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    report = rooftile.patch(model := tiny(rope_parameters=rope))
    found = rooftile.sample(model, *prompts(), max_new_tokens=12, top_k=1, eos_token_id=[])
    equal(found.tokens, greedy(tiny(rope_parameters=rope)))
    assert "sampling runs eagerly" in str(report) and torch.rand(1, device=DEVICE).isfinite()


def test_two_threads_on_one_model():
    rooftile.patch(model := tiny())

    def sampled(seed):
        return rooftile.sample(model, *prompts(), max_new_tokens=10, generator=seeded(seed)).tokens.tolist()

    expected = [sampled(seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(sampled, range(6))) == expected


def test_the_cache_is_freed_at_once(graphs, monkeypatch):
    rooftile.patch(model := tiny())
    caches, begin = [], cache.Cache.begin
    monkeypatch.setattr(cache.Cache, "begin", lambda self, call: caches.append(weakref.ref(self)) or begin(self, call))
    rooftile.sample(model, *prompts(), max_new_tokens=6)
    gc.collect()
    gc.disable()
    try:
        used = memory.of(DEVICE).used
        rooftile.sample(model, *prompts(), max_new_tokens=6)
        assert caches and not any(x() for x in caches) and memory.of(DEVICE).used == used
    finally:
        gc.enable()


def test_a_wave_that_runs_out_of_memory_is_halved(monkeypatch):
    rooftile.patch(model := tiny())
    expected, run = (
        rooftile.sample(model, *prompts(), max_new_tokens=5, num_samples=2, generator=seeded()),
        wave.Wave.run,
    )

    def run_if_small(self):
        if len(self._uniforms) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(self)

    monkeypatch.setattr(wave.Wave, "run", run_if_small)
    equal(
        rooftile.sample(model, *prompts(), max_new_tokens=5, num_samples=2, generator=seeded()).tokens, expected.tokens
    )


def test_logits_of_nan_are_an_error():
    rooftile.patch(model := tiny())
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(RuntimeError, match="logits hold NaN"):
        rooftile.sample(model, *prompts(), max_new_tokens=3)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens must be"),
        ({"max_new_tokens": 56}, ValueError, "take 65 positions, and the model has 64"),
        ({"input_ids": torch.ones(4, 70).long(), "attention_mask": None}, ValueError, "the model has 64"),
        ({"num_samples": 1.5}, TypeError, "num_samples must be an int"),
        ({"temperature": 0}, ValueError, "pass top_k=1"),
        ({"temperature": -1.0}, ValueError, "temperature must be"),
        ({"top_k": -1}, ValueError, "top_k must be"),
        ({"top_p": 1.5}, ValueError, "top_p must be"),
        ({"min_p": float("nan")}, ValueError, "min_p must be"),
        ({"eos_token_id": "2"}, TypeError, "eos_token_id must be an int"),
        ({"generator": 0}, TypeError, "generator must be"),
        ({"input_ids": torch.ones(4, 9)}, TypeError, "input_ids must have dtype"),
        ({"input_ids": torch.ones(9).long()}, ValueError, r"shape \(batch, length\)"),
        ({"input_ids": torch.full((4, 9), CLASSES)}, ValueError, "between 0 and 49"),
        ({"attention_mask": torch.ones(4, 8)}, ValueError, "attention_mask must have shape"),
        ({"attention_mask": torch.zeros(4, 9)}, ValueError, "each prompt needs a token"),
        ({"model": "a name"}, TypeError, "model must be a torch.nn.Module"),
    ],
)
def test_bad_arguments_raise_before_any_work(change, kind, message):
    report, (ids, mask) = rooftile.patch(model := tiny(max_position_embeddings=64)), prompts()
    with pytest.raises(kind, match=message):
        rooftile.sample(**{"model": model, "input_ids": ids, "attention_mask": mask, "max_new_tokens": 3} | change)
    assert not report.ran


def _hooked():
    (model := tiny()).model.norm.register_forward_hook(lambda *_: None)
    return model


UNSUITED = {
    "a hook watches": _hooked,
    "it has dropout": lambda: tiny(attention_dropout=0.1),
    "mixes tokens": with_mamba,
    "not patched": lambda: tiny("Mamba"),
    "virtual tokens": lambda: peft.get_peft_model(tiny(), peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2)),
    "not a causal language model": lambda: tiny().model,
}


@pytest.mark.parametrize("reason", UNSUITED)
def test_a_model_that_we_cannot_serve_is_an_error_that_says_why(reason):
    rooftile.patch(model := UNSUITED[reason]())
    with pytest.raises(ValueError, match=reason):
        rooftile.sample(model, *prompts(), max_new_tokens=3)


def test_the_likeliest_token_is_the_first_among_equals():
    model = tiny().eval()
    torch.nn.init.zeros_(model.lm_head.weight)
    rooftile.patch(model)
    assert not rooftile.sample(model, *prompts(), max_new_tokens=4, top_k=1, num_samples=3).tokens.any()


def test_weights_that_were_made_in_inference_mode():
    with torch.inference_mode():
        model = tiny().eval()
    rooftile.patch(model)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert rooftile.sample(model, *prompts(), max_new_tokens=2, eos_token_id=[]).mask.all()
