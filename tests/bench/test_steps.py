import gc
import runpy
import weakref
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import DEVICE

import rooftile
from rooftile.bench import measure, results, timing, training
from rooftile.bench.providers import WORKLOADS
from rooftile.bench.steps import check, floors, jobs, kernels
from rooftile.bench.steps.measure import lengths, time_each_step
from rooftile.bench.steps.trainer import Trainer
from rooftile.bench.workload import Case
from rooftile.cli import main

ROOT = Path(__file__).parents[2]
CEILINGS = timing.Ceilings(1e9, 1e9)
META = torch.device("meta")


def tiny(job, dtype="float32"):
    return Case("training_step", (2, 32, 64, 2, 96), job, dtype)


def real(job):
    return Case("training_step", jobs.JOBS[job].shape, job)


def run(case, provider):
    row = measure.measure(case, provider, DEVICE, CEILINGS, 0.001)
    if row.status == "unavailable":
        pytest.skip(row.reason)
    return row


@pytest.fixture(autouse=True)
def _restore_backend():
    yield
    rooftile.set_backend(None)


@pytest.fixture
def models(monkeypatch):
    """Collect a weak reference to one weight of each model that is built."""
    built = []

    def new_model(case, device):
        model = jobs.new_model(case, device)
        built.append(weakref.ref(model.get_output_embeddings().weight))
        return model

    monkeypatch.setattr("rooftile.bench.steps.trainer.new_model", new_model)
    check.reference.cache_clear()
    return built


@pytest.fixture
def run_peer(monkeypatch):
    """Measure a peer that makes one change to the model."""

    def measured(case, change):
        @contextmanager
        def speed_up(model):
            change(model)
            yield

        monkeypatch.setitem(WORKLOADS[case.op].peers, "torch-peer", lambda case: speed_up)
        return run(case, "torch-peer")

    return measured


@pytest.mark.parametrize("job", jobs.JOBS)
@pytest.mark.thin
def test_each_job_is_checked_and_timed(job, monkeypatch):
    # So small a model has no layer that gains from FP8.
    monkeypatch.setattr("rooftile.integrations.transformers.fp8.BREAK_EVEN", 0)
    # Triton's interpreter is too slow for so many steps.
    row = run(tiny(job), "rooftile-torch" if DEVICE.type == "cpu" else "rooftile-triton")
    assert (row.status, row.reason) == ("ok", "")
    assert 1e-3 < row.error < 0.2 if jobs.JOBS[job].fp8 else row.error < 1e-4
    assert row.forward_backward.peak_mib > 0
    assert (row.forward is not None) == (job in ("plain", "half-ignored"))
    assert DEVICE.type == "cpu" or {"matmul", "ours", "optimiser"} <= row.step.kernels.keys()


