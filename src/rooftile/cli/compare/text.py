"""Read a user's text file."""

from pathlib import Path

from rooftile.cli.arguments import UsageError

# The only Latin code page is Windows-1252, which would otherwise often be taken for one of its rarer neighbours.
_ENCODINGS = [
    *("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
    *("cp1252", "cp1251", "koi8_r", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "cp950"),
]


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """The text, and the encoding that it was read in."""
    from charset_normalizer import from_path

    try:
        if not encoding:
            if (match := from_path(path, cp_isolation=_ENCODINGS).best()) is None:
                raise UsageError(f"{path} does not look like text; if it is, give its --encoding")
            encoding = match.encoding
        return path.read_text(encoding).removeprefix("\ufeff"), encoding
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except LookupError as error:
        raise UsageError(f"--encoding {encoding} is not a text encoding that Python knows") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not valid {encoding}; give its --encoding") from error
