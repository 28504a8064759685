"""The one place where a Triton kernel is launched."""

from typing import Any

import torch

from rooftile.runtime.tiling import Plan


def launch(kernel: Any, plan: Plan, device: torch.device, *args: Any, asserts: bool = False, **constants: Any) -> None:
    """Run `kernel` on `plan`'s tile, which it gets as `BLOCK` and `ROWS`. `asserts` turns on `tl.device_assert`."""
    if plan.programs == 0:
        return
    if plan.rows:
        constants["ROWS"] = plan.rows
    if plan.registers:
        constants["maxnreg"] = plan.registers
    if asserts:
        # Debug mode would also check every integer operation for overflow.
        constants.update(debug=True, sanitize_overflow=False)
    # Triton launches on the current device, whichever holds the tensors.
    with torch.accelerator.device_index(device.index):
        kernel[(plan.programs,)](*args, BLOCK=plan.block, num_warps=plan.warps, num_stages=plan.stages, **constants)


def wanted(output: torch.Tensor) -> torch.Tensor | None:
    """None for an output left empty, which compiles away the code that fills it."""
    return output if output.numel() else None
