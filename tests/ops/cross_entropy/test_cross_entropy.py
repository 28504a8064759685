"""The loss's options and known faults, from logits and through the fused head."""

import math
import subprocess
import sys
from functools import partial

import pytest
import specs
import torch
import torch.nn.functional as F
from harness import DEVICE, LAYOUTS, check, close, differentiate, kernels_only, labels, randn, tensor

import rooftile
from rooftile.ops.cross_entropy import reference

pytestmark = pytest.mark.usefixtures("backend")


def through_head(input, target, **options):
    """Score the same logits as the output of an identity head."""
    identity = torch.eye(input.shape[-1], dtype=input.dtype, device=input.device)
    return rooftile.linear_cross_entropy(input, identity, target, **options)


@pytest.fixture(params=[rooftile.cross_entropy, through_head], ids=["logits", "head"])
def loss(request):
    return request.param


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE, requires_grad=True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_reference_is_pytorchs(reduction, weighted, smoothing):
    weight = randn(11, dtype=torch.float64).abs() if weighted else None
    options = {"reduction": reduction, "weight": weight, "label_smoothing": smoothing}
    inputs = specs.logits((9,), 11, torch.float64)
    check(partial(reference.cross_entropy, **options), partial(F.cross_entropy, **options), inputs)


OPTIONS = {
    "sum": {"reduction": "sum"},
    "weight": {"weight": True},
    "smoothing": {"label_smoothing": 0.2},
    "only smoothing": {"label_smoothing": 1},
    "scale": {"logit_scale": -0.7},
    "softcap": {"softcap": 2.5},
    "distant softcap": {"softcap": 1e5},
    "z_loss": {"z_loss": 0.05, "weight": True},
    "normalizer": {"normalizer": 37, "z_loss": 0.05},
    "ignore a class": {"ignore_index": 3},
    "all": {"weight": True, "label_smoothing": 0.1, "logit_scale": 1.3, "softcap": 5, "z_loss": 0.01},
    "all per token": {"weight": True, "label_smoothing": 0.1, "softcap": 5, "z_loss": 0.01, "reduction": "none"},
}


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.thin
def test_options(name, dtype, options):
    inputs = specs.SPECS[name].inputs((3, 7), 4099, dtype)
    if "weight" in options:
        options = options | {"weight": randn(4099).abs()}
    if "ignore_index" in options:
        inputs["target"].clamp_(min=3)
    check(partial(getattr(rooftile, name), **options), partial(getattr(reference, name), **options), inputs)


@pytest.mark.parametrize("classes", [1, 2, 15, 16, 17, 2047, 2048, 2049, 4095, 4096, 4097, 8209])
@pytest.mark.thin
def test_widths_around_each_block(classes):
    inputs = specs.logits((17,), classes, torch.float32)
    inputs["target"][:2] = tensor([0, classes - 1])
    check(rooftile.cross_entropy, reference.cross_entropy, inputs)


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_large_common_offset(smoothing):
    inputs = specs.logits((5,), 333, torch.float32)
    inputs["input"] += 1e5
    options = {"label_smoothing": smoothing}
    check(partial(rooftile.cross_entropy, **options), partial(reference.cross_entropy, **options), inputs)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.int8, torch.uint8], ids=str)
def test_label_dtypes(loss, dtype):
    # As a uint8, -100 would wrap to 156.
    x, target = randn(3, 200), tensor([1, 156 if dtype == torch.uint8 else -100, 100])
    close(loss(x, target.to(dtype)), F.cross_entropy(x, target))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_stats(loss, reduction):
    x, target = randn(2, 6, 333).requires_grad_(), labels((2, 6), 333)
    target[0, :3] = x[0, :3].argmax(-1)
    kept = target != -100
    result = loss(x, target, z_loss=0.1, reduction=reduction, return_stats=True)
    total, plain = (reference.cross_entropy(x.double(), target, z_loss=z, reduction=reduction) for z in (0.1, 0))
    close(result.loss, total)
    close(result.z_loss, total - plain)
    close(result.accuracy, (x.argmax(-1) == target)[kept].double().mean())
    assert torch.equal(result.predictions, x.argmax(-1).where(kept, -1))
    assert [t.requires_grad for t in (result.loss, result.z_loss, result.accuracy)] == [True, False, False]
    with pytest.raises(AttributeError):
        result.loss = None


