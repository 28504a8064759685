import math
from functools import partial

import pytest
import torch
from harness import DEVICE, DTYPES, KERNELS, LAYOUTS, check, close, differentiate, equal, poisoned, randn, tensor
from tuning import SMALL_HELD, SMALL_TEAMS, SMALL_TILES

import rooftile
from rooftile.ops import dispatch
from rooftile.ops.softmax.plans import TeamTile
from rooftile.runtime.devices import profile_for

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture(params=["softmax", "log_softmax"])
def name(request):
    return request.param


def check_softmax(name, x, **options):
    options = {"dim": -1} | options
    return check(partial(getattr(rooftile, name), **options), partial(getattr(torch, name), **options), {"input": x})


def is_team(args):
    return any(type(x) is str and x == "team" for x in args)


# With 8 cores and small tiles: the kernel, and how often it runs in each direction.
PATHS = {
    "short": ((37, 40), -1, "_rows", 1),
    "long": ((5, 1024), -1, "_long_rows", 1),
    "long odd": ((17, 777), -1, "_long_rows", 1),
    "split": ((2, 4096), -1, "_long_rows", 2),
    "split odd": ((3, 3001), -1, "_long_rows", 2),
    "shallow middle": ((2, 3, 96), 1, "_strips", 1),
    "middle": ((5, 41, 5, 9), 1, "_strips", 1),
    "split middle": ((401, 8), 0, "_strips", 2),
    "team": ((9, 1024), -1, "_long_rows", 1),
    "team odd": ((9, 777), -1, "_long_rows", 1),
    "team middle": ((5, 37, 72), 1, "_strips", 1),
    "held": ((9, 1024), -1, "_held_rows", 2),
    "held odd": ((9, 777), -1, "_held_rows", 2),
}


@pytest.fixture(params=PATHS)
def path(request, profile):
    # The interpreter runs one program at a time, so waiting is of no use.
    teams = SMALL_TEAMS | ({"patience": 1} if DEVICE.type == "cpu" else {})
    if "held" in request.param and KERNELS != "triton":
        pytest.skip("only Triton has these kernels")
    changes = SMALL_HELD if "held" in request.param else teams if "team" in request.param else {"cores": 8}
    profile("sm90", **SMALL_TILES | changes)
    return PATHS[request.param]


@pytest.mark.parametrize(
    ("dtype", "result"), [(torch.float32, None), (torch.bfloat16, None), (torch.half, torch.float32)]
)
def test_each_path(name, path, dtype, result, launches, request):
    shape, dim, kernel, phases = path
    x = randn(*shape, dtype=dtype, scale=3)
    check_softmax(name, x, dim=dim, dtype=result)
    assert [name for name, _, _ in launches] == [kernel] * 2 * phases
    assert launches[0][2][0].data_ptr() == x.data_ptr()
    assert all((is_team(args)) == ("team" in request.node.name) for _, _, args in launches)


@pytest.mark.parametrize("layout", ["misaligned", "padded", "reversed"])
@pytest.mark.thin
def test_each_path_with_strides(path, layout):
    shape, dim, _, _ = path
    check_softmax("softmax", LAYOUTS[layout](randn(*shape)), dim=dim)


@pytest.mark.thin
def test_each_path_with_infinities(name, path):
    shape, dim, _, _ = path
    x = randn(*shape)
    lines = x.movedim(dim, -1)
    lines[0, ..., :-1] = -math.inf
    lines[1] = -math.inf
    torch.testing.assert_close(getattr(rooftile, name)(x, dim), getattr(torch, name)(x, dim), equal_nan=True)
    lines[0, ..., 0], lines[1] = math.nan, 1e30
    torch.testing.assert_close(getattr(rooftile, name)(x, dim), getattr(torch, name)(x, dim), equal_nan=True)


@pytest.mark.parametrize("tile", ["softmax", "unaligned", *["ragged"] * (KERNELS == "triton")])
@pytest.mark.parametrize("step", [-8, -1, 0, 1, 7, 8, 9])
def test_widths_around_each_switch(tile, step, profile):
    profile("sm90")
    width = getattr(dispatch.SOFTMAX.tuning.tiles(profile_for(DEVICE), KERNELS), tile).widest + step
    check_softmax("softmax", x := randn(3, width, dtype=torch.bfloat16))
    # Dense rows get the ragged kernel, so only rows with gaps meet this tile's switch.
    if tile == "unaligned":
        check_softmax("softmax", LAYOUTS["padded"](x))


@pytest.mark.skipif(KERNELS != "triton", reason="cuTile has no such kernel")
@pytest.mark.parametrize("width", [65, 100, 135, 333])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ragged_rows_at_every_offset(name, width, dtype, profile, launches):
    profile("sm90")
    x = randn(37, width, dtype=dtype, scale=3)
    check_softmax(name, x)
    assert [name for name, _, _ in launches] == ["_ragged_rows"] * 2
    # Each row's neighbours share its first and last 16 bytes, and must not reach it.
    x[::3, [0, -1]], x[1, :-1], x[2, 1:], x[4] = math.nan, -math.inf, -math.inf, -math.inf
    expected = getattr(torch, name)(x.double(), -1).to(dtype)
    torch.testing.assert_close(getattr(rooftile, name)(x, -1), expected, equal_nan=True)


