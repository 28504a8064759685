"""Finding out, by running a recurrent mixer on stubs, whether one of ours computes the same."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from rooftile.integrations.compat import _hub, _modules
from rooftile.integrations.transformers import trials
from rooftile.integrations.transformers.attention_forms import MASK
from rooftile.integrations.transformers.rule import Request, Unsuited
from rooftile.layer.recurrent.history import BatchHistory
from rooftile.layer.recurrent.mixers import Filter, GatedConvolution, GatedDelta, Heads, History, Mixer
from rooftile.ops.linear.op import Linear

_HEADS = "num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim"
_HIDDEN = 8


class MixerForm(NamedTuple):
    """A recurrent mixer's formula: a `Mixer`, with the names of the module's children in place of its pieces."""

    inputs: tuple[str, ...]
    filter: str
    #: The heads of the delta rule, if it has one.
    heads: Heads | None = None

    @property
    def linears(self) -> tuple[str, ...]:
        return *self.inputs, "out_proj"

    def of(self, module: Any, linears: Sequence[Linear]) -> Mixer:
        convolution = _modules.children(module)[self.filter]
        filter = Filter(convolution.weight[:, 0], convolution.bias, self.heads is not None)
        if self.heads is None:
            return GatedConvolution(tuple(linears[:-1]), filter, linears[-1])
        return GatedDelta(
            tuple(linears[:-1]), filter, linears[-1], self.heads, module.A_log, module.dt_bias, module.norm
        )


_FORMS = [
    MixerForm(("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), "conv1d", Heads(0, 0, 0, 0)),
    MixerForm(("in_proj_qkvz", "in_proj_ba"), "conv1d", Heads(0, 0, 0, 0)),
    MixerForm(("in_proj",), "conv"),
]


def guessed_form(module: Module) -> MixerForm | None:
    """Guess the mixer's formula from its children's names. `form_of` checks the guess."""
    children = _modules.children(module).keys()
    return next((x for x in _FORMS if children >= {*x.linears, x.filter}), None)


def form_of(module: Any, request: Request) -> MixerForm:
    form = guessed_form(module)
    assert form is not None
    if form.heads is not None:
        form = form._replace(heads=Heads._make(getattr(module, name, 0) for name in _HEADS))
    own = {"A_log", "dt_bias"} if form.heads else set()
    if request.shapes_of(module).keys() != own or _modules.buffers(module):
        raise Unsuited("it has other tensors than our mixers do")
    settings = [x for x in vars(module).items() if type(x[1]) in (bool, int, float, str) and x[0] != "layer_idx"]
    key = type(module), *settings, *request.shapes_of(_modules.children(module)[form.filter]).items()
    if not request.once(key, lambda: all(_agrees(module, form, request, rows) for rows in (1, 2))):
        raise Unsuited("its results differ from those of our mixers")
    return form


def _agrees(module: Any, form: MixerForm, request: Request, rows: int) -> bool:
    """Whether our mixer equals the module. Both run in fp64, on rows from tiny to huge, with a hole in the mask."""

    def random(owner: Module) -> dict[str, Any]:
        return {
            name: trials.sample(i + 1, *x)[i].double() for i, (name, x) in enumerate(request.shapes_of(owner).items())
        }

    children = _modules.children(module)
    stubs = trials.refusing_stubs(module) | trials.linear_stubs(module, form.linears, _HIDDEN)
    stubs["norm"] = trials.Stub(_gated_norm)
    stubs[form.filter] = trials.replica(children[form.filter], random(children[form.filter]))
    replica = trials.replica(module, stubs | random(module))
    hidden = trials.rows_of_every_scale(_HIDDEN).double() + trials.sample(rows, 1, 1) / 1e4
    mask = torch.ones(hidden.shape[:2], dtype=torch.int64, device="cpu").index_fill_(
        1, torch.tensor(2, device="cpu"), 0
    )
    own = partial(_hub.with_plain_functions(type(module).forward), replica, **{MASK: mask})
    history = BatchHistory([hidden.shape[1]] * rows, None, hidden.device)
    ours = partial(_run, form.of(replica, [stubs[name] for name in form.linears]), history, mask)
    with _StayingInFp64():
        expected = trials.differentiate(own, hidden)
    return all(map(trials.agrees, expected, trials.differentiate(ours, hidden)))


class _StayingInFp64(TorchFunctionMode):
    """Skips casts from fp64 to fp32. With many heads, fp32's own error would make a right mixer seem to differ."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in (Tensor.to, Tensor.float) and args[0].dtype == torch.float64 and result.dtype == torch.float32:
            return args[0].clone(memory_format=torch.contiguous_format)
        return result


def _run(mixer: Mixer, history: History, mask: Tensor, hidden: Tensor) -> Tensor:
    return mixer.run(history, hidden * mask[..., None])


def _gated_norm(x: Tensor, gate: Tensor) -> Tensor:
    return x * (2 + x.mean(-1, keepdim=True).tanh() + gate.tanh())
