"""Files behind a URL, through fsspec. `Url` has the few methods of `Path` that a search needs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadydet.core.errors import InputError, first_line, pip_install, reading
from steadydet.core.sizes import MIB
from steadydet.core.urls import is_url, without_secrets

_VERSION_KEYS = (
    "etag", "generation", "md5hash", "mtime", "updated", "created",
    "lastmodified", "last_modified", "last-modified",
)  # fmt: skip
_DRIVERS = dict.fromkeys(("gs", "gcs", "s3", "s3a"), '"steadydet[cloud]"')
_DRIVERS |= dict.fromkeys(("az", "abfs"), "fsspec adlfs")
_DRIVERS |= dict.fromkeys(("http", "https"), '"fsspec[http]"')


@dataclass(frozen=True)
class Url:
    text: str

    def __str__(self) -> str:
        return without_secrets(self.text)

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> Url:
        """A bucket is its own parent."""
        scheme, _, path = self.text.partition("://")
        return Url(f"{scheme}://{path.rstrip('/').rpartition('/')[0] or path}")

    def with_name(self, name: str) -> Url:
        return Url(self.text.removesuffix(self.name) + name)

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def glob(self, pattern: str) -> list[Url]:
        return Url(f"{self.text.rstrip('/')}/{pattern}").matches()

    def matches(self) -> list[Url]:
        """The files that this names as a pattern."""
        scheme, _, rest = self.text.partition("://")
        start = f"{scheme}://" + "/" * rest.startswith("/")
        with self._system() as system:
            found = system.glob(self.text, detail=True)
        paths = sorted(path for path, facts in found.items() if facts["type"] != "directory")
        return [Url(path if is_url(path) else start + path.lstrip("/")) for path in paths]

    def head(self, count: int) -> bytes:
        with self._system() as system:
            return system.cat_file(self.text, start=0, end=count)

    def version(self) -> tuple[int | None, str]:
        """The file's size, and stamps such as its ETag that change with its content."""
        with self._system() as system:
            system.invalidate_cache()
            facts = {key.lower(): value for key, value in system.info(self.text).items()}
        stamps = [str(facts.get(key)) for key in _VERSION_KEYS]
        return facts.get("size"), " ".join(stamps)

    def chunks(self) -> Iterator[bytes]:
        with self._system() as system, system.open(self.text, "rb") as file:
            while chunk := file.read(8 * MIB):
                yield chunk

    def _kind(self) -> str | None:
        with self._system() as system:
            try:
                return system.info(self.text)["type"]  # isfile would hide a refused login.
            except FileNotFoundError:
                return None

    @contextmanager
    def _system(self) -> Iterator[Any]:
        scheme = self.text.partition("://")[0]
        try:
            import fsspec

            fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            fix = f"Run: {pip_install(_DRIVERS.get(scheme, 'fsspec'))}"
            if scheme not in _DRIVERS and error.name != "fsspec":
                fix = first_line(error)
            raise InputError(f"{self}: {scheme}:// needs a driver. {fix}") from None
        except ValueError:
            raise InputError(f"{self}: no driver knows {scheme}://. Check the address.") from None
        try:
            yield fsspec.core.url_to_fs(self.text)[0]
        except FileNotFoundError:
            raise InputError(f"{self} does not exist. Check the address.") from None
        except MemoryError:
            raise
        except Exception as error:  # Each driver has errors of its own.
            raise InputError(
                f"{self}: cannot read it ({first_line(error)}). "
                "Check the address, the connection and your credentials."
            ) from error


Location = Path | Url


def location(given: str | Path) -> Location:
    text = str(given)
    return Url(text) if is_url(text) else Path(os.path.expanduser(text))


def read_head(file: Location, count: int) -> bytes:
    if isinstance(file, Url):
        return file.head(count)
    with reading(file), file.open("rb") as opened:
        return opened.read(count)
