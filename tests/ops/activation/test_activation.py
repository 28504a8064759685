"""The activations with no gate."""

from functools import partial
from typing import get_args

import pytest
import torch
from harness import DTYPES, check, close, randn, tensor

import rooftile
from rooftile.ops.activation import op, reference

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("name", get_args(reference.Name))
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_reference(name, dtype):
    inputs = {"input": randn(3, 50, dtype=dtype, scale=4)}
    check(partial(op.activate, name=name), partial(reference.activate, name=name), inputs)


def test_relu_squared_by_hand():
    x = tensor([-torch.inf, -2.0, 0.0, 3.0], grad=True)
    (y := rooftile.relu_squared(x)).sum().backward()
    close(torch.stack([y, x.grad]), [[0, 0, 0, 9], [0, 0, 0, 6]])
    assert rooftile.relu_squared(tensor(torch.nan)).isnan()
