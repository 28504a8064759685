"""The tests' own tools."""

from types import SimpleNamespace

import pytest
import torch
from harness import check, randn
from sampling import sample


class Case:
    def __init__(self, thin, **params):
        self.nodeid, self.callspec = f"test[{params}]", SimpleNamespace(params=params)
        self.get_closest_marker = lambda name: thin


@pytest.mark.parametrize("thin", [False, True])
def test_the_sample_comes_round_to_every_case(thin):
    cases = [Case(thin, op=op, dtype=dtype) for op in range(9) for dtype in range(4)]
    samples = [sample(cases, f"{seed:08x}") for seed in range(200)]
    assert set().union(*samples) == set(cases)
    assert {len({case.callspec.params["op"] for case in one}) for one in samples} == {2 if thin else 9}
    assert max(map(len, samples)) <= 9


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1.1), (torch.float32, 1.0002)], ids=str)
def test_one_wrong_row_among_many_fails(dtype, factor):
    spoil = torch.ones_like(randn(20000, 1))
    spoil[777] = factor
    with pytest.raises(AssertionError, match="a row of output 0"):
        check(lambda x: (x.float().sin() * spoil).to(dtype), lambda x: x.sin(), {"x": randn(20000, 8, dtype=dtype)})
