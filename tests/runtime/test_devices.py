"""What a device can do comes from the device, and only kernels ask Triton."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import specs
import torch
from harness import DEVICE

from rooftile.runtime import devices
from rooftile.runtime.profiles import CAPABILITIES, FNUZ_FP8, OCP_FP8, PROFILES

CUDA = torch.device("cuda", 0)


def run_script(script, **variables):
    env = {key: x for key, x in os.environ.items() if not key.startswith(("ROOFTILE_", "TRITON_INTERPRET"))}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(specs.__file__).parent), env.get("PYTHONPATH", "")])
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env | variables)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("backend", ["auto", pytest.param("cutile", marks=pytest.mark.slow)])
def test_ops_on_cpu_tensors_leave_the_gpu_alone(backend):
    # Any question but their number would start the GPUs' driver.
    script = """if True:
        import torch, rooftile
        def refuse(*args): raise AssertionError("the GPU was started")
        torch.accelerator.device_count = lambda: 1
        torch.accelerator.is_available = torch.accelerator.current_device_index = torch.cuda._lazy_init = refuse
        torch.cuda.is_available = refuse
        x = torch.randn(16, 16, dtype=torch.bfloat16, requires_grad=True)
        tokens = torch.arange(16)
        rooftile.linear_cross_entropy(x, x, tokens, accum_dtype=torch.float32)
        rooftile.grpo_loss(x[None], tokens[None], x[0, :1])
        rooftile.fp8_linear(x, x), rooftile.tvd(x, x), rooftile.rms_norm(x), rooftile.amax(x)
        assert not torch.cuda.is_initialized()
    """
    run_script(script, ROOFTILE_BACKEND=backend)


def test_the_torch_back_end_never_starts_tritons_driver():
    script = """if True:
        import offline, rooftile.runtime.devices, torch, triton.runtime
        rooftile.runtime.devices._detect = triton.runtime.driver = None
        offline.every_op(64, torch.bfloat16)
    """
    run_script(script, ROOFTILE_BACKEND="torch")


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the interpreter is for machines with no GPU")
@pytest.mark.slow
def test_tritons_own_interpreter_runs_every_op():
    """The interpreter runs without the tests' repairs. It then rounds bf16 wrongly, so this is in fp32."""
    import numpy
    import triton

    if triton.__version__.startswith("3.6") and tuple(map(int, numpy.__version__.split(".")[:2])) >= (2, 4):
        pytest.skip("this Triton's interpreter needs an older NumPy")
    script = """if True:
        import harness, specs, torch
        torch.manual_seed(0)
        for op in specs.SPECS.values():
            harness.check(op.function, op.reference, op.inputs((3, 5), 77, torch.float32))
    """
    run_script(script, ROOFTILE_BACKEND="triton", TRITON_INTERPRET="1")


@pytest.mark.parametrize("own", ["sm80", "generic", "gfx942", "ascend-910b-fp32"])
@pytest.mark.parametrize("forced", ["sm90", "gfx950", "kunlunxin"])
def test_a_forced_profile_lends_no_capability(own, forced, monkeypatch):
    monkeypatch.setattr(devices, "_detect", lambda device: replace(PROFILES[own], cores=7))
    profile = devices._resolve.__wrapped__(CUDA, forced)
    assert (profile.name, profile.options, profile.widen_bf16) == (forced, PROFILES[own].options, "fp32" in own)
    assert all(getattr(profile, name) <= getattr(PROFILES[own], name) for name in CAPABILITIES)
    assert not profile.descriptors


@pytest.mark.parametrize("forced", ["", "sm90"])
@pytest.mark.parametrize(
    ("kind", "arch", "formats"),
    [
        ("cuda", (8, 0), ()),
        ("cuda", (8, 9), OCP_FP8),
        ("cuda", "gfx90a:sramecc+:xnack-", ()),
        ("cuda", "gfx942:sramecc+:xnack-", FNUZ_FP8),
        ("cuda", "gfx1201", OCP_FP8),
        ("xpu", None, OCP_FP8),
        ("npu", None, ()),
    ],
    ids=["A100", "Ada", "MI250", "MI300", "RDNA4", "Intel", "Ascend"],
)
def test_fp8_formats_are_the_devices_own(kind, arch, formats, forced, monkeypatch):
    monkeypatch.setenv("ROOFTILE_PROFILE", forced)
    monkeypatch.setattr(devices, "_detect", None)
    monkeypatch.setattr(devices, "_own_fp8", devices._own_fp8.__wrapped__)
    monkeypatch.setattr(torch.version, "hip", "7.0" if isinstance(arch, str) else None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: arch)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(gcnArchName=arch))
    assert devices.fp8_formats(SimpleNamespace(type=kind)) == formats
