"""The Gluon kernel of `exp_matmul`. It does what `triton_head._exp_matmul` does."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rooftile.ops.cross_entropy.triton import _times_slope
from rooftile.ops.cross_entropy.triton_head import _transform
from rooftile.tiles import gluon as matmul
from rooftile.tiles.gluon import COLS, DEPTH, HALF, ROWS, STRIP, Buffer, Matrix
from rooftile.tiles.triton import NEG_INF


@gluon.jit
def _feed(ring: gl.tuple, args: gl.tuple, OPTION: gl.constexpr) -> None:
    hidden, head, count = args[0], args[1], args[2]
    step = 0
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        top, block = matmul.corner(tile, hidden.shape[0], gl.cdiv(head.shape[0], COLS))
        step = matmul.feed(ring, step, hidden, top, head, 0, block * COLS, hidden.shape[1], True)


@gluon.jit
def _finish(ring: gl.tuple, outbox: Buffer, args: gl.tuple, OPTION: gl.constexpr, WHICH: gl.constexpr) -> None:
    hidden, head, count, grad, labels, reference, totals, peaks, scale, cap = args
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, STRIP, 16])
    step, rows, classes = 0, hidden.shape[0], head.shape[0]
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        top, block = matmul.corner(tile, rows, gl.cdiv(classes, COLS))
        row = top + WHICH * HALF + gl.arange(0, HALF, gl.SliceLayout(1, SUMS))
        label = gl.load(labels + row, mask=row < rows).to(gl.int32) - block * COLS
        base = gl.load(reference + row, mask=row < rows)
        strips, step = matmul.multiply(ring, step, gl.cdiv(hidden.shape[1], DEPTH), WHICH, False, True)
        total, peak = gl.zeros_like(base), gl.full_like(base, NEG_INF)
        for number in gl.static_range(4):
            z = _transform(gl.convert_layout(strips[number], SUMS, assert_trivial=True), scale, cap)
            lanes = number * STRIP + gl.arange(0, STRIP, gl.SliceLayout(0, SUMS))[None, :]
            other = (lanes < classes - block * COLS) & (lanes != label[:, None])
            exponent = gl.where(other, z - base[:, None], NEG_INF)
            e = gl.exp2(exponent)
            total, peak = total + gl.sum(e, 1), gl.maximum(peak, gl.max(exponent, 1))
            if grad is not None:
                matmul.store(outbox, grad, top, block * COLS + number * STRIP, _times_slope(e, z, cap), WHICH, number)
        part = block.to(gl.int64) * rows + row
        gl.store(peaks + part, peak, mask=row < rows)
        gl.store(totals + part, total, mask=row < rows)


@gluon.jit(do_not_specialize=["attempt", "labels", "reference", "peaks"])
def _exp_products(
    hidden: Matrix, head: Matrix, grad: Matrix, labels: gl.tensor, reference: gl.tensor, totals: gl.tensor,
    peaks: gl.tensor, pending: gl.tensor, attempt: gl.tensor, scale: gl.tensor, cap: gl.tensor,
) -> None:
    count = gl.cdiv(hidden.shape[0], ROWS) * gl.cdiv(head.shape[0], COLS) * gl.load(pending + attempt)
    args = hidden, head, count, grad, labels, reference, totals, peaks, scale, cap
    matmul.run(_feed, _finish, args, None, hidden, head)
