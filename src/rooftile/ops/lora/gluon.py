"""The Gluon kernels: the matmuls of up to three linear layers that share an input, with adapters and an activation.

The adapters are a few more terms of the same sums. `narrow` holds their low-rank activations side by side, and
`expansion` the matrices that widen those. Every matrix is a descriptor.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rooftile.tiles import gluon as matmul
from rooftile.tiles.gluon import COLS, DEPTH, HALF, ROWS, STRIP, Buffer, Matrix, copy_in
from rooftile.tiles.triton import sigmoid_gate


@gluon.jit
def _steps(x: Matrix, narrow: Matrix) -> gl.tensor:
    steps = gl.cdiv(x.shape[1], DEPTH)
    if narrow is not None:
        steps += gl.cdiv(narrow.shape[1], DEPTH)
    return steps


@gluon.jit
def _tiles(x: Matrix, blocks: gl.tensor) -> gl.tensor:
    return gl.cdiv(x.shape[0], ROWS) * blocks


@gluon.jit
def _blocks(y: Matrix) -> gl.tensor:
    return gl.to_tensor(0) if y is None else gl.cdiv(y.shape[1], COLS)


@gluon.jit
def _place(tile: gl.tensor, y0: Matrix, y1: Matrix, y2: Matrix) -> gl.tuple:
    """Return a tile's first row, its layer, and its first column in that layer's output."""
    first, second = _blocks(y0), _blocks(y1)
    top, block = matmul.corner(tile, y0.shape[0], first + second + _blocks(y2))
    layer = (block >= first).to(gl.int32) + (block >= first + second).to(gl.int32)
    return top, layer, (block - gl.where(layer > 0, first, 0) - gl.where(layer > 1, second, 0)) * COLS


@gluon.jit
def _feed_layers(ring: gl.tuple, args: gl.tuple, OPTION: gl.constexpr) -> None:
    x, w0, w1, w2, narrow, expansion, y0, y1, y2 = args
    step = 0
    for tile in range(gl.program_id(0), _tiles(x, _blocks(y0) + _blocks(y1) + _blocks(y2)), gl.num_programs(0)):
        top, layer, col = _place(tile, y0, y1, y2)
        among_all = col
        if layer == 0:
            step = matmul.feed(ring, step, x, top, w0, 0, col, x.shape[1], True)
        if w1 is not None:
            among_all += gl.where(layer > 0, y0.shape[1], 0)
            if layer == 1:
                step = matmul.feed(ring, step, x, top, w1, 0, col, x.shape[1], True)
        if w2 is not None:
            among_all += gl.where(layer > 1, y1.shape[1], 0)
            if layer == 2:
                step = matmul.feed(ring, step, x, top, w2, 0, col, x.shape[1], True)
        step = matmul.feed(ring, step, narrow, top, expansion, 0, among_all, narrow.shape[1], True)


@gluon.jit
def _finish_layers(ring: gl.tuple, outbox: Buffer, args: gl.tuple, OPTION: gl.constexpr, WHICH: gl.constexpr) -> None:
    x, _, _, _, narrow, _, y0, y1, y2 = args
    step = 0
    for tile in range(gl.program_id(0), _tiles(x, _blocks(y0) + _blocks(y1) + _blocks(y2)), gl.num_programs(0)):
        strips, step = matmul.multiply(ring, step, _steps(x, narrow), WHICH, False, True)
        top, layer, col = _place(tile, y0, y1, y2)
        for number in gl.static_range(4):
            buffer = matmul.staged(outbox, strips[number], WHICH, number)
            corner = [top + WHICH * HALF, col + number * STRIP]
            if layer == 0:
                matmul.copy_out(y0, corner, buffer)
            if y1 is not None:
                if layer == 1:
                    matmul.copy_out(y1, corner, buffer)
            if y2 is not None:
                if layer == 2:
                    matmul.copy_out(y2, corner, buffer)


@gluon.jit
def _adapted_outputs(
    x: Matrix, w0: Matrix, w1: Matrix, w2: Matrix, narrow: Matrix, expansion: Matrix, y0: Matrix, y1: Matrix,
    y2: Matrix,
) -> None:
    """Write each layer's output. `expansion` has a row for each output of the layers that have adapters."""
    args = x, w0, w1, w2, narrow, expansion, y0, y1, y2
    matmul.run(_feed_layers, _finish_layers, args, None, x, w0)


