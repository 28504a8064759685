"""Softmax, the norms, the activations, RoPE and TVD as workloads, and their peers. Memory traffic bounds them all."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.bench.timing import Ceilings
from rooftile.bench.workload import Case, Function, Inputs, OpWorkload, Unavailable, liger
from rooftile.ops.activation import op as activation
from rooftile.ops.activation import reference as activation_reference
from rooftile.ops.glu import op as glu
from rooftile.ops.glu import reference as glu_reference
from rooftile.ops.group_norm import op as group
from rooftile.ops.group_norm import reference as group_reference
from rooftile.ops.layer_norm import op as layer
from rooftile.ops.layer_norm import reference as layer_reference
from rooftile.ops.norm import op as norm
from rooftile.ops.norm import reference as norm_reference
from rooftile.ops.rope import op as rope
from rooftile.ops.rope import reference as rope_reference
from rooftile.ops.softmax import op as softmax
from rooftile.ops.softmax import reference as softmax_reference
from rooftile.ops.tvd import op as tvd
from rooftile.ops.tvd import reference as tvd_reference

_EPS = 1e-6
_LANGUAGES = ("triton", "cutile")
# Maps each parameter's name to its shape. None stands for a vector as long as the input's width.
_Sizes = dict[str, tuple[int, ...] | None]
_Peers = dict[str, Callable[[Case], Function]]


def _floors(passes: tuple[int, int], names: Sequence[str], case: Case, inputs: Inputs, ceilings: Ceilings) -> Any:
    return tuple(count * sum(inputs[name].nbytes for name in names) / ceilings.bytes_per_s for count in passes)


def _random(names: Sequence[str], parameters: _Sizes, case: Case, device: torch.device) -> dict[str, Tensor]:
    """Draw the named inputs in the case's shape, and then the parameters."""
    inputs = {name: torch.randn(case.shape, device=device, dtype=case.torch_dtype) for name in names}
    for name, size in parameters.items():
        inputs[name] = 0.5 + torch.rand(
            case.shape[-1:] if size is None else size, device=device, dtype=case.torch_dtype
        )
    return {name: x.requires_grad_() for name, x in inputs.items()}


def _liger(module: str, name: str, *options: object, languages: Sequence[str] = _LANGUAGES) -> _Peers:
    """Return Liger's peers. Its Functions take our inputs in our order, and then `options`."""

    def build(language: str, case: Case) -> Function:
        function = liger(module, name, language)
        if case.variant != "plain":
            raise Unavailable(f"it has no {case.variant} form")
        return lambda **inputs: function(*inputs.values(), *options)

    return {f"liger-{language}": partial(build, language) for language in languages}


def _workload(
    functions: tuple[Function, Function, Function],
    passes: tuple[int, int],
    shapes: Sequence[tuple[int, ...]],
    peers: _Peers,
    names: Sequence[str] = ("input",),
    parameters: _Sizes | None = None,
    **changes: Any,
) -> OpWorkload:
    """`functions` are ours, the reference and plain PyTorch. `passes` count forward's traffic, then the step's."""
    ours, reference, eager = functions
    fields: dict[str, Any] = {
        "dims": "ROWS[x...]xWIDTH",
        "ranks": range(2, 9),
        "variants": ("plain",),
        "cases": [(shape, "plain") for shape in shapes],
        "cpu_shape": (512, 1024),
        "inputs": partial(_random, names, parameters or {}),
        "floors": partial(_floors, passes, names[:1]),
        "reference": lambda case, inputs: partial(reference, **_options(case)),
        "ours": lambda case: partial(ours, **_options(case)),
        "eager": lambda case: partial(eager, **_options(case)),
        "shared": tuple(parameters or ()),
    }
    return OpWorkload(peers=peers, **fields | changes)


def _options(case: Case) -> dict[str, int]:
    return {"dim": 1} if case.variant == "dim-1" else {}


