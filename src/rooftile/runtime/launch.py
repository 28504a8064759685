"""The one place where a kernel is launched."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from rooftile.runtime import cutile, replay
from rooftile.runtime.devices import profile_for
from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import Plan


def launch(kernel: Any, plan: Plan, device: torch.device, *args: Any, asserts: bool = False, **constants: Any) -> None:
    """Run `kernel` on `plan`'s tile, which it gets as `BLOCK` and `ROWS`. `asserts` turns on `tl.device_assert`."""
    if plan.programs == 0:
        return
    constants["BLOCK"] = plan.block
    if plan.rows:
        constants["ROWS"] = plan.rows
    values = [*args, *(constants[name] for name in kernel.arg_names[len(args) :])]
    recorder = replay.thread.recorder
    # Both languages launch on the current device, whichever holds the tensors.
    with torch.accelerator.device_index(device.index), recorder.launching() if recorder else nullcontext():
        if isinstance(kernel, cutile.Kernel):
            again, compiled = kernel.launcher(plan, device, values), None
            again(*values)
        else:
            values = [_triton_dtype(x) if type(x) is torch.dtype else x for x in values]
            again = kernel[(plan.programs,)]
            # The interpreter compiles nothing.
            compiled = again(*values, **_triton_options(plan, profile_for(device), asserts))
    if recorder:
        recorder.add(_launcher(compiled, plan.programs, device) if compiled else again, values, bool(compiled))


def _triton_options(plan: Plan, profile: Profile, asserts: bool) -> dict[str, Any]:
    options = dict(profile.options)
    if profile.warp_size:
        options.update(num_warps=plan.warps, num_stages=plan.stages)
    if plan.registers:
        options["maxnreg"] = plan.registers
    if asserts:
        # Debug mode would also check every integer operation for overflow.
        options.update(debug=True, sanitize_overflow=False)
    return options


def _triton_dtype(dtype: torch.dtype) -> Any:
    import triton.language as tl

    return getattr(tl, str(dtype).removeprefix("torch."))


def _launcher(compiled: Any, programs: int, device: torch.device) -> Callable[..., None]:
    """The last step of a launch alone, with no metadata or hooks, as PyTorch's compiler calls it."""
    from triton.runtime import driver

    run, stream, index = compiled.run, driver.active.get_current_stream, device.index
    handles = compiled.function, compiled.packed_metadata, None, None, None
    return lambda *args: run(programs, 1, 1, stream(index), *handles, *args)


def wanted(output: torch.Tensor) -> torch.Tensor | None:
    """None for an output left empty, which compiles away the code that fills it."""
    return output if output.numel() else None
