"""A plugin and not a conftest.py, which would hide the suite's own from the processes that import it by name."""

import pytest
from accelerate.state import AcceleratorState, GradientState

import rooftile


@pytest.fixture
def fresh_accelerate():
    """accelerate keeps the first precision that it is given for the whole process."""

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    yield
    reset()


@pytest.fixture
def trl_restored():
    yield
    rooftile.unpatch_trl()
