"""The divergence between two heads, as TRL's distillation trainer asks for it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rooftile.distributed.vocabulary import Shard
from rooftile.integrations.trl.logprobs import first_rows
from rooftile.ops import dispatch
from rooftile.ops.divergence.arguments import Mixture, checked_targets
from rooftile.ops.divergence.linear import ChunkDivergence
from rooftile.ops.head import autograd as head
from rooftile.ops.head.layer import Layer, Settings
from rooftile.runtime import records
from rooftile.runtime.library import autocast_dtype

OP = "linear_divergence"


def compute(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float,
    student_logit_scale: float,
    student_final_logit_softcapping: float | None,
    teacher_logit_scale: float,
    teacher_final_logit_softcapping: float | None,
    vocab_size: int | None = None,
) -> tuple[Tensor, ...]:
    """Return each token's divergence and entropy. As in TRL, a head is multiplied in its hidden states' dtype."""
    student_weight, student_bias = first_rows(vocab_size, student_weight, student_bias)
    teacher_weight, teacher_bias = first_rows(vocab_size, teacher_weight, teacher_bias)
    of_student = student_logit_scale, student_final_logit_softcapping
    of_teacher = teacher_logit_scale, teacher_final_logit_softcapping
    mixture = Mixture(beta, temperature, None, None, -100, of_student, of_teacher)
    targets = checked_targets(student_hidden, (len(student_weight), len(teacher_weight)), None, mixture, Shard())
    dtype, backend = autocast_dtype(teacher_hidden), dispatch.select(OP, student_hidden)
    teacher = records.map_tensors(lambda x: x.detach().to(dtype), Layer(teacher_hidden, teacher_weight, teacher_bias))
    student, settings = (
        Layer(student_hidden, student_weight, student_bias),
        Settings(backend, autocast_dtype(student_hidden)),
    )
    return head.apply(ChunkDivergence(backend, teacher, targets, True, None), student, settings)


def obstacle(**_: Any) -> None:
    """Return None, since `compute` supports every call."""


def trials(sample: Callable[..., Tensor]) -> list[tuple[Any, ...]]:
    student, teacher = ((sample(5, width), sample(16, width), sample(16)) for width in (8, 4))
    return [(*student, *teacher, 0.3, 0.7, 1.2, 9.0, 0.8, 5.0, 12)]
