"""Device functions shared by the attention kernels, whose tensors are (batch, heads, length, channels)."""

import triton
import triton.language as tl


@triton.jit
def plane(
    x: tl.tensor, x_batch: tl.tensor, x_head: tl.tensor, batch: tl.tensor, head: tl.tensor, VEC: tl.constexpr
) -> tl.tensor:
    """Return a pointer to the start of one head of one sequence. `VEC` is the result of `layout.vector`."""
    return x + batch * (x_batch // VEC * VEC) + head * (x_head // VEC * VEC)


@triton.jit
def store(
    origin: tl.tensor, step: tl.tensor, at: tl.tensor, inside: tl.tensor, tile: tl.tensor, CHANNELS: tl.constexpr,
    VEC: tl.constexpr,
) -> None:
    cols = tl.arange(0, tile.shape[1])[None, :]
    tl.store(
        origin + at.to(tl.int64)[:, None] * (step // VEC * VEC) + cols, tile, mask=inside[:, None] & (cols < CHANNELS)
    )


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Return `total + a @ b`, with `a` rounded to b's dtype."""
    if total is None:
        total = tl.zeros([a.shape[0], b.shape[1]], tl.float32)
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
