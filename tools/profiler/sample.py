"""Time `rooftile.sample` on the grpo job's model, beside its floor, `generate` and transformers' continuous batching.

A token's time is the difference between two lengths of completion, so it leaves out the prompts and the capture.
"""

import time
from functools import partial

import torch
import transformers

import rooftile
from rooftile.bench import timing, training
from rooftile.bench.steps import kernels
from rooftile.bench.trainers.jobs import JOBS, SAMPLES
from rooftile.runtime.devices import default_device

DEVICE = default_device()
JOB = JOBS["grpo"].tiny() if DEVICE.type == "cpu" else JOBS["grpo"]


def new_model():
    torch.manual_seed(0)
    with DEVICE:
        config = JOB.architecture.config(*JOB.sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return training.with_lora(model, init_lora_weights=False).eval()


def ours(model, ids, count):
    rooftile.sample(model, ids, max_new_tokens=count, num_samples=SAMPLES, eos_token_id=[])


def settings(count):
    return transformers.GenerationConfig(max_new_tokens=count, do_sample=True, top_k=0, eos_token_id=-1, pad_token_id=0)


def generate(model, ids, count):
    rows = ids.repeat_interleave(SAMPLES, 0)
    model.generate(input_ids=rows, attention_mask=torch.ones_like(rows), generation_config=settings(count))


def continuous_batching(model, ids, count):
    rows = ids.repeat_interleave(SAMPLES, 0).tolist()
    # Its cache gets room for all the rows at once, and not most of the card.
    cache = transformers.ContinuousBatchingConfig(num_blocks=2 * len(rows) * (1 + (JOB.prompt + JOB.answer) // 256))
    cache.max_batch_tokens = 4 * JOB.prompt
    outputs = model.generate_batch(rows, settings(count), cache, progress_bar=False, persistent_manager=True)
    assert [len(x.generated_tokens) for x in outputs.values()] == [count] * len(rows)


def seconds(function, *args):
    timing.synchronize(DEVICE)
    start = time.perf_counter()
    function(*args)
    timing.synchronize(DEVICE)
    return time.perf_counter() - start


def floor_ms(model, ids, own_tokens):
    """Return the time to read the weights, each prompt's keys and values once, and each row's own."""
    config, ceilings = model.config, timing.measure_ceilings(DEVICE, torch.bfloat16, 0.05)
    slot = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    read = sum(x.nbytes for x in model.parameters()) + slot * (ids.numel() + len(ids) * SAMPLES * own_tokens)
    return 1e3 * read / ceilings.bytes_per_s


WAYS = {function.__name__: function for function in (ours, generate, continuous_batching)}


def configure(parser):
    parser.add_argument("ways", nargs="*", default=list(WAYS), help=f"any of {', '.join(WAYS)} (default: all)")
    parser.add_argument("--kernels", action="store_true", help="list where our GPU time goes")


def run(args):
    model, (few, many) = new_model(), (max(2, JOB.answer // 8), JOB.answer)
    ids = torch.randint(1, JOB.sizes[2], (JOB.examples_per_step, JOB.prompt), device=DEVICE)
    print(f"floor: {floor_ms(model, ids, (few + many) / 2):.3f} ms a token")
    for name in args.ways:
        rooftile.patch(model) if name == "ours" else rooftile.unpatch(model)
        WAYS[name](model, ids, many if name == "ours" else few)
        repeats = range(3 if name == "ours" else 1)
        short, long = (min(seconds(WAYS[name], model, ids, count) for _ in repeats) for count in (few, many))
        print(f"{name}: {1e3 * (long - short) / (many - few):.3f} ms a token; {1e3 * long:.0f} ms in all", flush=True)
        if name == "ours" and args.kernels:
            found = kernels.by_name(partial(ours, model, ids, many), DEVICE)
            print("For each token:", *kernels.slowest(found, 24, many), sep="\n")
