"""Finding out, by running an attention module on stubs, whether the engine's attention computes the same."""

import itertools
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, get_args

from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _modules
from rooftile.integrations.transformers import hollow, trials
from rooftile.integrations.transformers.calls import Forwarding, Signature
from rooftile.integrations.transformers.rule import Request, Unsuited
from rooftile.layer.engine import Context, run_attention
from rooftile.layer.spec import Attention, NormInput, Rotation, Tables

TABLES, MASK, SHARED = "position_embeddings", "attention_mask", "shared_kv_states"
#: The arguments that a module may be given and only pass on. Any other must have its default.
PASSED_ON = [MASK, "position_ids", "cache_position", "use_cache"]
_PROJECTIONS = ("q_proj", "k_proj", "v_proj"), ("qkv_proj",), ("q_proj", "k_proj"), ("q_proj",)
_OUTPUTS = "o_proj", "out_proj", "dense"
_NORMS = ("q_norm", "k_norm", "v_norm"), ("q_norm", "k_norm"), ("q_layernorm", "k_layernorm"), ("q_norm", "q_norm")
_ROTATIONS = [None, *(Rotation(*x) for x in itertools.product(get_args(Tables), [False, True]))]
_ROWS, _LENGTH, _HIDDEN = 2, 5, 8


class AttentionForm(NamedTuple):
    """An attention module's formula: an `Attention` spec, with the names of the children in place of its pieces."""

    qkv: tuple[str, ...]
    output: str
    norms: tuple[str, ...]
    channels: int
    widths: tuple[int, ...] = ()
    norm_input: NormInput = "all heads"
    gated: bool = False
    shares: Any = None
    #: The key under which the module stores or reads shared keys and values.
    shared_as: Any = None
    #: How the module applies RoPE, for each width of tables that was tried. A width of 0 stands for no tables.
    rotations: dict[int, Rotation | None] = {}  # noqa: RUF012
    #: The arguments that the module gives its attention function after q, k and v: in evaluation, and in training.
    calls: tuple[Forwarding, ...] = ()


def form_of(module: Any, request: Request) -> AttentionForm:
    """Find the module's formula, or raise `Unsuited`.

    The children's roles are guessed from their names, and then checked by running the module.
    """
    children, signature = set(_modules.children(module)), Signature(module)
    qkv = next((names for names in _PROJECTIONS if children.issuperset(names)), ())
    output = next((name for name in _OUTPUTS if name in children), "")
    norms = next((names for names in _NORMS if children.issuperset(names)), ())
    if not (qkv and output and type(getattr(module, "head_dim", None)) is int and {TABLES, MASK} <= {*signature.names}):
        raise Unsuited("it does not have the usual projections and arguments")
    if request.shapes_of(module).keys() - {"sinks"} or _modules.buffers(module):
        raise Unsuited("it has tensors of its own")
    form, rotations = AttentionForm(qkv, output, norms, module.head_dim), {}
    for width in _table_widths(module):
        with suppress(Unsuited):
            runs = [_AttentionRun(module, request, form, width, training) for training in (False, True)]
            gated = len(qkv) == 3 and _modules.children(module)[qkv[0]].out_features == 2 * runs[0].widths[0]
            found = form._replace(widths=runs[0].widths, norm_input=runs[0].norm_input, gated=gated)
            found = found._replace(shares=runs[0].shared.use, shared_as=runs[0].shared.key)
            rotations[width] = _rotation_of(found, runs)
            form = found._replace(calls=tuple(run.call for run in runs))
    if not rotations:
        raise Unsuited("it is more than projections, norms, a rotation that rope takes, and attention")
    return form._replace(rotations=rotations)


