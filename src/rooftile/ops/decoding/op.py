"""`decode`. It writes into the cache and has no gradient, so it is not registered as a PyTorch operator."""

from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.attention.launches import Scoring
from rooftile.ops.decoding import launches, reference
from rooftile.ops.decoding.places import Places
from rooftile.runtime import operators


def decode(
    qkv: tuple[Tensor, Tensor, Tensor],
    cache: tuple[Tensor, Tensor],
    sinks: Tensor | None,
    places: Places,
    window: int | None,
    scoring: Scoring,
) -> Tensor:
    """Compute attention for each row's new token, and write its key and value into the cache.

    q, k and v are (rows, heads, channels), and the cache's tensors are (slots, key heads, channels).
    """
    q, _, v = qkv
    if (backend := dispatch.select("decode", q)) == "torch" or not operators.may_skip_dispatcher(qkv):
        return reference.decode(qkv, cache, sinks, places, window, scoring)
    out = q.new_empty(*q.shape[:2], v.shape[2])
    launches.decode(dispatch.DECODING.launcher(backend, q.device), out, qkv, cache, sinks, places, window, scoring)
    return out
