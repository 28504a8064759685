"""Tokens' log-probabilities from a head, with the statistics that TRL's trainers ask for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from rooftile.distributed.vocabulary import Shard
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
from rooftile.runtime.library import autocast_dtype

_OUTPUTS = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
_Rows = tuple[Rows, Tensor | None, Tensor | None]


def compute(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: None,
    score_ids: None,
) -> tuple[Tensor | None, ...]:
    backend = dispatch.select("linear_token_logprobs", hidden)
    options = transforms(-100, logit_scale, final_logit_softcapping, temperature)
    labels = checked_targets(hidden, len(weight), targets, None, options, Shard())
    # A policy and an equal reference model must agree to the bit, whatever each is asked for and whichever trains.
    # So every call runs the same kernel on the same chunks.
    surprise = CrossEntropy(backend, labels, Extras(True, True), Reduction(), "entropy" in outputs)
    settings = Settings(backend, autocast_dtype(hidden), PER_TOKEN_BYTES)
    loss = _Statistics(surprise, "log_sum_sq_probs" in outputs, "mean_logits" in outputs)
    losses, entropy, log_sum_sq, mean, predictions = head.apply(loss, Layer(hidden, weight, bias), settings)
    is_top1 = predictions == targets if "is_top1" in outputs else None
    return -losses, entropy if "entropy" in outputs else None, log_sum_sq, mean, is_top1, None


def obstacle(*arguments: Any) -> str | None:
    outputs, support_ids, score_ids = arguments[-3:]
    if support_ids is not None or score_ids is not None:
        return "the call has a sampling mask or scored ids"
    unknown = sorted(set(outputs).difference(_OUTPUTS))
    return f"the call asks for {', '.join(unknown)}" if unknown else None


def trial_arguments(sample: Callable[..., Tensor]) -> tuple[Any, ...]:
    return sample(5, 8), sample(16, 8), sample(16), sample(5, 16).argmax(1), 0.7, 8, 9.0, 1.2, _OUTPUTS, None, None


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
