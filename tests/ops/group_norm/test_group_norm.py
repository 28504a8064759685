"""`group_norm` against PyTorch's own."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import check, close, randn

import rooftile

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize(("shape", "groups"), [((3, 12), 2), ((2, 300, 17), 1), ((1, 4, 70, 70), 4), ((2, 6, 8), 3)])
@pytest.mark.parametrize("names", [(), ("weight", "bias")])
def test_matches_pytorch(shape, groups, names):
    inputs = {"input": randn(*shape) + 2} | {name: randn(shape[1]) for name in names}
    check(partial(rooftile.group_norm, num_groups=groups), partial(F.group_norm, num_groups=groups), inputs)


def test_a_large_mean():
    x = randn(1, 4, 3000) + 1000
    close(rooftile.group_norm(x, 2), F.group_norm(x.double(), 2), abs=3e-4)


def test_a_nan_spoils_only_its_group():
    x = randn(2, 4, 5)
    x[0, 1, 2] = torch.nan
    assert rooftile.group_norm(x, 2).isnan().all(2).tolist() == [[True, True, False, False], [False] * 4]


@pytest.mark.parametrize(("name", "args"), [("num_groups", (3,)), ("num_groups", (0,)), ("weight", (2, randn(5)))])
def test_wrong_arguments(name, args):
    with pytest.raises(ValueError, match=f"^{name} must"):
        rooftile.group_norm(randn(2, 4, 5), *args)
