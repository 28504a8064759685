"""Device functions with which a kernel finds the largest magnitude that it writes.

Magnitudes are compared by their bits, as integers. That keeps their order and puts NaN on top, where a floating-point
maximum would skip it, and it is what an atomic can do.
"""

import triton
import triton.language as tl


@triton.jit
def bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def raised(largest: tl.tensor, value: tl.tensor) -> tl.tensor:
    """`largest` has an entry for each eight adjacent values, which one thread holds."""
    return tl.maximum(largest, tl.max(tl.reshape(bits(value), [largest.shape[0], 8]), 1))


@triton.jit
def rounded(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    """As if it had been stored, so that results do not depend on which kernel finds a magnitude."""
    return value.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def leave(partials: tl.tensor, largest: tl.tensor, like: tl.tensor) -> None:
    """This program's largest, unless `partials` is None."""
    if partials is not None:
        # Rounding may give a NaN any sign.
        found = bits(rounded(tl.max(largest).to(tl.float32, bitcast=True), like))
        tl.store(partials + tl.program_id(0), found.to(tl.float32, bitcast=True))
