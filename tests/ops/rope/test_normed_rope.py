import pytest
import torch
from harness import DTYPES, LAYOUTS, check, differentiate, equal, laid_out, leaves, poisoned, randn
from hypothesis import given
from hypothesis import strategies as st

from rooftile.checkpointing.cheap import CheapResults
from rooftile.ops.rope import reference
from rooftile.ops.rope.launches import HeadNorm, NormedHeads
from rooftile.ops.rope.normed import normed_rope

pytestmark = pytest.mark.usefixtures("kernels")
NORM = HeadNorm(1e-3, 0.0, "llama")


def inputs(length=7, heads=(5, 2), channels=64, tables=2, dtype=torch.float32, weight_dtype=None):
    q, k = (randn(2, length, count, channels, dtype=dtype, scale=2).transpose(1, 2) for count in heads)
    weights = {name: randn(channels, dtype=weight_dtype or dtype, scale=0.3) + 1 for name in ("q_weight", "k_weight")}
    return {"q": q, "k": k} | weights | {name: randn(tables, length, channels) for name in ("cos", "sin")}


def fused(norm=NORM, dtype=None):
    return lambda cos, sin, **heads: normed_rope(NormedHeads(**heads), cos, sin, norm, dtype)


def check_fused(given, norm=NORM, frozen=()):
    check(fused(norm), lambda **x: reference.normed_rope(**x, **norm._asdict()), given, frozen)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weight_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("norm", [NORM, HeadNorm(1e-6, 1.0, "gemma")], ids=["llama", "gemma"])
@pytest.mark.parametrize("channels", [80, 128, 512])
def test_matches_the_two_ops(dtype, weight_dtype, norm, channels):
    check_fused(inputs(channels=channels, dtype=dtype, weight_dtype=weight_dtype), norm)


@given(
    length=st.integers(1, 9),
    heads=st.sampled_from([(1, 1), (70, 3), (4, 4)]),
    pairs=st.integers(4, 40),
    tables=st.integers(1, 2),
    layout=st.sampled_from(list(LAYOUTS)),
)
def test_any_shape(length, heads, pairs, tables, layout):
    check_fused(laid_out(inputs(length, heads, 2 * pairs, tables), layout))


@pytest.mark.parametrize("frozen", [("q_weight", "k_weight"), ("q", "k_weight")], ids=str)
def test_frozen(frozen):
    check_fused(inputs(), frozen=frozen)


@pytest.mark.parametrize("heads_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("norm", [NORM, HeadNorm(1e-6, 1.0, "gemma")], ids=["llama", "gemma"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_dtype_is_a_cast_of_the_usual_results(heads_dtype, norm, dtype, backend):
    given = inputs(dtype=heads_dtype, weight_dtype=torch.float32)
    with poisoned():
        found, upstream = differentiate(fused(norm, dtype), given)
    usual = check(fused(norm), lambda **x: reference.normed_rope(**x, **norm._asdict()), given, upstream=upstream)
    for name in "output 0", "output 1":
        equal(found.pop(name), usual[name].to(dtype))
    torch.testing.assert_close(found, {name: usual[name] for name in found})


def test_a_dtype_compiles():
    function, given = fused(dtype=torch.bfloat16), inputs()
    expected, upstream = differentiate(function, given)
    equal(differentiate(torch.compile(function, fullgraph=True, backend="aot_eager"), given, upstream)[0], expected)


def test_results_are_written_and_recomputed_in_their_dtype():
    given, cheap = leaves(inputs()), CheapResults()
    with cheap.dropped():
        results = fused(dtype=torch.bfloat16)(**given)
        sines = [x.sin() for x in results]
    assert cheap.any_dropped
    assert results[0].grad_fn.name() == "_NormedRoPEBackward"
    equal([sine.grad_fn._saved_self for sine in sines], results)


def test_one_launch_each_way_on_a_capped_grid(profile, launches):
    profile("sm90", max_programs=2)
    check_fused(inputs(length=20))
    assert [(name, grid) for name, grid, _ in launches] == [("_normed_rope", (2,))] * 2


@pytest.mark.gpu
def test_real_sizes_give_the_same_bits_every_run():
    given = inputs(2053, (32, 8), 128, dtype=torch.bfloat16)
    check_fused(given)
    first, upstream = differentiate(fused(), given)
    equal(differentiate(fused(), given, upstream)[0], first)
