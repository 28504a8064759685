"""Our head in the place of TRL's function. These need no trainer, and so no `datasets`."""

import inspect
import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from harness import DEVICE, close, equal, error, randn, tensor

import rooftile
from rooftile.integrations.trl import hooks

HEAD = pytest.importorskip("trl.kernels").ChunkedLogProbFunction
DIVERGENCE = pytest.importorskip("trl.kernels.chunked_divergence").ChunkedDivergenceFunction
original, original_divergence = SimpleNamespace(apply=HEAD.apply), DIVERGENCE.apply
pytestmark = pytest.mark.usefixtures("backend")
OPTIONAL = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"


@pytest.fixture(autouse=True)
def _hooked():
    rooftile.patch_trl()
    yield
    rooftile.unpatch_trl()


def run(function, hidden, weight, tokens, outputs=(), bias=None, scored=None, support=None):
    return function.apply(hidden, weight, bias, tokens, 0.7, 128, 9.0, 1.2, ("log_probs", *outputs), support, scored)


def exactly(hidden, weight, bias, tokens):
    z = torch.nn.functional.linear(hidden, weight, bias)
    log_p = (9 * torch.tanh(z * 1.2 / 9) / 0.7).log_softmax(1)
    return log_p.gather(1, tokens[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)


@pytest.mark.skipif("vocab_size" not in inspect.signature(HEAD.forward).parameters, reason="needs TRL 1.21")
def test_only_the_first_vocab_size_rows_are_scored(monkeypatch):
    monkeypatch.setattr(HEAD.apply, "original", None)
    layer, tokens = [x.requires_grad_() for x in (randn(9, 8), randn(20, 8), randn(20))], tensor([*range(9)])
    found = HEAD.apply(*layer, tokens, 0.7, 128, 9.0, 1.2, ("log_probs", "entropy"), None, None, 12)[:2]
    expected, upstream = exactly(layer[0], layer[1][:12], layer[2][:12], tokens), [randn(9), randn(9)]
    torch.testing.assert_close(*([*x, *torch.autograd.grad(x, layer, upstream)] for x in (found, expected)))


def test_every_output_equals_trls(monkeypatch):
    hidden, weight = randn(9, 8), randn(20, 8)
    tokens = (hidden @ weight.T).argmax(1).where(torch.arange(9, device=DEVICE) < 5, 0)
    expected = [run(original, hidden, weight, tokens, outputs) for outputs in [(), OPTIONAL, OPTIONAL[1::2]]]
    monkeypatch.setattr(HEAD.apply, "original", None)
    found = [run(HEAD, hidden, weight, tokens, x) for x in [(), OPTIONAL, OPTIONAL[1::2]]]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("masked", "scored"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("trains", [False, True])
def test_sampling_masks_and_scored_ids_equal_trls(masked, scored, trains, monkeypatch):
    monkeypatch.setattr(HEAD.apply, "original", None)
    hidden, weight, ranked = randn(9, 8).requires_grad_(), randn(20, 8).requires_grad_(trains), randn(9, 20).argsort(1)
    ranked[0, 1:], ranked[1, 3:], ranked[2, 2] = -1, -1, ranked[2, 1]
    options = {"support": ranked[:, :7] if masked else None, "scored": ranked[:, :4] if scored else None}
    upstream, found = [randn(9), randn(9), randn(9, 4)], []
    for function in HEAD, original:
        outputs = run(function, hidden, weight, ranked[:, 0].contiguous(), OPTIONAL, **options)
        ends = [y for y in outputs if y is not None and y.requires_grad]
        found.append([*outputs, *torch.autograd.grad(ends, [hidden, weight][: 1 + trains], upstream[: len(ends)])])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_sure_token_keeps_its_gradient_under_a_sampling_mask():
    """In bf16, the target's own term and its share of the support would cancel to nothing."""
    hidden, weight = tensor([[1.0]], torch.bfloat16), tensor([[8.0], [0], [9]], torch.bfloat16, grad=True)
    HEAD.apply(hidden, weight, None, tensor([0]), 1.0, 8, None, 1.0, (), tensor([[0, 1]]), None)[0].backward()
    close(weight.grad[:, 0], [1 / (1 + math.exp(8)), -1 / (1 + math.exp(8)), 0], rel=0.01, abs=1e-6)


def test_what_is_passed_on_and_unpatching():
    hidden, weight, tokens = randn(3, 8), randn(20, 8), torch.arange(3, device=DEVICE)
    rooftile.patch_trl()
    with pytest.warns(UserWarning, match="TRL runs its own head, because the call asks for novelty") as caught:
        for _ in range(2):
            equal(*(run(f, hidden, weight, tokens, ["novelty"]) for f in (HEAD, original)))
    assert sum("rooftile" in str(warning.message) for warning in caught) == 1
    rooftile.unpatch_trl()
    assert (HEAD.apply, DIVERGENCE.apply) == (original.apply, original_divergence)


@pytest.mark.parametrize("beta", [0.0, 0.4, 1.0])
def test_the_divergence_equals_trls(beta, monkeypatch):
    monkeypatch.setattr(DIVERGENCE.apply, "original", None)
    student, teacher = ([randn(9, width), randn(20, width), randn(20)] for width in (8, 12))
    sources, upstream, found = [x.requires_grad_() for x in student], randn(9), []
    for function in DIVERGENCE.apply, original_divergence:
        losses, entropies = function(*student, *teacher, beta, 1.5, 1.0, None, 1.0, None)
        found.append([losses, entropies, *torch.autograd.grad(losses, sources, upstream)])
    torch.testing.assert_close(*found)


def with_another_argument(ctx, hidden, weight, bias, targets, temperature, chunk_size, top_k):
    raise NotImplementedError


def at_another_temperature(ctx, *args, real=HEAD.forward):
    return real(ctx, *args[:4], 1.0, *args[5:])


at_another_temperature.__signature__ = inspect.signature(HEAD.forward)


@pytest.mark.parametrize(
    ("forward", "message"),
    [(with_another_argument, "takes other arguments"), (at_another_temperature, "other results")],
)
def test_a_trl_that_differs_is_refused(forward, message, monkeypatch):
    rooftile.unpatch_trl()
    monkeypatch.setattr(HEAD, "forward", staticmethod(forward))
    with pytest.raises(RuntimeError, match=message):
        rooftile.patch_trl()
    assert (HEAD.apply, DIVERGENCE.apply) == (original.apply, original_divergence)


def test_without_trl(monkeypatch):
    monkeypatch.setattr(hooks._trl, "TRL_HEAD", ("trl.absent", "Function"))
    with pytest.raises(RuntimeError, match="patch_trl needs TRL"):
        rooftile.patch_trl()
    monkeypatch.undo()


def test_a_policy_and_an_equal_reference_agree_to_the_bit(profile):
    profile("sm90")
    tokens, classes, width = (5, 320, 64) if DEVICE.type == "cpu" else (5000, 151936, 896)
    hidden, weight = randn(tokens, width, dtype=torch.bfloat16), randn(classes, width, dtype=torch.bfloat16, scale=0.2)
    labels = torch.randint(classes, (tokens,), device=DEVICE)
    with torch.no_grad():
        reference = run(HEAD, hidden, weight, labels)[0]
    for outputs, trains in itertools.product([(), OPTIONAL[:1], OPTIONAL[2:], OPTIONAL], [False, True]):
        operands = hidden.requires_grad_(), weight.requires_grad_(trains), labels
        equal(run(HEAD, *operands, outputs)[0].detach(), reference)


@pytest.mark.parametrize(
    ("dtypes", "autocast"),
    [("fff", True), ("bff", True), ("bbf", False), ("bfb", False), ("fff", False)],
    ids=["autocast", "bf16 hidden", "fp32 bias", "fp32 head", "fp32"],
)
@pytest.mark.thin
def test_gradients_keep_their_parameters_precision(dtypes, autocast):
    kinds = [{"f": torch.float32, "b": torch.bfloat16}[letter] for letter in dtypes]
    operands = [
        randn(*shape, dtype=kind, scale=0.5) for shape, kind in zip([(33, 16), (200, 16), (200,)], kinds, strict=True)
    ]
    tokens, upstream = torch.randint(200, (33,), device=DEVICE), [randn(33), randn(33)]

    def gradients(function, operands):
        operands = [x.detach().requires_grad_() for x in operands]
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            outputs = function(*operands)[:2]
        return torch.autograd.grad(outputs, operands, [g.to(outputs[0].dtype) for g in upstream])

    ours = gradients(lambda h, w, b: run(HEAD, h, w, tokens, OPTIONAL, b), operands)
    exact = gradients(lambda *x: exactly(*x, tokens), [x.double() for x in operands])
    narrow = autocast or kinds[0] == torch.bfloat16
    plain = gradients(lambda *x: exactly(*(y.bfloat16() if narrow else y for y in x), tokens), operands)
    for found, theirs, expected, kind in zip(ours, plain, exact, kinds, strict=True):
        assert found.dtype == kind
        assert error(found, expected) <= max(1e-5, 2 * error(theirs, expected))
        assert kind == torch.bfloat16 or not torch.equal(found, found.bfloat16().float())
