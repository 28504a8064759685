"""The FP8 ops as workloads, and their peers."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.bench.timing import Ceilings
from rooftile.bench.workload import Case, Function, Inputs, OpWorkload, require_fp8
from rooftile.ops.fp8 import reference
from rooftile.ops.fp8.linear import fp8_linear
from rooftile.ops.fp8.op import amax, quantize_fp8
from rooftile.runtime.devices import default_device, fp8_formats
from rooftile.runtime.profiles import FP8


def _tensor(case: Case, device: torch.device) -> Inputs:
    return {"input": torch.randn(case.shape, dtype=case.torch_dtype, device=device)}


def _amax_floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float]:
    return (inputs["input"].nbytes / ceilings.bytes_per_s,)


def _quantize_floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float]:
    """Quantising reads the input twice, and writes a byte an element for each copy."""
    x = inputs["input"]
    return ((2 * x.nbytes + x.numel() * (2 if case.variant == "transposed" else 1)) / ceilings.bytes_per_s,)


def _on_fp8_devices(function: Function) -> Function:
    require_fp8()
    return function


def _quantize(case: Case) -> Function:
    def outputs(input: Tensor) -> Any:
        result = quantize_fp8(input, transpose=case.variant == "transposed")
        return [x for x in (result.data, result.scale_inv, result.transposed) if x is not None]

    return _on_fp8_devices(outputs)


def _plain_quantize(case: Case) -> Function:
    def outputs(input: Tensor) -> Any:
        data, scale_inv = reference.quantize_fp8(input, (fp8_formats(default_device()) or FP8)[0])
        return (data, scale_inv, data.T.contiguous()) if case.variant == "transposed" else (data, scale_inv)

    return outputs


def _layer(case: Case, device: torch.device) -> Inputs:
    tokens, inputs, outputs = case.shape
    random = partial(torch.randn, dtype=case.torch_dtype, device=device, requires_grad=True)
    return {"input": random(tokens, inputs), "weight": random(outputs, inputs)}


def _layer_floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, float]:
    """The floors take an FP8 matmul to run at twice the measured rate."""
    matmul = case.shape[0] * inputs["weight"].numel() / ceilings.flops_per_s
    return matmul, 3 * matmul


class _PlainLinear(torch.autograd.Function):
    """A linear layer under our default FP8 recipe, in plain PyTorch."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        (x, x_scale), (w, w_scale) = reference.quantize_fp8(input), reference.quantize_fp8(weight)
        ctx.save_for_backward(x, x_scale, w, w_scale)
        return torch._scaled_mm(x, w.T, x_scale, w_scale, out_dtype=input.dtype, use_fast_accum=input.is_cuda)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        (x, x_scale, w, w_scale), (g, g_scale) = ctx.saved_tensors, reference.quantize_fp8(grad, torch.float8_e5m2)
        d_input = torch._scaled_mm(g, w.T.contiguous().T, g_scale, w_scale, out_dtype=grad.dtype)
        return d_input, torch._scaled_mm(g.T.contiguous(), x.T.contiguous().T, g_scale, x_scale, out_dtype=grad.dtype)


def _linear(input: Tensor, weight: Tensor) -> Tensor:
    return F.linear(input, weight)


WORKLOADS = {
    "amax": OpWorkload(
        dims="ROWS[x...]xWIDTH",
        ranks=range(2, 9),
        variants=("plain",),
        cases=[(shape, "plain") for shape in ((1, 4096), (256, 4096), (4096, 4096), (16384, 8192), (131072, 8192))],
        cpu_shape=(512, 1024),
        inputs=_tensor,
        floors=_amax_floors,
        reference=lambda case, inputs: reference.amax,
        whole=True,
        ours=lambda case: partial(amax, strategy="two_stage"),
        modes={"atomic": {"strategy": "atomic"}},
        eager=lambda case: lambda input: torch.linalg.vector_norm(input, torch.inf),
        peers={},
    ),
    "quantize_fp8": OpWorkload(
        dims="ROWSxWIDTH",
        ranks=range(2, 3),
        variants=("plain", "transposed"),
        cases=[((16384, 8192), "plain"), ((16384, 8192), "transposed")],
        cpu_shape=(512, 1024),
        inputs=_tensor,
        floors=_quantize_floors,
        reference=lambda case, inputs: _plain_quantize(case),
        whole=True,
        ours=_quantize,
        eager=_plain_quantize,
        peers={},
    ),
    "fp8_linear": OpWorkload(
        dims="TOKENSxINPUTSxOUTPUTS",
        ranks=range(3, 4),
        variants=("plain",),
        cases=[((16384, 4096, 14336), "plain")],
        cpu_shape=(256, 128, 256),
        inputs=_layer,
        floors=_layer_floors,
        reference=lambda case, inputs: _linear,
        # The reference is not quantised, and a correct FP8 gradient differs from it by 6%.
        tolerances={"plain": 0.1},
        ours=lambda case: _on_fp8_devices(fp8_linear),
        eager=lambda case: lambda input, weight: _PlainLinear.apply(input, weight),
        shared=("weight",),
        peers={"torch-unquantized": lambda case: _linear},
    ),
}
