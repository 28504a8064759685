"""What the commands share in reading their arguments and their environment."""

import argparse
import importlib.util
import math
from collections.abc import Callable
from typing import TypeVar

import torch

from rooftile.ops import dispatch
from rooftile.runtime import devices

N = TypeVar("N", int, float)


class UsageError(Exception):
    """A mistake that the user can mend. It is shown as one line."""


def positive(kind: Callable[[str], N]) -> Callable[[str], N]:
    def number(text: str) -> N:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
        return value

    return number


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UsageError(f"this command needs {', '.join(missing)}: pip install 'rooftile[{extra}]'")


def checked_device() -> torch.device:
    """The device to run on, once the ROOFTILE_* variables are known to work there."""
    device = devices.default_device()
    try:
        dispatch.backend_for("softmax", device)
        devices.profile_for(device)
    except (RuntimeError, ValueError) as error:
        raise UsageError(str(error)) from error
    return device
