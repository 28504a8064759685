"""The causal convolution as a workload, with a bias and SiLU. Memory traffic bounds it."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.bench.steps import batches
from rooftile.bench.timing import Ceilings
from rooftile.bench.workload import Case, Function, Inputs, OpWorkload
from rooftile.ops.convolution import reference
from rooftile.ops.convolution.op import causal_conv1d
from rooftile.runtime.devices import default_device


def _inputs(case: Case, device: torch.device) -> Inputs:
    batch, length, channels, taps = case.shape
    random = partial(torch.randn, dtype=case.torch_dtype, device=device)
    inputs = {"input": random(batch, length, channels), "weight": random(channels, taps) / taps**0.5}
    return {name: x.requires_grad_() for name, x in (inputs | {"bias": random(channels)}).items()}


def _floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, ...]:
    return tuple(passes * inputs["input"].nbytes / ceilings.bytes_per_s for passes in (2, 5))


def _documents(case: Case, rows: int) -> list[int]:
    """Return the lengths of the documents, which are the same in every row."""
    return batches.packed(torch.zeros(rows, case.shape[1], dtype=torch.long)).documents


def _cu_seqlens(case: Case, rows: int, device: torch.device) -> Tensor | None:
    if case.variant != "packed":
        return None
    return torch.tensor([0, *itertools.accumulate(_documents(case, rows))], dtype=torch.int32, device=device)


def _reference(case: Case, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    cu_seqlens = _cu_seqlens(case, len(input), input.device)
    return reference.causal_conv1d(input, weight, bias, activation="silu", cu_seqlens=cu_seqlens)


def _ours(case: Case) -> Function:
    return partial(causal_conv1d, activation="silu", cu_seqlens=_cu_seqlens(case, case.shape[0], default_device()))


def _conv1d(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    channels, taps = weight.shape
    sums = F.conv1d(input.mT, weight[:, None], bias, padding=taps - 1, groups=channels)
    return F.silu(sums[..., : input.shape[1]]).mT


def _eager(case: Case) -> Function:
    """`F.conv1d` cannot keep documents apart, so this peer puts zeros between them."""
    if case.variant != "packed":
        return _conv1d
    (batch, length, channels, taps), sizes = case.shape, torch.tensor(_documents(case, 1))
    places = (torch.arange(length) + (taps - 1) * torch.repeat_interleave(sizes)).to(default_device())
    spread = batch, length + (taps - 1) * (len(sizes) - 1), channels

    def apart(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _conv1d(input.new_zeros(spread).index_copy(1, places, input), weight, bias).index_select(1, places)

    return apart


WORKLOADS = {
    "causal_conv1d": OpWorkload(
        dims="BATCHxLENGTHxCHANNELSxTAPS",
        ranks=range(4, 5),
        variants=("plain", "packed"),
        cases=[((4, 4096, 8192, 4), "plain"), ((1, 16384, 8192, 4), "packed"), ((8, 4096, 2048, 3), "plain")],
        cpu_shape=(2, 512, 256, 4),
        inputs=_inputs,
        floors=_floors,
        reference=lambda case, inputs: partial(_reference, case),
        ours=_ours,
        eager=_eager,
        peers={},
        shared=("weight", "bias"),
    )
}
