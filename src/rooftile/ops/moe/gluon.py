"""The Gluon kernels: the experts' products and their weights' gradients, for rows that are already sorted."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.ragged_tma import to_ragged_indices

from rooftile.tiles import gluon as matmul
from rooftile.tiles.gluon import COLS, DEPTH, HALF, ROWS, STRIP, Buffer, Matrix, copy_in


@gluon.jit
def _next_tile(
    starts: gl.tensor, experts: gl.tensor, blocks: gl.tensor, expert: gl.tensor, task: gl.tensor
) -> gl.tuple:
    """Go on to the expert that has this task, which is counted from `expert`'s first. No tile spans two experts."""
    count = gl.cdiv(gl.load(starts + expert + 1) - gl.load(starts + expert), ROWS) * blocks
    while (task >= count) & (expert < experts):
        expert, task = expert + 1, task - count
        count = gl.cdiv(gl.load(starts + gl.minimum(expert + 1, experts)) - gl.load(starts + expert), ROWS) * blocks
    return expert, task


@gluon.jit
def _feed_products(ring: gl.tuple, args: gl.tuple, TRANSPOSED: gl.constexpr) -> None:
    starts, experts, x, weight, _, _, _, width = args
    step, blocks, depth = 0, gl.cdiv(width, COLS), x.shape[1]
    expert, task = _next_tile(starts, experts, blocks, gl.to_tensor(0), gl.program_id(0))
    while expert < experts:
        top, col = gl.load(starts + expert) + task // blocks * ROWS, task % blocks * COLS
        if TRANSPOSED:
            col += expert * width
        step = matmul.feed(ring, step, x, top, weight, expert * depth, col, depth, TRANSPOSED)
        expert, task = _next_tile(starts, experts, blocks, expert, task + gl.num_programs(0))


@gluon.jit
def _finish_products(
    ring: gl.tuple, outbox: Buffer, args: gl.tuple, TRANSPOSED: gl.constexpr, WHICH: gl.constexpr
) -> None:
    starts, experts, x, _, bias, out, places, width = args
    # Each thread stores 16 adjacent bytes.
    WIDE: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    step, blocks, steps = 0, gl.cdiv(width, COLS), gl.cdiv(x.shape[1], DEPTH)
    expert, task = _next_tile(starts, experts, blocks, gl.to_tensor(0), gl.program_id(0))
    while expert < experts:
        top, end = gl.load(starts + expert) + task // blocks * ROWS + WHICH * HALF, gl.load(starts + expert + 1)
        left, own_bias = task % blocks * COLS, expert * width
        expert, task = _next_tile(starts, experts, blocks, expert, task + gl.num_programs(0))
        if top >= end:
            step = matmul.skip(ring, step, steps)
        else:
            rows = top + gl.arange(0, HALF, gl.SliceLayout(1, WIDE))
            inside = rows < end
            if places is not None:
                rows = gl.load(places + rows, mask=inside).to(gl.int32)
            strips, step = matmul.multiply(ring, step, steps, WHICH, False, TRANSPOSED)
            for number in gl.static_range(4):
                values, col = strips[number], left + number * STRIP
                if bias is not None:
                    lanes = col + gl.arange(0, STRIP, gl.SliceLayout(0, values.type.layout))
                    values += gl.load(bias + own_bias + lanes, mask=lanes < width, other=0).to(gl.float32)[None, :]
                cols = gl.multiple_of(col, STRIP) + gl.arange(0, STRIP, gl.SliceLayout(0, WIDE))[None, :]
                pointers, mask = out + rows[:, None].to(gl.int64) * width + cols, inside[:, None] & (cols < width)
                gl.store(pointers, matmul.staged(outbox, values, WHICH, number).load(WIDE), mask=mask)


@gluon.jit(do_not_specialize=["experts"])
def _sorted_products(
    starts: gl.tensor, experts: gl.tensor, x: Matrix, weight: Matrix, bias: gl.tensor, out: gl.tensor,
    places: gl.tensor, width: gl.tensor, TRANSPOSED: gl.constexpr,
) -> None:
    """Multiply each expert's rows by its matrix, and write row i to row `places[i]`.

    `weight` has the experts' matrices one below another. If `TRANSPOSED`, each has a row for each output.
    """
    args = starts, experts, x, weight, bias, out, places, width
    matmul.run(_feed_products, _finish_products, args, TRANSPOSED, x, weight)


@gluon.jit
def _place(task: gl.tensor, starts: gl.tensor, height: gl.tensor, width: gl.tensor) -> gl.tuple:
    """Return a task's expert, that expert's first row and count of rows, and the corner of the task's tile."""
    blocks = gl.cdiv(width, COLS)
    expert, tile = task // (gl.cdiv(height, ROWS) * blocks), task % (gl.cdiv(height, ROWS) * blocks)
    begin = gl.load(starts + expert)
    return expert, begin, gl.load(starts + expert + 1) - begin, tile // blocks * ROWS, tile % blocks * COLS


@gluon.jit
def _feed_sums(ring: gl.tuple, args: gl.tuple, OPTION: gl.constexpr) -> None:
    starts, tasks, left, right, out, height = args
    step = 0
    for task in range(gl.program_id(0), tasks, gl.num_programs(0)):
        _, begin, count, top, col = _place(task, starts, height, out.shape[1])
        for row in range(0, count, DEPTH):
            done, upper, lower, buffer = matmul.claim(ring, step)
            first, second, third = to_ragged_indices(begin, count, row)
            copy_in(left, [first, second, third, top], done, upper)
            copy_in(left, [first, second, third, top + HALF], done, lower)
            copy_in(right, [first, second, third, col], done, buffer)
            step += 1


@gluon.jit
def _finish_sums(ring: gl.tuple, outbox: Buffer, args: gl.tuple, OPTION: gl.constexpr, WHICH: gl.constexpr) -> None:
    starts, tasks, _, _, out, height = args
    step = 0
    for task in range(gl.program_id(0), tasks, gl.num_programs(0)):
        expert, _begin, count, top, col = _place(task, starts, height, out.shape[1])
        if top + WHICH * HALF >= height:
            step = matmul.skip(ring, step, gl.cdiv(count, DEPTH))
        else:
            strips, step = matmul.multiply(ring, step, gl.cdiv(count, DEPTH), WHICH, True, False)
            for number in gl.static_range(4):
                matmul.store(outbox, out, expert * height + top, col + number * STRIP, strips[number], WHICH, number)


@gluon.jit(do_not_specialize=["tasks", "height"])
def _sorted_outer_products(
    starts: gl.tensor, tasks: gl.tensor, left: Matrix, right: Matrix, out: Matrix, height: gl.tensor
) -> None:
    """Compute each expert's `left.T @ right`. `out` has the results one below another. HALF divides their height."""
    matmul.run(_feed_sums, _finish_sums, (starts, tasks, left, right, out, height), None, left, right)
