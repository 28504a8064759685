"""`amax` equals its reference to the bit. It needs no FP8 format."""

import math

import pytest
import torch
from harness import DEVICE, DTYPES, LAYOUTS, close, equal, kernels_only, poisoned, randn, tensor
from hypothesis import given
from hypothesis import strategies as st
from tuning import SMALL_TILES

import rooftile
from rooftile.ops.fp8 import reference
from rooftile.runtime.devices import profile_for
from rooftile.runtime.tiling import RowTile

pytestmark = pytest.mark.usefixtures("backend")


def check_amax(x, function=rooftile.amax):
    with poisoned():
        equal(function(x), reference.amax(x))


@given(
    shape=st.lists(st.integers(0, 9), max_size=3),
    layout=st.sampled_from(list(LAYOUTS)),
    exponent=st.integers(-130, 120),
)
def test_any_shape_and_size(strategy, shape, layout, exponent):
    x = randn(*shape, scale=2.0**exponent)
    check_amax(LAYOUTS[layout](x) if shape and x.numel() else x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["dense", "sliced"])
def test_many_tiles(strategy, layout, dtype):
    check_amax(LAYOUTS[layout](randn(3, 5, 4099, dtype=dtype)))


@kernels_only
def test_every_element_is_seen(strategy, profile):
    profile("sm90", max_programs=4, **SMALL_TILES)
    x = torch.zeros(3, 608, device=DEVICE)[:, :600]
    for row in range(3):
        for col in 0, 256, 599:
            x[row, col] = -2 - 600 * row - col
            close(rooftile.amax(x), 2 + 600 * row + col, rel=0)


@pytest.mark.parametrize("place", [0, 2**19, -1])
def test_nan_is_not_lost(strategy, place, profile):
    if DEVICE.type == "cpu":
        # Large tiles keep the interpreter quick.
        profile("sm90", whole=RowTile(2**16, 4, 2**16, per_core=1))
    x = torch.ones(2**20 + 1, device=DEVICE)
    x[place] = -math.nan
    assert rooftile.amax(x, strategy=strategy).isnan()


@kernels_only
def test_the_strategy_is_obeyed(strategy, launches):
    x, counts = randn(40000), {"two_stage": 2, "atomic": 1 if profile_for(DEVICE).atomics else 2}
    for named in None, *counts:
        launches.clear()
        rooftile.amax(x, strategy=named)
        assert len(launches) == counts[named or strategy]


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiles(compiler):
    check_amax(randn(3, 40), torch.compile(rooftile.amax, fullgraph=True, backend=compiler))


@pytest.mark.gpu
def test_streams_share_no_workspace(strategy):
    inputs, streams = [randn(2**24, scale=10**i) for i in range(4)], [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()
    found = []
    for x, stream in list(zip(inputs, streams, strict=True)) * 10:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**6)
            found.append(rooftile.amax(x))
    torch.cuda.synchronize()
    equal(found, [reference.amax(x) for x in inputs] * 10)


def test_bad_arguments(monkeypatch):
    with pytest.raises(TypeError, match="input must have dtype"):
        rooftile.amax(tensor([1]))
    with pytest.raises(ValueError, match="strategy must be one of 'two_stage'"):
        rooftile.amax(randn(2), strategy="fast")
    monkeypatch.setenv("ROOFTILE_AMAX", "fast")
    with pytest.raises(ValueError, match=r"ROOFTILE_AMAX must be one of .* got 'fast'"):
        rooftile.amax(randn(2))
