"""The Triton kernel."""

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles


@triton.jit
def _scale(x: tl.tensor, factor: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    by = tl.load(factor)
    if by != 1:
        for block in range(tiles.program(), tl.cdiv(tl.cast(size, tl.int64), BLOCK), tl.num_programs(0)):
            at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            tl.store(x + at, tl.load(x + at, mask=at < size).to(tl.float32) * by, mask=at < size)
