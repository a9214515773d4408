"""The start of a config file, by which its kind is told."""

import json
from pathlib import Path


def file_head(file: Path) -> str | None:
    """None if it cannot be read, which its reader then reports."""
    try:
        with file.open("rb") as stream:
            head = stream.read(1 << 16)
    except OSError:
        return None
    return head.decode(json.detect_encoding(head), errors="ignore")