def _table_widths(module: Any) -> set[int]:
    settings = getattr(module.config, "rope_parameters", None) or {}
    kinds = [settings, *(x for x in settings.values() if isinstance(x, dict))]
    rotated = {int(module.head_dim * (x.get("partial_rotary_factor") or 1)) for x in kinds} | {module.head_dim}
    return {0} | rotated | {width // 2 for width in rotated}


def _rotation_of(form: AttentionForm, runs: list["_AttentionRun"]) -> Rotation | None:
    for rotation in _ROTATIONS if runs[0].tables else [None]:
        with suppress(Unsuited):
            if all(run.agrees(form, rotation) for run in runs):
                return rotation
    raise Unsuited("its results differ")


class _AttentionRun:
    """One run of the module's own code on stubs, in fp64. The rows range from tiny to huge, to reveal any clamp."""

    def __init__(self, module: Any, request: Request, form: AttentionForm, width: int, training: bool) -> None:
        self._seen = dict[str, Any]()
        self.pieces: dict[str, Any] = {x: trials.Stub(partial(_norm, self._seen, i)) for i, x in enumerate(form.norms)}
        self.pieces |= trials.linear_stubs(module, [*form.qkv, form.output], _HIDDEN)
        sinks = {name: trials.sample(*shape) for name, shape in request.shapes_of(module).items()}
        replica = trials.replica(module, trials.refusing_stubs(module) | self.pieces | sinks)
        replica.training, replica.config = training, trials.config_with(module.config, partial(_attend, self._seen))
        self.hidden = trials.rows_of_every_scale(_HIDDEN).double() + trials.sample(_ROWS, 1, 1) / 1e4
        # The two entries of a pair differ, so that the trial tells which the module reads.
        self.tables = tuple(trials.sample(2, _ROWS, _LENGTH, width).double()) if width else ()
        keywords = Signature(module).placeholders(PASSED_ON) | {TABLES: self.tables or None}
        self.shared = _SharedKeys(tuple(trials.sample(2, _ROWS, 1, _LENGTH, form.channels).double()))
        keywords |= {SHARED: self.shared} if SHARED in keywords else {}
        with trials.RefusingCounts(_LENGTH):
            self._results = trials.differentiate(partial(_output, replica, keywords), self.hidden)
        if replica.config.implementation_reads != 1 or "qkv" not in self._seen:
            raise Unsuited("it treats each attention implementation in its own way")
        self._qkv, (args, options) = self._seen["qkv"], self._seen["call"]
        if self.shared.use and not trials.same([x.detach() for x in self.shared.pair], self._qkv[1:]):
            raise Unsuited("it shares other keys and values than it attends to")
        self.call = Forwarding.seen(args, options, dict(sinks))
        self.widths = tuple(x.shape[1] * x.shape[3] for x in self._qkv)
        shape = self._seen.get("norm's input", ())
        self.norm_input: NormInput = (
            "all heads" if len(shape) < 4 else "token, head" if shape[1] == _LENGTH else "head, token"
        )

    def agrees(self, form: AttentionForm, rotation: Rotation | None) -> bool:
        """Whether the engine gives the same q, k and v, the same output and the same gradient."""
        qkv, norms = (tuple(self.pieces[name] for name in names) for names in (form.qkv, form.norms))
        spec = Attention(
            qkv, self.pieces[form.output], form.widths, form.channels, norms, form.norm_input, form.gated, form.shares
        )
        cos, sin = self.tables or (None, None)
        shared = self.shared.pair if form.shares == "reads" else None
        context = Context(cos, sin, rotation, lambda *qkv: _attend(self._seen, None, *qkv)[0], shared=shared)
        results = trials.differentiate(partial(run_attention, spec, context), self.hidden)
        return all(map(trials.agrees, (*self._qkv, *self._results), (*self._seen["qkv"], *results)))


class _SharedKeys:
    """A stand-in for the mapping in which layers share their keys and values. A module may use it only once."""

    def __init__(self, pair: Any) -> None:
        self.pair = pair
        self.use: str | None = None
        self.key: Any = None

    def __getitem__(self, key: Any) -> Any:
        self._note("reads", key)
        return self.pair

    def __setitem__(self, key: Any, pair: Any) -> None:
        self._note("leaves", key)
        self.pair = pair

    def _note(self, use: str, key: Any) -> None:
        if self.use is not None:
            raise Unsuited("it shares more than one pair of keys and values")
        self.use, self.key = use, key


def _output(replica: Module, keywords: dict[str, Any], hidden: Tensor) -> Any:
    output, weights = type(replica).forward(replica, hidden, **keywords)
    return output if weights is None else None


def _norm(seen: dict[str, Any], number: int, x: Tensor) -> Tensor:
    seen["norm's input"] = x.shape
    return x * (2 + number + x.mean(-1, keepdim=True).tanh())


def _attend(seen: dict[str, Any], module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Any:
    seen["qkv"], seen["call"] = (q.detach(), k.detach(), v.detach()), (args, options)
    # A model may rotate in fp32, and the sine of a large number would magnify that rounding.
    return hollow.attend_alone(module, q / 1e4, k / 1e4, v)
