"""TRL's trainers never call a model's loss. They share one private function for the head, which this replaces."""

from importlib import import_module, metadata
from typing import Any, NamedTuple

from torch import Tensor

from rooftile.distributed.vocabulary import Shard
from rooftile.integrations import _compat
from rooftile.ops import dispatch
from rooftile.ops.cross_entropy.arguments import checked_targets
from rooftile.ops.cross_entropy.loss import CrossEntropy, Reduction
from rooftile.ops.cross_entropy.rows import Extras, Options, Rows, Targets
from rooftile.ops.cross_entropy.scoring import score
from rooftile.ops.head import autograd as head
from rooftile.ops.head.chunks import PER_TOKEN_BYTES
from rooftile.ops.head.layer import Layer, Settings
from rooftile.ops.head.projection import Chunk, Span
from rooftile.ops.head.protocol import Form, Upstream
from rooftile.ops.logprobs.op import transforms
from rooftile.runtime.checks import is_dtensor
from rooftile.runtime.library import autocast_dtype

_VERSION = "1.20."
_OUTPUTS = {"log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"}
_Rows = tuple[Rows, Tensor | None, Tensor | None]


def patch_trl() -> None:
    """Make TRL's trainers, in this whole process, take log-probabilities from our fused head."""
    try:
        version = metadata.version("trl")
    except metadata.PackageNotFoundError:
        version = "none"
    if not version.startswith(_VERSION):
        raise RuntimeError(f"patch_trl needs TRL {_VERSION}x, got {version}: pip install 'trl=={_VERSION}*'")
    utils = import_module(_compat.TRL_HEAD_MODULE)
    current = getattr(utils, _compat.TRL_HEAD)
    if not isinstance(current, _Head):
        setattr(utils, _compat.TRL_HEAD, _Head(current))


def unpatch_trl() -> None:
    utils = import_module(_compat.TRL_HEAD_MODULE)
    current = getattr(utils, _compat.TRL_HEAD)
    if isinstance(current, _Head):
        setattr(utils, _compat.TRL_HEAD, current.original)


class _Head:
    def __init__(self, original: Any) -> None:
        self.original = original

    def apply(self, *args: Any) -> Any:
        hidden, weight, bias, tokens, temperature, _, softcap, logit_scale, outputs, *restrictions = args
        # ZeRO-3 takes a parameter away before backward, and only TRL's function fetches it again.
        sharded = hasattr(weight, _compat.ZERO3_MARK) or is_dtensor(weight)
        if sharded or any(x is not None for x in restrictions) or not set(outputs) <= _OUTPUTS:
            return self.original.apply(*args)
        backend = dispatch.select("linear_token_logprobs", hidden)
        options = transforms(-100, logit_scale, softcap, temperature)
        targets = checked_targets(hidden, len(weight), tokens, None, options, Shard())
        # A policy and an equal reference model must agree to the bit, whatever each is asked for and whichever trains.
        # So every call runs the same kernel on the same chunks.
        surprise = CrossEntropy(backend, targets, Extras(True, True), Reduction(), "entropy" in outputs)
        settings = Settings(backend, autocast_dtype(hidden), PER_TOKEN_BYTES)
        loss = _Statistics(surprise, "log_sum_sq_probs" in outputs, "mean_logits" in outputs)
        losses, entropy, log_sum_sq, mean, predictions = head.apply(loss, Layer(hidden, weight, bias), settings)
        is_top1 = predictions == tokens if "is_top1" in outputs else None
        return -losses, entropy if "entropy" in outputs else None, log_sum_sq, mean, is_top1, None


@head.chunk_loss("trl_statistics")
class _Statistics(NamedTuple):
    """Per-token cross entropy, with two more figures that TRL logs. Each costs one more pass over the logits."""

    surprise: CrossEntropy
    log_sum_sq_probs: bool
    mean_logits: bool

    def form(self) -> Form:
        return self.surprise.form()

    def allocate(self, like: Tensor, tokens: int) -> _Rows:
        rows = self.surprise.allocate(like, tokens)
        log_sum_sq, mean = (rows.losses.new_empty(tokens) if wanted else None for wanted in self[1:])
        return rows, log_sum_sq, mean

    def forward(self, chunk: Chunk) -> _Rows:
        rows, log_sum_sq, mean = self.surprise.forward(chunk), None, None
        assert isinstance(rows, Rows)
        (peak, log_total), (ignore_index, _, scale, cap, _, _) = rows.stats.unbind(1), self.surprise.targets.options

        def again(options: Options) -> Rows:
            targets = Targets(chunk.take(self.surprise.targets.labels), None, options)
            return score(self.surprise.backend, chunk.logits, targets, Extras())

        if self.log_sum_sq_probs:
            doubled = again(Options(ignore_index, 0.0, 2 * scale, cap and 2 * cap)).stats
            log_sum_sq = (doubled[:, 0] - 2 * peak) + (doubled[:, 1] - 2 * log_total)
        if self.mean_logits:
            # With full smoothing, the loss is the logsumexp less the mean logit.
            mean = peak + log_total - again(Options(ignore_index, 1.0, scale, cap)).losses
        return rows, log_sum_sq, mean

    def finish(self, span: Span, found: _Rows) -> _Rows:
        return found

    def backward(self, chunk: Chunk, rows: _Rows, upstream: Upstream) -> Tensor:
        return self.surprise.backward(chunk, rows[0], upstream)

    def outputs(self, rows: _Rows) -> tuple[Tensor | None, ...]:
        return rows[0].losses, rows[0].entropies, *rows[1:], rows[0].predictions
