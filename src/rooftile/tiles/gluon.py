"""A persistent matmul for Hopper in Gluon, from which each op builds a kernel with its own operands and epilogue.

A program works through tiles of ROWS x COLS. One warp, the producer, copies the operands into a ring of shared buffers,
DEPTH terms at each step. Two warpgroups, the consumers, each multiply HALF of the tile's rows, and then finish their
sums a STRIP of columns at a time. All three count the same steps, and each function here returns the new count.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from rooftile.runtime import hopper as sizes

#: A matrix in global memory, and a buffer or an array of buffers in shared memory.
Matrix: TypeAlias = tma.tensor_descriptor
Buffer: TypeAlias = gl.shared_memory_descriptor

# These three have other names in Triton 3.6 than in 3.9.
copy_in = getattr(tma, "async_load", tma.async_copy_global_to_shared)
copy_out = getattr(tma, "async_store", tma.async_copy_shared_to_global)
barrier = getattr(gl, "barrier", None) or gl.thread_barrier

ROWS, COLS, HALF, DEPTH, STRIP = map(gl.constexpr, (sizes.ROWS, sizes.COLS, sizes.HALF, sizes.DEPTH, sizes.STRIP))
_STAGES = gl.constexpr(4)
# Tiles go down this many rows of tiles at a time, so that those which run together share their operands in L2.
_GROUP = gl.constexpr(8)


@gluon.jit
def _buffers(matrix: Matrix, COUNT: gl.constexpr, BLOCKS: gl.constexpr) -> Buffer:
    """Allocate buffers that each hold some of a descriptor's blocks, one below another."""
    BLOCK: gl.constexpr = matrix.block_type.shape
    if len(BLOCK) == 2:
        buffers = gl.allocate_shared_memory(matrix.dtype, [COUNT, BLOCKS * BLOCK[0], BLOCK[1]], matrix.layout)
    else:
        buffers = gl.allocate_shared_memory(matrix.dtype, [COUNT, 1, 1, BLOCK[2], BLOCK[3]], matrix.layout)
    return buffers