@pytest.mark.parametrize("width", [131071, 131072, 131073])
@pytest.mark.thin
def test_wide_zeros(width):
    close(rooftile.softmax(torch.zeros(2, width, device=DEVICE)), 1 / width, rel=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"), [((700, 16384), 1), ((300, 32768), 1), ((300, 50257), 1), ((1, 3000001), 1), ((9, 4096, 512), 1)]
)
def test_real_sizes(shape, dim, dtype):
    check_softmax("softmax", randn(*shape, dtype=dtype, scale=3), dim=dim)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(301, 131072), (301, 151667), (21, 4001, 520)], ids=str)
def test_a_team_gives_the_same_bits_whether_or_not_it_meets(name, shape, profile, launches):
    tiles = {"strip_team": TeamTile(4096, 4, 65536, 8, 16), "held": None}
    profile("sm90", **tiles)
    function, inputs = partial(getattr(rooftile, name), dim=1), {"input": randn(*shape, dtype=torch.bfloat16, scale=3)}
    upstream = [randn(*shape, dtype=torch.bfloat16)]
    expected = check(function, partial(getattr(torch, name), dim=1), inputs, upstream=upstream)
    assert all(is_team(args) for _, _, args in launches)
    for patience in 0, 2, 1000:
        profile("sm90", **tiles, patience=patience)
        for _ in range(3):
            with poisoned():
                equal(differentiate(function, inputs, upstream)[0], expected)


@pytest.mark.gpu
@pytest.mark.skipif(KERNELS != "triton", reason="only Triton has these kernels")
@pytest.mark.parametrize("shape", [(301, 131072), (301, 50257)], ids=str)
def test_held_rows_get_the_same_bits_from_the_queue(name, shape, profile, launches):
    profile("sm90")
    function, inputs = partial(getattr(rooftile, name), dim=1), {"input": randn(*shape, dtype=torch.bfloat16, scale=3)}
    upstream = [randn(*shape, dtype=torch.bfloat16)]
    expected = check(function, partial(getattr(torch, name), dim=1), inputs, upstream=upstream)
    assert launches and all(kernel.startswith("_held") for kernel, _, _ in launches)
    profile("sm90", held=lambda own: own._replace(patience=0))
    for _ in range(3):
        with poisoned():
            equal(differentiate(function, inputs, upstream)[0], expected)


@pytest.mark.parametrize(
    ("source", "result"), [(torch.float32, torch.bfloat16), (torch.half, torch.bfloat16), (torch.int32, torch.float32)]
)
def test_the_input_is_cast_first(name, source, result):
    x, function = randn(3, 40, dtype=source, scale=3), getattr(rooftile, name)
    torch.testing.assert_close(function(x, dtype=result), function(x.to(result)), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (1,), (3, 0), (0, 3)], ids=str)
def test_degenerate_shapes(name, shape):
    for dim in 0, -1:
        check_softmax(name, randn(*shape), dim=dim)


def test_autocast(name):
    x = randn(3, 40, dtype=torch.bfloat16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(getattr(rooftile, name)(x), getattr(torch, name)(x, -1))


def test_pytorchs_own_samples(name):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    samples = [s for op in op_db if op.name == name for s in op.sample_inputs(DEVICE.type, torch.float32)]
    assert len(samples) > 10
    for sample in samples:
        ours, theirs = (
            lambda input, module=module, sample=sample: getattr(module, name)(input, *sample.args, **sample.kwargs)
            for module in (rooftile, torch)
        )
        expected, upstream = differentiate(theirs, {"input": sample.input})
        torch.testing.assert_close(differentiate(ours, {"input": sample.input}, upstream)[0], expected)
        with rooftile.override_torch():
            torch.testing.assert_close(differentiate(theirs, {"input": sample.input}, upstream)[0], expected)


class TestOverride:
    def test_routes_both_directions_until_it_exits(self, name, launches):
        function, inputs = partial(getattr(torch.nn.functional, name), dim=1), {"input": randn(3, 40, 2)}
        expected, upstream = differentiate(function, inputs)
        with pytest.raises(ZeroDivisionError), rooftile.override_torch():
            with rooftile.override_torch():
                pass
            torch.testing.assert_close(differentiate(function, inputs, upstream)[0], expected)
            raise ZeroDivisionError
        assert len(launches) == 2
        differentiate(function, inputs)
        assert len(launches) == 2

    def test_widening(self, name):
        function = partial(getattr(torch, name), dim=-1, dtype=torch.float32)
        inputs = {"input": randn(3, 40, dtype=torch.float16)}
        expected, upstream = differentiate(function, inputs)
        with rooftile.override_torch():
            torch.testing.assert_close(differentiate(function, inputs, upstream)[0], expected)

    def test_leaves_the_rest_to_pytorch(self, launches):
        with rooftile.override_torch():
            assert torch.autograd.gradcheck(partial(torch.softmax, dim=0), randn(3).double().requires_grad_())
            with rooftile.use_backend("torch"):
                close(rooftile.softmax(tensor([0.0, 0.0])), 0.5)
            with pytest.raises(IndexError):
                randn(3).softmax(1)
        assert not launches


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((randn(2, 3), 2), IndexError, r"dim must be in \[-2, 1\] .* got 2"),
        ((randn(2, 3), None), TypeError, "dim must be an int"),
        ((tensor([1, 2]),), TypeError, "input must have dtype"),
        ((randn(2), 0, torch.int32), ValueError, "dtype must be one of"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        rooftile.softmax(*arguments)
