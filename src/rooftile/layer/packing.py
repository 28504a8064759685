"""Splitting a batch into the documents that the layers compute. A common prefix can become one shared document."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from rooftile.layer.arrays import Integers, np
from rooftile.layer.survey import Span

#: A shorter run of common tokens is not worth a document of its own.
SHORTEST = 16
#: If prefixes are cut at multiples of this, attention's forward is bitwise equal to a run without sharing.
EXACT_MULTIPLE = 64
# Sharing must save this share of the work.
_LEAST_GAIN = 0.05
# One token's matmuls take as long as this many query-key pairs times the hidden size: in our attention, and in the
# vendor's.
_OUR_PAIRS, _VENDOR_PAIRS = 3, 5


class Document(NamedTuple):
    #: Each position in the flattened batch at which these tokens begin. A shared prefix has several.
    starts: list[int]
    size: int
    #: The index of the document that this one continues, or -1, and the count of tokens in all its ancestors.
    parent: int = -1
    offset: int = 0


def apart(spans: Sequence[Span]) -> list[Document]:
    return [Document([start], stop - start) for start, stop in spans]


def shared(spans: Sequence[Span], identities: Integers, multiple: int = 1) -> list[Document]:
    """Return a tree of documents in which each common prefix appears once, as the parent of its continuations."""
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
    """Whether sharing prefixes saves enough time.

    `instead_of_vendor` says that the unshared rows have no mask, and so would get the vendor's faster attention.
    """
    ours, theirs = width * _OUR_PAIRS, width * (_VENDOR_PAIRS if instead_of_vendor else _OUR_PAIRS)
    pairs = [x.size * (x.offset + x.size / 2) for x in documents]
    once = sum(x.size + seen / ours for x, seen in zip(documents, pairs, strict=True))
    each_time = sum(len(x.starts) * (x.size + seen / theirs) for x, seen in zip(documents, pairs, strict=True))
    return once < (1 - _LEAST_GAIN) * each_time


def places(documents: Sequence[Document]) -> Integers:
    """Return each packed token's index in the flattened batch."""
    return np.concatenate([np.arange(x.starts[0], x.starts[0] + x.size) for x in documents])


def sources(documents: Sequence[Document], positions: int) -> Integers:
    """Return the packed token's index for each position of the batch. A position with none gets the token count."""
    found, first = np.full(positions, count(documents)), 0
    for starts, size, *_ in documents:
        for start in starts:
            found[start : start + size] = np.arange(first, first + size)
        first += size
    return found