@gluon.jit
def run(
    PRODUCE: gl.constexpr, CONSUME: gl.constexpr, args: gl.tuple, OPTION: gl.constexpr, left: Matrix, right: Matrix,
    RIGHT_BLOCKS: gl.constexpr = 1,
) -> None:
    """Run `PRODUCE(ring, args, OPTION)`, and `CONSUME(ring, outbox, args, OPTION, WHICH)` for each half of the rows.

    `left` and `right` are descriptors like the operands'. A step takes `RIGHT_BLOCKS` blocks of the second.
    """
    lefts, rights = _buffers(left, 2 * _STAGES, 1), _buffers(right, _STAGES, RIGHT_BLOCKS)
    outbox = gl.allocate_shared_memory(left.dtype, [4, HALF, STRIP], gl.NVMMASharedLayout(128, 16))
    filled = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(_STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=2)
    hopper.fence_async_shared()
    ring = lefts, rights, filled, emptied
    UPPER: gl.constexpr = 0
    LOWER: gl.constexpr = 1
    gl.warp_specialize(
        [
            (_consume, (CONSUME, ring, outbox, args, OPTION, UPPER)),
            (_consume, (CONSUME, ring, outbox, args, OPTION, LOWER)),
            (_produce, (PRODUCE, ring, args, OPTION)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _produce(PRODUCE: gl.constexpr, ring: gl.tuple, args: gl.tuple, OPTION: gl.constexpr) -> None:
    PRODUCE(ring, args, OPTION)


@gluon.jit
def _consume(
    CONSUME: gl.constexpr, ring: gl.tuple, outbox: Buffer, args: gl.tuple, OPTION: gl.constexpr, WHICH: gl.constexpr
) -> None:
    CONSUME(ring, outbox, args, OPTION, WHICH)
    tma.store_wait(0)


@gluon.jit
def corner(tile: gl.tensor, rows: gl.tensor, blocks: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return a tile's first row, and which of the `blocks` of columns it has."""
    first = tile // (_GROUP * blocks) * _GROUP
    height, within = gl.minimum(gl.cdiv(rows, ROWS) - first, _GROUP), tile % (_GROUP * blocks)
    return (first + within % height) * ROWS, within // height


@gluon.jit
def claim(ring: gl.tuple, step: gl.tensor, WITH_RIGHT: gl.constexpr = True) -> gl.tuple:
    """Wait until a step's buffers are free. Return the copies' barrier, and the upper, lower and right buffer."""
    lefts, rights, filled, emptied = ring
    stage = step % _STAGES
    # A new barrier counts as having completed phase 1, so the first round does not wait.
    mbarrier.wait(emptied.index(stage), (step // _STAGES + 1) & 1)
    mbarrier.expect(filled.index(stage), 2 * DEPTH * (ROWS + COLS * WITH_RIGHT))
    return filled.index(stage), lefts.index(2 * stage), lefts.index(2 * stage + 1), rights.index(stage)


@gluon.jit
def feed(
    ring: gl.tuple, step: gl.tensor, left: Matrix, top: gl.tensor, right: Matrix, first: gl.tensor, col: gl.tensor,
    depth: gl.tensor, TRANSPOSED: gl.constexpr,
) -> gl.tensor:
    """Copy in the operands of `left[top:] @ right[first:, col:]`, or with `right[col:].T` if it is `TRANSPOSED`.

    A copy fills what lies beyond a matrix with zeros.
    """
    for k in range(0, depth, DEPTH):
        done, upper, lower, buffer = claim(ring, step)
        copy_in(left, [top, k], done, upper)
        copy_in(left, [top + HALF, k], done, lower)
        copy_in(right, [col, k] if TRANSPOSED else [first + k, col], done, buffer)
        step += 1
    return step


@gluon.jit
def feed_strip(ring: gl.tuple, step: gl.tensor, matrix: Matrix, top: gl.tensor, col: gl.tensor) -> gl.tensor:
    """Pass a strip of a matrix through the ring, for the epilogues to `take`."""
    done, upper, lower, _ = claim(ring, step, False)
    copy_in(matrix, [top, col], done, upper)
    copy_in(matrix, [top + HALF, col], done, lower)
    return step + 1


@gluon.jit
def _as_matrix(buffer: Buffer, TRANSPOSED: gl.constexpr) -> Buffer:
    if len(buffer.shape) > 2:
        matrix = buffer.reshape([buffer.shape[2], buffer.shape[3]])
    else:
        matrix = buffer
    return matrix.permute((1, 0)) if TRANSPOSED else matrix


@gluon.jit
def _halves(x: gl.tensor) -> gl.tuple:
    return gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@gluon.jit
def multiply(
    ring: gl.tuple, step: gl.tensor, steps: gl.tensor, WHICH: gl.constexpr, LEFT_TRANSPOSED: gl.constexpr,
    RIGHT_TRANSPOSED: gl.constexpr,
) -> gl.tuple:
    """Sum the products of some steps' operands. Return the four strips of fp32 sums, and the new count of steps."""
    lefts, rights, filled, emptied = ring
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLS, 16])
    sums = hopper.warpgroup_mma_init(gl.zeros((HALF, COLS), gl.float32, SUMS))
    for number in range(steps):
        stage = step % _STAGES
        mbarrier.wait(filled.index(stage), (step // _STAGES) & 1)
        left = _as_matrix(lefts.index(2 * stage + WHICH), LEFT_TRANSPOSED)
        sums = hopper.warpgroup_mma(left, _as_matrix(rights.index(stage), RIGHT_TRANSPOSED), sums, is_async=True)
        # This step's product stays in flight. The previous one is done, so its buffers can be filled again.
        sums = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (sums,)))
        barrier()
        mbarrier.arrive(emptied.index((step + _STAGES - 1) % _STAGES), pred=number > 0)
        step += 1
    result = hopper.warpgroup_mma_wait(0, (sums,))
    barrier()
    mbarrier.arrive(emptied.index((step + _STAGES - 1) % _STAGES), pred=steps > 0)
    first, second = _halves(result)
    return _halves(first) + _halves(second), step


@gluon.jit
def skip(ring: gl.tuple, step: gl.tensor, steps: gl.tensor) -> gl.tensor:
    """Let some steps pass, in a consumer whose half of the tile has no rows."""
    _, _, filled, emptied = ring
    for _number in range(steps):
        mbarrier.wait(filled.index(step % _STAGES), (step // _STAGES) & 1)
        barrier()
        mbarrier.arrive(emptied.index(step % _STAGES))
        step += 1
    return step


@gluon.jit
def take(ring: gl.tuple, step: gl.tensor, like: gl.tensor, WHICH: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return this consumer's half of what `feed_strip` has passed, in fp32 and in the layout of `like`."""
    lefts, _, filled, emptied = ring
    mbarrier.wait(filled.index(step % _STAGES), (step // _STAGES) & 1)
    values = lefts.index(2 * (step % _STAGES) + WHICH).load(like.type.layout)
    hopper.fence_async_shared()
    barrier()
    mbarrier.arrive(emptied.index(step % _STAGES))
    return values.to(gl.float32), step + 1


@gluon.jit
def staged(outbox: Buffer, values: gl.tensor, WHICH: gl.constexpr, TURN: gl.constexpr) -> Buffer:
    """Put a strip in shared memory, and return its buffer.

    A consumer has two buffers, so one strip may still be on its way out. `TURN` must go from even to odd and back.
    """
    buffer = outbox.index(2 * WHICH + TURN % 2)
    tma.store_wait(1)
    barrier()
    buffer.store(values.to(outbox.dtype))
    hopper.fence_async_shared()
    barrier()
    return buffer


@gluon.jit
def store(
    outbox: Buffer, out: Matrix, top: gl.tensor, col: gl.tensor, values: gl.tensor, WHICH: gl.constexpr,
    TURN: gl.constexpr,
) -> None:
    """Store this consumer's half of a strip. What lies beyond the matrix is left out."""
    copy_out(out, [top + WHICH * HALF, col], staged(outbox, values, WHICH, TURN))
