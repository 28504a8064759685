"""Helpers with which the commands check their arguments and their environment."""

import argparse
import importlib.util
from collections.abc import Callable
from pathlib import Path

import torch

from rooftile.ops import dispatch
from rooftile.runtime import devices


class UsageError(Exception):
    """An error that the user can fix. It is shown as one line, with no traceback."""


def integer(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= (value := int(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, got {text}")
        return value

    return number


def positive(text: str) -> float:
    """Parse a positive number. It must fit in fp32, since it may be passed to a kernel."""
    largest = torch.finfo(torch.float32).max
    if not 0 < (value := float(text)) <= largest:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most {largest:.2g}, got {text}")
    return value


def encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise argparse.ArgumentTypeError(f"must be a text encoding that Python knows, got {name}") from error
    return name


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UsageError(f"this command needs {', '.join(missing)}: pip install 'rooftile[{extra}]'")


def require_writable(path: Path) -> None:
    """Raise unless the path can be written. Call this before long work. An existing file keeps its content."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not path.exists()
        path.open("a").close()
        if is_new:
            path.unlink()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def checked_device() -> torch.device:
    """Return the device to run on, after checking that the ROOFTILE_* environment variables are valid for it."""
    device = devices.default_device()
    try:
        dispatch.backend_for("softmax", device)
        devices.profile_for(device)
    except (RuntimeError, ValueError) as error:
        raise UsageError(str(error)) from error
    return device