@pytest.mark.parametrize("job", ["lora", "gpt-oss"])
def test_bf16_passes_the_check(job):
    assert run(tiny(job, "bfloat16"), "rooftile-torch").status == "ok"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "provider"),
    [
        ("lora", "torch-compile"),
        ("lora", "rooftile-triton-compiled"),
        ("varying", "torch-compile"),
        ("dense-fp8", "torchao-compile"),
    ],
)
def test_a_compiled_model_agrees_and_frees_its_model(job, provider, models, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    row = run(tiny(job), provider)
    assert (row.status, row.reason) == ("ok", "")
    gc.collect()
    assert [model() for model in models] == [None, None]


def test_the_reference_runs_once_and_no_model_outlives_its_row(models, run_peer):
    assert run(tiny("dense"), "rooftile-torch").status == "ok"
    assert run_peer(tiny("dense"), lambda model: 1 / 0).status == "failed"
    gc.collect()
    assert [model() for model in models] == [None, None, None]


def dropping(keyword):
    def drop(module, args, inputs):
        return args, {name: x for name, x in inputs.items() if name != keyword}

    return lambda model: model.register_forward_pre_hook(drop, with_kwargs=True)


def scaling_gradients(kind, factor):
    def change(model):
        for name, parameter in model.named_parameters():
            if kind in name:
                parameter.register_hook(lambda grad: grad * factor)

    return change


@pytest.mark.parametrize(
    ("job", "change"),
    [
        pytest.param("packed", dropping("position_ids"), id="documents run together"),
        pytest.param("window", lambda model: setattr(model.config, "sliding_window", 32), id="no window"),
        pytest.param("lora", scaling_gradients("lora_A", 0), id="no gradient for A"),
        pytest.param("moe", scaling_gradients("experts.down_proj", 0.5), id="half the experts' gradient"),
        pytest.param("gpt-oss", scaling_gradients("sinks", 0), id="no gradient for the sinks"),
        pytest.param("dense-fp8", scaling_gradients("v_proj", 2), id="a scale off by two"),
        pytest.param("dense", scaling_gradients("k_proj", float("nan")), id="NaN"),
        pytest.param("dense", lambda model: model.model.norm.requires_grad_(False), id="a missing gradient"),
    ],
)
def test_a_wrong_model_is_not_timed(run_peer, job, change):
    row = run_peer(tiny(job, "bfloat16"), change)
    assert (row.status, row.forward_backward, row.step) == ("wrong", None, None)


def test_a_step_that_recompiles_is_set_apart():
    trainer = Trainer(tiny("dense"), DEVICE)
    double = torch.compile(lambda x: 2 * x, backend="eager", dynamic=False)
    trainer.model.get_input_embeddings().register_forward_hook(lambda module, args, output: double(output))
    short, long, longer = (jobs.new_batch(trainer.case, length).to(DEVICE) for length in (8, 16, 24))
    trainer.step(short)
    assert len(time_each_step(trainer, [short, long, long, short])[1]) == 1
    with pytest.raises(RuntimeError, match="recompiled in all 1 timed steps"):
        time_each_step(trainer, [longer])


def test_each_timed_length_is_new(run_peer):
    seen = []

    def record(model):
        model.get_input_embeddings().register_forward_pre_hook(lambda module, args: seen.append(args[0].shape[-1]))

    assert run_peer(tiny("varying"), record).status == "ok"
    timed = lengths(tiny("varying"), 5).timed
    assert timed == lengths(tiny("varying"), 50).timed
    assert [seen.count(length) for length in timed] == [1] * 7


@pytest.mark.parametrize(
    ("job", "parameters"),
    [
        ("dense", 1_235_814_400),
        ("dense-8b", 8_190_735_360),
        ("lora-small", 596_049_920),
        ("window", 999_885_952),
        ("moe", 30_532_122_624),
        ("gpt-oss", 20_914_757_184),
    ],
)
def test_the_architectures_have_their_published_sizes(job, parameters):
    published = jobs.JOBS[job].architecture
    model = jobs.new_model(
        replace(real(job), shape=(1, 1, published.hidden, published.layers, published.classes)), META
    )
    assert sum(p.numel() for name, p in model.named_parameters() if "lora" not in name) == parameters


@pytest.mark.parametrize("job", ["window", "gpt-oss"])
def test_two_layers_are_of_both_kinds(job):
    assert jobs.new_model(tiny(job), META).config.layer_types == ["sliding_attention", "full_attention"]


def test_the_real_batches():
    padded = jobs.new_batch(real("padded"), 2048).inputs
    assert padded["attention_mask"].sum(1).tolist() == list(range(256, 2049, 256))
    assert (padded["labels"][0] != -100).nonzero().flatten().tolist() == list(range(128, 256))
    packed = jobs.new_batch(real("packed"), 16384)
    assert packed.documents == [300, 1748, 700, 1348] * 4
    assert packed.inputs["position_ids"][0, 299:302].tolist() == [299, 0, 1]
    assert packed.inputs["labels"][0, 300] == -100


def test_the_floor_counts_only_the_chosen_experts():
    case = replace(real("moe"), shape=(1, 4, 2048, 1, 10))
    weights = 2 * 2048 * 4096 + 2 * 2048 * 512 + 2048 * 128 + 8 * 3 * 2048 * 768 + 10 * 2048
    forward = 2 * 4 * weights + 4 * (1 + 2 + 3 + 4) * 4096
    trainer = Trainer(tiny("moe"), torch.device("cpu"))
    trainer.model = jobs.new_model(case, META)
    assert floors.flops(trainer, jobs.new_batch(case, 4)) == (forward, 3 * forward)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "matmul"),
        ("void cutlass::device_kernel<cutlass::gemm::kernel::GemmUniversal<GroupProblemShape>>", "matmul"),
        ("fmha_cutlassF_bf16_aligned_64x64_rf_sm80", "attention"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("triton_tem_fused_flex_attention_0", "attention"),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_cat_3", "other"),
        ("void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor>", "optimiser"),
        ("Memset (Device)", "other"),
        ("_forward", "ours"),
    ],
)
def test_kinds_of_kernel(name, kind):
    assert kernels.kind_of(name, patched=True) == kind
    assert kernels.kind_of(name, patched=False) == kind.replace("ours", "other")


@pytest.mark.slow
def test_compiling_reaches_the_loss_under_peft():
    model = jobs.new_model(tiny("lora"), META)
    plain = model.get_base_model().loss_function
    with training.compiled(model):
        assert model.get_base_model().loss_function is not plain


@pytest.mark.slow
def test_from_the_command_to_the_report(tmp_path, capsys):
    chosen = ["--variant", "padded", "--provider", "rooftile-torch", "--provider", "torch-eager", "--seconds", "0.001"]
    path = tmp_path / "steps.json"
    assert main(["bench", "training_step", "--shape", "2x32x64x2x96", *chosen, "--output", str(path)]) == 0
    assert "first step" in capsys.readouterr().out
    assert (tmp_path / "steps-training_step.png").exists()

    report, steps = runpy.run_path(str(ROOT / "tools/report.py")), results.load(path)
    ours, plain = (row.forward_backward.ms for row in steps.measurements)
    page = report["page"](results.load(report["RESULT"]), steps)
    row = next(line for line in page.splitlines() if line.startswith("| padded | Llama-3.2-1B cut to 2 layers"))
    assert f"| {plain / ours:.2f} |" in row
    assert "`training_step` 8" not in page
