"""The tokens of a user's data set, with an account of the rows that were read."""

from collections import Counter
from collections.abc import Iterator
from itertools import cycle

from rooftile.cli.arguments import UsageError
from rooftile.cli.compare import files, formats
from rooftile.cli.compare.models import Tokenize


class Data:
    def __init__(self, name: str, split: str, encoding: str, tokenize: Tokenize) -> None:
        self._name, self._rows, self._tokenize = name, files.read_rows(name, split, encoding), tokenize
        self._rows_by_format: Counter[str] = Counter()
        self._left_out: list[str] = []

    def documents(self) -> Iterator[list[int]]:
        """Yield each document's tokens, and start again at the end of the data set."""
        yield from cycle(self._read())
        raise UsageError(f"{self._name} has no row with at least 2 tokens")

    def account(self) -> str:
        """Describe how the rows that were read so far have been used or left out."""
        used = ", ".join(f"{count} as {name}" for name, count in self._rows_by_format.items())
        if not self._left_out:
            return used
        return f"{used}; {len(self._left_out)} left out for having under 2 tokens, the first at {self._left_out[0]}"

    def _read(self) -> Iterator[list[int]]:
        for place, row in self._rows:
            name, documents = formats.convert(row, place)
            try:
                usable = [tokens for tokens in map(self._tokenize, filter(None, documents)) if len(tokens) > 1]
            except UsageError as error:
                raise UsageError(f"at {place}, {error}") from error
            if usable:
                self._rows_by_format[name] += 1
            else:
                self._left_out.append(place)
            yield from usable
