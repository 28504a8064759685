"""`linear_divergence`: both models' heads and the divergence, a chunk of tokens at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops import dispatch
from rooftile.ops.cross_entropy.loss import divided
from rooftile.ops.divergence import top_k
from rooftile.ops.divergence.arguments import DISTANCE, Mixture, checked_divisor, checked_targets, require_same_shard
from rooftile.ops.divergence.result import DivergenceResult
from rooftile.ops.divergence.rows import DivergenceRows, DivergenceTargets, allocate_rows
from rooftile.ops.divergence.scoring import score, write_gradient
from rooftile.ops.head import autograd as head
from rooftile.ops.head.form import Form
from rooftile.ops.head.layer import Layer, checked_layer, checked_settings, with_adapter
from rooftile.ops.head.projection import Chunk, Span
from rooftile.ops.head.protocol import ChunkLoss, Upstream
from rooftile.runtime import checks, records
from rooftile.runtime.backends import Backend


def linear_divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor | None = None,
    teacher_weight: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    teacher_top_k: tuple[Tensor, Tensor] | None = None,
    lora: tuple[Any, ...] | None = None,
    max_workspace_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
    skip_ignored: bool = True,
    beta: float = 0.0,
    temperature: float = 1.0,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    labels: Tensor | None = None,
    alpha: float | None = None,
    ignore_index: int = -100,
    student_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    return_entropy: bool = False,
    process_group: Any = None,
    vocab_start: int | None = None,
) -> Tensor | DivergenceResult:
    """Compute `divergence` of two heads' logits, without holding either whole.

    Each head has its own hidden size and dtype. `lora` applies to the student's head. `lora` and the workspace's
    arguments are as in `linear_cross_entropy`.

    Args:
        teacher_top_k: In place of the teacher's head, its (logprobs, ids) for each token's likeliest classes, both
            (..., k) and already at `temperature`. All other classes count as one. A negative id is padding.
    """
    hidden, student, shard = _head("student", student_hidden, student_weight, student_bias, process_group, vocab_start)
    student = with_adapter(student, lora, shard)
    shape, classes, each = hidden.shape[:-1], student.weight.shape[0], reduction == "none"
    sides = (student_logit_scale, student_softcap), (teacher_logit_scale, teacher_softcap)
    mixture, teacher = Mixture(beta, temperature, labels, alpha, ignore_index, *sides), None
    if teacher_top_k is None:
        given, teacher, other = _head(
            "teacher", teacher_hidden, teacher_weight, teacher_bias, process_group, vocab_start
        )
        checks.tensor("teacher_hidden", given, shape=(*shape, given.shape[-1]), device=hidden.device)
    elif any(x is not None for x in (teacher_hidden, teacher_weight, teacher_bias)) or sides[1] != (1, None):
        raise ValueError("teacher_top_k takes the place of all the teacher's other arguments")
    elif shard.group or shard.mesh:
        raise ValueError("teacher_top_k needs the student's whole vocabulary, and not a shard")
    targets = checked_targets(
        hidden, (classes, classes if teacher is None else len(teacher.weight)), mask, mixture, shard
    )
    divisor = checked_divisor(hidden, targets.kept, reduction, shard.local("normalizer", normalizer))
    backend = dispatch.select("linear_divergence", student.input, teacher and teacher.input)
    settings = checked_settings(student, backend, max_workspace_bytes, accum_dtype, skip_ignored)
    chunk_loss: ChunkLoss
    if teacher is None:
        logprobs, ids = top_k.checked(teacher_top_k, hidden, classes)
        chunk_loss = top_k.TopK(backend, logprobs, ids, targets, each, divisor, bool(return_entropy))
    else:
        require_same_shard(shard, other)
        chunk_loss = ChunkDivergence(backend, records.map_tensors(Tensor.detach, teacher), targets, each, divisor)
    loss, entropies = head.apply(chunk_loss, student, settings)
    value: Tensor = loss.view(shape) if each else loss
    return shard.results(DivergenceResult(value, entropies.view(shape)) if return_entropy else value)


def linear_tvd(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor | None = None,
    teacher_weight: Tensor | None = None,
    mask: Tensor | None = None,
    **options: Any,
) -> Tensor | DivergenceResult:
    """Compute `linear_divergence` with the total variation distance, `sum(|p - q|) / 2`, as each token's loss.

    It takes all that function's keywords but `beta`.
    """
    heads = student_hidden, student_weight, teacher_hidden, teacher_weight
    return linear_divergence(*heads, mask, beta=DISTANCE, **options)


def _head(side: str, hidden: Any, weight: Any, bias: Any, *sharding: Any) -> tuple[Tensor, Layer, vocabulary.Shard]:
    """Return the student's or teacher's hidden states in their original shape, its local head, and its `Shard`."""
    hidden, weight, bias, shard = vocabulary.split_head(hidden, weight, bias, *sharding)
    return hidden, checked_layer(hidden, weight, bias, (f"{side}_hidden", f"{side}_weight", f"{side}_bias")), shard


@head.chunk_loss("linear_divergence")
class ChunkDivergence(NamedTuple):
    """The divergence as a loss for the fused head. Its outputs are the loss and the student's entropies."""

    backend: Backend
    teacher: Layer
    targets: DivergenceTargets
    per_token: bool
    divisor: Tensor | None

    def form(self) -> Form:
        beside = self.teacher.weight.dtype.itemsize
        return Form(
            self.targets.kept[None], "token", self.per_token, 1, self.divisor, beside, False, self.targets.group
        )

    def allocate(self, like: Tensor, tokens: int) -> DivergenceRows:
        return allocate_rows(like, tokens)

    def forward(self, chunk: Chunk) -> DivergenceRows:
        return score(self.backend, *self._operands(chunk))

    def finish(self, span: Span, found: DivergenceRows) -> DivergenceRows:
        return found

    def backward(self, chunk: Chunk, rows: DivergenceRows, upstream: Upstream) -> Tensor:
        slope = divided(upstream.first, self.divisor)
        write_gradient(self.backend, chunk.logits, *self._operands(chunk), rows.stats, slope)
        return chunk.logits

    def outputs(self, rows: DivergenceRows) -> tuple[Tensor | None, ...]:
        return rows.losses if self.per_token else divided(rows.losses.sum(), self.divisor), rows.entropies

    def _operands(self, chunk: Chunk) -> tuple[Tensor, Tensor, DivergenceTargets]:
        return chunk.logits, chunk.logits_beside(self.teacher), records.map_tensors(chunk.take, self.targets)