@pytest.mark.thin
def test_stats_compile(loss):
    x, target = randn(6, 333).requires_grad_(), labels((6,), 333)
    options = {"z_loss": 0.1, "softcap": 5.0, "normalizer": 4, "return_stats": True}
    result = torch.compile(lambda x: loss(x, target, **options), fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(vars(result), vars(loss(x, target, **options)))


def test_ties_take_the_lowest_class():
    x = torch.zeros(6, 4099, device=DEVICE)
    for row, classes in enumerate([(), (4098, 1), (4098, 2000), (4098,), (4000, 20, 21)]):
        x[row, list(classes)] = 1
    x[5, [5, 9]] = tensor([400.0, 500.0])
    result = rooftile.cross_entropy(x, tensor([0] * 6), softcap=30, return_stats=True)
    assert result.predictions.tolist() == [0, 1, 2000, 4098, 20, 9]


@pytest.mark.thin
def test_a_changing_token_count_compiles_twice(loss):
    x, target = randn(6, 33), labels((6,), 33)
    compiled = torch.compile(lambda n: loss(x, target, normalizer=n), fullgraph=True, backend="aot_eager")
    for count in range(5, 9):
        with torch.compiler.set_stance("fail_on_recompile" if count > 6 else "default"):
            close(compiled(count), F.cross_entropy(x, target, reduction="sum") / count)


@pytest.mark.thin
def test_changing_options_compile(loss):
    x, target = randn(6, 33), labels((6,), 33)
    compiled = torch.compile(lambda **options: loss(x, target, **options), fullgraph=True, backend="aot_eager")
    for value in 0.1, 0.2, 0.3:
        options = dict.fromkeys(["label_smoothing", "logit_scale", "softcap", "z_loss", "normalizer"], value)
        close(compiled(**options), reference.cross_entropy(x, target, **options))


def test_the_loss_may_be_changed_in_place(loss):
    x = zeros(1, 2)
    value = loss(x, tensor([0]), reduction="none")
    value /= 2
    value.sum().backward()
    close(x.grad, [[-0.25, 0.25]])


def test_hidden_write(loss):
    x = tensor([[1.0, 2, 3]], grad=True)
    value = loss(x.softmax(-1), tensor([0]))
    value.backward()
    close(value, 1.3724, abs=1e-4)
    close(x.grad, [[-0.0947, -0.0022, 0.0969]], abs=1e-4)


def test_per_token_upstream(loss):
    x = zeros(3, 4)
    loss(x, tensor([-100, 1, 2]), reduction="none").backward(tensor([0.0, 1, 2]))
    close(x.grad, [[0, 0, 0, 0], [0.25, -0.75, 0.25, 0.25], [0.5, 0.5, -1.5, 0.5]])


@pytest.mark.parametrize("wrap", [int, float, tensor, lambda n: tensor([n])], ids=["int", "float", "0-d", "1-d"])
def test_token_count(loss, wrap):
    def micro_batch(losses):
        x = tensor([[0, math.log(math.expm1(value))] for value in losses])
        return loss(x, tensor([0] * len(losses)), normalizer=wrap(4))

    close(micro_batch([1]) + micro_batch([2, 2, 2]), 1.75)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("target", "normalizer"), [([-100, -100], None), ([1, 2], 0)], ids=["ignored", "zero count"])
def test_nothing_to_average(loss, target, normalizer, dtype):
    x = randn(2, 4, dtype=dtype).requires_grad_()
    value = loss(x, tensor(target), normalizer=normalizer, z_loss=0.1)
    value.backward()
    close(value, 0)
    close(x.grad, 0)


@pytest.mark.parametrize("function", [rooftile.cross_entropy, through_head, partial(through_head, skip_ignored=False)])
def test_ignored_rows_may_hold_anything(function):
    x, target = randn(4, 20), tensor([1, -100, -100, 2])
    x[1], x[2] = math.nan, math.inf
    options = {"reduction": "none", "z_loss": 0.1, "label_smoothing": 0.1}
    upstream = [tensor([1, math.nan, math.inf, 2])]
    inputs = {"input": x, "target": target}
    check(partial(function, **options), partial(reference.cross_entropy, **options), inputs, upstream=upstream)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("column", [0, 2000, 4098])
def test_a_bad_logit_is_not_lost(value, column):
    x = randn(2, 4099)
    x[1, column] = value
    losses = rooftile.cross_entropy(x, tensor([7, 7]), reduction="none")
    assert losses.isfinite().tolist() == [True, False]


