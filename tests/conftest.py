import gc
import os
from contextlib import ExitStack

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.accelerator.is_available():
    # Inductor would spend most of a minute probing the CPU's vector instructions, and then compile more slowly.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    if os.environ.setdefault("TRITON_INTERPRET", "1") == "1":
        import interpreter

        interpreter.mend()

from harness import DEVICE, KERNELS
from ranks import Ranks
from sampling import commit, sample
from tuning import forced

import rooftile
from rooftile.bench.timing import free_memory
from rooftile.layer import graphs
from rooftile.ops.head import projection
from rooftile.runtime import tape
from rooftile.runtime.launch import Launcher

if KERNELS == "cutile" and DEVICE.type == "cpu":
    import tile_interpreter

    tile_interpreter.install(pytest.MonkeyPatch())

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="no slow tests, and a sample of each grid of parameters")
    parser.addoption("--sample-seed", default=commit(), help="chooses that sample (default: the commit's hash)")


def pytest_configure(config):
    if config.getoption("--quick"):
        settings.register_profile("quick", settings.get_profile("seeded"), max_examples=6)
        settings.load_profile("quick")


def pytest_report_header(config):
    return f"quick tier: --sample-seed {config.getoption('--sample-seed')}" if config.getoption("--quick") else []


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        items[:] = sample(
            [item for item in items if not item.get_closest_marker("slow")], config.getoption("--sample-seed")
        )
    # Otherwise each garbage collection would search all the imported libraries.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE.type == "cpu":
        pytest.skip("needs a GPU")


def pytest_runtest_logfinish():
    # Workers share the card, and each would otherwise keep what its largest test took.
    if DEVICE.type != "cpu" and torch.accelerator.memory_reserved() > 2**29:
        free_memory(DEVICE)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def large_head(monkeypatch):
    """Make a head of any size run as a large one, which counts its labels and skips the ignored ones."""
    monkeypatch.setattr(projection, "SMALL_WORK", 0)


@pytest.fixture
def small_head(monkeypatch):
    """Make a head run as a small one does on a GPU, even on the CPU."""
    monkeypatch.setattr(projection, "is_small", lambda layer: True)


@pytest.fixture(params=["small_head", "large_head"])
def either_head(request):
    request.getfixturevalue(request.param)


@pytest.fixture(params=[KERNELS, "torch"])
def backend(request):
    with rooftile.use_backend(request.param):
        yield request.param


@pytest.fixture
def kernels():
    with rooftile.use_backend(KERNELS):
        yield


@pytest.fixture
def profile():
    """Return a function that runs the rest of a test under a named profile, with some fields or tiles changed."""
    with ExitStack() as stack:
        yield lambda name, **changes: stack.enter_context(forced(name, **changes))


@pytest.fixture(params=["two_stage", "atomic"])
def strategy(request, monkeypatch, profile):
    """Give each strategy of `amax`, under a profile that has atomics, which the CPU's lacks."""
    monkeypatch.setenv("ROOFTILE_AMAX", request.param)
    if DEVICE.type == "cpu":
        profile("sm90")
    return request.param


@pytest.fixture
def too_large_for_graphs(monkeypatch):
    """Turn CUDA graphs off, for tests that count a tiny model's tokens, calls or fallbacks."""
    monkeypatch.setattr(graphs, "MOST_TOKENS", 0)


@pytest.fixture
def untaped(monkeypatch):
    """Turn the launch cache off, so that every launch goes through `Launcher.launch`."""
    monkeypatch.setattr(tape, "call", lambda function, launcher, args: function(launcher, *args))


@pytest.fixture
def launches(monkeypatch, untaped):
    """Collect the name, grid and arguments of each launch."""
    seen, launch = [], Launcher.launch

    def spy(launcher, kernel, plan, *args, **constants):
        if plan.programs:
            seen.append((kernel.fn.__name__, (plan.programs,), (*args, *constants.values())))
        launch(launcher, kernel, plan, *args, **constants)

    monkeypatch.setattr(Launcher, "launch", spy)
    return seen


@pytest.fixture(scope="session")
def _groups(tmp_path_factory):
    groups = {size: Ranks(size, tmp_path_factory) for size in (2, 3)}
    yield groups
    for group in groups.values():
        group.stop()


@pytest.fixture(params=[2, pytest.param(3, marks=pytest.mark.slow)])
def ranks(request, _groups):
    return _groups[request.param]
