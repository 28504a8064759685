"""Each command of the tuner, the profiler and the training experiments runs to its end, at a tiny size."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from harness import DEVICE, KERNELS
from triton.runtime.errors import OutOfResources

import rooftile
from rooftile.bench import timing
from rooftile.bench.results import KernelTime
from rooftile.bench.steps import kernels
from rooftile.ops import dispatch
from rooftile.runtime.launch import Launcher

ROOT = Path(__file__).parents[1]
# A tool's worker processes inherit this path.
sys.path.append(str(ROOT / "tools"))

import held_out_loss  # noqa: E402
from profiler.__main__ import main as profiler  # noqa: E402
from tune import candidates, families, search  # noqa: E402
from tune.__main__ import main as tune  # noqa: E402

pytestmark = pytest.mark.skipif(
    DEVICE.type != "cpu" or KERNELS != "triton", reason="the tools choose tiny sizes only on the CPU"
)


@pytest.fixture(autouse=True)
def _quick_timer(monkeypatch):
    """The timer runs each step once, and says that it took a millisecond."""

    def median_ms(step, *_, **__):
        step()
        return timing.Times(1.0, 1.0)

    monkeypatch.setattr(timing, "median_ms", median_ms)
    monkeypatch.setattr(timing, "measure_ceilings", lambda *_: timing.Ceilings(1e9, 1e9))
    yield
    rooftile.set_backend(None)


@pytest.fixture
def printed(capsys):
    def run(tool, *arguments):
        assert not tool([*map(str, arguments)])
        return capsys.readouterr().out

    return run


def one_thread(*_):
    return ThreadPoolExecutor(1)


def test_a_candidate_sets_tiles_of_every_kind():
    lora, attention = (x.tuning.triton["generic"] for x in (dispatch.LORA, dispatch.ATTENTION))
    found = candidates.changed(lora, "reduce=(128, 64, 4, 4, 2); large_work=0")
    assert (found.reduce.per_core, found.large_work, found.update) == (2, 0, lora.update)
    assert candidates.changed(found, "reduce=None").reduce is None
    assert {tile.cols for tile in candidates.changed(attention, "attend=(64, 128, 4, 2)").attend.values()} == {128}
    with pytest.raises(ValueError, match=r"can set update, gradients.*got updates"):
        candidates.changed(lora, "updates=(32, 64, 4, 1)")


def test_the_fastest_candidate_is_listed_first(capsys):
    def time():
        block = dispatch.GLU.launcher("triton", DEVICE).tiles.block
        if block == 128:
            raise OutOfResources(2, 1, "shared memory")
        return [(block / 32, 0.5), (1.0, 0)]

    before = dispatch.GLU.launcher("triton", DEVICE).tiles
    search.rank("title", "swiglu", "triton", ["block=64", "block=128", "block=32"], time)
    _, refused, *lines = capsys.readouterr().out.splitlines()
    assert refused.startswith("  block=128: out of resource")
    assert [line.split()[2] for line in lines] == ["block=32", "block=64", "the"]
    assert " ".join(lines[0].split()) == "2.000 ms block=32 1.000 (2.00 of the floor) + 1.000"
    assert dispatch.GLU.launcher("triton", DEVICE).tiles == before


@pytest.mark.slow
def test_tuning_an_op(printed, untaped, monkeypatch):
    warps, launch = set(), Launcher.launch

    def spy(launcher, kernel, plan, *args, **constants):
        warps.add(plan.warps)
        launch(launcher, kernel, plan, *args, **constants)

    monkeypatch.setattr(Launcher, "launch", spy)
    out = printed(tune, "op", "swiglu::2x300", "--dtype", "float32", "block=512; warps=1")
    assert out.count("of the floor") == 4 and "block=512; warps=1" in out
    assert len(warps) == 2 and 1 in warps


@pytest.mark.parametrize(
    ("family", "only", "parts"),
    [
        ("attention", "sinks: key_gradients", [1]),
        ("fp8", "", [1, 1, 1, 1]),
        ("lora", "backward: reduce", [4]),
        ("moe", "outer_products", [4]),
        pytest.param("attention", "", [1] * 21, marks=pytest.mark.slow),
        pytest.param("lora", "", [4] * 5, marks=pytest.mark.slow),
        pytest.param("moe", "", [2, 6, 4], marks=pytest.mark.slow),
    ],
)
def test_tuning_a_family(family, only, parts, printed, profile, monkeypatch):
    """Every candidate is read, and each search's first one is run."""
    profile("sm90", large_work=0, cores=2)
    every_search = families.FAMILIES[family]

    def with_one_candidate(device):
        for found in every_search(device):
            tiles = dispatch.OPS[found.op].family.launcher("triton", device).tiles
            assert len({str(candidates.changed(tiles, x)) for x in found.candidates}) == len(found.candidates) > 1
            yield found._replace(candidates=found.candidates[:1])

    monkeypatch.setitem(families.FAMILIES, family, with_one_candidate)
    out = printed(tune, "kernels", family, "--only", only, "--workers", 1)
    assert re.findall(r"(\d+)\.000 ms", out) == [str(count) for count in parts for _ in range(2)]


