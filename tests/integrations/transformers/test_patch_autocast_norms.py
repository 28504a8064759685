"""Under autocast, a patched norm returns the dtype that the module's own code does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, differentiate, errors, randn
from models import ran, results, tiny
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.nemotron.modeling_nemotron import NemotronLayerNorm1P

import rooftile


class FunctionalNorm(torch.nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


NORMS = [torch.nn.RMSNorm, FunctionalNorm, LlamaRMSNorm, torch.nn.LayerNorm, NemotronLayerNorm1P]


@pytest.fixture(autouse=True)
def _autocast_widens_rms_norm_on_the_cpu():
    """Imitate the PyTorch releases in which autocast widens `rms_norm` on a GPU."""

    def widened(x, shape, weight=None, eps=None):
        with torch.autocast("cpu", enabled=False):
            return torch.rms_norm(x.float(), shape, None if weight is None else weight.float(), eps)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("rms_norm", widened, "AutocastCPU")
        yield


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_one_norm(kind, dtype, compiled, backend):
    plain = kind(32, 1e-5).to(DEVICE, dtype)
    plain.weight.data += 0.1 * randn(32)
    norm, inputs = copy.deepcopy(plain), {"x": randn(3, 32, dtype=dtype)}
    report = rooftile.patch(norm)
    ours = torch.compile(norm, fullgraph=True, backend="aot_eager") if compiled else norm
    for enabled in True, False:
        autocast = torch.autocast(DEVICE.type, torch.bfloat16, enabled)
        expected, upstream = differentiate(lambda x, autocast=autocast: autocast(plain)(x), inputs)
        found, _ = differentiate(lambda x, autocast=autocast: autocast(ours)(x), inputs, upstream)
        assert found["output 0"].dtype == expected["output 0"].dtype
        assert max(errors(found, expected).values()) < 2**-6
    assert (compiled or ran(report) == {"norm": 1}) and not report.fell_back


def test_a_model_of_pytorchs_norms():
    def step(dtype, patch):
        model = tiny()
        for name, module in list(model.named_modules()):
            if isinstance(module, LlamaRMSNorm):
                model.set_submodule(name, torch.nn.RMSNorm(32, 1e-6, device=DEVICE))
        report, seen = rooftile.patch(model.to(dtype)) if patch else None, []
        model.to(dtype).model.layers[0].mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
        return results(model, torch.autocast(DEVICE.type, torch.bfloat16, dtype != torch.float32)(model)), seen, report

    exact, _, _ = step(torch.float32, False)
    (theirs, expected_dtypes, _), (ours, dtypes, report) = step(torch.bfloat16, False), step(torch.bfloat16, True)
    assert dtypes == expected_dtypes and ran(report)["norm"] == 5
    assert max(errors(ours, exact).values()) <= 2 * max(errors(theirs, exact).values())
