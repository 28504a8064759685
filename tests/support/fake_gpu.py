"""Runs Triton's real dispatch and our direct launch side by side, on a driver that only notes what it is given.

It needs a process of its own, in which Triton does not interpret.
"""

import gc
import warnings
import weakref
from types import SimpleNamespace
from unittest.mock import patch

import offline
import torch
from harness import differentiate, laid_out
from specs import SPECS
from triton.runtime import driver

import rooftile
from rooftile.runtime import backends, devices, launch
from rooftile.runtime.profiles import PROFILES

calls = []


class Driver(offline.Driver):
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 2**20},
        # Each binary gets a handle of its own.
        load_binary=lambda *_: (object(), object(), 32, 0, 1024),
        unload_module=lambda module: None,
    )

    def launcher_cls(self, source, metadata):
        return lambda *args: calls.append(args)


def as_given(call):
    """Return a launch's grid, stream, function, metadata and operands, without Triton's hooks."""
    operands = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in call[9:]]
    return *call[:6], *(x for x in operands if type(x) in (int, float, bool, str, type(None)))


def main():
    driver.set_active(Driver(offline.TARGETS["sm90"]))
    directly, dispatch, compiled, compared = launch.Launcher._launch_directly, launch.Launcher._dispatch, [], []

    def both(launcher, *args):
        kernel = dispatch(launcher, *args)
        assert kernel.metadata.enable_fp_fusion
        compiled.append((args[0], weakref.ref(kernel)))
        expected = as_given(calls[-1])
        for _ in range(2):
            directly(launcher, *args)
            assert as_given(calls[-1]) == expected
        assert not any(isinstance(x, torch.Tensor) for x in calls[-1]), "the second launch went through Triton"
        compared.append(args[0].fn.__name__)

    with (
        patch.object(launch.Launcher, "_launch_directly", both),
        patch.object(devices, "_resolve", lambda *_: PROFILES["sm90"]),
        patch.object(backends, "is_interpreted", lambda name: True),
        rooftile.use_backend("triton"),
    ):
        for name in "swiglu", "rms_norm":
            # Equal sizes come back with other addresses and alignments.
            for layout, rows in ("dense", 70), ("misaligned", 70), ("dense", 71), ("dense", 70):
                differentiate(SPECS[name].function, laid_out(SPECS[name].inputs((rows,), 64, torch.bfloat16), layout))
    for kernel, _ in compiled:
        kernel.device_caches.clear()
    calls.clear()
    gc.collect()
    assert all(reference() is not None for _, reference in compiled), "a kernel was freed while its launch is known"
    print(*sorted(set(compared)))


if __name__ == "__main__":
    warnings.filterwarnings("error", "(?s).*fusion")
    main()
