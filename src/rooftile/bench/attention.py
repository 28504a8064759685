"""`attention` as a workload, and its peers."""

import itertools
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rooftile.bench.steps import batches
from rooftile.bench.timing import Ceilings
from rooftile.bench.workload import Case, Function, Inputs, OpWorkload, Unavailable
from rooftile.ops.attention import reference
from rooftile.ops.attention.op import attention
from rooftile.runtime.devices import default_device

# The windows of Gemma 3 and GPT-OSS are the length divided by these numbers. The softcap is Gemma 2's.
_WINDOW_SHARES, _SOFTCAP = {"window": 16, "sinks": 32}, 50.0
# Each row of "prefixes" is a prompt and then 8 answers, each of which takes a 24th of the row.
_ANSWERS, _ANSWER_SHARE = 8, 24
_CUT = "packed", "prefixes"


def _inputs(case: Case, device: torch.device) -> Inputs:
    batch, heads, key_heads, length, channels = case.shape
    inputs = {
        name: torch.randn(batch, length, count, channels, dtype=case.torch_dtype, device=device).transpose(1, 2)
        for name, count in {"q": heads, "k": key_heads, "v": key_heads}.items()
    }
    if case.variant == "sinks":
        inputs["sinks"] = torch.randn(heads, dtype=case.torch_dtype, device=device)
    return {name: x.requires_grad_() for name, x in inputs.items()}


def _documents(case: Case) -> list[int]:
    if case.variant == "prefixes":
        answer = case.shape[3] // _ANSWER_SHARE
        return [case.shape[3] - _ANSWERS * answer, *[answer] * _ANSWERS] * case.shape[0]
    tokens = torch.zeros(case.shape[0], case.shape[3], dtype=torch.long)
    return (batches.packed if case.variant == "packed" else batches.full)(tokens).documents


def _parents(case: Case) -> list[int]:
    if case.variant != "prefixes":
        return [-1] * len(_documents(case))
    return [x for prompt in range(0, len(_documents(case)), 1 + _ANSWERS) for x in (-1, *[prompt] * _ANSWERS)]


def _window(case: Case) -> int | None:
    share = _WINDOW_SHARES.get(case.variant)
    return share and max(2, case.shape[3] // share)


def _options(case: Case, device: torch.device) -> dict[str, Any]:
    if case.variant in _CUT:
        lists = {"cu_seqlens": list(itertools.accumulate(_documents(case), initial=0))}
        lists |= {"parents": _parents(case)} if case.variant == "prefixes" else {}
        return {name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in lists.items()}
    return {"window": _window(case), "softcap": _SOFTCAP if case.variant == "softcap" else None}


def _floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, float]:
    """Count two matmuls in forward and five in backward over the unmasked scores, or the traffic if that is slower."""
    windows = [(size, min(size, _window(case) or size)) for size in _documents(case)]
    pairs = sum(size * window - window * (window - 1) // 2 for size, window in windows)
    pairs += sum(windows[i][0] * windows[parent][0] for i, parent in enumerate(_parents(case)) if parent >= 0)
    matmul = 2 * pairs * case.shape[1] * case.shape[4] / ceilings.flops_per_s
    once = 2 * (inputs["q"].nbytes + inputs["k"].nbytes) / ceilings.bytes_per_s
    return max(once, 2 * matmul), max(3 * once, 7 * matmul)


def _mask_function(case: Case) -> Function:
    sizes, window = torch.tensor(_documents(case)), _window(case)
    document = torch.arange(len(sizes)).repeat_interleave(sizes).view(case.shape[0], -1).to(default_device())
    parent = torch.tensor(_parents(case), device=default_device())[document]

    def seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        mask = (key <= query) & (query - key < window) if window else key <= query
        if case.variant not in _CUT:
            return mask
        theirs = document[batch, key]
        own = document[batch, query] == theirs
        return mask & (own | (parent[batch, query] == theirs) if case.variant == "prefixes" else own)

    return seen


def _sdpa(case: Case) -> Function:
    """Call SDPA as transformers does, with a dense mask wherever attention is not simply causal."""
    if case.variant == "plain":
        return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    batch, positions = (torch.arange(case.shape[i], device=default_device()) for i in (0, 3))
    mask = _mask_function(case)(batch[:, None, None, None], None, positions[:, None], positions)
    repeated = partial(torch.repeat_interleave, repeats=case.shape[1] // case.shape[2], dim=1)
    return lambda q, k, v: F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask)


def _one_sdpa_kernel(backend: SDPBackend, case: Case) -> Function:
    if default_device().type == "cpu":
        raise Unavailable("it needs a GPU")
    return sdpa_kernel(backend)(_sdpa(case))


def _flex(case: Case) -> Function:
    """Return compiled FlexAttention. Its block mask is built once, outside the timing."""
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    if default_device().type == "cpu":
        raise Unavailable("it needs a GPU")
    torch.compiler.reset()
    batch, length = case.shape[0], case.shape[3]
    mask = create_block_mask(_mask_function(case), batch, None, length, length, default_device())

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return _SOFTCAP * torch.tanh(score / _SOFTCAP)

    def run(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Any:
        attend: Any = partial(flex_attention, q, k, v, capped if case.variant == "softcap" else None, mask)
        if sinks is None:
            return attend(enable_gqa=True)
        output, found = attend(enable_gqa=True, return_aux=AuxRequest(lse=True))
        return (output * torch.sigmoid(found.lse - sinks[:, None])[..., None]).to(q.dtype)

    return torch.compile(run, dynamic=False)


def _takes(case: Case, provider: str) -> bool:
    """SDPA has no sinks and no softcap, and its fused kernels take no dense mask well."""
    # Compiled SDPA runs eager's kernels with the upstream in another layout, which cuDNN's cached plan misreads.
    if provider == "torch-compile":
        return False
    if provider in ("cudnn", "flash-attention"):
        return case.variant == "plain"
    return case.variant not in ("sinks", "softcap") or not provider.startswith("torch-")


WORKLOADS = {
    "attention": OpWorkload(
        dims="BATCHxHEADSxKEY_HEADSxLENGTHxCHANNELS",
        ranks=range(5, 6),
        variants=("plain", "packed", "window", "sinks", "softcap", "prefixes"),
        cases=[
            ((1, 32, 8, 8192, 64), "plain"),
            ((1, 32, 8, 8192, 128), "plain"),
            ((1, 32, 8, 16384, 64), "packed"),
            ((1, 32, 8, 16384, 128), "packed"),
            ((2, 4, 1, 8192, 256), "window"),
            ((1, 64, 8, 4096, 64), "sinks"),
            ((1, 8, 4, 8192, 256), "softcap"),
            ((1, 32, 8, 6144, 128), "prefixes"),
        ],
        cpu_shape=(1, 4, 2, 512, 32),
        inputs=_inputs,
        floors=_floors,
        reference=lambda case, inputs: partial(reference.attention, **_options(case, inputs["q"].device)),
        ours=lambda case: partial(attention, **_options(case, default_device())),
        eager=_sdpa,
        peers={
            "cudnn": partial(_one_sdpa_kernel, SDPBackend.CUDNN_ATTENTION),
            "flash-attention": partial(_one_sdpa_kernel, SDPBackend.FLASH_ATTENTION),
            "flex-attention": _flex,
        },
        takes=_takes,
        shared=("sinks",),
        whole=True,
    )
}
