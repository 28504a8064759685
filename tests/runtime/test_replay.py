import weakref

import pytest
import torch
from harness import SMALL_TEAMS, SMALL_TILES, check, close, differentiate, equal, poisoned, randn
from specs import SPECS

import rooftile
from rooftile.ops.glu import reference
from rooftile.runtime import backends, replay


@pytest.fixture(autouse=True)
def _replaying(kernels, profile):
    profile("sm90")


@pytest.mark.parametrize("name", ["softmax", "softmax-middle", "rms_norm", "add_rms_norm", "dyt", "swiglu", "rope"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_second_call_skips_the_back_end(name, mode, monkeypatch):
    op = SPECS[name]
    first, second = (op.inputs((40,), 320, torch.float32) for _ in range(2))
    frozen = () if mode is torch.enable_grad else first
    with mode():
        expected, upstream = differentiate(op.function, first, frozen=frozen)
        monkeypatch.setattr(backends, "load", None)
        # Results must not share memory from one call to the next.
        again = differentiate(op.function, first, upstream, frozen)[0]
        differentiate(op.function, second, upstream, frozen)
    torch.testing.assert_close(again, expected, rtol=0, atol=0)


def test_a_teams_counters_start_at_zero_each_time(profile, monkeypatch):
    # The profile as written: with this device's cores, so few rows would get no team.
    small = profile("sm90", **SMALL_TILES | SMALL_TEAMS)
    monkeypatch.setattr("rooftile.ops.softmax.launches.profile_for", lambda *_: small)
    x = randn(9, 1024)
    expected = rooftile.softmax(x)
    monkeypatch.setattr(backends, "load", None)
    with poisoned():
        equal(rooftile.softmax(x), expected)
        (tape,) = replay.tapes.values()
        close(tape.allocations[-1](), 0)


def test_one_tensor_as_two_arguments():
    x = randn(3, 40)
    for gate, up in (x, x), (x, randn(3, 40)), (x, x):
        check(rooftile.swiglu, reference.swiglu, {"gate": gate, "up": up})


def test_options_tell_calls_apart():
    x, y = randn(3, 40), randn(3, 40)
    for multiplier in 1, 2, 1:
        close(rooftile.swiglu(x, y, down_multiplier=multiplier), multiplier * reference.swiglu(x, y))


def test_a_lazily_negated_view():
    x = randn(3, 40)
    rooftile.softmax(x)
    close(rooftile.softmax(torch._neg_view(x)), (-x).softmax(-1))


def test_batched_upstream_gradients():
    x, upstream = randn(3, 40).requires_grad_(), randn(2, 3, 40)
    ours, theirs = (
        torch.autograd.grad(f(x, -1), x, upstream, is_grads_batched=True) for f in (rooftile.softmax, torch.softmax)
    )
    torch.testing.assert_close(ours, theirs)


def test_no_tensor_is_kept_alive():
    x = randn(3, 40)
    references = [weakref.ref(t) for t in (x, rooftile.softmax(x))]
    del x
    assert any(replay.tapes.values())
    assert [reference() for reference in references] == [None, None]


def test_tapes_are_bounded(monkeypatch):
    monkeypatch.setattr(replay, "_MAX_TAPES", 3)
    for rows in range(1, 9):
        rooftile.softmax(randn(rows, 8))
    assert 0 < len(replay.tapes) <= 3
