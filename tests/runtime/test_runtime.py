import os
import subprocess
import sys

import pytest
import torch
from harness import DEVICE, LAYOUTS, randn, tensor
from hypothesis import given
from hypothesis import strategies as st

import rooftile
from rooftile.ops.fp8 import plans as casts
from rooftile.ops.neighborhood import plans as bands
from rooftile.ops.norm import plans as norms
from rooftile.ops.softmax import plans as lines
from rooftile.runtime import backends, layout, profiles, tiling


def run_loss():
    return rooftile.cross_entropy(randn(2, 4).requires_grad_(), tensor([0, 1]))


def test_auto_takes_triton_on_an_accelerator(monkeypatch):
    monkeypatch.delenv("ROOFTILE_BACKEND", raising=False)
    chosen = {device: rooftile.backend_for("cross_entropy", device) for device in ("cuda", "cpu", "mps")}
    assert chosen == {"cuda": "triton", "cpu": "torch", "mps": "torch"}
    assert rooftile.backend_for("cross_entropy", "cuda", torch.float64) == "torch"


def test_a_call_outranks_the_variable(monkeypatch, launches):
    monkeypatch.setenv("ROOFTILE_BACKEND", "triton")
    with rooftile.use_backend("torch"):
        run_loss()
        with pytest.raises(ZeroDivisionError), rooftile.use_backend("triton"):
            raise ZeroDivisionError
        run_loss()
    assert not launches
    run_loss()
    assert len(launches) == 1


def test_backward_uses_the_back_end_of_forward(launches):
    with rooftile.use_backend("triton"):
        loss = run_loss()
    with rooftile.use_backend("torch"):
        loss.backward()
    assert [name for name, _, _ in launches] == ["_forward", "_backward"]


def test_compiled_code_follows_the_choice(launches):
    compiled = torch.compile(rooftile.cross_entropy, fullgraph=True, backend="aot_eager")
    for name, count in ("torch", 0), ("triton", 1), ("torch", 1):
        with rooftile.use_backend(name):
            compiled(randn(2, 4), tensor([0, 1]))
        assert len(launches) == count


def test_a_kernels_exception_is_not_hidden(kernels, monkeypatch):
    def broken(*args, **kwargs):
        raise OSError("no compiler")

    monkeypatch.setattr("rooftile.runtime.launch.Launcher.launch", broken)
    with pytest.raises(OSError, match="no compiler"):
        run_loss()


@pytest.mark.parametrize(("variable", "message"), [("ROOFTILE_BACKEND", "'auto'"), ("ROOFTILE_PROFILE", "'sm90'")])
def test_unknown_names(monkeypatch, variable, message):
    monkeypatch.setenv("ROOFTILE_BACKEND", "triton")
    monkeypatch.setenv(variable, "fast")
    with pytest.raises(ValueError, match=f"{variable} must be one of .*{message}.* got 'fast'"):
        run_loss()


def test_unknown_op():
    with pytest.raises(ValueError, match=r"op_name must be one of .*'cross_entropy'.* got 'conv'"):
        rooftile.backend_for("conv", "cpu")


def test_a_missing_triton_names_its_install(monkeypatch):
    monkeypatch.setattr(backends, "HAS_TRITON", False)
    with pytest.raises(RuntimeError, match="pip install triton"):
        rooftile.set_backend("triton")


def test_triton_needs_a_gpu_or_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match=r"needs a GPU.*TRITON_INTERPRET=1"):
        rooftile.set_backend("triton")


def test_only_pytorch_is_needed():
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["triton", "numpy", "rich", "matplotlib", "transformers"]))
        import torch, rooftile, rooftile.cli
        x = torch.zeros(2, 4, requires_grad=True)
        rooftile.linear_cross_entropy(x, x, torch.tensor([0, 1])).backward()
        assert rooftile.backend_for("cross_entropy", "cuda") == "torch"
        assert [rooftile.cli.main([name]) for name in ("info", "bench", "compare")] == [0, 2, 2]
    """
    env = {name: value for name, value in os.environ.items() if not name.startswith("ROOFTILE_")}
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert run.returncode == 0, run.stderr
    assert "pip install 'rooftile[bench]'" in run.stderr
    assert "pip install 'rooftile[compare]'" in run.stderr


def test_meta_tensors():
    x, target = torch.empty(2, 3, 4, device="meta"), torch.empty(2, 3, dtype=torch.int64, device="meta")
    assert rooftile.cross_entropy(x, target, reduction="none").shape == (2, 3)
    assert rooftile.linear_cross_entropy(x, x[0], target).shape == ()


@pytest.mark.parametrize("profile", profiles.PROFILES.values(), ids=profiles.PROFILES)
@given(rows=st.integers(1, 2**33), width=st.integers(1, 2**30))
def test_plans_keep_to_the_profile(profile, rows, width):
    softmax, norm, fp8, attention = (x.TUNING.tiles(profile, "triton") for x in (lines, norms, casts, bands))
    plans = [tiling.per_row(profile, norm.partials, rows, width), tiling.tiled(profile, fp8.cast, rows, width)]
    plans += [
        norms.column_sums(profile, norm.partials, (rows, width)),
        lines.long_rows(profile, softmax, rows, width, 2)[0],
    ]
    plans += [tiling.whole_rows(profile, tile, rows, width, 4) for tile in (softmax.softmax, norm.norm_backward)]
    plans += [lines.strips(profile, softmax, rows, width, across, 4)[0] for across in (3, 5000)]
    plans += [
        casts.whole_tensor(profile, fp8.whole, rows, width),
        casts.transposing(profile, fp8.transposing, rows, width),
    ]
    plans += [bands.band(profile, attention, rows, width, channels, 4) for channels in (16, 64, 256)]
    for plan in plans:
        assert 1 <= plan.programs <= profile.max_programs
        assert plan.warps <= profile.max_warps
        assert plan.block.bit_count() == plan.warps.bit_count() == 1


@given(shape=st.lists(st.integers(1, 4), min_size=1, max_size=5), name=st.sampled_from(list(LAYOUTS)))
def test_rows_are_found_in_any_layout(shape, name):
    x = LAYOUTS[name](randn(*shape))
    starts, stride, col_stride = layout.rows_of(x)
    starts = torch.arange(x.shape[:-1].numel(), device=DEVICE) * stride if starts is None else starts.flatten()
    offsets = x.storage_offset() + starts[:, None] + torch.arange(shape[-1], device=DEVICE) * col_stride
    assert torch.equal(x.new_empty(0).set_(x.untyped_storage())[offsets], x.reshape(-1, shape[-1]))
