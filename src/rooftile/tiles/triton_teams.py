"""Device functions for the teams of `runtime/teams.py`.

The board holds the queue's length, the queue, and then a word for each task. A word packs a maximum and a sum, so
that one store posts both. It is 0 until then, and never afterwards, since a sum is at least 1 if its maximum is 0.
"""

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles

# The interpreter runs no assembly.
_IS_COMPILED = tl.constexpr(isinstance(tiles.program, triton.JITFunction))


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """Return `x` in fp32. The compiler cannot share this with another use, so `x` waits in half the registers."""
    if _IS_COMPILED and x.dtype.primitive_bitwidth == 16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2)
    return x.to(tl.float32)


@triton.jit
def turns(board: tl.tensor, QUEUED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the range of this program's turns. Outside the queue it has one, so the compiler makes no loop."""
    return (tiles.program(), tl.load(board), tl.num_programs(0)) if QUEUED else (0, 1, 1)


@triton.jit
def task_of(board: tl.tensor, turn: tl.tensor, QUEUED: tl.constexpr) -> tl.tensor:
    return tl.load(board + 1 + turn).to(tl.int32) if QUEUED else tl.program_id(0)


@triton.jit
def meet(
    board: tl.tensor, task: tl.tensor, tasks: tl.tensor, parts: tl.tensor, patience: tl.tensor, peak: tl.tensor,
    total: tl.tensor, THREADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Post a part's maximum and sum. Return whether all parts came, and the whole row's. If not, the task is queued.

    Each thread watches its own word, so that all of them agree on whether the team has met.
    """
    words, members = board + 1 + tasks, tl.arange(0, THREADS)
    word = peak.to(tl.int32, bitcast=True).to(tl.int64) << 32 | total.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.atomic_xchg(words + task, word, sem="relaxed")
    watched = words + (task // parts * parts + members % parts)
    seen = tl.load(watched, volatile=True)
    missing, polls = tl.max((seen == 0).to(tl.int32)), 0
    while missing * (patience - polls) > 0:
        seen = tl.load(watched, volatile=True)
        missing, polls = tl.max((seen == 0).to(tl.int32)), polls + 1
    if missing:
        tl.store(board + 1 + tl.atomic_add(board, 1, sem="relaxed"), task)
    peaks, totals = (seen >> 32).to(tl.int32), seen.to(tl.int32)
    peaks, totals = peaks.to(tl.float32, bitcast=True), totals.to(tl.float32, bitcast=True)
    peak, total = tiles.softmax_finish(peaks, tl.where(members < parts, totals, 0.0))
    return missing == 0, peak, total
