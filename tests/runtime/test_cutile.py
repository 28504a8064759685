"""What is special to cuTile. `ROOFTILE_BACKEND=cutile` puts the rest of the suite through it."""

import io
import sys
from functools import cache

import pytest
import torch
from harness import DEVICE, check, differentiate, laid_out
from offline import kernels_of, samples
from specs import SPECS
from tuning import SMALL_TILES

import rooftile
from rooftile.cli import main
from rooftile.runtime import cutile
from rooftile.runtime.launch import Launcher
from rooftile.runtime.profiles import PROFILES

ct = pytest.importorskip("cuda.tile")
tile_interpreter = pytest.importorskip("tile_interpreter")

WITHOUT = {
    "layer_norm",
    "add_layer_norm",
    "gated_rms_norm",
    "linear_tvd",
    "group_norm",
    "relu_squared",
    "divergence",
    "linear_divergence",
    "rope",
    "causal_conv1d",
    "attention",
    "decode",
    "adamw",
    "neighborhood_attention",
    "lora_linear",
    "moe",
    "grouped_linear",
    "amax",
    "quantize_fp8",
    "fp8_linear",
}


@pytest.fixture
def chosen(monkeypatch):
    monkeypatch.delenv("ROOFTILE_PROFILE", raising=False)
    if DEVICE.type == "cpu":
        tile_interpreter.install(monkeypatch)
    elif cutile.obstacle():
        pytest.skip(f"needs {cutile.obstacle()}")
    with rooftile.use_backend("cutile"):
        yield


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize(("width", "layout"), [(320, "dense"), (777, "padded")])
def test_each_op_runs_its_cutile_kernels(name, width, layout, chosen, profile, monkeypatch, untaped):
    if layout != "dense":
        profile("sm90", max_programs=2, **SMALL_TILES)
    ran, launch = set(), Launcher.launch

    def spy(launcher, kernel, *args, **constants):
        ran.add("cutile" if isinstance(kernel, cutile.Kernel) else "triton")
        launch(launcher, kernel, *args, **constants)

    monkeypatch.setattr(Launcher, "launch", spy)
    op = SPECS[name]
    check(op.function, op.reference, laid_out(op.inputs((2, 3), width, torch.bfloat16), layout))
    assert ran == {"triton" if op.dispatched_as in WITHOUT else "cutile"}
    assert ran == {rooftile.backend_for(op.dispatched_as, DEVICE)}


@pytest.mark.gpu
def test_the_device_runs_cutiles_code(chosen):
    """cuTile adds the signature to a kernel's name, and Triton does not."""
    op = SPECS["rms_norm"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        differentiate(op.function, op.inputs((9,), 320, torch.bfloat16))
        torch.cuda.synchronize()
    for kernel in "_rms_forward_", "_rms_backward_":
        assert any(event.name.startswith(kernel) for event in trace.events())


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "dyt", "poly_norm"])
def test_fp32_parameters_with_bf16_activations(name, chosen):
    op = SPECS[name]
    inputs = op.inputs((9,), 333, torch.bfloat16)
    check(op.function, op.reference, {name: x.float() if x.dim() == 1 else x for name, x in inputs.items()})


def test_info_names_the_ops_that_run_triton(chosen, capsys):
    assert main(["info"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {line.split()[0] for line in lines if "has no cuTile kernel" in line} == WITHOUT


@cache
def first_launches():
    return samples("cutile", PROFILES["sm90"])


def constraint(name, x):
    types = ct.compilation
    if isinstance(x, torch.Tensor):
        return types.ArrayConstraint(
            tile_interpreter.Array(x).dtype, 1, index_dtype=ct.int32, stride_lower_bound_incl=0, alias_groups=(),
            may_alias_internally=False, stride_constant=[1], base_addr_divisible_by=1 if x.data_ptr() % 16 else 16,
        )  # fmt: skip
    if x is None or name.isupper():
        return cutile.operand(x)
    return types.ScalarConstraint(ct.float32 if isinstance(x, float) else ct.int64)


def build(kernel, plan, args, target):
    convention, cubin = ct.compilation.CallingConvention.cutile_python_v3(), io.BytesIO()
    signature = ct.compilation.KernelSignature(list(map(constraint, kernel.arg_names, args)), convention)
    ct.compilation.export_kernel(kernel.variant(plan, args), [signature], cubin, gpu_code=target, output_format="cubin")
    return cubin.getvalue()


@pytest.mark.parametrize("name", sorted(kernels_of("cutile")))
@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
@pytest.mark.thin
def test_compiles_with_no_gpu(name, target):
    own = [one for one in first_launches() if one.name == name]
    assert own
    for kernel, _, args, plan in own:
        assert build(kernel, plan, args, target).startswith(b"\x7fELF")


class TestOneClearError:
    @pytest.fixture(autouse=True)
    def _unchecked(self, monkeypatch):
        monkeypatch.setattr(cutile, "obstacle", cutile.obstacle.__wrapped__)

    def refuses(self, message):
        with pytest.raises(RuntimeError, match=f"the cutile back end needs {message}"):
            rooftile.set_backend("cutile")

    def test_no_package(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "cuda.tile", None)
        self.refuses(r"the cuda-tile package: pip install 'rooftile\[cutile\]'")

    def test_an_old_package(self, monkeypatch):
        monkeypatch.setattr(ct, "__version__", "1.4.0")
        self.refuses("cuda-tile 1.9 or later, got 1.4.0: pip install")

    @pytest.mark.parametrize("error", [FileNotFoundError(), ct.TileError("unsupported bytecode")])
    def test_no_compiler_or_an_old_one(self, monkeypatch, error):
        def export(*args, bytecode_version, **options):
            assert bytecode_version == "13.5"
            raise error

        monkeypatch.setattr(ct.compilation, "export_kernel", export)
        self.refuses("the tileiras compiler, 13.5 or later: pip install")

    def test_no_gpu(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        self.refuses("an NVIDIA GPU")

    def test_an_old_driver(self, monkeypatch):
        monkeypatch.setattr(torch.version, "cuda", "12.8")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
        monkeypatch.setattr(cutile, "_driver_version", lambda: 12080)
        self.refuses("a driver for CUDA 13, got one for CUDA 12: install NVIDIA's driver 580")
