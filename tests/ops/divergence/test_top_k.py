"""`linear_divergence` from a teacher's top-k log-probabilities."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, close, differentiate, labels, leaves, matmul_work, randn, tensor
from hypothesis import given
from hypothesis import strategies as st

import rooftile
from rooftile.ops.divergence import reference
from rooftile.ops.divergence.arguments import DISTANCE

pytestmark = pytest.mark.usefixtures("backend")


def student(tokens, classes, dtype=torch.float32):
    return {
        "student_hidden": randn(*tokens, 24, dtype=dtype),
        "student_weight": randn(classes, 24, dtype=dtype, scale=0.4),
    }


def teacher(tokens, classes, k):
    return randn(*tokens, classes, scale=2).log_softmax(-1).topk(k)


def exactly(student_hidden, student_weight, top_k, beta, mask, labels=None, temperature=1.0, cap=None):
    """Return each token's loss and entropy, counting all the other classes as one."""
    (logprobs, ids), z = top_k, F.linear(student_hidden, student_weight)
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    z = z if cap is None else cap * torch.tanh(z / cap)
    log_q, given = (z / temperature).log_softmax(-1), logprobs.to(z.dtype).where(ids >= 0, -math.inf)
    is_picked = (ids[..., None] == torch.arange(z.shape[-1], device=DEVICE)).any(-2)
    picked = log_q.gather(-1, ids.clamp_min(0)).where(ids >= 0, -math.inf)
    few_q = torch.cat([picked, log_q.masked_fill(is_picked, -math.inf).logsumexp(-1, True)], -1)
    losses = reference.between(few_q, torch.cat([given, (1 - given.exp().sum(-1, True)).log()], -1), beta)
    if labels is not None:
        mask = mask * (labels != -100)
        losses = 0.7 * losses - 0.3 * z.log_softmax(-1).gather(-1, labels.clamp_min(0)[..., None])[..., 0]
    return losses.where(mask != 0, 0), -(log_q.exp() * log_q).sum(-1).where(mask != 0, 0).detach()


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0, DISTANCE])
@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("with_labels", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.thin
def test_every_option(beta, cap, with_labels, dtype):
    logprobs, ids = teacher((2, 3), 300, 8)
    ids[0, 1, 5:], logprobs[0, 1, 5:] = -1, math.nan
    shared = {"beta": beta, "mask": tensor([[1, 1, 0], [1, 1, 1]]), "temperature": 1.7}
    hard = {"labels": labels((2, 3), 300), "alpha": 0.3} if with_labels else {}
    options = {"student_softcap": cap, "reduction": "none", "return_entropy": True} | shared | hard
    check(
        partial(rooftile.linear_divergence, teacher_top_k=(logprobs, ids), **options),
        partial(exactly, top_k=(logprobs, ids), labels=hard.get("labels"), cap=cap, **shared),
        student((2, 3), 300, dtype),
    )


@given(tokens=st.integers(2, 12), chunk=st.integers(1, 6), k=st.integers(1, 20), skip=st.booleans())
def test_any_chunks_and_masked_tokens_hold_anything(tokens, chunk, k, skip):
    (logprobs, ids), mask = teacher((tokens,), 61, k), torch.arange(tokens, device=DEVICE) != 1
    spoiled = logprobs.where(mask[:, None], math.nan), ids.where(mask[:, None], 10**6)
    options = {"max_workspace_bytes": chunk * 256, "skip_ignored": skip, "mask": mask, "beta": 0.5}
    check(
        partial(rooftile.linear_divergence, teacher_top_k=spoiled, **options),
        lambda **x: exactly(**x, top_k=(logprobs, ids), beta=0.5, mask=mask)[0].sum() / (tokens - 1),
        student((tokens,), 61),
    )


def test_all_classes_but_one_give_the_whole_teachers_divergence():
    inputs, logits = student((4,), 9), randn(4, 9)
    found = rooftile.linear_divergence(**inputs, teacher_top_k=logits.log_softmax(1).topk(8))
    close(found, rooftile.divergence(F.linear(*inputs.values()), logits))


def test_a_student_that_is_sure_still_learns_the_rest():
    inputs = {"student_hidden": tensor([[1.0]]), "student_weight": tensor([[40.0], [0], [0]])}
    loss = partial(rooftile.linear_divergence, teacher_top_k=(tensor([[0.5]]).log(), tensor([[0]])))
    found, _ = differentiate(loss, inputs, [tensor(1.0)])
    close(found["output 0"], 20 - 1.5 * math.log(2))
    close(found["d student_weight"][:, 0], [0.5, -0.25, -0.25])


@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_a_teacher_that_leaves_no_rest(beta):
    top_k = tensor([[0.5, 0.5]]).log(), tensor([[3, 1]])
    found, _ = differentiate(partial(rooftile.linear_divergence, teacher_top_k=top_k, beta=beta), student((1,), 9))
    assert all(x.isfinite().all() for x in found.values())


def test_three_matmuls():
    inputs, top_k = leaves(student((4,), 64)), teacher((4,), 64, 3)
    assert matmul_work(lambda: rooftile.linear_divergence(**inputs, teacher_top_k=top_k).backward()) == 3 * 4 * 64 * 24


def test_compiled():
    loss = partial(rooftile.linear_divergence, teacher_top_k=tuple(teacher((4,), 64, 3)))
    expected, upstream = differentiate(loss, inputs := student((4,), 64))
    compiled = torch.compile(lambda **x: loss(**x), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(differentiate(compiled, inputs, upstream)[0], expected)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"teacher_top_k": randn(3, 2)}, TypeError, r"must be \(logprobs, ids\)"),
        ({"teacher_top_k": teacher((2,), 8, 2)}, ValueError, r"logprobs must have shape \(3, 2\)"),
        ({"teacher_top_k": teacher((3,), 8, 2)[::-1]}, TypeError, "logprobs must have dtype"),
        ({"teacher_top_k": teacher((3,), 8, 8)}, ValueError, "from 1 to 7 classes"),
        ({"teacher_top_k": None}, TypeError, "teacher_hidden must be a tensor"),
        ({"teacher_softcap": 30.0}, ValueError, "takes the place of"),
        ({"teacher_hidden": randn(3, 4)}, ValueError, "takes the place of"),
    ],
)
def test_bad_arguments(change, kind, message):
    with pytest.raises(kind, match=message):
        rooftile.linear_divergence(**student((3,), 8) | {"teacher_top_k": teacher((3,), 8, 2)} | change)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU, the assert would end the process")
@pytest.mark.parametrize(
    ("logprobs", "ids", "kind"),
    [(-2, [1, 1], IndexError), (-2, [1, 8], IndexError), (-2, [-1, -1], IndexError), (3, [1, 2], ValueError)],
)
def test_bad_values(logprobs, ids, kind):
    with pytest.raises(kind, match="teacher_top_k"):
        rooftile.linear_divergence(
            **student((1,), 8), teacher_top_k=(torch.full((1, 2), 1.0 * logprobs), tensor([ids]))
        )