@pytest.mark.parametrize(("field", "counts"), [("activate", [1, 0]), ("multiply", [0, 4])])
def test_a_search_times_the_launches_that_its_field_changes(field, counts, monkeypatch):
    found = next(x for x in families.moe(DEVICE) if x.title == field)
    warps = []
    monkeypatch.setattr(Launcher, "launch", lambda launcher, kernel, plan, *_, **__: warps.append(plan.warps))
    with candidates.tried("moe", "triton", "activate=(16, 16, 16, 1, 1); multiply=(16, 16, 16, 2, 1)"):
        parts = list(search.recorded(found._replace(steps=found.steps[1:])))
    warps.clear()
    for part in parts:
        part()
    assert warps == [1] * counts[0] + [2] * counts[1]


@pytest.mark.slow
def test_workers_compile_before_the_timing(printed):
    out = printed(tune, "kernels", "fp8", "gated=(512, 4, 32)", "--only", "forward: cast", "--workers", 2)
    assert out.count("of the floor") == 2


@pytest.fixture
def two_kernels(monkeypatch):
    def by_name(step, device):
        step()
        return {"_quick": KernelTime(1.0, 2), "at::native::slow": KernelTime(3.0, 4)}

    monkeypatch.setattr(kernels, "by_name", by_name)


def test_the_kernels_of_an_op(printed, two_kernels):
    providers = "--provider", "rooftile-triton", "--provider", "tiger"
    _, title, slowest, missing = printed(profiler, "kernels", "swiglu::6x40", "--lines", 1, *providers).splitlines()
    assert re.fullmatch(r"swiglu 6x40 bfloat16, rooftile-triton: 1.000 ms, .* MiB; 4.00 ms in 6 launches", title)
    assert slowest.split() == ["3.0000", "ms", "4", "x", "slow"]
    assert missing.endswith("tiger: the case has no such provider")


@pytest.mark.slow
def test_the_kernels_of_a_job(printed):
    options = "--layers", 1, "--provider", "rooftile-torch", "--seconds", 0
    out = printed(profiler, "kernels", "training_step:dense:1x16x64x9x64", *options)
    assert re.search(r"training_step 1x16x64x1x64 bfloat16 dense, rooftile-torch: [\d.]+ ms, host", out)


def test_with_and_without_gluon(printed):
    _, *lines = printed(profiler, "matmul", "lora_linear", "dense", "--seconds", 0.001).splitlines()
    assert [line.split()[0] for line in lines] == ["lora_linear", "dense"]


