"""`linear_divergence`: both models' heads and the divergence, a chunk of tokens at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.distributed.vocabulary import Shard
from rooftile.ops import dispatch
from rooftile.ops.cross_entropy.loss import divided
from rooftile.ops.divergence import launches
from rooftile.ops.divergence import torch as in_pytorch
from rooftile.ops.divergence.arguments import Mixture, checked_divisor, checked_targets
from rooftile.ops.divergence.op import divergence_forward
from rooftile.ops.divergence.result import DivergenceResult
from rooftile.ops.divergence.rows import Rows, Targets, allocate_rows
from rooftile.ops.head import autograd as head
from rooftile.ops.head.layer import Layer, checked_layer, checked_settings, with_adapter
from rooftile.ops.head.projection import Chunk, Span
from rooftile.ops.head.protocol import Form, Upstream
from rooftile.runtime import checks, records
from rooftile.runtime.backends import Backend

_fill_gradient = dispatch.DIVERGENCE.filler(launches.backward, in_pytorch.backward)


def linear_divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    mask: Tensor | None = None,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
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
) -> Tensor | DivergenceResult:
    """`divergence` of two heads' logits, without holding either whole. Each head has its own hidden size and dtype.

    `lora` is the student's. It and the workspace's arguments are `linear_cross_entropy`'s.
    """
    student = checked_layer(student_hidden, student_weight, student_bias, _names("student"))
    teacher = checked_layer(teacher_hidden, teacher_weight, teacher_bias, _names("teacher"))
    shape, student = student_hidden.shape[:-1], with_adapter(student, lora, Shard())
    needed = *shape, teacher_hidden.shape[-1]
    checks.tensor("teacher_hidden", teacher_hidden, shape=needed, device=student_hidden.device)
    sides = (student_logit_scale, student_softcap), (teacher_logit_scale, teacher_softcap)
    mixture = Mixture(beta, temperature, labels, alpha, ignore_index, *sides)
    targets = checked_targets(student_hidden, (student.weight.shape[0], teacher.weight.shape[0]), mask, mixture)
    divisor = checked_divisor(student_hidden, targets.kept, reduction, normalizer)
    backend = dispatch.select("linear_divergence", student.input, teacher.input)
    settings = checked_settings(student, backend, max_workspace_bytes, accum_dtype, skip_ignored)
    chunk_loss = Divergence(backend, records.map_tensors(Tensor.detach, teacher), targets, reduction == "none", divisor)
    loss, entropies = head.apply(chunk_loss, student, settings)
    value: Tensor = loss.view(shape) if reduction == "none" else loss
    return DivergenceResult(value, entropies.view(shape)) if return_entropy else value


def _names(side: str) -> tuple[str, str, str]:
    return f"{side}_hidden", f"{side}_weight", f"{side}_bias"


@head.chunk_loss("linear_divergence")
class Divergence(NamedTuple):
    """Its outputs are the loss and the entropies."""

    backend: Backend
    teacher: Layer
    targets: Targets
    per_token: bool
    divisor: Tensor | None

    def form(self) -> Form:
        beside = self.teacher.weight.dtype.itemsize
        return Form(self.targets.kept[None], "token", self.per_token, 1, self.divisor, beside)

    def allocate(self, like: Tensor, tokens: int) -> Rows:
        return allocate_rows(like, tokens)

    def forward(self, chunk: Chunk) -> Rows:
        return divergence_forward(self.backend, *self._operands(chunk))

    def finish(self, span: Span, found: Rows) -> Rows:
        return found

    def backward(self, chunk: Chunk, rows: Rows, upstream: Upstream) -> Tensor:
        slope = divided(upstream.first, self.divisor)
        _fill_gradient(self.backend, chunk.logits, *self._operands(chunk), rows.stats, slope)
        return chunk.logits

    def outputs(self, rows: Rows) -> tuple[Tensor | None, ...]:
        return rows.losses if self.per_token else divided(rows.losses.sum(), self.divisor), rows.entropies

    def _operands(self, chunk: Chunk) -> tuple[Tensor, Tensor, Targets]:
        return chunk.logits, chunk.logits_beside(self.teacher), records.map_tensors(chunk.take, self.targets)