@pytest.mark.parametrize("label", [4, -1, 2**32 + 1])
@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU asserts")
def test_bad_label(loss, label):
    with pytest.raises(IndexError, match=rf"target must be in \[0, 4\).*got {label}"):
        loss(zeros(2, 4), tensor([0, label]), weight=torch.ones(4))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "label"),
    [
        ("cross_entropy(x[:, :4], y)", 2**32 + 1),
        ("linear_cross_entropy(x, x, y)", 4),
        ("linear_cross_entropy(x.bfloat16(), x.bfloat16(), y)", -1),
    ],
)
def test_bad_label_asserts(backend, call, label):
    # An assert ends the GPU context, so it gets a process of its own.
    script = f"""if True:
        import torch, rooftile
        rooftile.set_backend({backend!r})
        x, y = torch.zeros(4, 8, device="cuda"), torch.tensor([0, 1, 2, {label}], device="cuda")
        print("loss", rooftile.{call}.item())
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode != 0
    assert "target must be in" in run.stdout + run.stderr


def test_a_tile_of_minus_infinity():
    x = torch.full((1, 100000), -math.inf, device=DEVICE)
    x[0, 50000] = 3
    results, _ = differentiate(rooftile.cross_entropy, {"input": x, "target": tensor([50000])})
    close(results["output 0"], 0)
    close(results["d input"], 0)


def test_padding_through_softcap(loss):
    close(loss(zeros(1, 5), tensor([0]), softcap=1), math.log(5))


def test_scale_and_softcap(loss):
    close(loss(tensor([[8.0, 0]]), tensor([1]), logit_scale=0.125), 1.3133, abs=1e-4)
    close(loss(tensor([[100.0, 0]]), tensor([1]), softcap=30), 29.9237, abs=1e-4)


def test_confident_token(loss):
    x = tensor([[7, 0]], torch.bfloat16, grad=True)
    loss(x, tensor([0])).backward()
    close(x.grad, [[-9.11e-4, 9.11e-4]], rel=2**-8)


def test_fp16_underflow():
    # The interpreter is slow, so there a few rows stand in under the same divisor.
    rows, normalizer = (4, 2048) if DEVICE.type == "cpu" else (2048, None)
    x = zeros(rows, 32768, dtype=torch.float16)
    (1024 * rooftile.cross_entropy(x, tensor([0] * rows), normalizer=normalizer)).backward()
    close(x.grad[:, 1:], 2**-16, rel=0)


def test_small_grid_axis():
    rows = 300 if DEVICE.type == "cpu" else 70000
    check(rooftile.cross_entropy, reference.cross_entropy, specs.logits((1, rows), 8, torch.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["dense", "odd", "transposed"])
@pytest.mark.xdist_group("memory")
def test_offsets_beyond_32_bits(shape):
    rows, classes = 16400, 131071 if shape == "odd" else 131072
    x = torch.empty(rows, classes, dtype=torch.bfloat16, device=DEVICE).normal_()
    x = x.view(classes, rows).T if shape == "transposed" else x
    target = labels((rows,), classes, ignored=0)
    options = {"reduction": "none"}
    whole, (upstream,) = differentiate(partial(rooftile.cross_entropy, **options), {"input": x, "target": target})
    last = {"input": x[-1:].double(), "target": target[-1:]}
    alone, _ = differentiate(partial(reference.cross_entropy, **options), last, [upstream[-1:]])
    close(whole["output 0"][-1:], alone["output 0"])
    close(whole["d input"][-1:], alone["d input"], rel=2**-7)


@kernels_only
@pytest.mark.parametrize("layout", ["dense", "sliced", "reversed"])
def test_one_kernel_each_way_and_no_copy(launches, layout):
    x = LAYOUTS[layout](randn(2, 3, 3, 333, dtype=torch.float16)).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        value = rooftile.cross_entropy(x, labels((2, 3, 3), 333))
    value.backward()
    assert [(name, args[0].data_ptr()) for name, _, args in launches] == [
        ("_forward", x.data_ptr()),
        ("_backward", x.data_ptr()),
    ]
    assert sum(t.nbytes for t in saved if t.data_ptr() != x.data_ptr()) <= 16 * 18


class TestOverwrite:
    loss = partial(rooftile.cross_entropy, overwrite_input=True)

    @pytest.mark.parametrize("classes", [320, 4099])
    def test_gradient_takes_the_logits_place(self, classes):
        inputs = specs.logits((3, 7), classes, torch.bfloat16)
        expected, upstream = differentiate(rooftile.cross_entropy, inputs)
        results, _ = differentiate(self.loss, inputs, upstream)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
        assert results["d input"].data_ptr() == inputs["input"].data_ptr()

    def test_forward_leaves_the_logits(self):
        x = randn(3, 20).requires_grad_()
        before = x.detach().clone()
        self.loss(x, tensor([0, 1, 2]))
        assert torch.equal(x, before)

    def test_another_op_that_saved_them_raises(self):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            self.loss(zeros(1, 3).softmax(-1), tensor([0])).backward()

    def test_second_backward_raises(self):
        value = self.loss(zeros(1, 3) + 1, tensor([0]))
        value.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            value.backward()

    @pytest.mark.parametrize(
        "wrap",
        [
            pytest.param(partial(torch.compile, fullgraph=True), marks=pytest.mark.slow),
            partial(torch.compile, fullgraph=True, backend="aot_eager"),
            lambda f: partial(torch.utils.checkpoint.checkpoint, f, use_reentrant=False),
        ],
        ids=["inductor", "aot_eager", "checkpoint"],
    )
    @pytest.mark.thin
    def test_preserves_where_versions_are_not_checked(self, wrap):
        x, target = tensor([[1.0, 2, 3]], grad=True), tensor([0])
        wrap(lambda x: rooftile.cross_entropy(x.softmax(-1), target, overwrite_input=True))(x).backward()
        close(x.grad, [[-0.0947, -0.0022, 0.0969]], abs=1e-4)

    def test_needs_dense_logits(self):
        with pytest.raises(ValueError, match="overwrite_input needs dense"):
            self.loss(zeros(2, 8)[:, :4], tensor([0, 1]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": [[0.0]]}, TypeError, "input must be a tensor, got list"),
        ({"input": tensor([[1, 2]] * 2)}, TypeError, "input must have dtype .* got torch.int64"),
        ({"input": tensor(1.0)}, ValueError, "input must have at least 1 dim"),
        ({"input": randn(2, 0)}, ValueError, "classes, got 0"),
        ({"target": tensor([0, 1, 2])}, ValueError, r"target must have shape \(2,\), got \(3,\)"),
        ({"target": tensor([0.0, 1.0])}, TypeError, "target must have dtype .* got torch.float32"),
        ({"target": tensor([0, 1]).to("meta")}, ValueError, "target must be on .* got meta"),
        ({"weight": randn(5)}, ValueError, r"weight must have shape \(4,\), got \(5,\)"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of 'mean', 'sum', 'none', got 'avg'"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an int, got NoneType"),
        ({"label_smoothing": 1.5}, ValueError, r"label_smoothing .* \[0, 1\], got 1.5"),
        ({"logit_scale": math.nan}, ValueError, "logit_scale must be a finite number"),
        ({"logit_scale": tensor(2.0)}, TypeError, "logit_scale must be a number, got Tensor"),
        ({"softcap": 0}, ValueError, r"softcap .* \[1e-37, 1e\+37\], got 0"),
        ({"z_loss": -1}, ValueError, "z_loss .* got -1"),
        ({"normalizer": 2, "reduction": "sum"}, ValueError, "normalizer needs reduction='mean'"),
        ({"normalizer": -2}, ValueError, "normalizer .* got -2"),
        ({"normalizer": tensor([1, 2])}, ValueError, "normalizer must have one element"),
        ({"vocab_start": 4}, ValueError, "vocab_start must be 0 without a process_group"),
        ({"process_group": "tp"}, TypeError, "process_group must be a torch.distributed group"),
    ],
)
def test_bad_arguments(change, error, message, launches):
    with pytest.raises(error, match=message):
        rooftile.cross_entropy(**{"input": randn(2, 4), "target": tensor([0, 1])} | change)
    assert not launches


def test_modules():
    inputs, weight = specs.head((9,), 50, torch.float32), randn(50).abs()
    logits, target = F.linear(inputs["input"], inputs["linear_weight"]), inputs["target"]
    theirs = torch.nn.CrossEntropyLoss(weight, label_smoothing=0.1)
    plain = rooftile.nn.CrossEntropyLoss(torch.ones_like(weight), label_smoothing=0.1)
    plain.load_state_dict(theirs.state_dict())
    close(plain(logits, target), theirs(logits, target))
    close(rooftile.nn.LinearCrossEntropyLoss(weight, label_smoothing=0.1)(**inputs), theirs(logits, target))
    close(
        rooftile.nn.CrossEntropyLoss()(logits, target, normalizer=1), F.cross_entropy(logits, target, reduction="sum")
    )
    with pytest.raises(TypeError, match="got 'smoothing'"):
        rooftile.nn.CrossEntropyLoss(smoothing=0.1)
