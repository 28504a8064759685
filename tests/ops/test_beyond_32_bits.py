"""With more than 2^31 elements, the last rows and their gradients equal those rows run alone."""

from functools import partial

import pytest
import specs
import torch
from harness import DEVICE, differentiate, error, randn

import rooftile
from rooftile.integrations.bitsandbytes import in_nf4
from rooftile.ops.moe import mxfp4

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels"), pytest.mark.xdist_group("memory")]

CASES = {
    "softmax": (rooftile.softmax, (524289, 4096), ["input"], {}),
    "softmax-long": (rooftile.log_softmax, (16385, 131073), ["input"], {}),
    "softmax-middle": (partial(rooftile.softmax, dim=1), (1025, 4096, 512), ["input"], {}),
    "rms_norm": (rooftile.rms_norm, (524289, 4096), ["input"], {"weight": (4096,)}),
    "add_rms_norm": (rooftile.add_rms_norm, (32769, 65536), ["input", "residual"], {}),
    "dyt": (rooftile.dyt, (524289, 4096), ["input"], {"alpha": (1,), "weight": (4096,)}),
    "poly_norm": (rooftile.poly_norm, (524289, 4096), ["input"], {"weight": (3,)}),
    "swiglu": (rooftile.swiglu, (524289, 4096), ["gate", "up"], {}),
    "rope": (rooftile.rope, (129, 32, 4096, 128), ["q", "k"], {"cos": (1, 4096, 128), "sin": (1, 4096, 128)}),
    "causal_conv1d": (
        partial(rooftile.causal_conv1d, activation="silu"),
        (129, 4096, 4096),
        ["input"],
        {"weight": (4096, 4)},
    ),
    "causal_conv1d-long": (rooftile.causal_conv1d, (129, 4096, 4096), ["input"], {"weight": (4096, 5)}),
    "attention": (partial(rooftile.attention, window=64), (513, 16, 4096, 64), ["q", "k", "v"], {}),
    "neighborhood_attention": (rooftile.neighborhood_attention, (513, 16, 4096, 64), ["q", "k", "v"], {}),
    "tvd": (partial(rooftile.tvd, reduction="sum"), (524289, 4096), ["p", "q"], {}),
}


@pytest.fixture(autouse=True)
def _room():
    if torch.cuda.get_device_properties(DEVICE).total_memory < 70 * 2**30:
        pytest.skip("needs a GPU with 80 GB")
    yield
    torch.cuda.empty_cache()


def huge(shape):
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_()


@pytest.mark.parametrize(("function", "shape", "names", "parameters"), CASES.values(), ids=CASES)
def test_last_rows(function, shape, names, parameters):
    function = partial(function, **{name: randn(*size, dtype=torch.bfloat16) for name, size in parameters.items()})
    inputs = {name: huge(shape) for name in names}
    whole, upstream = differentiate(function, inputs)
    last = {name: x[-1:].clone() for name, x in inputs.items()}
    alone, _ = differentiate(function, last, [g[-1:].clone() if g.dim() else g for g in upstream])
    for name, result in whole.items():
        if result.dim():
            assert error(result[-1:], alone[name].double()) < 2**-10, name


def test_grpo_and_entropy():
    inputs = {"logits": huge((17, 1025, 131072)), "tokens": torch.randint(131072, (17, 1024), device=DEVICE)}
    last = {name: x[-1:].clone() for name, x in inputs.items()}

    def grpo(logits, tokens):
        return rooftile.grpo_loss(logits, tokens, torch.ones(len(tokens), device=DEVICE), normalizer=1).loss

    for function in grpo, partial(rooftile.token_logprobs, return_entropy=True):
        whole, upstream = differentiate(function, inputs)
        alone, _ = differentiate(function, last, [g[-1:] if g.dim() else g for g in upstream])
        assert all(torch.equal(result[-1:], alone[name]) for name, result in whole.items() if result.dim())


@pytest.mark.parametrize("form", ["nf4", "mxfp4"])
def test_the_last_of_a_stack_of_packed_experts(form):
    if form == "nf4":
        pytest.importorskip("bitsandbytes")
        stack = in_nf4(weights := huge((257, 4096, 4096)))
        assert error(stack[-1].dequantize(), weights[-1].double()) < 0.1
    else:
        stack = mxfp4.stack_of(*specs.mxfp4(257, 4096, 128), torch.bfloat16)
    assert error(stack.dequantize()[-1], stack[-1].dequantize().double()) < 2**-10


def test_one_row():
    x = torch.zeros(2**31 + 5, dtype=torch.bfloat16, device=DEVICE)
    x[-2] = 100
    result = rooftile.softmax(x)
    assert result[-2] == result.sum() == 1
