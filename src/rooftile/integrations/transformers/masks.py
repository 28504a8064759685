"""Our side of transformers' mask interface: a `Mask` describes the attention pattern without building a tensor."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.integrations.compat import _origins, _transformers
from rooftile.integrations.transformers import closures
from rooftile.layer.layout import Layout
from rooftile.ops.attention.reach import Reach
from rooftile.runtime import records
from rooftile.runtime.devices import is_capturing
from rooftile.sampling.cache import Cache


class Mask(NamedTuple):
    """What a layer gets in place of a mask tensor."""

    layout: Layout
    #: Builds the mask that the model would have had, for the batch as it was given.
    own: Callable[[], Any]
    window: int | None = None
    #: Whether SDPA would have been given no mask.
    unmasked: bool = False
    #: The `DecoderCall` that the layers belong to.
    call: Any = None
    #: During sampling, the cache through which attention runs. The layout is then not used.
    cache: Cache | None = None
    #: If our attention cannot follow the model's mask, the reason. The layer's other modules still skip the padding.
    foreign: str = ""

    @property
    def plain(self) -> bool:
        """Whether PyTorch's attention can take the rows as they are, with no mask. It is then the fastest."""
        return self.unmasked and not self.layout.size and self.layout.reach.present is None

    def reach_on(self, device: torch.device) -> Reach:
        reach = Reach(True, self.window, *self.layout.reach[2:])
        # A `device_map` may have put a layer on another device than the batch.
        first = reach.present if reach.bounds is None else reach.bounds
        return reach if first is None or first.device == device else records.map_tensors(lambda x: x.to(device), reach)

    def __getitem__(self, key: Any) -> Any:
        """Support slicing, which Gemma 4 does to its masks.

        Without `logits_to_keep`, its slices keep every position.
        """
        if not isinstance(key, tuple):
            return tuple.__getitem__(self, key)
        return self if keeps_all(key) else self.own()[key]


def keeps_all(key: Any) -> bool:
    return isinstance(key, tuple) and all(x in (slice(None), slice(0, None)) for x in key)


class Pattern(NamedTuple):
    """The attention pattern that one of transformers' mask functions describes."""

    causal: bool = False
    window: int | None = None
    #: (batch, length): the number of each token's document.
    documents: Tensor | None = None


def mask_function(*, config: Any, **arguments: Any) -> Any:
    """Answer transformers' request for a mask, through the function that the config's view holds for this call."""
    return config.make_mask(config.own, **arguments)


def pattern_of(function: Any, pattern: Pattern) -> Pattern | None:
    """Return the pattern narrowed by one of transformers' mask functions, or None if that function is unknown."""
    if getattr(function, "__module__", None) != _transformers.MASKS_MODULE:
        return None
    maker, inside = function.__qualname__.partition(".")[0], closures.captured(function)
    if maker == "causal_mask_function":
        return pattern._replace(causal=True)
    if maker == "sliding_window_overlay" and pattern.window is None:
        return pattern._replace(window=inside[_transformers.MASK_WINDOW])
    if maker == "packed_sequence_mask_function" and pattern.documents is None:
        return pattern._replace(documents=inside[_transformers.MASK_DOCUMENTS])
    if maker == "remap_positions_for_packed_sequence":
        # Within a document, positions are as far apart as tokens.
        return pattern_of(inside[_transformers.MASK_INNER], pattern)
    if maker == "or_masks":
        # The tokens of an image see one another. A batch of text has no such block.
        parts = [x for x in inside[_transformers.MASK_PARTS] if not _has_no_blocks(x)]
        return pattern_of(parts[0], pattern) if len(parts) == 1 else None
    if maker != "and_masks":
        return None
    narrowed: Pattern | None = pattern
    for part in inside[_transformers.MASK_PARTS]:
        narrowed = None if narrowed is None else pattern_of(part, narrowed)
    return narrowed


def _has_no_blocks(function: Any) -> bool:
    is_overlay = _origins.home(function) == _transformers.MASKS_MODULE and function.__qualname__.startswith(
        "blockwise_overlay."
    )
    blocks = closures.captured(function).get(_transformers.MASK_BLOCKS) if is_overlay else None
    return blocks is not None and not is_capturing(blocks.device) and bool((blocks < 0).all())
