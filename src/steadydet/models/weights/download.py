"""Download one file, which appears whole or not at all. Imports no torch."""

import base64
import hashlib
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import Request, urlopen

from steadydet.core.files import whole_path
from steadydet.core.sizes import MIB
from steadydet.core.urls import escaped
from steadydet.models.weights.hub import download_failed

_LONGEST_SILENCE_SECONDS = 30.0


def download(address: str, path: Path, digest_start: str = "", other_way: str = "") -> None:
    """`digest_start` is how the file's SHA-256 must begin. `other_way` ends any error's message."""
    digest = hashlib.sha256()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            urlopen(_request(address), timeout=_LONGEST_SILENCE_SECONDS) as response,
            whole_path(path) as partial,
            partial.open("wb") as file,
        ):
            while chunk := response.read(MIB):
                digest.update(chunk)
                file.write(chunk)
            if file.tell() < (stated := int(response.headers.get("Content-Length", 0))):
                raise OSError(f"only {file.tell():,} of its {stated:,} bytes arrived")
            if not digest.hexdigest().startswith(digest_start):
                raise OSError("its checksum is wrong")
    except (OSError, HTTPException, ValueError) as error:
        raise download_failed(
            address, error, other_way
        ) from None  # A traceback could show secrets.


def _request(address: str) -> Request:
    """urllib takes no user in an address, and would quote the password in its error."""
    parts = urlsplit(escaped(address))
    user, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl(), headers={"User-Agent": "steadydet"})
    if user:
        token = base64.b64encode(unquote(user).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    return request
