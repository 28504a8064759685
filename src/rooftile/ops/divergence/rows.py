"""What the divergence's forward and backward passes take and give, for each row of logits."""

from typing import Literal, NamedTuple

from torch import Tensor

from rooftile.runtime import checks
from rooftile.runtime.library import compute_dtype

#: What forward leaves for backward. For the student and then the teacher, the largest logit and the log of the sum of
#: exponentials below it; the mean under the student of its own log-ratio; and that log of a sum at temperature 1.
STATS = 6
#: Past this log-ratio, the smaller probability no longer shows in a mixture in fp32.
LARGEST_GAP = 80.0


class Transform(NamedTuple):
    """Logits are multiplied by `scale`, and then softly capped. Both already hold the temperature."""

    scale: float
    cap: float | None


class DivergenceTargets(NamedTuple):
    #: (rows,), as are the labels.
    kept: Tensor
    labels: Tensor | None
    student: Transform
    teacher: Transform
    #: None stands for the total variation distance.
    beta: float | None
    temperature: float
    #: Cross entropy's share of the loss.
    alpha: float
    #: Those of a `vocabulary.Shard`.
    group: str = ""
    vocab_start: int = 0

    def check_labels(self, classes: int) -> None:
        """It looks at values, so it belongs inside an operator, where no compiler traces it."""
        if self.labels is not None and not self.group:
            checks.require((self.labels >= 0) & (self.labels < classes), IndexError, "a label is not among the classes")

    @property
    def shares(self) -> tuple[float, float]:
        """The weights of the two means that make up the loss: that under the student, and that under the teacher."""
        if self.beta is None:
            return 1.0, 1.0
        return (self.beta, 1 - self.beta) if self.beta in (0, 1) else (1 - self.beta, self.beta)

    @property
    def kind(self) -> Literal["distance", "forward", "reverse", "near student", "near teacher"]:
        """The distance, one of the two KLs, or else the side that has the larger share of the mixture."""
        if self.beta is None:
            return "distance"
        if self.beta in (0, 1):
            return "reverse" if self.beta else "forward"
        return "near student" if self.beta <= 0.5 else "near teacher"


class DivergenceRows(NamedTuple):
    """All are zero for a row that is not kept."""

    losses: Tensor
    entropies: Tensor
    stats: Tensor


def allocate_rows(like: Tensor, rows: int) -> DivergenceRows:
    return DivergenceRows(
        *[like.new_empty(shape, dtype=compute_dtype(like.dtype)) for shape in (rows, rows, (rows, STATS))]
    )
