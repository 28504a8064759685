"""Turn a row of a data set, in any of the usual formats, into texts or conversations."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from rooftile.cli.arguments import UsageError

Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    #: More keywords for the chat template, from the row's `chat_template_kwargs`.
    template_options: dict[str, Any]


Document = str | Conversation

# Each format's name, and the columns that it needs, with the answer last. A row takes the first format that it fills.
_FORMATS = {
    "messages": ("messages",),
    "ShareGPT": ("conversations",),
    "text": ("text",),
    "preference": ("rejected", "chosen"),
    "prompt and completion": ("prompt", "completion"),
    "stepwise": ("prompt", "completions"),
    "Alpaca": ("instruction", "output"),
}
_NEEDED_COLUMNS = {name for columns in _FORMATS.values() for name in columns}
COLUMNS = _NEEDED_COLUMNS | {"input", "system", "history", "tools", "chat_template_kwargs"}
NEEDED = (
    "A row needs `text`, `messages` or `conversations`; or `prompt` and `completion`; or `chosen` and `rejected`; "
    "or `instruction` and `output`"
)
# TRL's converter renames ShareGPT's keys but not its speakers, which a chat template would not know.
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


class _BadRow(Exception):
    pass


def column(heading: str) -> str:
    return heading.strip().casefold()


def require_distinct(headings: Iterable[str], place: str) -> None:
    names = list(map(column, headings))
    if repeated := sorted(name for name in COLUMNS if names.count(name) > 1):
        raise UsageError(f"{place} has more than one `{repeated[0]}` column")


def convert(written: Any, place: str) -> tuple[str, list[Document]]:
    """Return the name of the row's format, and its documents: two for a preference, and none for an empty row."""
    if not isinstance(written, dict):
        raise UsageError(f"{place} must be an object with named columns. {NEEDED}")
    require_distinct(written, place)
    row = {column(heading): value for heading, value in written.items() if value is not None}
    # In ShareGPT's form of a preference, `conversations` is the prompt and each answer is one message.
    if "conversations" in row and all(isinstance(row.get(key), dict) for key in ("chosen", "rejected")):
        row |= {"prompt": row.pop("conversations"), "chosen": [row["chosen"]], "rejected": [row["rejected"]]}
    if not (fitting := [name for name, columns in _FORMATS.items() if row.keys() >= set(columns)]):
        if _NEEDED_COLUMNS & set(map(column, written)) and not _NEEDED_COLUMNS & row.keys():
            return "text", []
        filled = ", ".join(heading for heading, value in written.items() if value is not None)
        raise UsageError(f"{place} has {filled or 'no column'}. {NEEDED}")
    # A table of mixed formats has empty cells in the columns of the other formats.
    name = next((name for name in fitting if row[_FORMATS[name][-1]] not in ("", [])), None)
    name = name or next((name for name in fitting if row[_FORMATS[name][0]]), fitting[0])
    try:
        return name, _documents(name, row)
    except _BadRow as error:
        raise UsageError(f"in {place}, {error}") from error


def _documents(name: str, row: dict[str, Any]) -> list[Document]:
    match name:
        case "messages" | "ShareGPT":
            (key,) = _FORMATS[name]
            return [_conversation(_messages(_decoded(row, key, list), key), row)] if row[key] else []
        case "text":
            return [_string(row["text"], "`text`")]
        case "preference":
            return [_answered(row, "chosen"), _answered(row, "rejected")]
        case "prompt and completion":
            return [_answered(row, "completion")]
        case "stepwise":
            parts = [row["prompt"], *_decoded(row, "completions", list)]
            return ["\n".join(_string(part, "`prompt` and each of `completions`") for part in parts)]
    history = [turn for pair in _decoded(row, "history", list) for turn in (pair if isinstance(pair, list) else [pair])]
    parts = [("`system`", row.get("system", "")), *(("each turn of `history`", turn) for turn in history)]
    parts += [(f"`{key}`", row.get(key, "")) for key in ("instruction", "input", "output")]
    return ["\n\n".join(filter(None, (_string(value, what) for what, value in parts)))]


def _answered(row: dict[str, Any], key: str) -> Document:
    """Return the row's prompt, if it has one, followed by the answer in the named column."""
    prompt, answer = row.get("prompt", ""), row[key]
    if not (isinstance(prompt, list) or isinstance(answer, list)):
        return _string(prompt, "`prompt`") + _string(answer, f"`{key}`")
    if isinstance(answer, str):
        answer = [{"role": "assistant", "content": answer}]
    answer = _messages(answer, key)
    if isinstance(prompt, str):
        # Some preference sets give the prompt as a string, and again as a turn of both answers.
        repeated = not prompt or any(message.get("content") == prompt for message in answer)
        prompt = [] if repeated else [{"role": "user", "content": prompt}]
    return _conversation(_messages(prompt, "prompt") + answer, row)


def _conversation(messages: list[Message], row: dict[str, Any]) -> Conversation:
    if row.get("system") and not any(message["role"] == "system" for message in messages):
        messages = [{"role": "system", "content": _string(row["system"], "`system`")}, *messages]
    return Conversation(messages, _decoded(row, "tools", list) or None, _decoded(row, "chat_template_kwargs", dict))


def _messages(value: Any, key: str) -> list[Message]:
    from trl.data_utils import maybe_convert_to_chatml

    messages = maybe_convert_to_chatml({"messages": value})["messages"]
    if not (isinstance(messages, list) and all(map(_is_message, messages))):
        raise _BadRow(f"`{key}` must be a list of objects with a `role` and a `content`, or a `from` and a `value`")
    for message in messages:
        message["role"] = _ROLES.get(message["role"], message["role"])
        if message.get("content") is not None:
            message["content"] = _content(message["content"])
    return messages


def _is_message(message: Any) -> bool:
    # A call of a tool has no content.
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    return has_role and bool(message.keys() & {"content", "tool_calls"})


def _content(content: Any) -> str:
    """Join content that is in parts, since most text models' chat templates would drop a list or print its brackets."""
    if not isinstance(content, list):
        return _string(content, "a message's `content`")
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise _BadRow("a message has a part that is not of type `text`, and this command trains on text alone")
    return "".join(_string(part.get("text"), "a part's `text`") for part in content)


def _string(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise _BadRow(f"{what} must be a string, and is {value!r:.40}")
    return value


def _decoded(row: dict[str, Any], key: str, kind: type) -> Any:
    """Return the row's list or object in this column, which a table may store as a string of JSON."""
    value = row.get(key) or kind()
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise _BadRow(f"`{key}` is a string that is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise _BadRow(f"`{key}` must be {'a list' if kind is list else 'an object'}, and is {value!r:.40}")
    return value
