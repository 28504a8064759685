"""`consume_input`, with which forward writes the gradient over the logits."""

from functools import partial

import pytest
import specs
import torch
from harness import check, close, differentiate, equal, kernels_only, randn, tensor
from hypothesis import given
from hypothesis import strategies as st
from tuning import SMALL_HELD

import rooftile
from rooftile.ops.cross_entropy import reference

pytestmark = pytest.mark.usefixtures("backend")
loss = partial(rooftile.cross_entropy, consume_input=True)
EVERY_OPTION = {"label_smoothing": 0.1, "logit_scale": 1.3, "softcap": 5, "z_loss": 0.01, "normalizer": 7}


def check_on_a_copy(inputs, **options):
    check(
        lambda input, target: loss(input.clone(), target, **options),
        partial(reference.cross_entropy, **options),
        inputs,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"reduction": "none"}, EVERY_OPTION], ids=str)
@pytest.mark.parametrize("classes", [320, 4099])
@pytest.mark.thin
def test_against_the_reference(dtype, options, classes):
    weight = randn(classes).abs() if options is EVERY_OPTION else None
    check_on_a_copy(specs.logits((3, 7), classes, dtype), weight=weight, **options)


@pytest.mark.parametrize("upstream", [1 / 3, 0.7, 1.9])
def test_the_labels_entry_is_rounded_once(upstream):
    """Every row's entry is near -1 / rows, so a second rounding would move them all the same way."""
    inputs, upstream = specs.logits((21,), 320, torch.bfloat16), [tensor(upstream)]
    found, _ = differentiate(lambda input, target: loss(input.clone(), target), inputs, upstream)
    expected, _ = differentiate(rooftile.cross_entropy, inputs, upstream)
    labels = inputs["target"].clamp(0)[:, None]
    equal(found["d input"].gather(1, labels), expected["d input"].gather(1, labels))


@kernels_only
@given(rows=st.lists(st.integers(0, 4), max_size=2), classes=st.integers(2, 5000))
@pytest.mark.thin
def test_any_shape(rows, classes):
    check_on_a_copy(specs.logits(tuple(rows), classes, torch.float32))


@kernels_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, EVERY_OPTION | {"label_smoothing": 0}, {"logit_scale": -2.0}], ids=str)
@pytest.mark.parametrize("classes", [1024, 777])
@pytest.mark.thin
def test_rows_that_a_team_holds(dtype, options, classes, profile, launches):
    profile("sm90", **SMALL_HELD)
    inputs, weight = specs.logits((11,), classes, dtype), randn(classes).abs() if "softcap" in options else None
    inputs["target"][:6] = tensor([0, 0, classes - 1, 256, 263, -100])
    inputs["input"][5] = torch.nan
    check_on_a_copy(inputs, weight=weight, **options)
    assert [name for name, *_ in launches][:2] == ["_consume_held"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [50257, 128256])
@pytest.mark.parametrize("patience", [None, 0, 1000])
def test_a_vocabulary(classes, patience, profile):
    """With a patience of None there are no teams, and each row is read twice."""
    profile("sm90", held=lambda own: None if patience is None else own and own._replace(patience=patience))
    check_on_a_copy(specs.logits((300,), classes, torch.bfloat16))


@kernels_only
def test_forward_leaves_the_gradient_in_their_place(launches):
    inputs = specs.logits((5,), 333, torch.float32)
    expected, _ = differentiate(reference.cross_entropy, inputs, [tensor(1.0)])
    x = inputs["input"].requires_grad_()
    value = loss(x, inputs["target"])
    close(x, expected["d input"], abs=1e-8)
    assert torch.autograd.grad(value, x)[0].data_ptr() == x.data_ptr()
    assert [name for name, *_ in launches] == ["_consume", "_scale"]


def test_statistics_are_of_the_logits_as_they_came():
    inputs = specs.logits((9,), 333, torch.float32)
    expected = rooftile.cross_entropy(**inputs, z_loss=0.1, return_stats=True)
    found = loss(inputs["input"].requires_grad_(), inputs["target"], z_loss=0.1, return_stats=True)
    torch.testing.assert_close(vars(found), vars(expected))


def test_an_ignored_row_may_hold_anything():
    x = tensor([[float("nan"), float("inf")], [0.0, 0.0]], grad=True)
    loss(x.clone(), tensor([-100, 1])).backward()
    close(x.grad, [[0, 0], [0.5, -0.5]])


def test_fp16_waits_for_the_loss_scale():
    x = torch.zeros_like(randn(1, 4096, dtype=torch.float16), requires_grad=True)
    (loss(x.clone(), tensor([0]), normalizer=2**16) * 2**16).backward()
    close(x.grad[0, 1:], 1 / 4096)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_with_no_gradient_to_write_the_logits_stay(needs_gradient):
    x = randn(3, 20).requires_grad_(needs_gradient)
    before = x.detach().clone()
    with torch.set_grad_enabled(not needs_gradient):
        loss(x, tensor([0, 1, 2]))
    equal(x, before)


def test_another_op_that_saved_them_raises():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss(randn(1, 3).requires_grad_().softmax(-1), tensor([0])).backward()


def test_second_backward_raises():
    value = loss(randn(1, 3).requires_grad_() + 1, tensor([0]))
    value.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


@pytest.mark.parametrize(
    "wrap",
    [
        partial(torch.compile, fullgraph=True, backend="aot_eager"),
        lambda f: partial(torch.utils.checkpoint.checkpoint, f, use_reentrant=False),
    ],
    ids=["compile", "checkpoint"],
)
@pytest.mark.thin
def test_preserves_where_versions_are_not_checked(wrap):
    x, target = tensor([[1.0, 2, 3]], grad=True), tensor([0])
    wrap(lambda x: rooftile.cross_entropy(x.softmax(-1), target, consume_input=True))(x).backward()
    close(x.grad, [[-0.0947, -0.0022, 0.0969]], abs=1e-4)


def test_needs_dense_logits():
    with pytest.raises(ValueError, match="consume_input needs dense"):
        loss(randn(2, 8)[:, :4], tensor([0, 1]))
