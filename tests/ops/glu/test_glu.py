import pytest
import torch
from harness import DEVICE, check, close, randn, tensor
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

import rooftile
from rooftile.ops.glu import reference
from rooftile.runtime.tiling import Tile

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture(params=["swiglu", "geglu"])
def name(request):
    return request.param


@pytest.mark.parametrize("width", [24, 2500, 2048])
def test_packed_halves_are_read_in_place(name, width, launches):
    packed = randn(2, 5, 2 * width, dtype=torch.float16)
    ours, theirs = (lambda x, module=module: getattr(module, name)(*x.chunk(2, -1)) for module in (rooftile, reference))
    check(ours, theirs, {"x": packed})
    halves = [half.data_ptr() for half in packed.chunk(2, -1)]
    assert [[args[0].data_ptr(), args[2].data_ptr()] for _, _, args in launches] == [halves, halves]


def test_extreme_gates(name):
    gate = tensor([-1e4, -100, 0, 100, 1e4], grad=True)
    result = getattr(rooftile, name)(gate, torch.ones_like(gate))
    result.sum().backward()
    close(result, [0, 0, 0, 100, 1e4], abs=1e-30)
    close(gate.grad, [0, 0, 0.5, 1, 1], abs=1e-30)


def test_scalars(name):
    check(getattr(rooftile, name), getattr(reference, name), {"gate": tensor(0.7), "up": tensor(2.0)})


def test_mlp_loads_llamas():
    theirs = LlamaMLP(LlamaConfig(hidden_size=32, intermediate_size=48)).to(DEVICE)
    ours, x = rooftile.nn.SwiGLUMLP(32, 48, device=DEVICE), randn(3, 32)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))


def test_bad_arguments(name):
    with pytest.raises(ValueError, match=r"up must have shape \(2, 4\), got \(4,\)"):
        getattr(rooftile, name)(randn(2, 4), randn(4))
    with pytest.raises(TypeError, match=r"up must have dtype torch\.float32, got torch\.float16"):
        getattr(rooftile, name)(randn(4), randn(4).half())


def test_a_long_odd_tensor(profile):
    profile("sm90", GLU=Tile(2**16 if DEVICE.type == "cpu" else 1024, 4))
    check(rooftile.swiglu, reference.swiglu, {name: randn(3, 2**19 + 1) for name in ("gate", "up")})
