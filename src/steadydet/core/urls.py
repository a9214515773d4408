"""Tell a URL from a path."""

import re
from typing import TypeGuard

_SCHEME = re.compile(r"[A-Za-z][\w+.-]+://")  # One letter would be a Windows drive.


def is_url(value: object) -> TypeGuard[str]:
    """Only a string can be a URL, because a Path collapses the two slashes."""
    return isinstance(value, str) and bool(_SCHEME.match(value))
