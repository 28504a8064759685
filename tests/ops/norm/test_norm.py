import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, KERNELS, check, close, differentiate, error, randn, tensor
from specs import SPECS, named
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from tuning import SMALL_TILES

import rooftile
from rooftile.ops import dispatch
from rooftile.ops.norm import reference
from rooftile.runtime.devices import profile_for

pytestmark = pytest.mark.usefixtures("backend")
NORMS = ["rms_norm", "add_rms_norm", "dyt", "poly_norm"]


def check_norm(name, inputs, frozen=(), **options):
    return check(
        partial(getattr(rooftile, name), **options), partial(getattr(reference, name), **options), inputs, frozen
    )


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("rows", "width"), [(700, 24), (50, 250), (50, 256), (9, 257), (3, 5000)])
@pytest.mark.thin
def test_programs_loop_over_rows_and_blocks(name, rows, width, profile):
    profile("sm90", **SMALL_TILES)
    check(SPECS[name].function, SPECS[name].reference, SPECS[name].inputs((rows,), width, torch.float32))


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "softmax"])
@pytest.mark.parametrize("width", [2049, 2560, 2561, 3583, 5120, 6144, 6152])
@pytest.mark.thin
def test_widths_that_leave_lanes_idle(name, width, profile):
    profile("sm90")
    check(SPECS[name].function, SPECS[name].reference, SPECS[name].inputs((3,), width, torch.float32))


@pytest.mark.parametrize("name", [*NORMS, "layer_norm"])
@pytest.mark.parametrize("width", [100, 250, 1022, 2054])
@pytest.mark.thin
def test_widths_that_only_2_or_4_divides(name, width, profile):
    profile("sm90", cores=1)
    check(SPECS[name].function, SPECS[name].reference, SPECS[name].inputs((37,), width, torch.bfloat16))


