"""Attention over documents that continue one another."""

import itertools
import math
from functools import partial

import pytest
import torch
from attention_cases import check_attention, cuts, means, qkv, written_out
from harness import DEVICE, DTYPES, check, close, differentiate, equal, kernels_only, laid_out, poisoned, randn
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import rooftile

pytestmark = pytest.mark.usefixtures("backend")


def forest(sizes, parents):
    return {"cu_seqlens": cuts(0, *itertools.accumulate(sizes)), "parents": cuts(*parents)}


def test_a_sibling_is_not_seen():
    found = means([1, 3, 5, 9], upstream=[0, 0, 1, 1], **forest([2, 1, 1], [-1, 0, 0]))
    close(found["output 0"], [1, 2, 3, 13 / 3])
    close(found["d v"], [2 / 3, 2 / 3, 1 / 3, 1 / 3])


def test_a_window_does_not_count_siblings():
    close(means([1, 3, 5, 9], window=2, **forest([2, 1, 1], [-1, 0, 0]))["output 0"], [1, 2, 4, 6])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [None, 8, 60])
@pytest.mark.parametrize(("softcap", "sinks"), [(None, False), (1.5, True)])
def test_every_combination(dtype, window, softcap, sinks):
    """Two trees are interleaved. One has an empty document on its path, and the last tokens belong to none."""
    options = forest([37, 5, 0, 40, 9, 3, 38], [-1, -1, 0, 2, 1, 3, 0])
    check_attention(qkv(2, 70, dtype=dtype, sinks=sinks), window=window, softcap=softcap, **options)


@given(
    documents=st.lists(st.tuples(st.integers(0, 40), st.floats(0, 1, exclude_max=True)), max_size=7),
    heads=st.sampled_from([(1, 1), (3, 1)]),
    window=st.none() | st.integers(3, 60),
)
def test_any_forest(documents, heads, window):
    sizes = [4, *(size for size, _ in documents)]
    parents = [-1, *(int(share * (i + 2)) - 1 for i, (_, share) in enumerate(documents))]
    check_attention(qkv(1, sum(sizes), heads), window=window, **forest(sizes, parents))


@pytest.mark.parametrize("count", [2, 6, 7, 15])
@pytest.mark.thin
def test_a_chain_is_one_document(count):
    close(means(range(count), **forest([1] * count, range(-1, count - 1)))["output 0"], torch.arange(count) / 2)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [64, 128, 256])
@pytest.mark.parametrize("window", [None, 700])
def test_real_sizes(channels, window):
    options = forest([1000, 517, 300, 1, 900, 256, 129, 1000], [-1, 0, 1, 1, -1, 0, 4, 2])
    inputs = qkv(1, 4106, (8, 2), (channels, channels), torch.bfloat16)
    found = check_attention(inputs, window=window, **options)
    attend = partial(rooftile.attention, window=window, **options)
    first, upstream = differentiate(attend, inputs)
    equal(differentiate(attend, inputs, upstream)[0], first)
    equal(first["output 0"], found["output 0"])


@kernels_only
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.thin
def test_a_cut_at_a_multiple_of_64_changes_no_bit(window):
    inputs = qkv(1, 150, (2, 1), dtype=torch.bfloat16)
    whole = rooftile.attention(**inputs, window=window, cu_seqlens=cuts(0, 150))
    equal(rooftile.attention(**inputs, window=window, **forest([64, 86], [-1, 0])), whole)


@kernels_only
def test_not_even_a_nan_crosses_between_siblings():
    inputs, attend = qkv(1, 60, (2, 1)), partial(rooftile.attention, **forest([20, 20, 20], [-1, 0, 0]))
    before = attend(**inputs)
    for x in inputs.values():
        x[:, :, 20:40] = math.nan
    equal(attend(**inputs)[:, :, 40:], before[:, :, 40:])


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
class TestManyDocumentsInPyTorch:
    def test_results(self):
        options = forest([300, 40, 0, 50, 200, 30, 300], [-1, 0, 1, 2, -1, 0, 4]) | {"window": 320}
        check_attention(qkv(2, 470, sinks=True), **options)

    def test_work_is_linear_in_the_count_of_children(self):
        def work(count):
            attend = partial(rooftile.attention, **forest([64] * count, [-1] + [0] * (count - 1)))
            with FlopCounterMode(display=False) as counter:
                differentiate(attend, qkv(count, 64))
            return counter.get_total_flops()

        assert work(80) <= 4.2 * work(20)


BAD_PARENTS = [(0, -1, 0), (-1, 2, 1), (-1, -2, 0), (-1, 0, 2**31 - 1), (-1, -(2**31), 0)]


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device's assert would end the process")
@pytest.mark.parametrize("parents", BAD_PARENTS, ids=str)
def test_bad_parents_raise(parents):
    with pytest.raises(ValueError, match="each of parents must be -1 or the index of an earlier document"):
        rooftile.attention(**qkv(1, 20), **forest([5, 5, 10], parents))


@pytest.mark.parametrize("parents", BAD_PARENTS, ids=str)
def test_bad_parents_read_nothing_outside(parents, monkeypatch):
    """On a GPU, kernels may run before the assert stops the stream. The tensors are surrounded by NaNs."""
    monkeypatch.setattr("rooftile.runtime.checks.require", lambda *_: None)
    attend = partial(rooftile.attention, **forest([5, 5, 10], parents))
    with poisoned():
        found, _ = differentiate(attend, laid_out(qkv(1, 20, (1, 1)), "sliced"))
    assert all(x.isfinite().all() for x in found.values())


def test_bad_arguments():
    attend = partial(rooftile.attention, **qkv(1, 20), **forest([5, 15], [-1, 0]))
    for change, error, message in [
        ({"causal": False}, ValueError, "parents needs cu_seqlens and causal=True"),
        ({"cu_seqlens": None}, ValueError, "parents needs cu_seqlens and causal=True"),
        ({"parents": cuts(-1, 0, 0)}, ValueError, r"parents must have shape \(2,\)"),
        ({"parents": randn(2)}, TypeError, "parents must have dtype torch.int32"),
        ({"parents": [-1, 0]}, TypeError, "parents must be a tensor"),
    ]:
        with pytest.raises(error, match=message):
            attend(**change)


def test_new_forests_compile_nothing():
    compiled = torch.compile(rooftile.attention, fullgraph=True, backend="aot_eager")
    for number, parents in enumerate([(-1, 0), (-1, 0, 0), (-1, -1, 1, 2, 0)]):
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            options = forest([4] * len(parents), parents)
            check(partial(compiled, **options), partial(written_out, **options), qkv(1, 20, (2, 1)))
