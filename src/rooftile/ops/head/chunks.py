"""How a head's tokens are cut into chunks."""

from collections.abc import Sequence

from rooftile.ops.head.form import Form
from rooftile.runtime.tiling import ceil_div, round_up

_MIB = 2**20
#: The default limits on one chunk's logits: for a frozen head, a trained head with per-token outputs, and any other.
FROZEN_BYTES, PER_TOKEN_BYTES, LARGEST_BYTES = 600 * _MIB, 2560 * _MIB, 2048 * _MIB
#: A weight gradient that is summed in 16 bits over this many chunks stays within twice the error of one matmul.
NARROW_CHUNKS = 4
# Each chunk reads the whole weight, and reads and writes its gradient. Below this, that traffic outlasts the matmuls.
_MIN_TOKENS = 1024
# Matmul tiles are this tall.
_TOKEN_TILE = 128


def groups(lengths: list[int], form: Form, row_bytes: int, limit: int | None, trains: bool) -> list[list[slice]]:
    """Cut sequences of these lengths into chunks, and group the chunks so that coupled tokens are in one group."""
    if form.coupling == "batch":
        # All chunks but the last are computed twice, so they are as large as they ever get.
        limit = limit or LARGEST_BYTES
    tokens = sum(lengths)
    size = chunk_size(tokens, row_bytes, limit, trains, form.per_token)
    if form.coupling == "sequence":
        return whole_sequences(lengths, size, max(1, (limit or LARGEST_BYTES) // row_bytes))
    spans = _cut(0, tokens, size)
    return [spans] if form.coupling == "batch" and spans else [[span] for span in spans]


def chunk_size(tokens: int, row_bytes: int, limit: int | None, trains: bool, per_token: bool) -> int:
    """Return the tokens per chunk: at least one, and otherwise as even a split as the workspace allows."""
    if limit is not None:
        most = limit // row_bytes
    elif not trains:
        most = FROZEN_BYTES // row_bytes
    elif per_token:
        most = PER_TOKEN_BYTES // row_bytes
    else:
        share = round_up(ceil_div(tokens, NARROW_CHUNKS), _TOKEN_TILE)
        most = min(LARGEST_BYTES // row_bytes, max(_MIN_TOKENS, share))
    if tokens <= max(1, most):
        return max(1, tokens)
    even = ceil_div(tokens, ceil_div(tokens, max(1, most)))
    tiled = round_up(even, _TOKEN_TILE)
    return tiled if tiled <= most else even


def whole_sequences(lengths: Sequence[int], chunk: int, most: int) -> list[list[slice]]:
    """Return groups of chunks, such that each group holds whole sequences.

    A chunk grows past `chunk` tokens, up to `most`, so that cutting only between sequences adds no chunks.
    A group has several chunks only if a sequence is longer than `most`.
    """
    groups, start, stop = [], 0, 0
    for length, following in zip(lengths, [*lengths[1:], most], strict=False):
        stop += length
        if stop - start >= chunk or (stop > start and stop - start + following > most):
            groups.append(_cut(start, stop, ceil_div(stop - start, ceil_div(stop - start, most))))
            start = stop
    return groups


def _cut(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]
