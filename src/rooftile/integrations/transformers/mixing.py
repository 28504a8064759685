"""Finding out, by trying it, whether a decoder mixes tokens anywhere but in attention and our recurrent mixers.

Each layer of a hollow copy runs on a small batch, and again on some of those tokens, shuffled into one row. If it
treats each token alone, both runs give a token the same result.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

from rooftile.integrations.compat import _modules, _torch
from rooftile.integrations.transformers import hollow, mixers, trials
from rooftile.integrations.transformers.attention_forms import SHARED
from rooftile.integrations.transformers.calls import parameter_names
from rooftile.integrations.transformers.hollow import LENGTH, ROWS
from rooftile.integrations.transformers.masks import keeps_all
from rooftile.integrations.transformers.rule import Request, Unsuited

_SHUFFLED = 9, 20, 3, 15, 0, 11, 6, 17, 4, 13, 8
_SPARED = 1, 3
#: The arguments that give a layer a value for each position.
TABLES = "position_ids", "position_embeddings", "per_layer_input"


class MixingFindings(NamedTuple):
    #: Why the layers need the tokens in their original positions, or None if the tokens may be packed.
    obstacle: str | None
    #: Whether the decoder hands each layer's output straight to the next, and always runs them all.
    chains: bool = False
    #: Whether anything draws random numbers in training mode.
    draws: bool = False


def findings(decoder: Module, layers: list[Module], request: Request) -> MixingFindings:
    trial = _MixingTrial()
    copies = hollow.copies(decoder, request, trial.attend)
    for module, copy in copies.items():
        if (mixer := mixers.patch_of(module)) is not None:
            copy.forward = partial(mixer.run_alone, copy)
    for layer in layers:
        own = partial(type(copies[layer]).forward, copies[layer])
        copies[layer].forward = partial(trial.layer, own, hollow.signature(layer), type(_modules.unwrapped(layer)))
    run = partial(trials.run, copies[decoder].forward, input_ids=hollow.tokens(), use_cache=False)
    try:
        with trial:
            trial.require_spared(run()[0])
    except Unsuited as failure:
        return MixingFindings(trial.verdict or f"we cannot tell whether its layers mix tokens: {failure}")
    chains = not (trial.draws_outside or trial.takes_more) and _chains(run, [copies[layer] for layer in layers])
    return MixingFindings(None, chains, trial.draws_outside or trial.draws_inside)


def _chains(run: Any, layers: list[Any]) -> bool:
    """Whether the decoder passes each layer's output straight to the next.

    Each layer but the last returns a `_Baton`, with which the decoder can do nothing but pass it on.
    """
    try:
        return trials.same(_handed_on(run, layers, LENGTH), _handed_on(run, layers, 2 * LENGTH))
    except Unsuited:
        return False


def _handed_on(run: Any, layers: list[Any], length: int) -> list[Any]:
    """Run the decoder with layers that return a `_Baton` of this length, and return the layers' other arguments."""
    baton, inputs, others = _Baton(length), [], []

    def layer(hidden: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs.append(hidden)
        others.append((args, kwargs))
        return inputs[0] if len(inputs) == len(layers) else baton

    for copy in layers:
        copy.forward = layer
    run()
    if len(inputs) != len(layers) or not all(x is baton for x in inputs[1:]):
        raise Unsuited("it works on its hidden states")
    return others


class _Baton:
    def __init__(self, length: int) -> None:
        self.shape = length // 2, length

    def __getitem__(self, key: Any) -> "_Baton":
        """Allow a slice that keeps everything, which Gemma 4 takes of its hidden states."""
        if not keeps_all(key):
            raise Unsuited("it slices its hidden states")
        return self


class _MixingTrial(TorchDispatchMode):
    """One run of the hollow copy.

    As a dispatch mode, it catches operations whose effect a few tokens would not show.
    """

    def __init__(self) -> None:
        super().__init__()
        self.verdict: str | None = None
        #: Whether a layer draws random numbers; and whether the decoder's own code does, and so may skip a layer.
        self.draws_inside = self.draws_outside = False
        #: Whether a layer takes a tensor other than its hidden states and the `TABLES`, and so cannot be packed.
        self.takes_more = False
        self._outputs: dict[Hashable, Any] = {}
        #: The keys and values that the layers leave for each other in their shuffled runs.
        self._shared: dict[Any, Any] = {}
        #: The name of the layer that is running, and the leading sizes of its hidden states.
        self._running: tuple[str, tuple[int, int]] | None = None

    def layer(self, forward: Any, signature: Hashable, kind: Any, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if args and parameter_names(kind.forward)[1:2] == [TABLES[2]]:
            kwargs[TABLES[2]], args = args[0], args[1:]
        if self._outputs:
            self.require_spared(hidden)
        signature = signature, *[name for name, x in kwargs.items() if x is None]
        if signature not in self._outputs:
            self._outputs[signature] = self._compare(forward, kind.__name__, trials.sample(*hidden.shape), args, kwargs)
        return self._outputs[signature]

    def attend(self, *args: Any, **options: Any) -> Any:
        self.draws_inside |= bool(options.get("dropout"))
        return hollow.attend_alone(*args, **options)

    def require_spared(self, hidden: Tensor) -> None:
        """Require that the token at `_SPARED` is finite.

        The layers return NaN for every other token, so mixing shows.
        """
        if hidden.shape[:2] != (ROWS, LENGTH) or hidden[_SPARED].isnan().any():
            self._stop("its decoder mixes tokens outside the layers")

    def _compare(self, forward: Any, name: str, hidden: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        if hidden.dim() != 3 or any(isinstance(x, Tensor) for x in args):
            self._stop("each layer takes more than its hidden states for each token")
        self.takes_more |= any(isinstance(x, Tensor) for name, x in kwargs.items() if name not in TABLES)
        shuffled = {
            name: _torch.tree_map_only(Tensor, _shuffle, x) if isinstance(x, Tensor | tuple) else x
            for name, x in kwargs.items()
        }
        shuffled |= {SHARED: self._shared} if SHARED in kwargs else {}
        output = self._run(forward, name, hidden, args, kwargs)
        whole, part = _first(output), _first(self._run(forward, name, _shuffle(hidden), args, shuffled))
        if not (part - _shuffle(whole)).abs().max() <= 1e-3 * whole.abs().max():
            self._stop(f"its {name} mixes tokens or counts positions")
        spared = whole[_SPARED].clone()
        whole.fill_(torch.nan)[_SPARED] = spared
        return output

    def _run(self, forward: Any, name: str, hidden: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        hidden = hidden.clone()
        self._running = name, (hidden.shape[0], hidden.shape[1])
        try:
            return forward(hidden, *args, **kwargs)
        finally:
            self._running = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, is_random = op(*args, **kwargs or {}), trials.draws(op, kwargs)
        if self._running is None:
            self.draws_outside |= is_random
        else:
            name, (rows, length) = self._running
            self.draws_inside |= is_random
            if is_random and output.shape[:2] != (rows, length) and output.shape[:1] != (rows * length,):
                self._stop(f"its {name} draws random numbers that several tokens share")
            if trials.goes_along(op, args, output, (length, rows * length)):
                self._stop(f"its {name} mixes tokens or counts positions")
        # Noise that each token draws for itself, as in dropout, is the same in any layout.
        return output.fill_(0.5) if is_random and isinstance(output, Tensor) else output

    def _stop(self, verdict: str) -> None:
        self.verdict = verdict
        raise Unsuited(verdict)


def _first(output: Any) -> Tensor:
    hidden: Tensor = output if isinstance(output, Tensor) else output[0]
    return hidden


def _shuffle(x: Tensor) -> Tensor:
    """Gather the `_SHUFFLED` tokens into one row. A tensor that has no value for each token is returned as it is."""
    if LENGTH not in x.shape[1:]:
        return x
    x = x.movedim(along := x.shape.index(LENGTH, 1), 1)
    return x.expand(ROWS, *x.shape[1:]).flatten(0, 1)[None, list(_SHUFFLED)].movedim(1, along)
