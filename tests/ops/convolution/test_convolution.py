"""`causal_conv1d` against `F.conv1d` on each document alone."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, differentiate, equal, error, kernels_only, randn, tensor, widened
from hypothesis import given
from hypothesis import strategies as st
from specs import filtered

import rooftile
from rooftile.ops.convolution import reference
from rooftile.ops.convolution.op import convolve
from rooftile.ops.convolution.plans import Walk
from rooftile.runtime.tiling import Tile

pytestmark = pytest.mark.usefixtures("backend")


def conv1d(input, weight, bias=None, activation=None):
    padded = F.pad(input.mT, (weight.shape[1] - 1, 0))
    sums = F.conv1d(padded, weight[:, None], bias, groups=len(weight)).mT
    return F.silu(sums) if activation else sums


def one_by_one(input, weight, bias=None, activation=None, cu_seqlens=None):
    # A GPU may round an fp32 convolution's operands.
    with torch.backends.cudnn.flags(enabled=False):
        if cu_seqlens is None:
            return conv1d(input, weight, bias, activation)
        tokens = input.flatten(0, 1)
        # The product makes every argument part of the graph, even with no document.
        output = 0 * conv1d(tokens[None], weight, bias)[0]
        for start, end in itertools.pairwise(cu_seqlens.tolist()):
            if start < end:
                output[start:end] = conv1d(tokens[None, start:end], weight, bias, activation)[0]
        return output.view(input.shape)


def compare(inputs, activation="silu", frozen=()):
    ours, theirs = (partial(function, activation=activation) for function in (rooftile.causal_conv1d, one_by_one))
    return check(ours, theirs, inputs, frozen)


@pytest.mark.parametrize(
    ("taps", "cuts", "expected"),
    [
        ([1.0, 1.0], [0, 2, 4], [1, 3, 3, 7]),
        ([10.0, 1.0], [0, 4], [1, 12, 23, 34]),
        ([10.0, 1.0], [1, 1, 3], [0, 2, 23, 0]),
        ([10.0, 1.0], [2], [0, 0, 0, 0]),
    ],
)
def test_by_hand(taps, cuts, expected):
    x = tensor([1.0, 2.0, 3.0, 4.0]).view(1, 4, 1)
    assert rooftile.causal_conv1d(x, tensor([taps]), cu_seqlens=tensor(cuts)).flatten().tolist() == expected


@pytest.mark.parametrize("taps", [1, 2, 3, 4, 5, 11])
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_count_of_taps(taps, activation, packed, dtype):
    inputs = filtered((3, 9), 24, dtype, taps, packed=False)
    # Some documents are empty, some are shorter than the filter, and one goes on into the next row.
    compare(inputs | ({"cu_seqlens": tensor([1, 1, 2, 4, 4, 7, 21, 25])} if packed else {}), activation)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(8, 40)),
    taps=st.integers(1, 6),
    activation=st.sampled_from([None, "silu"]),
    has_bias=st.booleans(),
    data=st.data(),
)
def test_random_documents(shape, taps, activation, has_bias, data):
    torch.manual_seed(0)
    cuts = sorted(data.draw(st.lists(st.integers(0, shape[0] * shape[1]), min_size=2, max_size=9)))
    inputs = filtered(shape[:2], shape[2], torch.float32, taps) | {"cu_seqlens": tensor(cuts)}
    compare({name: x for name, x in inputs.items() if has_bias or name != "bias"}, activation)


@kernels_only
@pytest.mark.parametrize("length", [1, 2, 23])
@pytest.mark.parametrize("run", [1, 2, 5])
@pytest.mark.parametrize(("taps", "packed"), [(3, True), (4, False), (4, True), (6, False)])
@pytest.mark.thin
def test_many_short_runs(length, run, taps, packed, profile):
    tile = Walk(128, 1, 64, run, unroll=3)
    profile("sm90", max_programs=3, walk=tile, walk_backward=tile, long_filter=Tile(128, 1))
    compare(filtered((23 // length, length), 20, torch.float32, taps, packed))


@kernels_only
@pytest.mark.parametrize(("unroll", "stages"), [(1, 1), (1, 4), (2, 4)])
def test_a_loop_carries_the_tokens_that_an_iteration_does_not_replace(unroll, stages, profile):
    """Only a compiler can get this wrong, so the interpreter proves little."""
    tile = Walk(128, 1, 4, 16, unroll, stages)
    profile("sm90", walk=tile, walk_backward=tile)
    compare(filtered((1, 23), 32, torch.float32, 4, True))


@pytest.mark.parametrize("frozen", [["input"], ["weight"], ["input", "weight"], ["weight", "bias"]], ids="-".join)
@pytest.mark.parametrize("taps", [4, 5])
def test_frozen_arguments_with_no_activation(frozen, taps):
    compare(filtered((2, 7), 24, torch.float32, taps), None, frozen)


@pytest.mark.parametrize("taps", [2, 4, 6])
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(("cuts", "spoiled"), [(None, range(7, 14)), ([0, 8, 10, 21], range(8, 10))])
def test_a_nan_stays_in_its_document(taps, activation, cuts, spoiled):
    function = partial(rooftile.causal_conv1d, activation=activation, cu_seqlens=cuts and tensor(cuts))
    inputs = filtered((3, 7), 8, torch.float32, taps, packed=False)
    clean, (upstream,) = differentiate(function, inputs)
    for x in inputs["input"], upstream:
        x.view(21, 8)[spoiled] = torch.nan
    found, _ = differentiate(function, inputs, [upstream])
    for name in "output 0", "d input":
        clean[name].view(21, 8)[spoiled] = torch.nan
        equal(found[name], clean[name], equal_nan=True)


@pytest.mark.parametrize("taps", [4, 6])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_tokens_outside_every_document_count_for_nothing(taps, activation):
    function = partial(rooftile.causal_conv1d, activation=activation, cu_seqlens=tensor([2, 5, 9]))
    inputs, outside = filtered((12,), 8, torch.float32, taps, packed=False), [0, 1, 9, 10, 11]
    clean, (upstream,) = differentiate(function, inputs)
    inputs["input"][:, outside] = upstream[:, outside] = torch.nan
    equal(differentiate(function, inputs, [upstream])[0], clean)
    assert not clean["output 0"][:, outside].any() and not clean["d input"][:, outside].any()


def test_silu_far_from_zero():
    inputs = {"input": tensor([-1e30, -200.0, 200.0, 1e30]).view(1, 4, 1), "weight": tensor([[1.0]])}
    found, _ = differentiate(partial(rooftile.causal_conv1d, activation="silu"), inputs, [randn(1, 4, 1).fill_(1)])
    torch.testing.assert_close(found["output 0"], inputs["input"].relu())
    torch.testing.assert_close(found["d input"].flatten(), tensor([0.0, 0.0, 1.0, 1.0]))


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, torch.bfloat16, torch.float16),
        (torch.float16, torch.float64, torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize("taps", [4, 5])
def test_parameters_of_other_dtypes(dtypes, taps):
    inputs = filtered((2, 9), 24, torch.float32, taps)
    inputs |= {name: inputs[name].to(dtype) for name, dtype in zip(inputs, dtypes, strict=False)}
    ours, theirs = (partial(owner.causal_conv1d, activation="silu") for owner in (rooftile, reference))
    assert check(ours, theirs, inputs)["output 0"].dtype == dtypes[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_autocast_acts_as_on_conv1d(dtype):
    inputs = filtered((2, 9), 24, torch.float32, packed=False)
    inputs["input"] = inputs["input"].to(dtype)
    cast = torch.autocast(DEVICE.type, torch.bfloat16)
    ours, upstream = differentiate(cast(partial(rooftile.causal_conv1d, activation="silu")), inputs)
    theirs, _ = differentiate(cast(partial(conv1d, activation="silu")), inputs, upstream)
    exact, _ = differentiate(partial(conv1d, activation="silu"), widened(inputs), upstream)
    for name, result in ours.items():
        assert result.dtype == theirs[name].dtype, name
        assert error(result, exact[name]) <= 2 * error(theirs[name], exact[name]), name


@kernels_only
def test_a_column_slice_is_read_in_place_and_nothing_more_is_saved(launches, profile):
    profile("sm90")
    inputs = filtered((2, 5), 24, torch.bfloat16, packed=False)
    inputs["input"] = x = randn(2, 5, 64, dtype=torch.bfloat16)[..., 16:40]
    compare(inputs)
    assert [args[0].data_ptr() for name, _, args in launches if "convolve" in name] == [x.data_ptr()] * 2
    saved = rooftile.causal_conv1d(x.requires_grad_(), inputs["weight"], activation="silu").grad_fn.saved_tensors
    assert [t.data_ptr() for t in saved if t is not None] == [x.data_ptr(), inputs["weight"].data_ptr()]


@pytest.mark.parametrize("most", [3, 4, 100])
def test_positions_may_be_clamped(most):
    inputs = filtered((2, 6), 8, torch.float32) | {"cu_seqlens": tensor([0, 2, 11, 12])}
    positions = tensor([0, 1, *range(9), 0], torch.int32).clamp(max=most).view(2, 6)
    check(lambda cu_seqlens, **tensors: convolve(**tensors, silu=False, positions=positions), one_by_one, inputs)


def test_no_channels():
    assert rooftile.causal_conv1d(randn(2, 3, 0), randn(0, 4), randn(0)).shape == (2, 3, 0)


@pytest.mark.parametrize(
    ("name", "value", "raised"),
    [
        ("input", lambda: randn(5, 8), ValueError),
        ("input", lambda: randn(1, 5, 8).long(), TypeError),
        ("weight", lambda: randn(8, 1, 4), ValueError),
        ("weight", lambda: randn(4, 8), ValueError),
        ("weight", lambda: randn(8, 0), ValueError),
        ("bias", lambda: randn(4), ValueError),
        ("activation", lambda: "relu", ValueError),
        ("cu_seqlens", lambda: [0, 5], TypeError),
        ("cu_seqlens", lambda: tensor([0.0, 5.0]), TypeError),
        ("cu_seqlens", lambda: tensor([[0, 5]]), ValueError),
        ("cu_seqlens", lambda: tensor([], torch.int32), ValueError),
    ],
)
def test_wrong_arguments(name, value, raised, launches):
    with pytest.raises(raised, match=f"^{name} must"):
        rooftile.causal_conv1d(**filtered((5,), 8, torch.float32) | {name: value()})
    assert not launches


@pytest.mark.skipif(DEVICE.type != "cpu", reason="an assert on the device would end the process's use of it")
@pytest.mark.parametrize("cuts", [[0, 3, 2, 5], [0, 6], [-1, 5], [0, 2**32 + 5]], ids=str)
def test_bad_cuts_raise_and_are_harmless_until_then(cuts, monkeypatch):
    inputs = filtered((5,), 8, torch.float32) | {"cu_seqlens": tensor(cuts)}
    with pytest.raises(ValueError, match="cu_seqlens must not decrease"):
        rooftile.causal_conv1d(**inputs)
    monkeypatch.setattr("rooftile.runtime.checks.require_when_run", lambda *_: None)
    mended = inputs | {"cu_seqlens": tensor(cuts).clamp(0, 5).cummax(0).values}
    equal(rooftile.causal_conv1d(**inputs), rooftile.causal_conv1d(**mended))
