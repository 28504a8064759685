"""A plugin and not a conftest.py, which would hide the suite's own from the processes that import it by name."""

from collections import Counter
from functools import partial

import pytest
from accelerate.state import AcceleratorState, GradientState

from rooftile.integrations.transformers import activations, experts, head, mlp, norm, rotary

OPS = {
    "head": (head, ["linear_cross_entropy"]),
    "loss": (head, ["cross_entropy"]),
    "norm": (norm, ["rms_norm", "rms_norm_and_input", "add_rms_norm", "layer_norm", "add_layer_norm", "group_norm"]),
    "residual": (norm, ["add_rms_norm", "add_layer_norm"]),
    "activation": (activations, ["activate"]),
    "mlp": (mlp, ["swiglu", "geglu"]),
    "experts": (experts, ["moe"]),
    "rope": (rotary, ["rope", "normed_rope"]),
    "normed rope": (rotary, ["normed_rope"]),
}


@pytest.fixture
def calls(monkeypatch):
    """How often each part's op has run."""
    seen = Counter()

    def spy(part, function, *args, **kwargs):
        seen[part] += 1
        return function(*args, **kwargs)

    for part, (module, names) in OPS.items():
        for name in names:
            monkeypatch.setattr(module, name, partial(spy, part, getattr(module, name)))
    return seen


@pytest.fixture
def fresh_accelerate():
    """accelerate keeps the first precision that it is given for the whole process."""

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    yield
    reset()
