"""`quantize_fp8` equals its reference to the bit."""

import math
from functools import partial

import pytest
import torch
from harness import DEVICE, DTYPES, LAYOUTS, close, kernels_only, poisoned, randn, tensor
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves
from tuning import SMALL_TILES

import rooftile
from rooftile.ops.fp8 import reference
from rooftile.runtime.devices import fp8_formats
from rooftile.runtime.tiling import RowTile, Tile

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.skipif(not fp8_formats(DEVICE), reason="this device has no FP8"),
]
E4M3, E5M2 = FORMATS = (fp8_formats(DEVICE) or (None, None))[:2]
equal = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def _large_tiles(profile):
    """Use large tiles, which keep the interpreter quick."""
    if DEVICE.type == "cpu":
        profile("sm90", whole=RowTile(2**16, 4, 2**16, per_core=1), cast=Tile(2**16, 4))


def same_bits(ours, theirs):
    """Require equal bits, except that any NaN matches any other."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    nan = theirs.float().isnan()
    assert torch.equal(ours.float().isnan(), nan)
    assert torch.equal(ours.view(torch.uint8)[~nan], theirs.view(torch.uint8)[~nan])


def check_quantize(x, dtype=E4M3, transpose=False, function=rooftile.quantize_fp8, **options):
    before = x.clone()
    with poisoned():
        result = function(x, dtype, transpose=transpose, **options)
    # The oracle runs on the CPU, so that the device's own division and casts are no part of the oracle.
    data, scale_inv = (t.to(DEVICE) for t in reference.quantize_fp8(x.cpu(), dtype, **options))
    equal((result.amax, result.scale_inv, x), (reference.amax(x), scale_inv, before))
    same_bits(result.data, data)
    if transpose:
        assert result.transposed.is_contiguous()
        same_bits(result.transposed, data.flatten(0, -2).T)
    else:
        assert result.transposed is None
    return result


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("shape", [(2, 72, 272), (136, 72), (128, 77), (131, 80)], ids=str)
@pytest.mark.parametrize("transpose", [False, True])
def test_matches_reference(dtype, format, shape, transpose):
    check_quantize((randn(*shape) * randn(*shape).exp() ** 2).to(dtype), format, transpose)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.usefixtures("_large_tiles")
def test_every_16_bit_value(dtype, format):
    """Beside a NaN the scale is 1, so these meet every tie, subnormal and overflow of the cast."""
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(dtype)
    assert check_quantize(x, format).scale_inv == 1
    check_quantize(x[x.abs() < 100], format)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_values_just_beside_a_tie(format):
    """A cast through fp16 would round these twice."""
    codes = torch.arange(120, dtype=torch.uint8, device=DEVICE).view(format).float()
    ties = (codes[1:] + codes[:-1]) / 2
    check_quantize(torch.cat([ties * (1 + 2**-22), ties * (1 - 2**-22), tensor([math.inf])]), format)


@given(
    shape=st.lists(st.integers(1, 40), max_size=3),
    layout=st.sampled_from(list(LAYOUTS)),
    exponent=st.integers(-130, 120),
    options=st.fixed_dictionaries({"power_of_two": st.booleans(), "amax_epsilon": st.sampled_from([0.0, 1e-3])}),
)
def test_any_shape_and_size(strategy, shape, layout, exponent, options):
    x = randn(*shape[:1], *(n % 7 + 1 for n in shape[1:]), scale=2.0**exponent)
    x = LAYOUTS[layout](x) if shape else x
    check_quantize(x, E5M2, len(shape) > 1 and exponent % 2 == 0, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("programs", [3, 2**16])
def test_many_tiles(strategy, layout, programs, profile):
    profile("sm90", max_programs=programs, **SMALL_TILES)
    x = LAYOUTS[layout](randn(2, 5, 520, dtype=torch.bfloat16))
    check_quantize(x, transpose=programs == 3)


def test_a_long_odd_tensor(strategy, _large_tiles):
    x = randn(3, 2**19 + 1, dtype=torch.bfloat16)
    x[-1, -1] = 9
    check_quantize(x)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)], ids=str)
def test_empty(strategy, shape):
    assert check_quantize(randn(*shape), transpose=len(shape) > 1).scale_inv == 1


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [([0.0, 0], torch.float32), ([1e-38, 0], torch.float32), ([1e-45], torch.float32), ([0.1, 0, 0, 0.2], torch.half)],
)
def test_tiny_amax(values, dtype, power_of_two):
    result = check_quantize(tensor(values, dtype), E5M2, power_of_two=power_of_two)
    assert result.data.float().isfinite().all() and 0 < result.scale_inv < math.inf


def test_known_values():
    result = rooftile.quantize_fp8(tensor([-7.0, 3.5, 0.1]).requires_grad_(), E4M3)
    limit = torch.finfo(E4M3).max
    close(result.data.float()[:2], [-limit, limit / 2], rel=0)
    close(result.dequantize(), [-7, 3.5, 0.1], rel=2**-4)
    assert not any(x.requires_grad for x in tree_leaves(result))
    assert rooftile.quantize_fp8(randn(2)).data.dtype == E4M3
    close(rooftile.quantize_fp8(tensor([0.1]), E5M2, amax_epsilon=3, power_of_two=True).scale_inv, 2**-14, rel=0)


def test_later_calls_with_other_tensors(strategy):
    for size in 8, 1, 3:
        check_quantize(randn(40, 520, scale=size), transpose=True)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiles(compiler):
    compiled = torch.compile(rooftile.quantize_fp8, fullgraph=True, backend=compiler)
    for rows in 3, 4, 5:
        with torch.compiler.set_stance("fail_on_recompile" if rows > 4 else "default"):
            check_quantize(randn(rows, 40), transpose=True, function=compiled)


@pytest.mark.gpu
def test_a_replayed_graph_keeps_nothing_and_nothing_waits(strategy):
    x = randn(300, 4096, scale=100)

    def step():
        return tree_leaves((rooftile.amax(x), rooftile.quantize_fp8(x, transpose=True)))

    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for size in 10, 1:
        x.normal_(std=size)
        graph.replay()
        equal([t.float() for t in replayed], [t.float() for t in step()])
        equal(replayed[0], reference.amax(x))


@pytest.mark.gpu
@kernels_only
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("transpose", [False, True])
def test_beyond_32_bits(strategy, transpose):
    x = torch.empty(524289, 4096, dtype=torch.bfloat16, device=DEVICE).normal_()
    x[-1, -1] = 50
    whole, alone = rooftile.quantize_fp8(x, transpose=transpose), check_quantize(x[-1:])
    assert rooftile.amax(x) == whole.amax == 50
    same_bits(whole.data[-1:], alone.data)
    if transpose:
        same_bits(whole.transposed[:, -1:].T, alone.data)


def _rank(rank, store, backend):
    import conftest  # noqa: F401 (it mends the interpreter)

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    quantize = partial(rooftile.quantize_fp8, process_group=torch.distributed.group.WORLD)
    with rooftile.use_backend(backend):
        result = quantize(tensor([[1.0, -2], [0.5, -8]][rank]))
        assert result.amax == 8
        same_bits(result.data, reference.cast(tensor([[1.0, -2], [0.5, -8]][rank]), 1 / result.scale_inv, E4M3))
        assert quantize(tensor([[math.nan], [3.0]][rank])).amax.isnan()
        assert quantize(tensor([[], [3.0]][rank])).amax == 3
    torch.distributed.destroy_process_group()


@kernels_only
@pytest.mark.slow
def test_a_process_group_shares_its_amax(backend, tmp_path):
    torch.multiprocessing.spawn(_rank, (tmp_path / "store", backend), nprocs=2)


@kernels_only
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_a_cast_that_truncates_to_fp16_first_still_rounds_to_nearest_even(dtype, profile, monkeypatch):
    """Triton before 3.9 casts so for Ada. The values lie at each tie between two codes, and just beside it."""
    profile("sm89")
    if DEVICE.type == "cpu":
        from triton.runtime import interpreter

        def truncating(data, source, result, rounding, convert=interpreter._convert_float):
            if result.is_fp8():
                half = data.astype("float16")
                half.view("int16")[...] -= abs(half.astype("float32")) > abs(data)
                data = half.astype("float32")
            return convert(data, source, result, rounding)

        monkeypatch.setattr(interpreter, "_convert_float", truncating)
    codes = torch.arange(128, dtype=torch.uint8, device=DEVICE).view(dtype).float()
    codes = codes[codes.isfinite()]
    ties = (codes[1:] + codes[:-1]) / 2
    x = torch.cat([codes, ties, ties * (1 + 2**-20), ties * (1 - 2**-20)])
    x = torch.stack([x, -x])
    result = rooftile.quantize_fp8(x, dtype, transpose=True)
    same_bits(result.data, x.to(dtype))
    same_bits(result.transposed, x.T.to(dtype))


def test_a_format_that_the_device_lacks(profile, launches):
    profile("sm90")
    with pytest.raises(ValueError, match=r"got torch.float8_e4m3fnuz: .* has only torch.float8_e4m3fn and"):
        rooftile.quantize_fp8(randn(3), torch.float8_e4m3fnuz)
    profile("sm80")
    for call in partial(rooftile.quantize_fp8, randn(3)), partial(rooftile.fp8_linear, randn(3), randn(2, 3)):
        with pytest.raises(ValueError, match=r"got torch.float8_e4m3fn: .* has no FP8 format"):
            call()
    assert not launches


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (partial(rooftile.quantize_fp8, randn(2), torch.int8), ValueError, "dtype must be one of"),
        (partial(rooftile.quantize_fp8, randn(2), transpose=True), ValueError, "at least 2 dimension"),
        (partial(rooftile.quantize_fp8, randn(2), amax_epsilon=-1), ValueError, "amax_epsilon must be"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
