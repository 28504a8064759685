"""What the fused head adds to the loss: chunks, skipped tokens, its matmul count and its memory."""

import itertools
import math
from functools import partial
from unittest.mock import Mock

import pytest
import specs
import torch
import torch.nn.functional as F
from harness import (
    DEVICE,
    DTYPES,
    check,
    close,
    differentiate,
    error,
    kernels_only,
    matmul_work,
    randn,
    tensor,
)

import rooftile
from rooftile.bench.timing import peak_memory
from rooftile.ops.cross_entropy import reference
from rooftile.ops.head import autograd, chunks

pytestmark = pytest.mark.usefixtures("backend")
fused = rooftile.linear_cross_entropy
MIB = 2**20


def check_head(inputs, frozen=(), workspace=None, skip_ignored=True, **options):
    ours = partial(fused, max_workspace_bytes=workspace, skip_ignored=skip_ignored, **options)
    return check(ours, partial(reference.linear_cross_entropy, **options), inputs, frozen)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens_a_chunk", [3, 16])
@pytest.mark.parametrize("skip_ignored", [True, False])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.usefixtures("either_head")
def test_chunks(dtype, tokens_a_chunk, skip_ignored, reduction):
    inputs = specs.head((61,), 320, dtype, bias=True)
    inputs["input"][inputs["target"] == -100] = math.nan
    check_head(inputs, (), tokens_a_chunk * 320 * dtype.itemsize, skip_ignored, reduction=reduction, z_loss=0.01)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.usefixtures("either_head")
