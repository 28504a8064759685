"""Choosing the documents that the layers compute for a batch. Spans that begin alike can share their first ones."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from rooftile.layer.arrays import Integers, np
from rooftile.layer.survey import Span

#: A shorter run of common tokens is not worth a document of its own.
SHORTEST = 16
#: If prefixes are cut at multiples of this, attention's forward gives the bits that it gives with no sharing.
EXACT_MULTIPLE = 64
# Sharing must save this share of the work.
_LEAST_GAIN = 0.05
# For each channel of the hidden states, this many pairs of a query and a key take as long as one token's matmuls.
_OUR_PAIRS, _VENDOR_PAIRS = 3, 5


class Document(NamedTuple):
    #: Each place in the flattened batch at which these tokens begin.
    starts: list[int]
    size: int
    #: The number of the document that this one continues, and the count of the tokens before it on that path.
    parent: int = -1
    offset: int = 0


def apart(spans: Sequence[Span]) -> list[Document]:
    return [Document([start], stop - start) for start, stop in spans]


def shared(spans: Sequence[Span], identities: Integers, multiple: int = 1) -> list[Document]:
    """Give each common prefix one document, which those that follow it have as their parent."""
    tokens, documents, pending = identities.ravel(), list[Document](), [(spans, -1, 0)]
    for branches, parent, offset in pending:
        for group in _beginning_alike(branches, tokens, max(SHORTEST, multiple)):
            size = group[0][1] - group[0][0] if len(group) == 1 else _common(group, tokens) // multiple * multiple
            if rest := [(start + size, stop) for start, stop in group if stop > start + size]:
                pending.append((rest, len(documents), offset + size))
            documents.append(Document([start for start, _ in group], size, parent, offset))
    return documents


def _beginning_alike(spans: Sequence[Span], tokens: Integers, size: int) -> list[list[Span]]:
    groups: dict[Hashable, list[Span]] = {}
    for start, stop in spans:
        beginning = tokens[start : start + size].tobytes() if stop - start >= size else start
        groups.setdefault(beginning, []).append((start, stop))
    return list(groups.values())


def _common(spans: list[Span], tokens: Integers) -> int:
    first, size = spans[0][0], min(stop - start for start, stop in spans)
    for start, _ in spans[1:]:
        if (differs := tokens[start : start + size] != tokens[first : first + size]).any():
            size = int(differs.argmax())
    return size


def count(documents: Sequence[Document]) -> int:
    return sum(x.size for x in documents)


def is_shared(documents: Sequence[Document]) -> bool:
    return any(len(x.starts) > 1 for x in documents)


def sharing_pays(documents: Sequence[Document], width: int, instead_of_vendor: bool) -> bool:
    """Rows with no mask would get the vendor's attention, which is faster than ours."""
    ours, theirs = width * _OUR_PAIRS, width * (_VENDOR_PAIRS if instead_of_vendor else _OUR_PAIRS)
    pairs = [x.size * (x.offset + x.size / 2) for x in documents]
    once = sum(x.size + seen / ours for x, seen in zip(documents, pairs, strict=True))
    each_time = sum(len(x.starts) * (x.size + seen / theirs) for x, seen in zip(documents, pairs, strict=True))
    return once < (1 - _LEAST_GAIN) * each_time


def places(documents: Sequence[Document]) -> Integers:
    """Return a place in the flattened batch for each of the documents' tokens, end to end."""
    return np.concatenate([np.arange(x.starts[0], x.starts[0] + x.size) for x in documents])


def sources(documents: Sequence[Document], positions: int) -> Integers:
    """Return the number of the token that stands for each of the batch's positions, or for none their count."""
    found, first = np.full(positions, count(documents)), 0
    for starts, size, *_ in documents:
        for start in starts:
            found[start : start + size] = np.arange(first, first + size)
        first += size
    return found
