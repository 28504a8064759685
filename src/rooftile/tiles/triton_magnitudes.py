"""Device functions with which a kernel finds the amax (the largest magnitude) of its output.

Magnitudes are compared by their bits, as integers. That keeps their order, works with atomics, and ranks NaN highest,
whereas a floating-point maximum would skip NaN.
"""

import triton
import triton.language as tl


@triton.jit
def bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def raised(largest: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Update the running amax `largest`, which has one entry for each eight adjacent values (one thread's share)."""
    return tl.maximum(largest, tl.max(tl.reshape(bits(value), [largest.shape[0], 8]), 1))


@triton.jit
def rounded(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Round `value` as storing it to `like` would, so that an amax does not depend on which kernel computes it."""
    return value.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def leave(partials: tl.tensor, largest: tl.tensor, like: tl.tensor) -> None:
    """Store this program's amax in its entry of `partials`, unless `partials` is None."""
    if partials is not None:
        # Rounding may give a NaN any sign.
        found = bits(rounded(tl.max(largest).to(tl.float32, bitcast=True), like))
        tl.store(partials + tl.program_id(0), found.to(tl.float32, bitcast=True))