@pytest.mark.slow
def test_against_an_earlier_checkout(printed, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    _, *lines = printed(profiler, "against", ROOT, "swiglu", "lengths", "dense", "dense-fp8").splitlines()
    expected = [("swiglu", 2), ("rms_norm", 1), ("dense", 3), ("dense-fp8", 3)]
    assert [(line.split()[0], line.count("|")) for line in lines] == expected
    assert sys.modules["earlier"].swiglu is not rooftile.swiglu


def test_a_sweep_lists_the_shapes_that_a_peer_wins(printed, monkeypatch, tmp_path):
    from profiler import sweep

    # Each shape is timed twice, under four providers of which ours is the first.
    times = iter([1.0, 2.0, 2.0, 2.0] * 2 + [2.0, 1.0, 2.0, 2.0] * 2)
    monkeypatch.setattr(timing, "median_ms", lambda *_: timing.Times(next(times), 0))
    monkeypatch.setattr(sweep, "ProcessPoolExecutor", one_thread)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    options = "--widths", 16, 32, "--sizes", 64, "--workers", 1, "--output", tmp_path / "sweep.json"
    # The sweep raises this limit, which leaving the block restores.
    with torch._dynamo.config.patch(recompile_limit=8):
        (line,) = printed(profiler, "sweep", "swiglu@block=64", *options).splitlines()
    assert line.startswith("swiglu 2x32")
    saved = json.loads((tmp_path / "sweep.json").read_text())
    assert saved["swiglu 4x16 bfloat16"] == {"rooftile": 1e3, "eager": 2e3, "compile": 2e3, "block=64": 2e3}


@pytest.mark.parametrize("way", [pytest.param("ours", marks=pytest.mark.slow), "generate"])
def test_the_time_of_a_token(way, printed, two_kernels):
    out = printed(profiler, "sample", way, "--kernels")
    assert re.search(rf"^floor: [\d.]+ ms a token\n{way}: -?[\d.]+ ms a token", out)
    assert ("_quick" in out) == (way == "ours")


@pytest.mark.slow
def test_the_time_of_each_optimizer(printed, monkeypatch):
    from profiler import optimizer

    monkeypatch.setitem(optimizer.CASES, "500 adapters", (lambda: [(16, 64)] * 3, torch.float32))
    out = printed(profiler, "optimizer")
    assert len(re.findall(r"(rooftile, \w+|PyTorch, fused) +1.000 ms.*of its floor", out)) == 10


@pytest.mark.parametrize("job", ["lora-small", pytest.param("dense-fp8", marks=pytest.mark.slow)])
def test_the_hosts_time(job, printed):
    threads = torch.get_num_threads()
    out = printed(profiler, "host", job, "--layers", 1, "--no-graphs", "--sort", "cumtime", "--lines", 200)
    torch.set_num_threads(threads)
    assert "tape.py" in out and re.search(r"take [\d.]+ ms plain, and [\d.]+ ms patched", out)


@pytest.mark.slow
def test_checkpointing_takes_less_memory_for_each_token(printed):
    found = dict(re.findall(r"(\S+) +([\d.]+) MB a token", printed(profiler, "memory", "--layers", 6)))
    assert float(found["None"]) > float(found["mlp"]) > float(found["layers"]) > float(found["offload"]) > 0


@pytest.fixture
def experiment(printed, monkeypatch, tmp_path):
    monkeypatch.setattr(held_out_loss, "ProcessPoolExecutor", one_thread)
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 40)

    def run(name, *options):
        files = tmp_path / "text.txt", "--output", tmp_path / "result.json"
        printed(held_out_loss.main, name, *files, "--steps", 3, "--rows", 2, "--length", 16, "--rate", 0.01, *options)
        result = json.loads(files[-1].read_text())
        return result, [run["held_out_loss"] for run in result["runs"].values()]

    return run


@pytest.mark.slow
def test_training_under_each_fp8_recipe(experiment, monkeypatch):
    from rooftile.integrations.transformers import fp8

    monkeypatch.setattr(fp8, "BREAK_EVEN", 0)
    monkeypatch.setattr(held_out_loss, "CLASSES", 320)
    monkeypatch.setattr(
        held_out_loss, "LLAMA_SIZES", {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    )
    result, losses = experiment("fp8", "--layers", 1)
    stored = json.loads((ROOT / "benchmarks/fp8-training.json").read_text())
    assert result.keys() >= stored.keys() and result["runs"].keys() >= stored["runs"].keys()
    # Each recipe rounds in its own way, and each has learnt: a uniform guess has a loss of 5.77.
    assert len(set(losses)) == len(losses) and max(losses) < 5.6


@pytest.mark.slow
def test_training_with_each_optimizer(experiment, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", "the", "fox", "dog"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).save_pretrained(tmp_path)
    _, losses = experiment("optimizer", "--model", tmp_path)
    # A uniform guess has a loss of 4.16.
    assert len(set(losses)) == len(losses) and max(losses) < 3.9
