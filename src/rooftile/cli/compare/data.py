"""Read a user's data set, no further than training needs."""

import glob
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

from rooftile.cli.arguments import UsageError, first_line

#: A text, or a conversation as a list of messages.
Document = str | list[dict[str, Any]]


def documents(name: str, rows: Iterator[Any], tokenize: Callable[[Document], list[int]]) -> Iterator[list[int]]:
    """Each row's tokens, over and over. A row with nothing to predict is left out."""
    contents = (_content(row, f"row {number} of {name}") for number, row in enumerate(rows, 1))
    yield from cycle(tokens for tokens in map(tokenize, filter(None, contents)) if len(tokens) > 1)
    raise UsageError(f"{name} has no row with at least 2 tokens")


def read_rows(name: str, split: str, encoding: str | None) -> Iterator[Any]:
    """`name` is a JSONL file, or a data set's folder or name on the Hub."""
    from datasets import load_dataset

    if name.endswith((".json", ".jsonl")) and not Path(name).is_file():
        raise UsageError(f"there is no file {name}")
    from_file = {"path": "json", "data_files": glob.escape(name), "encoding": encoding or "utf-8"}
    try:
        yield from load_dataset(**from_file if Path(name).is_file() else {"path": name}, split=split, streaming=True)
    # Its readers raise errors of many unrelated classes.
    except Exception as error:
        advice = "; give its --encoding" * isinstance(error, UnicodeError)
        raise UsageError(f"cannot read --data {name}: {first_line(error)}{advice}") from error


def _content(row: dict[str, Any], place: str) -> Document | None:
    if not row.keys() & {"messages", "text"}:
        raise UsageError(f"{place} needs a `text` or `messages` column, and has {', '.join(row) or 'none'}")
    messages, text = row.get("messages"), row.get("text")
    if messages and not (isinstance(messages, list) and all(map(_is_message, messages))):
        raise UsageError(f"in {place}, `messages` must be a list of objects with a `role` and a `content`")
    if not (messages or text is None or isinstance(text, str)):
        raise UsageError(f"in {place}, `text` must be a string")
    return messages or text


def _is_message(message: Any) -> bool:
    # A call of a tool has no content.
    return isinstance(message, dict) and bool(message.get("role")) and bool(message.keys() & {"content", "tool_calls"})
