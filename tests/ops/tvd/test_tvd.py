import math
from functools import partial

import pytest
import specs
import torch
from harness import DEVICE, check, close, differentiate, randn, tensor

import rooftile
from rooftile.ops.tvd import reference
from rooftile.runtime.tiling import Tile

pytestmark = pytest.mark.usefixtures("backend")
REDUCTIONS = ["batchmean", "sum", "mean", "none"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("classes", [3, 4099])
def test_ignored_rows_may_hold_anything(reduction, classes):
    inputs = specs.labelled_distributions((3, 5), classes, torch.float32)
    inputs["p"][inputs["labels"] == -100] = math.nan
    inputs["q"] = inputs["q"].bfloat16()
    check(partial(rooftile.tvd, reduction=reduction), partial(reference.tvd, reduction=reduction), inputs)


@pytest.mark.parametrize(("reduction", "expected"), [("sum", 1.25), ("batchmean", 0.625), ("mean", 0.3125)])
def test_known_values(reduction, expected):
    p, q = tensor([[1, 0], [0.5, 0.5], [1, 0]]), tensor([[0, 1], [0.25, 0.75], [0.0, 1]])
    close(rooftile.tvd(p[:2], q[:2], reduction=reduction), expected)
    close(rooftile.nn.TVDLoss(reduction=reduction, ignore_index=7)(p, q, tensor([0, -100, 7])), expected)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("case", ["ties", "all ignored", "no classes"])
def test_zero_loss_and_gradient(reduction, case):
    inputs = specs.distributions((2,), 0 if case == "no classes" else 20, torch.float32)
    inputs |= {"labels": tensor([-100, -100])} if case == "all ignored" else {"q": inputs["p"].clone()}
    for result in differentiate(partial(rooftile.tvd, reduction=reduction), inputs)[0].values():
        close(result, 0)


def test_the_smallest_gaps_have_a_sign():
    p = tensor([1e-45, 0, -0.0, 1], grad=True)
    rooftile.tvd(p, tensor([0, 1e-45, 0, 1 - 2**-24]), reduction="sum").backward()
    close(p.grad, [0.5, -0.5, 0, 0.5])


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_long_odd_tensor(reduction, profile):
    profile("sm90", TVD=Tile(2**16 if DEVICE.type == "cpu" else 2048, 4))
    inputs = specs.distributions((3,), 2**19 + 1, torch.float32)
    check(partial(rooftile.tvd, reduction=reduction), partial(reference.tvd, reduction=reduction), inputs)


def test_nan_is_not_lost():
    assert rooftile.tvd(tensor([0.5, math.nan]), tensor([0.5, 0.5])).isnan()


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@pytest.mark.parametrize("classes", [7, 99])
def test_pytorch_takes_blocks(classes, monkeypatch):
    monkeypatch.setattr("rooftile.ops.tvd.torch.temporary_size", lambda device: 16)
    inputs = specs.labelled_distributions((5,), classes, torch.float32)
    check(partial(rooftile.tvd, reduction="none"), partial(reference.tvd, reduction="none"), inputs)


def test_saves_two_bits_an_element():
    p, q = (randn(4, 320).requires_grad_() for _ in range(2))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        rooftile.tvd(p, q, reduction="sum")
    assert sum(saved) == 4 * 320 // 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": randn(4)}, r"q must have shape \(2, 4\)"),
        ({"labels": tensor([1, 2, 3])}, r"labels must have shape \(2,\)"),
        ({"reduction": "avg"}, "reduction must be one of"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        rooftile.tvd(**{"p": randn(2, 4), "q": randn(2, 4)} | change)


def test_a_nan_spoils_the_loss_and_has_no_sign():
    inputs = {"p": tensor([[float("nan"), 0.5]]), "q": tensor([[0.5, 0.25]])}
    results, _ = differentiate(partial(rooftile.tvd, reduction="sum"), inputs, [tensor(1.0)])
    assert results["output 0"].isnan()
    close(results["d p"], [[0, 0.5]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("reduction", ["batchmean", "none"])
@pytest.mark.parametrize("classes", [37, 4096])
def test_nan_gives_pytorchs_gradients_on_every_back_end(dtype, reduction, classes):
    inputs = specs.distributions((3,), classes, dtype)
    inputs["p"][0, 1], inputs["q"][1, 2], inputs["p"][2], inputs["q"][2, :9] = math.nan, -math.nan, -math.nan, math.nan
    inputs["p"][0, 5] = inputs["q"][0, 5] = math.inf
    expected, upstream = differentiate(partial(reference.tvd, reduction=reduction), inputs)
    found, _ = differentiate(partial(rooftile.tvd, reduction=reduction), inputs, upstream)
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert found["d p"].isfinite().all()
