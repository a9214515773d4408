"""Turn the bytes of a user's file into text: UTF-8, UTF-16 or UTF-32, with or without a BOM."""

import json
from pathlib import Path


def encoding_of(start: bytes) -> str:
    """`start` is at least the first four bytes of a file, or all of a shorter one."""
    return json.detect_encoding(start)


def decoded(content: bytes, errors: str = "strict") -> str:
    return content.decode(encoding_of(content), errors)


def file_head(path: Path, byte_count: int = 1 << 16) -> str | None:
    """The start of a file, for recognising its format. None if the file cannot be read."""
    try:
        with path.open("rb") as file:
            return decoded(file.read(byte_count), "ignore")
    except OSError:
        return None