@gluon.jit
def _feed_pair(
    ring: gl.tuple, step: gl.tensor, left: Matrix, top: gl.tensor, gates: Matrix, gate_row: gl.tensor, ups: Matrix,
    up_row: gl.tensor,
) -> gl.tensor:
    for k in range(0, left.shape[1], DEPTH):
        done, upper, lower, buffer = matmul.claim(ring, step)
        copy_in(left, [top, k], done, upper)
        copy_in(left, [top + HALF, k], done, lower)
        copy_in(gates, [gate_row, k], done, buffer.slice(0, COLS // 2))
        copy_in(ups, [up_row, k], done, buffer.slice(COLS // 2, COLS // 2))
        step += 1
    return step


@gluon.jit
def _feed_gated(ring: gl.tuple, args: gl.tuple, GELU: gl.constexpr) -> None:
    x, w_gate, w_up, narrow, expansion, _, _, product = args
    step, blocks = 0, gl.cdiv(product.shape[1], COLS // 2)
    for tile in range(gl.program_id(0), _tiles(x, blocks), gl.num_programs(0)):
        top, block = matmul.corner(tile, x.shape[0], blocks)
        col = block * (COLS // 2)
        step = _feed_pair(ring, step, x, top, w_gate, col, w_up, col)
        if narrow is not None:
            step = _feed_pair(ring, step, narrow, top, expansion, col, expansion, product.shape[1] + col)


@gluon.jit
def _finish_gated(ring: gl.tuple, outbox: Buffer, args: gl.tuple, GELU: gl.constexpr, WHICH: gl.constexpr) -> None:
    x, _, _, narrow, _, gate, up, product = args
    step, blocks = 0, gl.cdiv(product.shape[1], COLS // 2)
    for tile in range(gl.program_id(0), _tiles(x, blocks), gl.num_programs(0)):
        strips, step = matmul.multiply(ring, step, _steps(x, narrow), WHICH, False, True)
        top, block = matmul.corner(tile, x.shape[0], blocks)
        for number in gl.static_range(2):
            col = block * (COLS // 2) + number * STRIP
            # The activation reads the rounded values, as backward will.
            g, u = strips[number].to(x.dtype), strips[2 + number].to(x.dtype)
            if gate is not None:
                matmul.store(outbox, gate, top, col, g, WHICH, number)
                matmul.store(outbox, up, top, col, u, WHICH, number + 1)
            g, u = g.to(gl.float32), u.to(gl.float32)
            matmul.store(outbox, product, top, col, g * sigmoid_gate(g, GELU)[0] * u, WHICH, number)


@gluon.jit
def _gated_outputs(
    x: Matrix, w_gate: Matrix, w_up: Matrix, narrow: Matrix, expansion: Matrix, gate: Matrix, up: Matrix,
    product: Matrix, GELU: gl.constexpr,
) -> None:
    """Write the activation of two layers' outputs, and those too if `gate` is given. A tile has half of each."""
    args = x, w_gate, w_up, narrow, expansion, gate, up, product
    matmul.run(_feed_gated, _finish_gated, args, GELU, x, w_gate, 2)


@gluon.jit
def _feed_gradients(ring: gl.tuple, args: gl.tuple, GELU: gl.constexpr) -> None:
    terms, gate, up, _, _, _ = args
    step, blocks = 0, _blocks(terms[1])
    for tile in range(gl.program_id(0), _tiles(terms[0], blocks), gl.num_programs(0)):
        top, block = matmul.corner(tile, terms[0].shape[0], blocks)
        for i in gl.static_range(0, 8, 2):
            if terms[i] is not None:
                step = matmul.feed(ring, step, terms[i], top, terms[i + 1], 0, block * COLS, terms[i].shape[1], False)
        if gate is not None:
            for col in range(block * COLS, (block + 1) * COLS, STRIP):
                step = matmul.feed_strip(ring, step, gate, top, col)
                step = matmul.feed_strip(ring, step, up, top, col)


@gluon.jit
def _finish_gradients(ring: gl.tuple, outbox: Buffer, args: gl.tuple, GELU: gl.constexpr, WHICH: gl.constexpr) -> None:
    terms, gate, _, out, d_up, product = args
    step, steps, blocks = 0, 0, _blocks(terms[1])
    for i in gl.static_range(0, 8, 2):
        if terms[i] is not None:
            steps += gl.cdiv(terms[i].shape[1], DEPTH)
    for tile in range(gl.program_id(0), _tiles(terms[0], blocks), gl.num_programs(0)):
        strips, step = matmul.multiply(ring, step, steps, WHICH, False, False)
        top, block = matmul.corner(tile, terms[0].shape[0], blocks)
        for number in gl.static_range(4):
            col, grad = block * COLS + number * STRIP, strips[number]
            if gate is None:
                matmul.store(outbox, out, top, col, grad, WHICH, number)
            else:
                g, step = matmul.take(ring, step, grad, WHICH)
                u, step = matmul.take(ring, step, grad, WHICH)
                sigmoid, slope = sigmoid_gate(g, GELU)
                matmul.store(outbox, out, top, col, grad * u * slope, WHICH, 0 if product is None else number)
                matmul.store(outbox, d_up, top, col, grad * (g * sigmoid), WHICH, 1 if product is None else number + 1)
                if product is not None:
                    matmul.store(outbox, product, top, col, g * sigmoid * u, WHICH, number)


@gluon.jit
def _input_gradient(
    g0: Matrix, w0: Matrix, g1: Matrix, w1: Matrix, g2: Matrix, w2: Matrix, narrow: Matrix, expansion: Matrix,
    gate: Matrix, up: Matrix, out: Matrix, d_up: Matrix, product: Matrix, GELU: gl.constexpr,
) -> None:
    """Write the input's gradient to `out`.

    If the input is the activation of `gate` and `up`, write their gradients to `out` and `d_up` instead, and the
    activation itself to any `product`.
    """
    args = (g0, w0, g1, w1, g2, w2, narrow, expansion), gate, up, out, d_up, product
    matmul.run(_feed_gradients, _finish_gradients, args, GELU, g0, w0)
