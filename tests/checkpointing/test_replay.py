"""Checkpointing's parts, on functions small enough to work out by hand."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from harness import DEVICE
from hypothesis import given
from hypothesis import strategies as st

import rooftile
from rooftile.checkpointing import chunks, offload, replay
from rooftile.checkpointing.cheap import CheapResults
from rooftile.checkpointing.offload import Offloader
from rooftile.checkpointing.replay import Replay

randn = partial(torch.randn, device=DEVICE)


@pytest.mark.parametrize("offloader", [None, Offloader()])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_gradient_reaches_what_a_layer_left_for_the_next(frozen, offloader):
    w, x = (torch.tensor([value], device=DEVICE, requires_grad=True) for value in (2.0, 3.0))

    def first(x, left):
        left["k"] = w * x
        return x.clone()

    left = {}
    y = Replay(first, offloader)(x.requires_grad_(not frozen), left)
    Replay(lambda x, left: (x + left.pop("k")).relu(), offloader)(y, left=left).backward()
    assert w.grad.item() == 3
    assert not left


def test_a_changed_input_is_an_error():
    x = randn(4).requires_grad_() * 1
    with pytest.raises(RuntimeError, match="modifies its input in place"):
        Replay(lambda x: x.mul_(2).sin(), None)(x)
    for offloader in None, Offloader():
        y = Replay(torch.sin, offloader)(x)
        x.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_a_changed_saved_tensor_is_an_error(kernels):
    x = randn(2, 16).requires_grad_()
    with CheapResults().dropped():
        y = (normed := rooftile.rms_norm(x) + 1).sin()
    normed.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, 1:].T, lambda x: x.bfloat16()[1:]])
def test_a_cheap_result_comes_back_to_the_bit(view, kernels):
    x, results, found = randn(3, 16).requires_grad_(), CheapResults(), []
    for context in nullcontext(), results.dropped():
        with context:
            y = view(rooftile.rms_norm(x)).sin()
        found += torch.autograd.grad(y.sum(), x)
    assert results.any_dropped
    assert torch.equal(*found)


@given(tokens=st.integers(0, 70), elements=st.integers(1, 400), frozen=st.booleans())
def test_chunks_of_any_size(tokens, elements, frozen):
    x, w, upstream = randn(5, tokens).T.requires_grad_(not frozen), randn(5, 3).requires_grad_(), randn(tokens, 3)
    mlp = chunks.ChunkedMlp(lambda rows, operands, _: rows[0].sin() @ operands[0], 5, 3, torch.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "ELEMENTS", elements)
        found = Replay(lambda x: chunks.over_tokens(replay.current(), mlp, (x,), (w,)), None)(x)
        sources = [w] if frozen else [w, x]
        gradients = torch.autograd.grad(found, sources, upstream)
    expected = x.sin() @ w
    torch.testing.assert_close([found, *gradients], [expected, *torch.autograd.grad(expected, sources, upstream)])


def test_chunks_sum_a_weights_gradient_in_fp32(monkeypatch):
    """In bf16, 4096 + 16 is 4096."""
    monkeypatch.setattr(chunks, "ELEMENTS", 16)
    x, w = torch.ones(5120, 1, device=DEVICE).bfloat16(), torch.ones(1, 1, device=DEVICE).bfloat16().requires_grad_()
    mlp = chunks.ChunkedMlp(lambda rows, operands, _: rows[0] @ operands[0], 1, 1, torch.bfloat16)
    Replay(lambda x: chunks.over_tokens(replay.current(), mlp, (x,), (w,)), None)(x).sum().backward()
    assert w.grad.item() == 5120


@pytest.fixture
def stalled(monkeypatch):
    """Delay the side stream's copies. On a CPU they happen only when the other stream waits for them."""
    copy, queue = offload._copy, []
    if DEVICE.type != "cpu":
        return monkeypatch.setattr(offload, "_copy", lambda *args: torch.cuda._sleep(10**7) or copy(*args))

    def run_until(count):
        for i, pair in enumerate(queue[:count]):
            queue[i] = pair and copy(*pair)

    monkeypatch.setattr(offload, "_copy", lambda target, source: queue.append((target.fill_(torch.nan).data, source)))
    monkeypatch.setattr(torch.cpu.Stream, "record_event", lambda _: len(queue))
    monkeypatch.setattr(torch.cpu.Stream, "wait_event", lambda _, count: run_until(count))


def test_offloaded_views_keep_their_layout_and_bits(stalled):
    offloader, parcels, expected = Offloader(), [], []
    for _ in range(3):
        b = randn(70, 5)
        views = [b[:, 1:], b.t(), b[33:], b[3].expand(4, 5)]
        expected.append([(x.clone(), x.stride(), x.data_ptr() % 64) for x in views])
        parcels.append(offloader.send(views))
        del b, views
        # This allocation would take the memory of a tensor that had been freed too soon.
        torch.full((70, 5), torch.nan, device=DEVICE)
    for parcel, wanted in [*zip(parcels, expected, strict=True)][::-1] * 2:
        for x, (values, strides, alignment) in zip(parcel.fetch(), wanted, strict=True):
            assert torch.equal(x, values)
            assert (x.stride(), x.data_ptr() % 64) == (strides, alignment)


def test_too_little_host_memory(monkeypatch):
    with pytest.raises(MemoryError, match="ran out of host memory"):
        offload._host_buffer(randn(1).expand(2**58))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10, total=10))
    with pytest.raises(MemoryError, match='checkpoint="layers"'):
        Replay(torch.sin, Offloader())(randn(4))
