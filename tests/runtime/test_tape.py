"""A taped call must give the driver just what its function would."""

import math
import weakref
from dataclasses import replace
from functools import partial

import offline
import pytest
import torch
from harness import LAYOUTS, differentiate, equal, laid_out, poisoned, randn
from specs import SPECS
from torch.utils._python_dispatch import TorchDispatchMode

import rooftile
from rooftile.ops.lora import plans as lora
from rooftile.ops.rope.launches import HeadNorm, NormedHeads
from rooftile.ops.rope.normed import normed_rope
from rooftile.runtime import backends, devices, hopper, launch, records, tape
from rooftile.runtime.profiles import PROFILES

TAPED = "rms_norm", "add_rms_norm", "dyt", "poly_norm", "layer_norm", "swiglu", "relu_squared", "rope", "attention"
TAPED += "causal_conv1d", "causal_conv1d-long"


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.new, self.others = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if "empty" in str(op):
            self.new.append(result)
        elif not op.is_view and op is not torch.ops.aten.promote_types.default:
            self.others.append(op)
        return result


@pytest.fixture
def played(monkeypatch):
    """Replay each call on a recording driver, compare it with a fresh call, and list those that were cached."""
    notes, taped, call, profile = [], [], tape.call, replace(PROFILES["sm90"])

    def noted(run, args):
        notes.clear()
        with Watcher() as watcher:
            outputs = records.leaves(run())
        tape._described(args, given := [])
        tensors = given + records.tensors(tuple(outputs)) + watcher.new
        names = {x.data_ptr(): f"tensor {number}" for number, x in reversed([*enumerate(tensors)]) if x.numel()}
        scratch = [x for x in watcher.new if not any(x.is_set_to(y) for y in outputs if y is not None)]
        layouts = [x if x is None else (x.shape, x.stride(), x.dtype) for x in outputs + scratch]

        def named(x):
            if launch.is_descriptor(type(x)):
                return names[x.base.data_ptr()], *x.shape, *x.strides, *x.block_shape
            return names.get(x, x)

        return [[*map(named, note)] for note in notes], layouts, watcher.others

    def compared(function, launcher, args):
        outputs, ran = call(function, launcher, args), []
        found = noted(partial(call, function, launcher, args), args)
        with monkeypatch.context() as context:
            context.setattr(tape._Tape, "play", lambda *_: ran.append(True))
            call(function, launcher, args)
        if ran:
            assert found == noted(partial(function, launcher, *args), args)
            taped.extend(note[0] for note in found[0])
        return outputs

    monkeypatch.setattr(launch.Launcher, "_dispatch", lambda self, kernel, plan, *_: (kernel.fn.__name__, plan[1:]))
    monkeypatch.setattr(launch, "_repeater", lambda kernel, _: lambda *args: notes.append((*kernel, args[0], *args[1])))
    monkeypatch.setattr(devices, "_resolve", lambda *_: profile)
    monkeypatch.setattr(backends, "is_interpreted", lambda name: True)
    monkeypatch.setattr(tape, "call", compared)
    with rooftile.use_backend("triton"):
        yield taped


@pytest.mark.parametrize("name", TAPED)
def test_in_every_layout(name, played):
    for layout in *LAYOUTS, "dense":
        for rows, dtype in ((3, 5), torch.bfloat16), ((3, 6), torch.bfloat16), ((3, 5), torch.float32):
            differentiate(SPECS[name].function, laid_out(SPECS[name].inputs(rows, 64, dtype), layout))
    assert played


@pytest.mark.parametrize("strategy", ["two_stage", "atomic"])
@pytest.mark.slow
def test_every_op(strategy, played, monkeypatch):
    monkeypatch.setenv("ROOFTILE_AMAX", strategy)
    monkeypatch.setattr(torch, "_scaled_mm", offline.unset_scaled_mm)
    for width in 320, 4099:
        offline.every_op(width, rows=(3, 50))
    assert {"_cast", "_sum_partials", "_normed_rope", "_layer_forward", "_key_gradients"} <= set(played)


def test_matmuls_that_take_descriptors(played, monkeypatch):
    monkeypatch.setattr(hopper, "_can_compile", lambda device: True)
    tiles = lora.TUNING.triton["sm90"]._replace(large_work=0, vendors_waste=math.inf)
    monkeypatch.setitem(lora.TUNING.triton, "sm90", tiles)
    offline.large_matmuls()
    assert {"_adapted_outputs", "_gated_outputs", "_input_gradient", "_lora_operands"} <= set(played)


def test_options_tell_calls_apart(played):
    x, y = randn(3, 40), randn(3, 40)
    for multiplier in 1, 2, 1:
        rooftile.swiglu(x, y, down_multiplier=multiplier)
    assert played == ["_glu"] * 3


def test_one_tensor_as_two_arguments(played):
    x, y = randn(3, 40), randn(3, 40)
    for gate, up in (x, x), (x, y), (x, x):
        rooftile.swiglu(gate, up)
    assert played == ["_glu"] * 3


def test_a_call_that_copies_or_zeroes_is_not_taped(played):
    rooftile.rms_norm(randn(3, 40), randn(80)[::2])
    rooftile.amax(randn(2**16), strategy="atomic")
    assert not played
    rooftile.amax(randn(2**16), strategy="two_stage")
    assert played == ["_magnitudes", "_finish"]


def test_an_empty_sum_is_zero_each_time(played):
    weights, (cos, sin) = randn(2, 8).requires_grad_(), randn(2, 1, 0, 8)
    for _ in range(3):
        with poisoned():
            q, k = normed_rope(NormedHeads(*randn(2, 1, 2, 0, 8), *weights), cos, sin, HeadNorm(1e-6, 0.0, "llama"))
            assert not torch.autograd.grad(q.sum() + k.sum(), weights)[0].any()


def test_no_tensor_is_kept_alive(played):
    x = randn(3, 40)
    references = [weakref.ref(t) for t in (x, rooftile.rms_norm(x), rooftile.rms_norm(x))]
    del x
    assert played
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", TAPED)
def test_on_a_device(name, request):
    """The tape is made on other values than it is played on."""
    function, sizes = SPECS[name].function, ((3, 50), 64, torch.float32)
    differentiate(function, SPECS[name].inputs(*sizes))
    found, upstream = differentiate(function, inputs := SPECS[name].inputs(*sizes))
    request.getfixturevalue("untaped")
    equal(found, differentiate(function, inputs, upstream)[0])
