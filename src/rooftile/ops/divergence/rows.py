"""The per-row inputs and outputs of the divergence's forward and backward passes."""

from typing import Literal, NamedTuple

from torch import Tensor

from rooftile.runtime import checks
from rooftile.runtime.library import compute_dtype

#: The count of statistics that forward saves for each row. They are, in order: the student's largest logit and
#: log(sum(exp(logit - largest))); the same two for the teacher; the mean of the student's log-ratio under its own
#: distribution; and the student's log-sum at temperature 1.
STATS = 6
#: Beyond this log-ratio, the smaller probability no longer affects a mixture in fp32.
LARGEST_GAP = 80.0


class Transform(NamedTuple):
    """Logits are multiplied by `scale` and then softcapped at `cap`. Both are already divided by the temperature."""

    scale: float
    cap: float | None


class DivergenceTargets(NamedTuple):
    #: (rows,): False for a masked or ignored token. `labels` has the same shape.
    kept: Tensor
    labels: Tensor | None
    student: Transform
    teacher: Transform
    #: None stands for the total variation distance.
    beta: float | None
    temperature: float
    #: Cross entropy's share of the loss.
    alpha: float
    #: The process group's name and this rank's first class, from a `vocabulary.Shard`.
    group: str = ""
    vocab_start: int = 0

    def check_labels(self, classes: int) -> None:
        """Check the labels' range. This reads values, so call it inside an operator, where no compiler traces it."""
        if self.labels is not None and not self.group:
            checks.require((self.labels >= 0) & (self.labels < classes), IndexError, "a label is not among the classes")

    @property
    def shares(self) -> tuple[float, float]:
        """Return the weights of the loss's two terms: the expectations under the student and under the teacher."""
        if self.beta is None:
            return 1.0, 1.0
        return (self.beta, 1 - self.beta) if self.beta in (0, 1) else (1 - self.beta, self.beta)

    @property
    def kind(self) -> Literal["distance", "forward", "reverse", "near student", "near teacher"]:
        """Return which formula to use: the distance, one of the two KLs, or a mixture named for its larger part."""
        if self.beta is None:
            return "distance"
        if self.beta in (0, 1):
            return "reverse" if self.beta else "forward"
        return "near student" if self.beta <= 0.5 else "near teacher"


class DivergenceRows(NamedTuple):
    """Forward's results for each row. All are zero for a masked or ignored token."""

    losses: Tensor
    entropies: Tensor
    stats: Tensor


def allocate_rows(like: Tensor, rows: int) -> DivergenceRows:
    return DivergenceRows(
        *[like.new_empty(shape, dtype=compute_dtype(like.dtype)) for shape in (rows, rows, (rows, STATS))]
    )
