"""A persistent matmul for Hopper with a pluggable epilogue, in Gluon.

Each program works through 128 x 256 tiles of the output. One warp copies the operands into a ring of shared buffers,
and two warpgroups each multiply 64 of the tile's rows. An adapter's product is one more step of the same
loop, which has not run on a GPU. The library does not use this kernel yet.
"""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# These three have other names in Triton 3.6 than in 3.9.
copy_in = getattr(tma, "async_load", tma.async_copy_global_to_shared)
copy_out = getattr(tma, "async_store", tma.async_copy_shared_to_global)
barrier = getattr(gl, "barrier", None) or gl.thread_barrier

#: A warpgroup multiplies HALF x DEPTH by DEPTH x COLS at each step, and stores its result a STRIP of columns at a time.
HALF, COLS, DEPTH, STRIP = map(gl.constexpr, (64, 256, 64, 64))


@gluon.jit
def unchanged(strip):
    return strip


@gluon.jit
def swiglu(strip):
    """Take even columns as gates and odd ones as values. A thread holds both of a pair, so nothing moves."""
    gate, up = gl.split(gl.reshape(strip, (HALF, STRIP // 2, 2)))
    return gate / (1 + gl.exp(-gate)) * up


class Epilogue(NamedTuple):
    #: It maps a strip of fp32 sums to the values that are stored.
    function: object
    #: How many columns of the product make one of the output.
    narrowing: int = 1


PLAIN, SWIGLU = Epilogue(unchanged), Epilogue(swiglu, 2)


@gluon.jit
def _tile_count(rows, cols):
    return gl.cdiv(rows, 2 * HALF) * gl.cdiv(cols, COLS)


@gluon.jit
def _corner(tile, rows, cols, GROUP: gl.constexpr):
    """Return a tile's first row and column. Tiles go down GROUP rows of tiles at a time, to share operands in L2."""
    in_group = GROUP * gl.cdiv(cols, COLS)
    first = tile // in_group * GROUP
    height = gl.minimum(gl.cdiv(rows, 2 * HALF) - first, GROUP)
    return (first + tile % in_group % height) * 2 * HALF, tile % in_group // height * COLS


@gluon.jit
def _fill(a, b, ring, step, row, col, k, A_TRANSPOSED: gl.constexpr, B_TRANSPOSED: gl.constexpr):
    a_buffers, b_buffers, filled, emptied = ring
    STAGES: gl.constexpr = b_buffers.shape[0]
    stage = step % STAGES
    # A new barrier counts as having completed phase 1, so the first round does not wait.
    mbarrier.wait(emptied.index(stage), (step // STAGES + 1) & 1)
    done = filled.index(stage)
    mbarrier.expect(done, 2 * a.block_type.nbytes + b.block_type.nbytes)
    for half in gl.static_range(2):
        top = row + half * HALF
        copy_in(a, [k, top] if A_TRANSPOSED else [top, k], done, a_buffers.index(2 * stage + half))
    copy_in(b, [col, k] if B_TRANSPOSED else [k, col], done, b_buffers.index(stage))


@gluon.jit
def _load(operands, ring, sizes, A_TRANSPOSED: gl.constexpr, B_TRANSPOSED: gl.constexpr, GROUP: gl.constexpr):
    """Copy each tile's operands in, and then its adapter's. A copy fills what lies beyond a matrix with zeros."""
    a, b, reduced, expansion = operands
    rows, cols, depth, rank = sizes
    step = 0
    for tile in range(gl.program_id(0), _tile_count(rows, cols), gl.num_programs(0)):
        row, col = _corner(tile, rows, cols, GROUP)
        for k in range(0, depth, DEPTH):
            _fill(a, b, ring, step, row, col, k, A_TRANSPOSED, B_TRANSPOSED)
            step += 1
        for k in range(0, rank, DEPTH):
            _fill(reduced, expansion, ring, step, row, col, k, A_TRANSPOSED, B_TRANSPOSED)
            step += 1


@gluon.jit
def _halves(x):
    return gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@gluon.jit
def _multiply(
    out,
    out_buffers,
    ring,
    sizes,
    WHICH: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
    GROUP: gl.constexpr,
    EPILOGUE: gl.constexpr,
):
    a_buffers, b_buffers, filled, emptied = ring
    rows, cols, depth, rank = sizes
    STAGES: gl.constexpr = b_buffers.shape[0]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLS, 16])
    step = 0
    for tile in range(gl.program_id(0), _tile_count(rows, cols), gl.num_programs(0)):
        sums = hopper.warpgroup_mma_init(gl.zeros((HALF, COLS), gl.float32, SUMS))
        for k in range(gl.cdiv(depth, DEPTH) + gl.cdiv(rank, DEPTH)):
            stage = step % STAGES
            mbarrier.wait(filled.index(stage), (step // STAGES) & 1)
            left, right = a_buffers.index(2 * stage + WHICH), b_buffers.index(stage)
            if A_TRANSPOSED:
                left = left.permute((1, 0))
            if B_TRANSPOSED:
                right = right.permute((1, 0))
            sums = hopper.warpgroup_mma(left, right, sums, is_async=True)
            # This step's product stays in flight. The previous one is done, so its buffers can be filled again.
            sums = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (sums,)))
            barrier()
            mbarrier.arrive(emptied.index((step + STAGES - 1) % STAGES), pred=k > 0)
            step += 1
        result = hopper.warpgroup_mma_wait(0, (sums,))
        barrier()
        mbarrier.arrive(emptied.index((step + STAGES - 1) % STAGES))

        row, col = _corner(tile, rows, cols, GROUP)
        first, second = _halves(result)
        strips = _halves(first) + _halves(second)
        for number in gl.static_range(COLS // STRIP):
            values = EPILOGUE(strips[number]).to(out.dtype)
            # Each warpgroup has two buffers, so one strip's store may still be reading the other.
            buffer = out_buffers.index(2 * WHICH + number % 2)
            tma.store_wait(1)
            barrier()
            buffer.store(values)
            hopper.fence_async_shared()
            barrier()
            copy_out(out, [row + WHICH * HALF, (col // STRIP + number) * out.block_type.shape[1]], buffer)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows", "cols", "depth", "rank"])
def _matmul(
    a,
    b,
    reduced,
    expansion,
    out,
    rows,
    cols,
    depth,
    rank,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
    STAGES: gl.constexpr,
    GROUP: gl.constexpr,
    EPILOGUE: gl.constexpr,
):
    a_buffers = gl.allocate_shared_memory(a.dtype, [2 * STAGES, a.block_type.shape[0], a.block_type.shape[1]], a.layout)
    b_buffers = gl.allocate_shared_memory(b.dtype, [STAGES, b.block_type.shape[0], b.block_type.shape[1]], b.layout)
    out_buffers = gl.allocate_shared_memory(out.dtype, [4, HALF, out.block_type.shape[1]], out.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=2)
    hopper.fence_async_shared()
    ring, sizes = (a_buffers, b_buffers, filled, emptied), (rows, cols, depth, rank)
    UPPER: gl.constexpr = 0
    LOWER: gl.constexpr = 1
    gl.warp_specialize(
        [
            (_multiply, (out, out_buffers, ring, sizes, UPPER, A_TRANSPOSED, B_TRANSPOSED, GROUP, EPILOGUE)),
            (_multiply, (out, out_buffers, ring, sizes, LOWER, A_TRANSPOSED, B_TRANSPOSED, GROUP, EPILOGUE)),
            (_load, ((a, b, reduced, expansion), ring, sizes, A_TRANSPOSED, B_TRANSPOSED, GROUP)),
        ],
        [4, 1],
        [232, 40],
    )


def _descriptor(x, block):
    """Describe a matrix as it lies in memory. Return that, and whether it is the transpose of `x`."""
    if transposed := x.stride(1) != 1:
        x, block = x.T, block[::-1]
    block = [size.value for size in map(gl.constexpr, block)]
    dtype = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16}[x.dtype]
    return TensorDescriptor.from_tensor(x, block, gl.NVMMASharedLayout.get_default_for(block, dtype)), transposed


def launch_of(out, a, b, cores, epilogue=PLAIN, adapter=None, stages=4, group=8):
    """Return the kernel, its grid, its arguments and its keywords for `out = epilogue(a @ b + reduced @ expansion)`.

    `adapter` holds the last two matrices, which must lie in memory as `a` and `b` do.
    """
    (rows, depth), cols, blocks = a.shape, b.shape[1], ([HALF, DEPTH], [DEPTH, COLS])
    operands, transposed = zip(*map(_descriptor, (a, b, *(adapter or (a, b))), blocks * 2), strict=True)
    assert transposed[:2] == transposed[2:]
    result, _ = _descriptor(out, [HALF, STRIP // epilogue.narrowing])
    tiles, rank = triton.cdiv(rows, 2 * HALF.value) * triton.cdiv(cols, COLS.value), len(adapter[1]) if adapter else 0
    args = *operands, result, rows, cols, depth, rank, *transposed[:2], stages, group, epilogue.function
    return _matmul, (min(cores, tiles),), args, {"num_warps": 4}


def write(out, a, b, **options):
    """Fill `out` with `epilogue(a @ b)`. Either operand may be transposed, and all rows must start on 16 bytes."""
    cores = torch.cuda.get_device_properties(out.device).multi_processor_count
    kernel, grid, args, keywords = launch_of(out, a, b, cores, **options)
    kernel[grid](*args, **keywords)