@pytest.mark.parametrize("tile", ["norm", "norm_backward", "unaligned"])
@pytest.mark.parametrize("step", [-1, 0, 1, 8])
def test_widths_around_each_switch(tile, step):
    width = getattr(dispatch.NORM.tuning.tiles(profile_for(DEVICE), KERNELS), tile).widest + step
    check_norm("rms_norm", SPECS["rms_norm"].inputs((3,), width, torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("width", "dtype"), [(5120, torch.bfloat16), (16384, torch.float32), (262145, torch.float16)])
def test_real_sizes(name, width, dtype):
    check(SPECS[name].function, SPECS[name].reference, SPECS[name].inputs((2**24 // width,), width, dtype))


@pytest.mark.parametrize(("casting", "offset", "module"), [("llama", 0, LlamaRMSNorm), ("gemma", 1, Gemma2RMSNorm)])
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_rounds_as_hugging_face_does(casting, offset, module, weight_dtype):
    theirs, ours = module(320).to(DEVICE, weight_dtype), rooftile.nn.RMSNorm(320, offset=offset, casting=casting)
    close(ours.weight, theirs.weight.detach())
    theirs.weight.data.normal_()
    ours.to(DEVICE, weight_dtype).load_state_dict(theirs.state_dict())
    x = randn(16, 320, dtype=torch.bfloat16)
    assert ours(x).dtype == theirs(x).dtype
    # The other casting would differ in a quarter of the elements.
    assert (ours(x) != theirs(x)).float().mean() < 0.002


@pytest.mark.parametrize("casting", ["llama", "none"])
@pytest.mark.parametrize("dtypes", list(itertools.product([torch.bfloat16, torch.float32], repeat=3)), ids=str)
def test_mixed_dtypes(dtypes, casting):
    inputs = SPECS["add_rms_norm"].inputs((9,), 320, torch.float32)
    inputs = {name: x.to(dtype) for (name, x), dtype in zip(inputs.items(), dtypes, strict=True)}
    results = check_norm("add_rms_norm", inputs, casting=casting)
    assert torch.equal(results["output 1"], inputs["input"] + inputs["residual"])


@pytest.mark.parametrize("name", ["dyt", "poly_norm"])
def test_fp32_parameters(name):
    inputs = SPECS[name].inputs((9,), 320, torch.float32)
    assert check_norm(name, inputs | {"input": inputs["input"].bfloat16()})["output 0"].dtype == torch.bfloat16


def test_an_fp64_weight_is_not_rounded():
    inputs = SPECS["rms_norm"].inputs((3,), 20, torch.float32)
    inputs["weight"] = inputs["weight"].double() + 1e-12
    assert torch.equal(rooftile.rms_norm(**inputs), reference.rms_norm(**inputs))


@pytest.mark.parametrize("name", NORMS)
def test_without_the_optional_parameter(name):
    inputs = SPECS[name].inputs((9,), 320, torch.float32)
    inputs.popitem()
    check(SPECS[name].function, SPECS[name].reference, inputs)


@pytest.mark.parametrize("name", ["rms_norm", "poly_norm"])
def test_eps_zero_in_a_part_filled_tile(name):
    check_norm(name, SPECS[name].inputs((3,), 20, torch.float32), eps=0)


@pytest.mark.parametrize("name", NORMS)
def test_no_columns(name):
    results, _ = differentiate(SPECS[name].function, SPECS[name].inputs((3,), 0, torch.float32))
    assert results["output 0"].shape == results["d input"].shape == (3, 0)


def test_reference_is_pytorchs():
    inputs = SPECS["rms_norm"].inputs((9,), 20, torch.float64)
    check(reference.rms_norm, lambda input, weight: F.rms_norm(input, (20,), weight, 1e-6), inputs)


def test_dyt_is_exact_where_tanh_saturates():
    x = tensor([[-9.0, -5, -0.1, 0, 5, 9, 60]], grad=True)
    with rooftile.use_backend(KERNELS):
        rooftile.dyt(x, tensor([1.0]), torch.ones_like(x[0]).detach()).sum().backward()
    close(x.grad, x.detach().double().cosh() ** -2, abs=1e-37)


def test_dyts_alpha_is_as_accurate_as_pytorchs():
    """Alpha's gradient is one sum, which cancels on zero-mean data, so only the median error has a bound."""
    errors = []
    for _ in range(25):
        inputs = named("input", alpha=1, weight=None)((8,), 256, torch.float32)
        upstream = [randn(8, 256)]
        exact = differentiate(reference.dyt, {k: x.double() for k, x in inputs.items()}, upstream)[0]["d alpha"]
        results = [differentiate(f, inputs, upstream)[0]["d alpha"] for f in (rooftile.dyt, reference.dyt)]
        errors.append([error(result, exact) for result in results])
    ours, theirs = torch.tensor(errors).median(0).values
    assert ours <= 2 * theirs


def test_known_values():
    close(rooftile.dyt(tensor([1.0, -2]), tensor([0.5]), tensor([2.0, 3]), tensor([1.0, 0])), [1.924234, -2.284782])
    result = rooftile.poly_norm(tensor([1.0, 2]), tensor([1.0, 10, 100]), tensor([0.5]), eps=0)
    close(result, [x**3 / 32.5**0.5 + 10 * x**2 / 8.5**0.5 + 100 * x / 2.5**0.5 + 0.5 for x in (1, 2)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.thin
def test_stride_zero_upstream(dtype):
    weight = torch.ones(256, dtype=dtype, device=DEVICE, requires_grad=True)
    rooftile.rms_norm(weight.new_ones(2, 1024, 256), weight).sum().backward()
    close(weight.grad, 2048)


def test_shared_upstream():
    x, r = tensor([[3.0, 4]], grad=True), tensor([[0.0, 0]], grad=True)
    (rooftile.rms_norm(x, eps=0) + r).backward(tensor([[1.0, 0]]))
    close(x.grad, [[0.1810, -0.1358]], abs=1e-4)
    close(r.grad, [[1, 0]])


@pytest.mark.parametrize("norm_is_used", [True, False])
def test_residuals_gradient(norm_is_used):
    x, r = tensor([[0.0, 0]], grad=True), tensor([[3.0, 4]], grad=True)
    for count in 1, 2:
        normed, summed = rooftile.add_rms_norm(x, r)
        (summed + 0 * normed if norm_is_used else summed).sum().backward()
        close(x.grad, count)
        close(r.grad, count)


def test_the_sum_may_go_unused():
    inputs = SPECS["add_rms_norm"].inputs((9,), 320, torch.float32)
    check(lambda **x: rooftile.add_rms_norm(**x)[0], lambda **x: reference.add_rms_norm(**x)[0], inputs)


def test_modules():
    x, r, ones = randn(3, 20), randn(3, 20), torch.ones(20, device=DEVICE)
    close(rooftile.nn.AddRMSNorm(20, device=DEVICE)(x, r)[0], F.rms_norm(x + r, (20,), eps=1e-6))
    close(rooftile.nn.RMSNorm(20, elementwise_affine=False)(x), F.rms_norm(x, (20,), eps=1e-6))
    close(rooftile.nn.DyT(20, device=DEVICE)(x), torch.tanh(x / 2))
    close(rooftile.nn.PolyNorm(device=DEVICE)(x), reference.poly_norm(x, ones[:3] / 3), abs=1e-6)
    modules = rooftile.nn.RMSNorm(2), rooftile.nn.DyT(2), rooftile.nn.PolyNorm()
    assert [list(m.state_dict()) for m in modules] == [["weight"], ["alpha", "weight", "bias"], ["weight", "bias"]]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("rms_norm", {"weight": randn(5)}, r"weight must have shape \(4,\), got \(5,\)"),
        ("rms_norm", {"eps": -1}, "eps must be .* got -1"),
        ("rms_norm", {"casting": "t5"}, "casting must be one of"),
        ("add_rms_norm", {"residual": randn(1, 4)}, r"residual must have shape \(2, 4\)"),
        ("dyt", {"alpha": randn(4)}, "alpha must have one element"),
        ("dyt", {"bias": randn(4).to("meta")}, "bias must be on"),
        ("poly_norm", {"weight": randn(4)}, r"weight must have shape \(3,\)"),
        ("poly_norm", {"bias": randn(4)}, "bias must have one element"),
    ],
)
def test_bad_arguments(name, change, message):
    with pytest.raises(ValueError, match=message):
        getattr(rooftile, name)(**SPECS[name].inputs((2,), 4, torch.float32) | change)
