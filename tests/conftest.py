import gc
import os
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.accelerator.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    # Inductor would spend most of a minute probing the CPU's vector instructions, and then compile more slowly.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    import interpreter

    interpreter.mend()

from harness import DEVICE, KERNELS
from ranks import Ranks
from sampling import sample

import rooftile
from rooftile.runtime import cutile, devices, profiles, replay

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
    parser.addoption("--sample", action="store_true", help="run a fixed sample of each large grid of parameters")


def pytest_configure(config):
    if config.getoption("--sample"):
        settings.register_profile("sampled", settings.get_profile("seeded"), max_examples=6)
        settings.load_profile("sampled")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--sample"):
        items[:] = sample(items)
    # Else each collection of garbage searches all the imported libraries.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE.type == "cpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.compiler.reset()
    replay.tapes.clear()


@pytest.fixture(params=[KERNELS, "torch"])
def backend(request):
    with rooftile.use_backend(request.param):
        yield request.param


@pytest.fixture
def kernels():
    with rooftile.use_backend(KERNELS):
        yield


@pytest.fixture
def profile(monkeypatch):
    """Call it to run the rest of a test under a named profile, with some fields changed."""

    def force(name, **changes):
        monkeypatch.setitem(profiles.PROFILES, "test", replace(profiles.PROFILES[name], **changes))
        monkeypatch.setenv("ROOFTILE_PROFILE", "test")
        devices._resolve.cache_clear()
        return profiles.PROFILES["test"]

    return force


@pytest.fixture(params=["two_stage", "atomic"])
def strategy(request, monkeypatch, profile):
    """Of `amax`. The CPU's own profile has no atomics."""
    monkeypatch.setenv("ROOFTILE_AMAX", request.param)
    if DEVICE.type == "cpu":
        profile("sm90")
    return request.param


@pytest.fixture
def launches(monkeypatch):
    """The name, grid and arguments of each launch. None is replayed, which would hide it."""
    from triton.runtime import KernelInterface

    seen, bind, launcher = [], KernelInterface.__getitem__, cutile.Kernel.launcher

    def spy(kernel, grid, start):
        def run(*args, **kwargs):
            seen.append((kernel.fn.__name__, grid, args))
            return start(*args, **kwargs)

        return run

    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: spy(kernel, grid, bind(kernel, grid)))
    monkeypatch.setattr(
        cutile.Kernel, "launcher", lambda k, plan, *rest: spy(k, (plan.programs,), launcher(k, plan, *rest))
    )
    monkeypatch.setattr(replay, "call", lambda function, operator, args: operator(*args))
    return seen


@pytest.fixture(scope="session")
def _groups(tmp_path_factory):
    groups = {size: Ranks(size, tmp_path_factory) for size in (2, 3)}
    yield groups
    for group in groups.values():
        group.stop()


@pytest.fixture(params=[2, 3])
def ranks(request, _groups):
    return _groups[request.param]
