"""Read a user's text file, whatever saved it."""

import codecs
import re
import unicodedata
from pathlib import Path

from rooftile.cli.arguments import UsageError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """The text, in NFC with plain newlines and no outer blank space, and the encoding that it was read in."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    encoding = encoding or _detect(data)
    if encoding is None:
        raise UsageError(f"{path} does not look like text; if it is, give its --encoding")
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise UsageError(f"--encoding {encoding} is not a text encoding that Python knows") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not valid {encoding}; give its --encoding") from error
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "")).strip().removesuffix("\x1a").rstrip()
    if "\0" in text:
        raise UsageError(f"{path} does not look like text; if it is, give its --encoding")
    if not text:
        raise UsageError(f"{path} is empty")
    return unicodedata.normalize("NFC", text), encoding


def _detect(data: bytes) -> str | None:
    from charset_normalizer import from_bytes

    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 and UTF-32 with no mark can pass for UTF-8, but their zero bytes give them away.
    if b"\0" in data:
        match = from_bytes(data, cp_isolation=["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]).best()
        return match.encoding if match else None
    if _decoded(data, "utf-8") is not None:
        return "utf-8"
    # Detection cannot tell the Latin code pages apart on little evidence, and Windows-1252 is by far the commonest.
    western = _decoded(data, "cp1252")
    if western is not None and _reads_as_western(western):
        return "cp1252"
    match = from_bytes(data).best()
    return match.encoding if match else None


def _decoded(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return None


def _reads_as_western(text: str) -> bool:
    """Other code pages, read as Windows-1252, give runs of accented letters, or symbols within words."""
    return re.search(r"[^\x00-\x7f]{4}|[A-Za-z][\xa1-\xac\xae-\xb3\xb5\xb6\xb8-\xbfŠŽŒŸ][a-z]", text) is None
