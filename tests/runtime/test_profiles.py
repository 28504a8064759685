"""Other vendors' devices, as far as they can be tested without them. `ROOFTILE_PROFILE` puts all tests under one."""

import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import offline
import pytest
import specs
import torch
from harness import DEVICE, check, differentiate, randn
from specs import SPECS

import rooftile
from rooftile.cli import main
from rooftile.ops.softmax import reference as softmax
from rooftile.ops.tvd import reference as tvd
from rooftile.runtime import devices
from rooftile.runtime.profiles import PROFILES
from rooftile.runtime.tiling import Tile

pytestmark = pytest.mark.usefixtures("kernels")
WARPED = {"num_warps", "num_stages", "enable_fp_fusion"}
# The launch options that each vendor's Triton knows, its most programs and warps, and its largest tile.
LIMITS = {
    "nvidia": (WARPED | {"maxnreg", "debug", "sanitize_overflow"}, 2**31 - 1, 32, 32768),
    "amd": (WARPED | {"waves_per_eu"}, (2**32 - 1) // 1024, 16, 16384),
    "ascend": ({"multibuffer"}, 65535, 0, 8192),
    "kunlunxin": ({"buffer_size_limit"}, 12, 0, 4096),
    "": (WARPED, 65535, 8, 4096),
}


@pytest.mark.parametrize(
    ("device", "backend", "arch", "name"),
    [
        *(("cuda", "cuda", arch, name) for arch, name in {75: "sm75", 80: "sm80", 86: "sm80", 89: "sm89"}.items()),
        *(("cuda", "cuda", arch, name) for arch, name in {90: "sm90", 100: "sm100", 103: "sm100", 120: "sm89"}.items()),
        ("cuda", "hip", "gfx942", "gfx942"),
        ("cuda", "hip", "gfx950", "gfx950"),
        ("cuda", "hip", "gfx1100", "generic"),
        ("cuda", "xpu", 3, "kunlunxin"),
        ("xpu", "xpu", {}, "generic"),
        ("mtia", "mtia", 1, "generic"),
    ],
)
def test_detection(device, backend, arch, name):
    assert devices._name(device, backend, arch) == name


@pytest.mark.parametrize(("version", "name"), [("3.2.0", "ascend-910b"), ("3.2.0rc4", "ascend-910b-fp32")])
def test_ascend_gets_a_program_for_each_vector_core(version, name, monkeypatch):
    utils = SimpleNamespace(get_device_properties=lambda index: {"num_aicore": 20, "num_vectorcore": 40})
    driver = SimpleNamespace(get_current_target=lambda: SimpleNamespace(backend="npu", arch="Ascend910B4"), utils=utils)
    device = SimpleNamespace(type="npu", index=None)
    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(devices, "default_device", lambda: device)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(devices.metadata, "distributions", lambda name: [SimpleNamespace(version=version)])
    profile = devices._detect(device)
    assert (profile.name, profile.cores, profile.max_programs) == (name, 40, 40)


def launches_under(name):
    def step():
        for rows, width in ((3, 5), 320), ((2,), 4099), ((1,), 128256), ((70001,), 8):
            offline.every_op(width, rows=rows)

    return offline.launches_of(step, "triton", PROFILES[name])


@pytest.mark.parametrize("name", PROFILES)
@pytest.mark.thin
def test_no_launch_breaks_its_devices_limits(name):
    options, programs, warps, elements = LIMITS[PROFILES[name].vendor]
    launches = launches_under(name)
    for one in launches:
        named = one.named
        assert PROFILES[name].options.keys() <= one.options.keys() <= options, one.name
        assert 1 <= one.programs <= programs, one.name
        assert one.options.get("num_warps", 0) <= warps, one.name
        assert named["BLOCK"] * (1 if "settle" in one.name else named.get("ROWS", 1)) <= elements, one.name
        if PROFILES[name].vendor not in ("nvidia", "amd"):
            assert not named.get("ATOMIC") and named.get("STAGES", 1) == 1 and "matmul" not in one.name
    dtypes = {x.dtype for one in launches for x in one.args if isinstance(x, torch.Tensor)}
    assert (torch.bfloat16 in dtypes) == (name != "ascend-910b-fp32")
    # A GPU keeps its own formats under any profile.
    assert DEVICE.type != "cpu" or (torch.float8_e4m3fnuz in dtypes) == (name == "gfx942")
    assert torch.float64 not in dtypes


@pytest.mark.parametrize("op", SPECS)
@pytest.mark.parametrize("name", ["gfx942", "ascend-910b", "ascend-910b-fp32", "kunlunxin"])
@pytest.mark.thin
def test_each_op_under_each_vendors_plans(name, op, profile):
    profile(name)
    # In very few rows, one rounding can decide a loss's error, PyTorch's too. The interpreter has no time for more.
    rows = 3 if DEVICE.type == "cpu" else 67
    check(SPECS[op].function, SPECS[op].reference, SPECS[op].inputs((rows,), 2345, torch.bfloat16))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "batchmean"])
