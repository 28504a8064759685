"""Finding out, by running it, whether a decoder passes its masks to attention untouched.

A hollow copy (`hollow.py`) runs once with no masks, as under SDPA, and once with our `Mask`. If the decoder does
nothing with its masks on the way, all its modules behave alike in both runs.
"""

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

from rooftile.integrations.compat import _modules
from rooftile.integrations.transformers import hollow, mixers, trials
from rooftile.integrations.transformers.attention import is_attention
from rooftile.integrations.transformers.attention_forms import MASK
from rooftile.integrations.transformers.calls import CALL
from rooftile.integrations.transformers.masks import Mask
from rooftile.integrations.transformers.rule import Request, Unsuited
from rooftile.layer.layout import Layout
from rooftile.ops.attention.reach import Reach


class MaskFindings(NamedTuple):
    #: Whether the decoder does the same with a mask of ones as with none.
    ignores_ones: bool
    #: Whether each layer gets its mask, and any keyword that the decoder does not know, by name.
    passes_keywords: bool


def findings(decoder: Module, layers: list[Module], request: Request) -> MaskFindings:
    """Raise `Unsuited` if the decoder cannot be given our masks."""
    ours = Mask(Layout((hollow.ROWS, hollow.LENGTH), Reach()), _not_built)
    run = partial(_DecoderRun, decoder, layers, request)
    plain, masked = run(None), run(ours)
    if not masked.reached_attention or not trials.same(masked.events, plain.events):
        raise Unsuited("it works on the mask itself")
    ignores_ones = passes_keywords = False
    with suppress(Unsuited):
        ignores_ones = trials.same(run(ours, attention_mask=hollow.tokens()).events, plain.events)
    with suppress(Unsuited):
        is_hybrid = any(map(mixers.patch_of, decoder.modules()))
        passes_keywords = is_hybrid and all(x >= {CALL, MASK} for x in run(ours, **{CALL: None}).keywords)
    return MaskFindings(ignores_ones, passes_keywords)


def _not_built() -> None:
    raise Unsuited("it works on the mask itself")


class _DecoderRun(TorchDispatchMode):
    def __init__(self, decoder: Module, layers: list[Module], request: Request, mask: Mask | None, **inputs: Any):
        super().__init__()
        #: What each layer and each attention function got and gave, and how any other mixer failed.
        self.events: list[Any] = []
        self.reached_attention, self._mask, self._outputs = False, mask, dict[Hashable, Any]()
        #: The names of each layer's keywords.
        self.keywords: list[set[str]] = []
        self._in_mixer = False
        copies = hollow.copies(decoder, request, self._attend, mask)
        for module in filter(is_attention, decoder.modules()):
            copies[module].forward = partial(self._attention, copies[module].forward)
        for module, copy in copies.items():
            if (mixer := mixers.patch_of(module)) is not None:
                copy.forward = partial(mixer.run_alone, copy)
        for layer in map(_modules.unwrapped, layers):
            for child in layer.children():
                if not any(map(is_attention, child.modules())):
                    copies[child].forward = partial(self._other_mixer, copies[child].forward)
            if not any(map(is_attention, layer.modules())):
                copies[layer].forward = partial(self._other_mixer, copies[layer].forward)
            copies[layer].forward = partial(self._layer, copies[layer].forward, hollow.signature(layer))
        with self:
            output = trials.run(copies[decoder].forward, input_ids=hollow.tokens(), use_cache=False, **inputs)
        self.events.append(output[0])

    def _layer(self, forward: Any, signature: Hashable, /, *args: Any, **kwargs: Any) -> Any:
        self.keywords.append(set(kwargs))
        if signature not in self._outputs:
            self._outputs[signature] = forward(*args, **kwargs)
        self.events.append(self._outputs[signature])
        return self._outputs[signature]

    def _attention(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an attention module, and record whether the mask is among its arguments, where its patch will look."""
        self.events.append(self._mask is None or any(x is self._mask for x in (*args, kwargs.get("attention_mask"))))
        return forward(*args, **kwargs)

    def _other_mixer(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a module that has no attention, up to its first convolution or error.

        A recurrent mixer may need a GPU, or gigabytes of memory, but it has applied its mask by the time that it
        convolves.
        """
        was_in_mixer, self._in_mixer = self._in_mixer, True
        try:
            return forward(*args, **kwargs)
        except Exception as error:
            self.events.append(type(error))
            return next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        finally:
            self._in_mixer = was_in_mixer

    def _attend(
        self, module: Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any
    ) -> Any:
        self.reached_attention = True
        self.events += attention_mask is self._mask, options
        return hollow.attend_alone(module, q, k, v)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._in_mixer and op.overloadpacket is torch.ops.aten.convolution:
            raise NotImplementedError
        return op(*args, **kwargs or {})
