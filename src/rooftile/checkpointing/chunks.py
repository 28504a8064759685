"""Running a checkpointed layer's MLP over chunks of tokens, so that its activations do not grow with the length.

Forward saves only the input. Backward recomputes each chunk, except for the last matmul, and differentiates it at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.checkpointing.replay import Replay
from rooftile.runtime import library, records
from rooftile.runtime.tiling import ceil_div

#: The most elements in a chunk's widest activation. At this size, a large model's matmuls still have thousands of rows.
ELEMENTS = 2**27
# When offloading is the last resort, there are this many times as many chunks.
_LEANER = 4
# Chunks start at multiples of this, which keeps them aligned.
_ROWS = 16


class ChunkedMlp(NamedTuple):
    #: `function(rows, operands, needs_output)` runs the MLP on one chunk. If `needs_output` is false, the values of its
    #: result may be left unset.
    function: Callable[[Any, Any, bool], Tensor]
    #: The widths of the MLP's widest activation and of its output.
    widest: int
    outputs: int
    dtype: torch.dtype


def tokens_in_a_chunk(replay: Replay, tokens: int, widest: int) -> int:
    count = 1 if replay.only_input else max(1, ceil_div(tokens * widest * (_LEANER if replay.is_lean else 1), ELEMENTS))
    return _ROWS * max(1, ceil_div(tokens, count * _ROWS))


def over_tokens(replay: Replay, mlp: ChunkedMlp, rows: tuple[Tensor | None, ...], operands: tuple[Any, ...]) -> Tensor:
    """Run the MLP chunk by chunk.

    `rows` holds the tensors that have a row for each token. `operands` is a nested tuple of all the other tensors that
    need a gradient.
    """
    if not replay.only_input:
        replay.measures.add("MLP in chunks")
    input, leaves = rows[0], records.leaves((rows, operands))
    assert input is not None
    size = tokens_in_a_chunk(replay, len(input), mlp.widest)
    form = records.map_tensors(lambda _: _TENSOR, (rows, operands))
    chunks = [slice(start, start + size) for start in range(0, max(1, len(input)), size)]
    call = _MlpCall(mlp, form, chunks, _autocast_now(input.device.type))
    # Autograd saves a Function's tensors after its forward, and recomputation stops at the last saved tensor. The
    # output is filled in after `apply`, so that a recomputation that needs nothing more skips that work.
    output: Tensor = _MlpInChunks.apply(call, *[x for x in leaves if isinstance(x, Tensor)])

    def fill() -> tuple[Tensor]:
        for chunk in chunks:
            output[chunk] = mlp.function(tuple(None if x is None else x[chunk] for x in rows), operands, True)
        return (output,)

    with torch.no_grad(), torch.autocast(**call.autocast):
        (filled,) = replay.once(fill, may_be_last=True)
        if filled is not output:
            output.copy_(filled)
    return output


#: The placeholder for each tensor in `_MlpCall.form`, which keeps only the structure of the arguments.
_TENSOR = torch.empty(0)


class _MlpCall(NamedTuple):
    mlp: ChunkedMlp
    form: Any
    chunks: list[slice]
    autocast: dict[str, Any]


def _autocast_now(kind: str) -> dict[str, Any]:
    # A cast that was cached under `no_grad` would later give its weight no gradient.
    state = {"enabled": torch.is_autocast_enabled(kind), "dtype": torch.get_autocast_dtype(kind)}
    return state | {"device_type": kind, "cache_enabled": False}


class _MlpInChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _MlpCall, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.call = call
        return tensors[0].new_empty(len(tensors[0]), call.mlp.outputs, dtype=call.mlp.dtype)

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        call, needs = ctx.call, ctx.needs_input_grad[1:]
        if len(call.chunks) == 1:
            return None, *_differentiate(call, saved, needs, grad)
        cut = len(records.tensors(call.form[0]))
        totals = [library.allocate_if(need, x) for need, x in zip(needs[:cut], saved, strict=False)]
        totals += [None] * len(saved[cut:])
        for chunk in call.chunks:
            shares = _differentiate(call, (*[x[chunk] for x in saved[:cut]], *saved[cut:]), needs, grad[chunk])
            for i, (total, share) in enumerate(zip(totals, shares, strict=True)):
                if share is not None and total is None:
                    # The weights' gradients are summed in fp32, so that many chunks are as exact as one.
                    totals[i] = share.to(library.compute_dtype(share.dtype), copy=True)
                elif share is not None and total is not None:
                    total[chunk].copy_(share) if i < cut else total.add_(share)
            del shares
        return None, *[None if total is None else total.to(x.dtype) for total, x in zip(totals, saved, strict=True)]


def _differentiate(call: _MlpCall, tensors: tuple[Tensor, ...], needs: Any, grad: Tensor) -> list[Tensor | None]:
    leaves = tuple(x.detach().requires_grad_(need) for x, need in zip(tensors, needs, strict=True))
    rows, operands = records.with_tensors(call.form, leaves)
    with torch.enable_grad(), torch.autocast(**call.autocast):
        output = call.mlp.function(rows, operands, False)
    # A weight with a `Lease` may have had its gradient added to `.grad` in place, and then gets none here.
    found = iter(torch.autograd.grad(output, [x for x in leaves if x.requires_grad], grad, allow_unused=True))
    return [next(found) if need else None for need in needs]
