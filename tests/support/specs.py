"""The ops that the shared suite runs. A new op adds a row."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from harness import DEVICE, labels, randn

import rooftile
from rooftile.ops.activation import reference as activation
from rooftile.ops.attention import reference as attention
from rooftile.ops.convolution import reference as convolution
from rooftile.ops.cross_entropy import reference as cross_entropy
from rooftile.ops.decoding.places import places_of
from rooftile.ops.divergence import reference as divergence
from rooftile.ops.glu import reference as glu
from rooftile.ops.group_norm import reference as group_norm
from rooftile.ops.grpo import reference as grpo
from rooftile.ops.layer_norm import reference as layer_norm
from rooftile.ops.logprobs import reference as logprobs
from rooftile.ops.lora import reference as lora
from rooftile.ops.lora.four_bits import Codebook, Format
from rooftile.ops.moe import reference as moe
from rooftile.ops.norm import reference as norm
from rooftile.ops.rope import reference as rope
from rooftile.ops.softmax import reference as softmax
from rooftile.ops.tvd import reference as tvd


class Spec(NamedTuple):
    function: Callable
    reference: Callable
    # (leading shape, width, dtype) -> tensor arguments by name
    inputs: Callable
    # The op's name in the table of back ends.
    dispatched_as: str


def logits(rows, classes, dtype):
    return {"input": randn(*rows, classes, dtype=dtype, scale=3), "target": labels(rows, classes)}


def head(rows, classes, dtype, hidden=40, bias=False):
    inputs = {
        "input": randn(*rows, hidden, dtype=dtype),
        "linear_weight": randn(classes, hidden, dtype=dtype, scale=2 / hidden**0.5),
        "target": labels(rows, classes),
    }
    return inputs | ({"linear_bias": randn(classes, dtype=dtype)} if bias else {})


def adapted(rows, width, dtype, outputs=24, rank=5):
    """Make a LoRA layer's inputs. The adapter is at least fp32 whatever the layer's dtype, as in PEFT."""
    wide = torch.promote_types(dtype, torch.float32)
    return {
        "input": randn(*rows, width, dtype=dtype),
        "weight": randn(outputs, width, dtype=dtype, scale=width**-0.5),
        "lora_a": randn(rank, width, dtype=wide, scale=width**-0.5),
        "lora_b": randn(outputs, rank, dtype=wide, scale=0.3),
        "bias": randn(outputs, dtype=dtype),
    }


def routed(rows, width, dtype, experts=3, chosen=2, inner=24):
    return {
        "input": randn(*rows, width, dtype=dtype),
        "expert_ids": torch.randint(experts, (*rows, chosen), device=DEVICE),
        "expert_weights": randn(*rows, chosen, dtype=dtype, scale=0.2) + 0.5,
        "gate_up_weight": randn(experts, 2 * inner, width, dtype=dtype, scale=width**-0.5),
        "down_weight": randn(experts, width, inner, dtype=dtype, scale=inner**-0.5),
    }


def grouped(rows, width, dtype, outputs=24):
    """Make a grouped matmul's inputs, with three groups of which the middle one is empty."""
    count = math.prod(rows)
    return {
        "input": randn(*rows, width, dtype=dtype),
        "weight": randn(3, outputs, width, dtype=dtype, scale=width**-0.5),
        "offsets": torch.tensor([count // 3, count // 3, count], dtype=torch.int32, device=DEVICE),
        "bias": randn(3, outputs, dtype=dtype),
    }


def named(*names, mean=0, **vectors):
    """Return a maker of inputs of the full shape, and of parameters of the given sizes, where None is the width."""

    def inputs(rows, width, dtype):
        full = {name: randn(*rows, width, dtype=dtype, scale=2) + mean for name in names}
        return full | {name: randn(size or width, dtype=dtype, scale=0.2) + 0.5 for name, size in vectors.items()}

    return inputs


def channels(rows, width, dtype):
    return named("input", mean=3, weight=6, bias=6)((math.prod(rows[:-1]), 6, *rows[-1:]), width // 4 + 1, dtype)


def columns(rows, width, dtype):
    return {"input": randn(*rows, width, 3, dtype=dtype, scale=2)}


def heads(rows, width, dtype):
    batch, length, rotated = math.prod(rows[:-1]), rows[-1] if rows else 1, width // 2 * 2
    angles = randn(1, length, rotated // 2, scale=3).repeat(1, 1, 2)
    q, k = (randn(batch, length, count, width, dtype=dtype).transpose(1, 2) for count in (3, 1))
    return {"q": q, "k": k, "cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


def distributions(rows, classes, dtype):
    return {name: randn(*rows, classes).softmax(-1).to(dtype) for name in "pq"}


def labelled_distributions(rows, classes, dtype):
    return distributions(rows, classes, dtype) | {"labels": labels(rows, classes)}


def mxfp4(experts, outputs, groups, exponents=(121, 125)):
    """Make random blocks and scales, as GPT-OSS's checkpoints store the experts' weights."""
    codes = partial(torch.randint, dtype=torch.uint8, device=DEVICE)
    return codes(256, (experts, outputs, groups, 16)), codes(*exponents, (experts, outputs, groups))


def four_bits(rows, groups, group, dtype, outer=0):
    """Make the codes and the format of a 4-bit matrix with `groups` groups in each row."""
    count, codes = rows * groups, partial(torch.randint, 256, dtype=torch.uint8, device=DEVICE)
    elements = Codebook(group, randn(16), codes((count,)) if outer else randn(count))
    nested = (Codebook(outer, randn(256), randn(-(-count // outer))), randn()) if outer else ()
    return codes((count * group // 2,)), Format(rows, groups * group, dtype, elements, *nested)


def two_logits(rows, classes, dtype):
    sides = {f"{side}_logits": randn(*rows, classes, dtype=dtype, scale=2) for side in ("student", "teacher")}
    return sides | {"mask": labels(rows, classes) != -100}


def two_heads(rows, classes, dtype):
    inputs = {}
    for side, hidden in ("student", 24), ("teacher", 40):
        own = head(rows, classes, dtype, hidden)
        inputs |= {f"{side}_hidden": own["input"], f"{side}_weight": own["linear_weight"]}
    return inputs | {"labels": own["target"]}


def sampled(source, rows, classes, dtype):
    names = {"input": "logits"} if source is logits else {}
    return {(names | {"target": "tokens"}).get(k, k): x for k, x in source(rows, classes, dtype).items()}


def completions(source, rows, classes, dtype):
    """Make a GRPO loss's inputs. The old and reference policies are near the current one, as in training."""
    shape = math.prod(rows[:-1]), rows[-1] if rows else 1
    inputs = sampled(source, shape, classes, dtype)
    now = (logprobs.token_logprobs if source is logits else logprobs.linear_token_logprobs)(**inputs).logprobs
    return inputs | {
        "mask": inputs["tokens"] != -100,
        "advantages": randn(shape[0]).abs() + 0.5,
        "old_logprobs": now + randn(*shape, scale=0.2),
        "ref_logprobs": now + randn(*shape, scale=0.5),
    }


def sequences(rows, width, dtype):
    """Make q, k and v. Attention heads are at most 256 wide, so a greater width makes the sequences longer."""
    batch, length = math.prod(rows[:-1]), (rows[-1] if rows else 1) * (2 + width // 1000)
    return {name: randn(batch, length, 2, 2 + width % 50, dtype=dtype).transpose(1, 2) for name in "qkv"}


def documents(rows, width, dtype):
    """Make inputs with grouped heads and two documents, of which the first ends in the middle of the batch."""
    inputs = sequences(rows, width, dtype)
    batch, _, length, _ = inputs["q"].shape
    cu_seqlens = torch.tensor([0, batch * length // 3, batch * length], dtype=torch.int32, device=inputs["q"].device)
    return {"q": inputs["q"], "k": inputs["k"][:, :1], "v": inputs["v"][:, :1], "cu_seqlens": cu_seqlens}


def continued(rows, width, dtype):
    """Make inputs in which two documents continue a first. Rows are four times as long, so each has a few tokens."""
    inputs = documents((*rows[:-1], 4 * rows[-1]) if rows else (4,), width, dtype)
    tokens, like = inputs["q"].shape[0] * inputs["q"].shape[2], inputs["cu_seqlens"]
    cuts = like.new_tensor([0, tokens // 3, 2 * tokens // 3, tokens])
    return inputs | {"cu_seqlens": cuts, "parents": like.new_tensor([-1, 0, 0])}


def filtered(rows, width, dtype, taps=4, packed=True):
    """Make a convolution's inputs. If packed, they are two documents, of which the first ends inside the batch."""
    batch, length = math.prod(rows[:-1]), rows[-1] if rows else 1
    inputs = {
        "input": randn(batch, length, width, dtype=dtype),
        "weight": randn(width, taps, dtype=dtype, scale=0.5),
        "bias": randn(width, dtype=dtype),
    }
    cu_seqlens = torch.tensor([0, batch * length // 4, batch * length], dtype=torch.int32, device=DEVICE)
    return inputs | ({"cu_seqlens": cu_seqlens} if packed else {})


def cached(lengths, samples, step, heads, channels, dtype, room=None):
    """Make the operands of `decode` for prompts of these lengths. Slots that no row has filled hold NaN."""
    room, starts = room or step + 1, [0, *itertools.accumulate(lengths)]
    prompts = [x for x in zip(starts, lengths, strict=False) for _ in range(samples)]
    rows = [(*prompt, starts[-1] + i * room) for i, prompt in enumerate(prompts)]
    sizes = (heads[0], channels[0]), (heads[1], channels[0]), (heads[1], channels[1])
    qkv = tuple(randn(len(rows), *size, dtype=dtype) for size in sizes)
    cache = tuple(randn(starts[-1] + len(rows) * room, *size, dtype=dtype) for size in sizes[1:])
    for pool in cache:
        pool[starts[-1] :].unflatten(0, (len(rows), room))[:, step:] = torch.nan
    return qkv, cache, places_of(rows, torch.tensor([step], device=qkv[0].device), room)


def masked_attention(q, k, v, kernel_size=7, dilation=1, *, scale=None, border="truncate", causal=False):
    """Run PyTorch's own attention, under a mask that is written out query by query."""
    length = q.shape[2]
    seen = torch.zeros(length, length, dtype=torch.bool)
    for i in range(length):
        group = range(i % dilation, length, dilation)
        first = i // dilation - (kernel_size - 1 if causal else kernel_size // 2)
        if border == "shift" and not causal:
            first = min(max(first, 0), len(group) - kernel_size)
        seen[i, list(group[max(first, 0) : first + kernel_size])] = True
    if not q.numel():
        return q + k + v
    # Some of PyTorch's kernels need aligned operands.
    dense = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    return F.scaled_dot_product_attention(*dense, seen.to(q.device), scale=scale)


def spec(name, module, inputs, dispatched_as=None, **options):
    ours, reference = (partial(getattr(owner, name), **options) for owner in (rooftile, module))
    return Spec(ours, reference, inputs, dispatched_as or name)


SPECS = {
    "cross_entropy": spec("cross_entropy", cross_entropy, logits),
    "cross_entropy-none": spec("cross_entropy", cross_entropy, logits, reduction="none", z_loss=0.01),
    "linear_cross_entropy": spec("linear_cross_entropy", cross_entropy, head),
    "linear_cross_entropy-none": spec(
        "linear_cross_entropy", cross_entropy, partial(head, bias=True), reduction="none"
    ),
    "token_logprobs": spec("token_logprobs", logprobs, partial(sampled, logits), temperature=0.8, return_entropy=True),
    "linear_token_logprobs": spec("linear_token_logprobs", logprobs, partial(sampled, head), return_entropy=True),
    # sapo is smooth. Under a clip, 16-bit logits would put a token now on one side and now on the other.
    "grpo_loss": spec("grpo_loss", grpo, partial(completions, logits), loss_type="sapo", beta=0.1, return_entropy=True),
    "linear_grpo_loss": spec(
        "linear_grpo_loss", grpo, partial(completions, head), loss_type="sapo", importance_sampling_level="sequence"
    ),
    "divergence": spec("divergence", divergence, two_logits, beta=1.0, temperature=0.9, reduction="none"),
    "linear_divergence": spec("linear_divergence", divergence, two_heads, alpha=0.2),
    "softmax": spec("softmax", softmax, named("input")),
    "log_softmax": spec("log_softmax", softmax, named("input")),
    "softmax-middle": spec("softmax", softmax, columns, dim=-2),
    "rms_norm": spec("rms_norm", norm, named("input", weight=None)),
    "add_rms_norm": spec("add_rms_norm", norm, named("input", "residual", weight=None), offset=1, casting="gemma"),
    "rms_norm-gate": spec("rms_norm", norm, named("input", "gate", weight=None), "gated_rms_norm"),
    "layer_norm": spec("layer_norm", layer_norm, named("input", mean=3, weight=None, bias=None)),
    "add_layer_norm": spec("add_layer_norm", layer_norm, named("input", "residual", weight=None)),
    "group_norm": spec("group_norm", group_norm, channels, num_groups=2),
    "relu_squared": spec("relu_squared", activation, named("input")),
    "dyt": spec("dyt", norm, named("input", mean=1, alpha=1, weight=None, bias=None)),
    "poly_norm": spec("poly_norm", norm, named("input", weight=3, bias=1)),
    "swiglu": spec("swiglu", glu, named("gate", "up"), gate_multiplier=0.7, down_multiplier=1.3),
    "geglu": spec("geglu", glu, named("gate", "up")),
    "rope": spec("rope", rope, heads),
    "causal_conv1d": spec("causal_conv1d", convolution, filtered, activation="silu"),
    "causal_conv1d-long": spec(
        "causal_conv1d", convolution, partial(filtered, taps=5, packed=False), activation="silu"
    ),
    "attention": spec("attention", attention, documents, window=9),
    "attention-parents": spec("attention", attention, continued),
    "neighborhood_attention": Spec(
        partial(rooftile.neighborhood_attention, kernel_size=5),
        partial(masked_attention, kernel_size=5),
        sequences,
        "neighborhood_attention",
    ),
    "lora_linear": spec("lora_linear", lora, adapted, scale=1.7),
    "moe": spec("moe", moe, routed),
    "grouped_linear": spec("grouped_linear", moe, grouped),
    "tvd": spec("tvd", tvd, distributions),
    "tvd-none": spec("tvd", tvd, labelled_distributions, reduction="none"),
}