def test_frozen_head(dtype, reduction):
    check_head(specs.head((21,), 320, dtype), ["linear_weight"], reduction=reduction, z_loss=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_small_head_does_not_wait_for_the_gpu(dtype, kernels):
    inputs = specs.head((61,), 320, dtype)
    inputs["input"][inputs["target"] == -100] = math.nan
    check_head(inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        fused(**inputs | {"input": inputs["input"].requires_grad_()}).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("dtype", "workspace", "whole"),
    [
        (torch.float32, None, True),
        (torch.bfloat16, None, True),
        (torch.float16, None, False),
        (torch.float32, 9999, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.thin
def test_a_small_head_runs_whole_if_it_fits(dtype, workspace, whole, reduction, small_head, monkeypatch):
    monkeypatch.setattr(autograd, "apply", engine := Mock(wraps=autograd.apply))
    inputs = specs.head((21,), 320, dtype, bias=True)
    inputs["input"][inputs["target"] == -100] = math.nan
    check_head(inputs, (), workspace, reduction=reduction, z_loss=0.01)
    assert engine.called != whole


def test_stats_over_chunks():
    inputs = specs.head((21,), 320, torch.float32)
    result = fused(**inputs, return_stats=True, max_workspace_bytes=5000)
    expected = F.linear(inputs["input"], inputs["linear_weight"]).argmax(-1).where(inputs["target"] != -100, -1)
    assert torch.equal(result.predictions, expected)


@pytest.mark.parametrize("skip_ignored", [True, False])
@pytest.mark.usefixtures("either_head")
def test_all_ignored(skip_ignored):
    inputs = specs.head((5,), 320, torch.bfloat16, bias=True) | {"target": tensor([-100] * 5)}
    assert not any(t.any() for t in check_head(inputs, skip_ignored=skip_ignored).values())


@pytest.mark.parametrize(
    ("frozen", "options", "dtype", "matmuls"),
    [
        ((), {}, torch.float32, 3),
        ((), {"reduction": "none"}, torch.float32, 3.5),
        ((), {"reduction": "none", "max_workspace_bytes": MIB}, torch.float32, 3),
        ((), {}, torch.float16, 3.5),
        (["input"], {}, torch.float32, 2),
        (["linear_weight"], {}, torch.float32, 2),
        (["linear_weight"], {}, torch.float16, 2),
        (["linear_weight"], {"reduction": "none"}, torch.float32, 2),
        (["input", "linear_weight"], {}, torch.float32, 1),
    ],
)
@pytest.mark.usefixtures("large_head")
def test_matmul_work(frozen, options, dtype, matmuls):
    inputs = specs.head((20,), 320, dtype) | {"target": tensor([-100] * 4 + list(range(16)))}
    function = partial(fused, **{"max_workspace_bytes": 8 * 320 * dtype.itemsize} | options)
    assert matmul_work(partial(differentiate, function, inputs, frozen=frozen)) == matmuls * 16 * 320 * 40


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.thin
def test_workspace_is_bounded(backend, reduction):
    if backend != "torch" and DEVICE.type == "cpu":
        pytest.skip("too slow in the interpreter")
    inputs = specs.head((4096,), 16384, torch.float32, hidden=8)
    step = partial(differentiate, partial(fused, max_workspace_bytes=4 * MIB, reduction=reduction), inputs)
    step()
    # All the logits would take 256 MiB. The PyTorch back end adds temporaries of the workspace's size.
    assert peak_memory(step, DEVICE) < (6 if backend != "torch" else 18) * MIB


@pytest.mark.parametrize(
    ("tokens", "limit", "trains", "per_token", "expected"),
    [
        (0, None, True, False, 1),
        (700, None, True, False, 700),
        (2048, None, True, False, 1024),
        (8192, None, True, False, 2048),
        (8193, None, True, False, 2176),
        (65536, None, True, False, 8192),
        (8192, None, False, False, 2048),
        (16384, None, True, True, 8192),
        (8192, 1, True, False, 1),
        (1000, 300 * 256512, True, False, 256),
    ],
)
def test_chunk_size(tokens, limit, trains, per_token, expected):
    assert chunks.chunk_size(tokens, 2 * 128256, limit, trains, per_token) == expected


def test_16_bit_accumulation(backend):
    if backend != "torch" and DEVICE.type == "cpu":
        pytest.skip("too slow in the interpreter")
    inputs = {
        "input": torch.ones(1024, 1, dtype=torch.bfloat16, device=DEVICE),
        "linear_weight": torch.zeros(2, 1, dtype=torch.bfloat16, device=DEVICE),
        "target": tensor([0] * 1024),
    }
    results, _ = differentiate(partial(fused, reduction="sum", max_workspace_bytes=1), inputs, [tensor(1.0)])
    close(results["d linear_weight"], [[-512], [512]], rel=0)


def test_accum_dtype_rounds_once():
    inputs = specs.head((64,), 320, torch.bfloat16, bias=True) | {"target": tensor(list(range(64)))}
    single, narrow, wide = (
        differentiate(partial(fused, **options), inputs, [tensor(1.0)])[0]["d linear_weight"]
        for options in (
            {},
            {"max_workspace_bytes": 10240},
            {"max_workspace_bytes": 10240, "accum_dtype": torch.float32},
        )
    )
    assert error(wide, single.double()) < error(narrow, single.double()) / 4


@pytest.mark.parametrize("frozen", [(), ["linear_weight"]], ids=["trained", "frozen"])
def test_fp16_underflow(frozen):
    rows, normalizer = (2, 2048) if DEVICE.type == "cpu" else (2048, None)
    inputs = {
        "input": tensor([[1, 0]] * rows, torch.float16),
        "linear_weight": tensor([[0, 0]] + [[0, 1]] * 32767, torch.float16),
        "target": tensor([0] * rows),
    }
    results, _ = differentiate(partial(fused, normalizer=normalizer), inputs, [tensor(1024.0)], frozen)
    close(results["d input"][:, 1], 32767 * 2**-16, rel=2**-10)
    if not frozen:
        close(results["d linear_weight"][1:, 0], rows * 2**-16, rel=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.usefixtures("either_head")
def test_autocast(dtype, compiled):
    def under_autocast(function):
        def run(**inputs):
            with torch.autocast(DEVICE.type, dtype):
                return function(**inputs)

        return run

    def plain(input, linear_weight, target):
        return F.cross_entropy(F.linear(input, linear_weight).float(), target)

    inputs = specs.head((21,), 320, torch.float32)
    function = under_autocast(fused)
    ours, upstream = differentiate(
        torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function, inputs
    )
    theirs, _ = differentiate(under_autocast(plain), inputs, upstream)
    rounded = {name: x.to(dtype).double() if x.is_floating_point() else x for name, x in inputs.items()}
    exact, _ = differentiate(reference.linear_cross_entropy, rounded, upstream)
    for name, result in ours.items():
        assert result.dtype == torch.float32
        assert error(result, exact[name]) <= max(1e-5, 2 * error(theirs[name], exact[name]))


@pytest.mark.parametrize("trains", list(itertools.product([False, True], repeat=3)), ids=str)
def test_frozen_input(trains):
    values = [[1.0]], [[0.0], [0.0]], [0.0, 0.0]
    x, weight, bias = (tensor(value, grad=train) for value, train in zip(values, trains, strict=True))
    loss = fused(x, weight, tensor([0]), linear_bias=bias)
    assert loss.requires_grad == any(trains)
    if any(trains):
        loss.backward()
    for source, expected in (x, [[0]]), (weight, [[-0.5], [0.5]]), (bias, [-0.5, 0.5]):
        if source.requires_grad:
            close(source.grad, expected)


@pytest.mark.usefixtures("large_head")
def test_upstream_is_not_rounded_to_16_bits():
    inputs = specs.head((21,), 320, torch.bfloat16)
    unit, _ = differentiate(fused, inputs, [tensor(1.0)])
    scaled, _ = differentiate(fused, inputs, [tensor(1.003)])
    for name in "d input", "d linear_weight":
        assert torch.equal(scaled[name], (unit[name].float() * 1.003).bfloat16())


@pytest.mark.gpu
@kernels_only
@pytest.mark.parametrize("z_loss", [0, 1e-4])
@pytest.mark.xdist_group("memory")
def test_workspace_beyond_32_bits(z_loss):
    inputs = specs.head((16400,), 131072, torch.bfloat16, hidden=64)
    inputs["target"].clamp_(min=0)
    options = {"z_loss": z_loss, "reduction": "sum"}
    whole, upstream = differentiate(partial(fused, max_workspace_bytes=2**33, **options), inputs)
    chunked, _ = differentiate(partial(fused, accum_dtype=torch.float32, **options), inputs, upstream)
    assert error(whole["d input"][-8:], chunked["d input"][-8:].double()) < 2**-7
    assert error(whole["d linear_weight"], chunked["d linear_weight"].double()) < 2**-7


@pytest.mark.gpu
def test_reduce_overhead_mode():
    compiled = torch.compile(lambda **inputs: fused(**inputs), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = specs.head((21,), 320, torch.float32)
        results, upstream = differentiate(compiled, inputs)
        torch.testing.assert_close(results, differentiate(fused, inputs, upstream)[0])


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
class TestExponentialInTheMatmul:
    @pytest.fixture(autouse=True, params=["_exp_matmul", pytest.param("_exp_products", marks=pytest.mark.gpu)])
    def _taken(self, request, profile, launches, large_head):
        if DEVICE.type != "cpu" and torch.cuda.get_device_capability() < (9, 0):
            pytest.skip("needs tensor descriptors")
        profile("sm90", gluon=request.param == "_exp_products")
        yield
        names = {name for name, _, _ in launches}
        assert request.param in names
        assert "_forward" not in names

    @pytest.mark.parametrize(("tokens", "hidden", "classes"), [(150, 72, 1001), (33, 8, 256), (300, 200, 4200)])
    @pytest.mark.parametrize("reduction", ["mean", "none"])
    @pytest.mark.thin
    def test_shapes(self, tokens, hidden, classes, reduction):
        check_head(specs.head((tokens,), classes, torch.bfloat16, hidden), reduction=reduction)

    @pytest.mark.parametrize("frozen", [(), ["input"], ["linear_weight"], ["input", "linear_weight"]], ids=str)
    @pytest.mark.parametrize("skip_ignored", [True, False])
    def test_options(self, frozen, skip_ignored):
        inputs = specs.head((61,), 333, torch.bfloat16)
        inputs["input"][inputs["target"] == -100] = math.nan
        check_head(inputs, frozen, 16 * 768, skip_ignored, weight=randn(333).abs(), logit_scale=-0.7)

    @pytest.mark.parametrize("softcap", [2.5, 30, 1e5])
    def test_softcap(self, softcap):
        inputs = specs.head((61,), 333, torch.bfloat16)
        inputs["input"][::9] *= 20
        check_head(inputs, softcap=softcap, logit_scale=1.3)

    @pytest.mark.parametrize("upstream", [1.0, 0.37])
    def test_four_chunks_of_an_untrained_model(self, upstream):
        # PyTorch is at its most exact here: its logits' gradient is all but exactly -1/128 at each label.
        inputs = specs.head((128,), 4096, torch.bfloat16, hidden=64) | {"target": torch.randperm(4096)[:128].to(DEVICE)}
        inputs["linear_weight"] /= 4
        function = partial(fused, max_workspace_bytes=32 * 8192)
        check(function, reference.linear_cross_entropy, inputs, upstream=[tensor(upstream)])

    @pytest.mark.parametrize("scale", [8, 100, 3000])
    def test_labels_far_below_the_largest_logit(self, scale):
        inputs = specs.head((61,), 333, torch.bfloat16)
        inputs["input"][::3] *= scale
        check_head(inputs, reduction="none")

    @pytest.mark.parametrize("margin", [7, 30, 200])
    def test_confident_token(self, margin):
        x = tensor([[margin] + [0] * 7], torch.bfloat16, grad=True)
        fused(x, torch.eye(8, dtype=x.dtype, device=DEVICE)[:2], tensor([0])).backward()
        p = 1 / (1 + math.exp(margin))
        close(x.grad[:, :2], [[-p, p]], rel=2**-7, abs=1e-38)

    def test_nan_is_not_lost(self):
        inputs = specs.head((3,), 333, torch.bfloat16) | {"target": tensor([0, 1, 2])}
        inputs["linear_weight"][300, 0] = math.nan
        assert all(t.isnan().any() for t in differentiate(fused, inputs)[0].values())


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"linear_weight": randn(5, 3)}, ValueError, r"linear_weight must have shape \(classes, 4\), got \(5, 3\)"),
        ({"linear_weight": randn(5, 4).half()}, TypeError, "linear_weight must have dtype torch.float32, got .*16"),
        ({"linear_weight": randn(5, 4).to("meta")}, ValueError, "linear_weight must be on"),
        ({"linear_bias": randn(4)}, ValueError, r"linear_bias must have shape \(5,\)"),
        ({"linear_bias": randn(5).half()}, TypeError, "linear_bias must have dtype torch.float32"),
        ({"target": tensor([[0, 1]])}, ValueError, r"target must have shape \(2,\)"),
        ({"max_workspace_bytes": 0}, ValueError, "max_workspace_bytes .* at least 1, got 0"),
        ({"accum_dtype": torch.float16}, ValueError, "accum_dtype must be one of None, torch.float32"),
    ],
)
def test_bad_arguments(change, kind, message, launches):
    with pytest.raises(kind, match=message):
        fused(**{"input": randn(2, 4), "linear_weight": randn(5, 4), "target": tensor([0, 1])} | change)
    assert not launches
