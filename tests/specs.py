"""The ops that the shared suite runs. A new op adds a row."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from harness import labels, randn

import rooftile
from rooftile.ops.cross_entropy import reference as cross_entropy


class Spec(NamedTuple):
    function: Callable
    reference: Callable
    # (leading shape, width, dtype) -> tensor arguments by name
    inputs: Callable


def logits(rows, classes, dtype):
    return {"input": randn(*rows, classes, dtype=dtype, scale=3), "target": labels(rows, classes)}


def head(rows, classes, dtype, hidden=40, bias=False):
    inputs = {
        "input": randn(*rows, hidden, dtype=dtype),
        "linear_weight": randn(classes, hidden, dtype=dtype, scale=2 / hidden**0.5),
        "target": labels(rows, classes),
    }
    return inputs | ({"linear_bias": randn(classes, dtype=dtype)} if bias else {})


def spec(name, module, inputs, **options):
    return Spec(partial(getattr(rooftile, name), **options), partial(getattr(module, name), **options), inputs)


SPECS = {
    "cross_entropy": spec("cross_entropy", cross_entropy, logits),
    "cross_entropy-none": spec("cross_entropy", cross_entropy, logits, reduction="none", z_loss=0.01),
    "linear_cross_entropy": spec("linear_cross_entropy", cross_entropy, head),
    "linear_cross_entropy-none": spec(
        "linear_cross_entropy", cross_entropy, partial(head, bias=True), reduction="none"
    ),
}
