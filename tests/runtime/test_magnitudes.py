"""The magnitudes that kernels find as they write must be those that a pass over the result would find."""

import gc
import weakref

import pytest
import torch
from harness import DEVICE, DTYPES, equal, poisoned, randn
from specs import SPECS

import rooftile
from rooftile.ops.rope.launches import Norm, NormedHeads
from rooftile.ops.rope.normed import normed_rope
from rooftile.runtime import magnitudes


@pytest.fixture(autouse=True)
def _asked_for():
    with rooftile.use_backend("triton"), magnitudes.asked_for(), poisoned():
        yield


def is_exact(x):
    equal(magnitudes.of(x.as_strided((x.numel(),), (1,))), x.detach().abs().max().float(), equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(37, 72), (3, 333), (2, 20000)], ids=str)
@pytest.mark.parametrize("outlier", [1.0, -300.0, torch.nan])
@pytest.mark.thin
def test_a_norm_and_its_gradient(dtype, shape, outlier):
    x, residual, weight = randn(*shape, dtype=dtype).requires_grad_(), randn(*shape, dtype=dtype), randn(shape[1])
    residual[-1, -1] = outlier
    outputs = rooftile.add_rms_norm(x, residual, weight.to(dtype), offset=1.0)
    is_exact(outputs[0])
    is_exact(*torch.autograd.grad(outputs, x, [torch.randn_like(y) for y in outputs]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["halves", "interleaved", "partial", "normed"])
def test_the_gradients_of_a_rotation(dtype, form):
    inputs = SPECS["rope"].inputs((2, 5), 24, dtype)
    q, k = inputs["q"].requires_grad_(), inputs["k"].requires_grad_()
    cos, sin = (inputs[name][..., : 4 if form == "partial" else 12] for name in ("cos", "sin"))
    if form == "normed":
        outputs = normed_rope(NormedHeads(q, k, *randn(2, 24, dtype=dtype)), cos, sin, Norm(1e-6, 0.0, "llama"))
    else:
        outputs = rooftile.rope(q, k, cos, sin, interleaved=form == "interleaved", half_tables=True)
    for gradient in torch.autograd.grad(outputs, (q, k), [torch.randn_like(y) for y in outputs]):
        is_exact(gradient)


def test_only_the_whole_unchanged_tensor_has_one():
    y = rooftile.rms_norm(randn(4, 32))
    assert magnitudes.of(y.detach().view(2, 64)) is not None
    assert all(magnitudes.of(x) is None for x in (y[:2], y[:1].expand(4, 32), y.view(torch.int32), y.clone()))
    y[0].mul_(1000)
    assert magnitudes.of(y) is None


def test_it_goes_with_its_tensor():
    amax = weakref.ref(magnitudes.of(rooftile.rms_norm(torch.ones(4, 32, device=DEVICE))))
    gc.collect()
    assert amax() is None
