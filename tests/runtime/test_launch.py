"""The direct launch, and the operators' edge."""

import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Literal, NamedTuple

import offline
import pytest
import torch
import triton
from harness import DEVICE, check, close, differentiate, equal, randn
from specs import SPECS
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import rooftile
from rooftile.ops.glu import reference
from rooftile.runtime import hopper, operators
from rooftile.runtime.launch import Launcher
from rooftile.runtime.profiles import PROFILES
from rooftile.runtime.tiling import Plan

pytestmark = pytest.mark.usefixtures("kernels")
SOURCE = Path(rooftile.__file__).parent


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU runs the real launcher in every test")
def test_the_driver_gets_what_tritons_own_launch_gives_it():
    env = {key: value for key, value in os.environ.items() if not key.startswith("ROOFTILE_")}
    script = Path(offline.__file__).with_name("fake_gpu.py")
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, env=env | {"TRITON_INTERPRET": "0"})
    assert run.returncode == 0, run.stderr
    assert run.stdout.split() == ["_glu", "_rms_backward", "_rms_forward", "_sum_partials"]


@pytest.mark.parametrize(
    ("first", "second", "dispatches"),
    [
        *((a, b, 1) for a, b in [(1, 1), (3, 77), (48, 80), (0.5, 2.0)]),
        *((a, b, 2) for a, b in [(1, 3), (3, 16), (3, 2**31 + 3), (1, 1.0), (1, True), (None, 0)]),
        pytest.param((randn(2),), (randn(2),), 2, id="tuple"),
    ],
)
def test_only_a_launch_of_the_same_variant_skips_tritons_dispatch(first, second, dispatches, monkeypatch):
    class Kernel:
        fn, arg_names = lambda x, BLOCK: None, ("x", "BLOCK")

    seen = []
    monkeypatch.setattr(Launcher, "_dispatch", lambda *args: seen.append(args) or "compiled")
    monkeypatch.setattr("rooftile.runtime.launch._repeater", lambda *_: lambda programs, operands: None)
    launcher = Launcher(None, DEVICE, PROFILES["sm90"], None)
    for x in first, second:
        launcher.launch(Kernel, Plan(1, 16, 1), x)
    assert len(seen) == dispatches


def test_a_descriptor_is_told_apart_by_its_block(monkeypatch):
    class Kernel:
        fn, arg_names = lambda x, BLOCK: None, ("x", "BLOCK")

    seen, repeated, x = [], [], randn(128, 128, dtype=torch.bfloat16)
    monkeypatch.setattr(Launcher, "_dispatch", lambda *args: seen.append(args) or "compiled")
    monkeypatch.setattr(
        "rooftile.runtime.launch._repeater", lambda *_: lambda _, operands: repeated.append(operands[0])
    )
    launcher = Launcher(None, DEVICE, PROFILES["sm90"], None)
    descriptors = [hopper.described(x), hopper.described(x, 128), hopper.described(x.half()), hopper.described(x[8:])]
    for descriptor in descriptors:
        launcher.launch(Kernel, Plan(1, 16, 1), descriptor)
    assert len(seen) == 3 and len(repeated) == 1 and repeated[0] is descriptors[3]


def test_just_the_constants_are_in_capitals():
    """The direct launch relies on that to tell variants apart."""
    paths = *SOURCE.glob("ops/*/triton*.py"), *SOURCE.glob("ops/*/gluon.py")
    modules = [import_module(f"rooftile.ops.{path.parent.name}.{path.stem}") for path in paths]
    functions = [x for module in modules for x in vars(module).values() if hasattr(x, "arg_names")]
    launched = offline.kernels_of("triton")
    kernels = {x.fn for x in functions if offline.Launch(x, 0, (), {}).name in launched}
    assert len(kernels) == len(launched)
    for kernel in kernels:
        for name, kind in kernel.__annotations__.items():
            assert name.isupper() == (kind is triton.language.constexpr), (kernel.__name__, name)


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
    references = [weakref.ref(t) for t in (x, rooftile.softmax(x), rooftile.softmax(x))]
    del x
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.gpu
def test_threads_leave_no_state_behind():
    op = SPECS["rms_norm"]
    problems = [op.inputs((rows,), 320, torch.float32) for rows in range(20, 220)]
    upstreams = [[torch.ones_like(inputs["input"])] for inputs in problems]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda *args: differentiate(op.function, *args)[0], problems, upstreams))
    assert not is_in_torch_dispatch_mode()
    equal(found, [differentiate(op.function, *args)[0] for args in zip(problems, upstreams, strict=True)])


class Shift(NamedTuple):
    by: torch.Tensor | None
    sign: Literal["+", "-"]


class Pair(NamedTuple):
    moved: torch.Tensor
    copy: torch.Tensor | None


@operators.define("test_shift", lambda x, shift, sizes: Pair(torch.empty_like(x), None))
def shifted(x: torch.Tensor, shift: Shift, sizes: list[int]) -> Pair:
    return Pair(x + int(shift.sign + "1") * shift.by * sum(sizes), None)


def test_records_cross_an_operator():
    x = randn(3)
    compiled = torch.compile(lambda x: shifted(x, Shift(x, "-"), [1, 2]), fullgraph=True, backend="aot_eager")
    equal(compiled(x), shifted(x, Shift(x, "-"), [1, 2]))
    close(compiled(x).moved, -2 * x)
    assert str(torch.ops.rooftile.test_shift.default._schema).endswith(
        "(Tensor a0, Tensor? a1, str a2, SymInt[] a3) -> (Tensor, Tensor?)"
    )