def _rms_norm(input: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(input, weight.shape, weight, _EPS)


def _add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    summed = input + residual
    return _rms_norm(summed, weight), summed


def _layer_norm(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(input, weight.shape, weight, bias)


def _add_layer_norm(input: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    summed = input + residual
    return _layer_norm(summed, weight, bias), summed


def _in_groups(function: Function) -> Function:
    """Call a group norm with 32 groups, or with fewer where 32 does not divide the channels."""
    return lambda input, weight, bias: function(input, math.gcd(32, input.shape[1]), weight, bias)


def _channels(case: Case, device: torch.device) -> Inputs:
    return _random(["input"], dict.fromkeys(["weight", "bias"], case.shape[1:2]), case, device)


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    halves = [x.chunk(2, -1) for x in (q, k)]
    return [x * cos[:, None] + torch.cat([-b, a], -1) * sin[:, None] for x, (a, b) in zip((q, k), halves, strict=True)]


def _heads(case: Case, device: torch.device) -> Inputs:
    batch, q_heads, k_heads, length, channels = case.shape
    q, k = (
        torch.randn(batch, length, heads, channels, device=device, dtype=case.torch_dtype).transpose(1, 2)
        for heads in (q_heads, k_heads)
    )
    angles = torch.randn(1, length, channels // 2, device=device, dtype=case.torch_dtype).repeat(1, 1, 2)
    return {"q": q.requires_grad_(), "k": k.requires_grad_(), "cos": angles.cos(), "sin": angles.sin()}


def _distributions(case: Case, device: torch.device) -> Inputs:
    p, q = (torch.randn(case.shape, device=device, dtype=case.torch_dtype).softmax(-1) for _ in range(2))
    return {"p": p.requires_grad_(), "q": q}


def _tvd_reference(case: Case, inputs: Inputs) -> Function:
    return lambda p, q: tvd_reference.tvd(p, q, reduction="sum") / inputs["p"].shape[:-1].numel()


_SOFTMAX_SHAPES = [(1048576, 128), (262144, 333), (32768, 4096), (8192, 32768), (4096, 131072), (4096, 50257)]

WORKLOADS = {
    "softmax": _workload(
        (softmax.softmax, softmax_reference.softmax, softmax_reference.softmax),
        (2, 5),
        (),
        _liger("softmax", "LigerSoftmaxFunction"),
        variants=("plain", "dim-1"),
        cases=[*((shape, "plain") for shape in _SOFTMAX_SHAPES), ((64, 4096, 512), "dim-1")],
    ),
    "log_softmax": _workload(
        (softmax.log_softmax, softmax_reference.log_softmax, softmax_reference.log_softmax),
        (2, 5),
        [(4096, 131072)],
        {},
        variants=("plain", "dim-1"),
    ),
    "rms_norm": _workload(
        (norm.rms_norm, norm_reference.rms_norm, _rms_norm),
        (2, 5),
        # The last shape is so small that it shows the host's time.
        [(32768, 4096), (1048576, 128), (16384, 5120), (65536, 1023), (64, 1024)],
        _liger("rms_norm", "LigerRMSNormFunction", _EPS),
        parameters={"weight": None},
    ),
    "add_rms_norm": _workload(
        (norm.add_rms_norm, norm_reference.add_rms_norm, _add_rms_norm),
        (4, 8),
        [(32768, 4096)],
        _liger("fused_add_rms_norm", "LigerFusedAddRMSNormFunction", _EPS),
        ("input", "residual"),
        {"weight": None},
    ),
    "gated_rms_norm": _workload(
        (norm.rms_norm, norm_reference.rms_norm, lambda input, gate, weight: _rms_norm(input, weight) * F.silu(gate)),
        (3, 8),
        [(524288, 128)],
        {},
        ("input", "gate"),
        {"weight": None},
    ),
    "layer_norm": _workload(
        (layer.layer_norm, layer_reference.layer_norm, _layer_norm),
        (2, 5),
        [(32768, 4096), (65536, 1152)],
        _liger("layer_norm", "LigerLayerNormFunction", 1e-5),
        parameters={"weight": None, "bias": None},
    ),
    "add_layer_norm": _workload(
        (layer.add_layer_norm, layer_reference.add_layer_norm, _add_layer_norm),
        (4, 8),
        [(32768, 4096)],
        {},
        ("input", "residual"),
        {"weight": None, "bias": None},
    ),
    "group_norm": _workload(
        (_in_groups(group.group_norm), _in_groups(group_reference.group_norm), _in_groups(F.group_norm)),
        (2, 5),
        [(128, 512, 2048)],
        {},
        dims="BATCHxCHANNELS[x...]",
        cpu_shape=(8, 64, 1024),
        inputs=_channels,
        shared=("weight", "bias"),
    ),
    "relu_squared": _workload(
        (activation.relu_squared, activation_reference.relu_squared, lambda input: input.relu().square()),
        (2, 5),
        [(16384, 14336)],
        _liger("relu_squared", "LigerReLUSquaredFunction", languages=("triton",)),
    ),
    "dyt": _workload(
        (norm.dyt, norm_reference.dyt, norm_reference.dyt),
        (2, 5),
        [(32768, 4096)],
        _liger("dyt", "LigerDyTFunction"),
        parameters={"alpha": (1,), "weight": None, "bias": None},
    ),
    "poly_norm": _workload(
        (norm.poly_norm, norm_reference.poly_norm, norm_reference.poly_norm),
        (2, 5),
        [(32768, 4096)],
        _liger("poly_norm", "LigerPolyNormFunction"),
        parameters={"weight": (3,), "bias": ()},
    ),
    "swiglu": _workload(
        (glu.swiglu, glu_reference.swiglu, lambda gate, up: F.silu(gate) * up),
        (3, 8),
        [(16384, 14336)],
        _liger("swiglu", "LigerSiLUMulFunction"),
        ("gate", "up"),
    ),
    "geglu": _workload(
        (glu.geglu, glu_reference.geglu, lambda gate, up: F.gelu(gate, approximate="tanh") * up),
        (3, 8),
        [(16384, 14336)],
        _liger("geglu", "LigerGELUMulFunction"),
        ("gate", "up"),
    ),
    "rope": _workload(
        (rope.rope, rope_reference.rope, _rope),
        (2, 4),
        [(8, 32, 8, 4096, 128)],
        _liger("rope", "LigerRopeFunction"),
        dims="BATCHxQ_HEADSxK_HEADSxLENGTHxCHANNELS",
        ranks=range(5, 6),
        cpu_shape=(2, 8, 2, 256, 64),
        inputs=_heads,
        floors=partial(_floors, (2, 4), ("q", "k")),
        shared=("cos", "sin"),
    ),
    "tvd": _workload(
        (tvd.tvd, tvd_reference.tvd, lambda p, q: (p.float() - q).abs().sum() / (2 * p.shape[:-1].numel())),
        (2, 3),
        [(4096, 128256)],
        _liger("tvd", "LigerTVDLossFunction", languages=("triton",)),
        ("p",),
        inputs=_distributions,
        reference=_tvd_reference,
    ),
}
