"""What `tests/ops/test_every_op.py` leaves out."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, close, randn, tensor

import rooftile
from rooftile.ops.layer_norm import reference
from rooftile.ops.norm import reference as rms

pytestmark = pytest.mark.usefixtures("backend")


def test_by_hand():
    x = tensor([[1.0, 3.0]])
    close(rooftile.layer_norm(x, tensor([2.0, 3.0]), tensor([0.5, 0.0]), 0), [[-1.5, 3]])
    close(rooftile.rms_norm(tensor([[3.0, 4.0]]), eps=0, gate=tensor([[0.0, 20.0]])), [[0, 20 * 4 / 12.5**0.5]])


@pytest.mark.parametrize("width", [64, 4099])
def test_a_large_mean_and_an_outlier(width):
    """A variance from the sums of x and its square would keep no digit."""
    x = randn(3, width) + 1000
    x[0, 0] = 1e5
    close(rooftile.layer_norm(x), F.layer_norm(x.double(), (width,)), abs=3e-4)


def test_mixed_dtypes():
    inputs = {"input": randn(5, 96, dtype=torch.bfloat16), "residual": randn(5, 96), "bias": randn(96)}
    check(rooftile.add_layer_norm, reference.add_layer_norm, inputs)
    assert [y.dtype for y in rooftile.add_layer_norm(**inputs)] == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("options", [{}, {"offset": 1.0, "casting": "gemma"}])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_gate_of_another_dtype(options, weighted):
    inputs = {"input": randn(5, 96, dtype=torch.bfloat16), "gate": randn(5, 96, scale=3)}
    inputs |= {"weight": randn(96)} if weighted else {}
    check(partial(rooftile.rms_norm, **options), partial(rms.rms_norm, **options), inputs)


@pytest.mark.parametrize("used", [0, 1])
def test_one_output_unused(used):
    inputs = {"input": randn(3, 40), "residual": randn(3, 40)}
    check(lambda **x: rooftile.add_layer_norm(**x)[used], lambda **x: reference.add_layer_norm(**x)[used], inputs)


def test_autocast_acts_as_on_pytorchs():
    x = randn(2, 4, 8, dtype=torch.bfloat16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert rooftile.layer_norm(x).dtype == F.layer_norm(x, (8,)).dtype
        assert rooftile.group_norm(x, 2).dtype == F.group_norm(x, 2).dtype


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("bias", lambda x: rooftile.layer_norm(x, None, x[0, :3])),
        ("eps", lambda x: rooftile.layer_norm(x, eps=-1)),
        ("residual", lambda x: rooftile.add_layer_norm(x, x[:1])),
        ("gate", lambda x: rooftile.rms_norm(x, gate=x[0])),
    ],
)
def test_wrong_arguments(name, call):
    with pytest.raises(ValueError, match=f"^{name} must"):
        call(randn(2, 8))
