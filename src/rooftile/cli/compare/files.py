"""Read the rows of a user's data set as they are written, no further than training needs.

`datasets` finds the files, unpacks them and decodes them. Its JSON and CSV readers infer a type for each column, which
turns "007" into 7 and a date into a datetime, so those formats are parsed here from its lines.
"""

import csv
import glob
import json
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from rooftile.cli.arguments import UsageError, first_line
from rooftile.cli.compare import formats, text

#: Pairs of a row's location, as a message words it, and the row.
Rows = Iterator[tuple[str, Any]]

_KINDS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".tsv": "csv", ".txt": "text", ".parquet": "parquet"}
# No text holds this delimiter, so the commas in a table of one column are part of its text.
_NO_DELIMITER = "\0"
_LONGEST_CELL = 2**31 - 1


def read_rows(name: str, split: str, encoding: str) -> Rows:
    """Yield the rows of `name`, which is a file, a data set's folder, or a data set's name on the Hub."""
    try:
        yield from _file(name, split, encoding) if Path(name).is_file() else _data_set(name, split, encoding)
    except UsageError:
        raise
    # The readers of `datasets` raise errors of many unrelated classes.
    except Exception as error:
        raise UsageError(f"cannot read --data {name}: {first_line(error)}") from error


def _file(name: str, split: str, encoding: str) -> Rows:
    from datasets import load_dataset

    if split != "train":
        raise UsageError(f"{name} is a single file, so it has no split {split}")
    if not Path(name).stat().st_size:
        raise UsageError(f"{name} is empty")
    # A compressed file has two suffixes.
    kind = next((_KINDS[x] for x in reversed(Path(name.lower()).suffixes[-2:]) if x in _KINDS), "json")
    if kind == "parquet":
        return _typed(name, load_dataset(kind, data_files=glob.escape(name), split=split, streaming=True))
    return _PARSERS[kind](name, _lines(name, encoding))


def _data_set(name: str, split: str, encoding: str) -> Rows:
    from datasets import load_dataset_builder

    if Path(name.lower()).suffix in _KINDS and not Path(name).exists():
        raise UsageError(f"there is no file {name}")
    builder = load_dataset_builder(name)
    if builder.name not in _PARSERS or getattr(builder.config, "field", None):
        return _typed(name, builder.as_streaming_dataset(split))
    if split not in (files := builder.config.data_files):
        raise UsageError(f"{name} has no split {split}, only {', '.join(map(str, files))}")
    return chain.from_iterable(_PARSERS[builder.name](file, _lines(file, encoding)) for file in files[split])


def _typed(name: str, rows: Any) -> Rows:
    """Yield the rows of a format that stores its own types, as Parquet does."""
    for number, row in enumerate(rows, 1):
        yield f"row {number} of {name}", {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Drop the null keys that a typed format adds, so that all its messages and tool calls have the same keys."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _lines(file: str, encoding: str) -> Iterator[str]:
    from datasets import load_dataset

    options = {"data_files": glob.escape(file), "encoding": encoding, "keep_linebreaks": True}
    with text.decoding(file, encoding):
        for row in load_dataset("text", **options, split="train", streaming=True):
            yield text.checked(row["text"])


def _peek(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Return the first line that is not blank, and all the lines from the start."""
    seen = []
    for line in lines:
        seen.append(line)
        if line.strip():
            return line.strip(), chain(seen, lines)
    return "", iter(())


def _text_rows(name: str, lines: Iterator[str]) -> Rows:
    first, lines = _peek(lines)
    # JSONL is often saved as .txt, and its braces and keys are not what the user means to train on.
    if first.startswith('{"'):
        return _json_rows(name, lines)
    return ((f"line {n} of {name}", {"text": x.removesuffix("\n")}) for n, x in enumerate(lines, 1) if x.strip())


def _json_rows(name: str, lines: Iterator[str]) -> Rows:
    """Parse a file that has an object on each line, or is one array, or one object."""
    first, lines = _peek(lines)
    if not first or (first.startswith("{") and first.endswith("}")):
        return ((f"line {n} of {name}", _parse_json(name, x.rstrip(), n)) for n, x in enumerate(lines, 1) if x.strip())
    whole = _parse_json(name, "".join(lines).rstrip(), 1)
    rows = ({"text": row} if isinstance(row, str) else row for row in (whole if isinstance(whole, list) else [whole]))
    return ((f"row {number} of {name}", row) for number, row in enumerate(rows, 1))


def _parse_json(name: str, source: str, first_line_number: int) -> Any:
    try:
        return json.loads(source)
    except json.JSONDecodeError as error:
        place = f"line {first_line_number + error.lineno - 1} of {name}"
        advice = "" if ".json" in name.lower() else f". The file's suffix gives its format: {', '.join(_KINDS)}"
        raise UsageError(f"{place} is not valid JSON: {error.msg}: column {error.colno}{advice}") from error


def _csv_rows(name: str, lines: Iterator[str]) -> Rows:
    first, lines = _peek(lines)
    if not first:
        return

    def known_columns(delimiter: str) -> int:
        return sum(formats.column(x) in formats.COLUMNS for x in next(csv.reader([first], delimiter=delimiter)))

    delimiter = max((_NO_DELIMITER, *(x for x in ",;\t" if x in first)), key=known_columns)
    if not known_columns(delimiter):
        raise UsageError(f"the first line of {name} must name its columns, and is {first[:80]!r}. {formats.NEEDED}")
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    header: list[str] = []
    try:
        for cells in reader:
            place = f"line {reader.line_num} of {name}"
            if not any(map(str.strip, cells)):
                continue
            if not header:
                header = cells
                formats.require_distinct(header, place)
            elif len(cells) < len(header) or any(cells[len(header) :]):
                counts = f"{len(cells)} cells, and its header has {len(header)}"
                raise UsageError(f"{place} has {counts}: quote a cell that holds {delimiter!r} or a line break")
            else:
                yield place, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        advice = "a quoted cell must end with a quote, and double those inside it"
        raise UsageError(f"line {reader.line_num} of {name} is not valid CSV ({error}): {advice}") from error


_PARSERS: dict[str, Callable[[str, Iterator[str]], Rows]] = {"json": _json_rows, "csv": _csv_rows, "text": _text_rows}