@pytest.mark.parametrize(("rows", "classes"), [(65537, 8), (2, 128256)])
def test_tvd_on_ascend(rows, classes, reduction, profile, launches):
    # Fewer, larger tiles keep the interpreter quick.
    profile("ascend-910b", **{"TVD": Tile(2**16, 32)} if DEVICE.type == "cpu" else {})
    inputs = specs.labelled_distributions((rows,), classes, torch.bfloat16)
    check(partial(rooftile.tvd, reduction=reduction), partial(tvd.tvd, reduction=reduction), inputs)
    assert max(grid for _, grid, _ in launches) <= (48,)


@pytest.mark.parametrize(("shape", "dim"), [((300, 100), -1), ((13, 5001), 1), ((2, 37, 70), 1), ((300, 9), 0)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_softmax_on_kunlunxin(shape, dim, dtype, profile, launches):
    profile("kunlunxin")
    x = randn(*shape, dtype=dtype, scale=3)
    x.narrow(dim, 1, shape[dim] // 2).fill_(-torch.inf)
    options = {"dim": dim, "dtype": torch.float32}
    check(partial(rooftile.softmax, **options), lambda input: softmax.softmax(input.float(), dim), {"input": x})
    assert max(grid for _, grid, _ in launches) <= (12,)


def test_a_declined_op_runs_in_pytorch_and_info_says_why(profile, launches, capsys):
    profile("kunlunxin")
    op = SPECS["neighborhood_attention"]
    differentiate(torch.compile(op.function, fullgraph=True, backend="aot_eager"), op.inputs((9,), 8, torch.float32))
    assert not launches
    assert main(["info"]) == 0
    assert "neighborhood_attention  torch (the kunlunxin profile declines it: its kernels" in capsys.readouterr().out


@pytest.mark.parametrize("name", offline.TARGETS)
@pytest.mark.thin
def test_every_triton_kernel_compiles(name):
    env = {key: value for key, value in os.environ.items() if not key.startswith(("TRITON_INTERPRET", "ROOFTILE_"))}
    run = subprocess.run([sys.executable, offline.__file__, name], capture_output=True, text=True, env=env)
    assert run.returncode == 0, run.stderr
    unused = set() if name == "sm90" else offline.SM90_KERNELS
    unused = unused if name.startswith("sm") else unused | offline.NVIDIA_KERNELS
    unused = unused if PROFILES[name].fp8 else unused | offline.FP8_KERNELS
    assert offline.kernels_of("triton") - set(run.stdout.split()) == unused


class TestCheck:
    def test_passes_and_reports(self, capsys):
        assert main(["check", "rms_norm", "quantize_fp8"]) == 0
        output = capsys.readouterr().out
        assert "profile" in output
        assert "ok          rms_norm 5x40003 float32" in output
        assert "0 of 4 cases went wrong" in output

    @pytest.mark.parametrize(("fault", "status"), [(lambda y: y * 1.01, "wrong"), (lambda y: 1 / 0, "failed")])
    def test_fails_at_a_wrong_result(self, fault, status, monkeypatch, capsys):
        from rooftile.ops.glu import op

        monkeypatch.setattr("rooftile.bench.runner.Runner.call", lambda self, function, *args: function(*args))
        monkeypatch.setattr(op, "glu_forward", lambda *args, real=op.glu_forward: fault(real(*args)))
        assert main(["check", "swiglu"]) == 1
        assert capsys.readouterr().out.count(f"  {status} ") == 2

    def test_an_unknown_op(self, capsys):
        assert main(["check", "conv"]) == 2
        assert "OP must be one of" in capsys.readouterr().err
