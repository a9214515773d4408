"""Tell a URL from a path, and keep a URL's secrets out of what is stored or shown."""

import re
from typing import Any, TypeGuard
from urllib.parse import quote

_SCHEME = r"[A-Za-z][\w+.-]+://"  # One letter would be a Windows drive.
_URL_IN_TEXT = re.compile(rf"""\b{_SCHEME}[^\s"<>\\]*[^\s"<>\\'.,:;)]""")
_USER = re.compile(r"(?<=://)([^/?]*|[^/?:]*:(?!\d+/)[^?]*)@")  # A password may hold a slash.
_AZURE_CONTAINER = re.compile(r"(abfs|wasb|az)s?://[^/:]*@")  # This @ follows no user's name.
_WEB_QUERY = re.compile(r"(?<!\?)\?(?!\?|-of-).*|#.*")  # Shard patterns hold question marks too.
_OTHER_QUERY = re.compile(r"\?[^?/]*=.*")


def is_url(value: object) -> TypeGuard[str]:
    """Only a string can be a URL, because a Path collapses the two slashes."""
    return isinstance(value, str) and bool(re.match(_SCHEME, value))


def escaped(value: Any) -> Any:
    """A web address with its spaces and quotes escaped, so that a text shows where it ends."""
    is_web = is_url(value) and value.startswith("http")
    return quote(value, safe="%/:=&?~#+!$,;'@()*[]") if is_web else value


def without_secrets(value: Any) -> Any:
    """A copy of a text, list or dict, in which no URL has a user, a password or a query."""
    if isinstance(value, dict):
        return {key: without_secrets(member) for key, member in value.items()}
    if isinstance(value, list):
        return [without_secrets(member) for member in value]
    if not (isinstance(value, str) and "://" in value):
        return value
    return _URL_IN_TEXT.sub(lambda url: _bare(url[0]), value)


def _bare(url: str) -> str:
    if not _AZURE_CONTAINER.match(url):
        url = _USER.sub("", url, count=1)
    return (_WEB_QUERY if url.lower().startswith("http") else _OTHER_QUERY).sub("", url)
