"""Read a user's text in the encoding that they name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rooftile.cli.arguments import UsageError

_BYTE_ORDER_MARK = "\ufeff"


def read_text(path: Path, encoding: str) -> str:
    try:
        with decoding(str(path), encoding):
            return checked(path.read_text(encoding))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def decoding(name: str, encoding: str) -> Iterator[None]:
    """Turn a failure to decode the named file into a message."""
    try:
        yield
    except UnicodeError as error:
        advice = "give its --encoding, such as cp1252 or utf-16"
        raise UsageError(f"{name} is not {encoding} text ({error}): {advice}") from error


def checked(text: str) -> str:
    """Return the text without its byte order mark, and refuse one that holds NUL characters."""
    # UTF-16 that has no such mark is often valid UTF-8, with a NUL beside each letter.
    if "\0" in text:
        raise UnicodeError("it holds NUL characters")
    return text.removeprefix(_BYTE_ORDER_MARK)
