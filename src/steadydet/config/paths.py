"""Find the files that a config names, even if it was written on Windows or in Colab."""

import glob
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from steadydet.core.shard_names import RECORD_NAME, SHARD, as_pattern
from steadydet.core.urls import is_url

_DRIVERS = {"gs": "gcsfs", "gcs": "gcsfs", "s3": "s3fs"}
_USUAL_FOLDERS = ("data", "annotations", "dataset", "training", "records", "tfrecords")
_PLACEHOLDER = re.compile(r"PATH_TO_BE_CONFIGURED|\$\{|YOUR_")


class PathFinder:
    def __init__(self, config: Path, remap: str | Sequence[str], notes: list[str]) -> None:
        folder = Path(os.path.abspath(config)).parent
        self._roots = list(dict.fromkeys([folder, *folder.parents[:2], Path.cwd()]))
        rules = [remap] if isinstance(remap, str) else remap
        pairs = (rule.replace("\\", "/").partition("=")[::2] for rule in rules)
        self._remap = [(_normalised(old), new) for old, new in pairs]
        self._notes, self._taken = notes, dict[str, str]()

    def reserve(self, written: str) -> None:
        """If `written` names a file exactly, never offer that file as a guess for another path."""
        if exact := self._exact(_normalised(written)):
            self._taken[os.path.abspath(exact)] = _normalised(written)

    def remapped(self, written: str) -> str | None:
        path = _normalised(written)
        for old, new in self._remap:
            if old and (path + "/").startswith(old.rstrip("/") + "/"):
                return os.path.expanduser(new).rstrip("/") + path[len(old.rstrip("/")) :]
        return None

    def find(self, written: str, *, required: bool, by_name_alone: bool = True) -> str | None:
        """Return a path, pattern or URL. A guess gets a note, and never stands for two paths."""
        path = _normalised(written)
        if (exact := self._exact(path)) or self.remapped(path):
            return exact
        guesses = self._guesses(path, by_name_alone)
        free = (guess for guess in guesses if self._taken.get(guess, path) == path)
        if (guess := next(free, None)) and guess not in self._taken:
            self._taken[guess] = path
            self._notes.append(f"{written} is read from {guess}. --remap OLD=NEW names another.")
        # A URL whose driver is missing is kept, so that opening it says what to install.
        return guess or (path if required and _is_real_url(path) else None)

    def _guesses(self, path: str, by_name_alone: bool) -> Iterator[str]:
        """Look near the config for ever shorter endings of `path`, down to the file name alone."""
        *folders, name = [part for part in path.split("/") if part not in ("", ".", "..")] or [""]
        ends = [folders[start:] for start in range(len(folders) + 1)]
        ends = [end for end in ends if by_name_alone or end not in ([], ["checkpoint"])]
        places = [root.joinpath(*end) for end in ends for root in self._roots]
        if by_name_alone:
            places += [root / usual for root in self._roots[:2] for usual in _USUAL_FOLDERS]
        places = list(filter(os.path.isdir, dict.fromkeys(places)))
        for place in places:
            if os.path.isfile(place / name):
                yield str(place / name)
            elif _exists(pattern := str(Path(glob.escape(str(place)), name))):
                yield pattern
        # Records are often sharded, or given another ending, after the config was written.
        stem = re.sub(r"(\..*|-[?*\d]+-of-.*|@.*)", "", name)
        is_records = stem and RECORD_NAME.fullmatch(as_pattern(name).replace("?", "0"))
        for place in places if is_records else ():
            names = [file.name for file in place.glob(f"{glob.escape(stem)}[-_.]*")]
            records = filter(RECORD_NAME.fullmatch, names)
            files = [file for file in records if SHARD.fullmatch(file) or file[len(stem)] == "."]
            patterns = {SHARD.sub(_any_shard, file) for file in files}
            if len(patterns) == 1 and place.is_relative_to(self._roots[0]):
                pattern = str(Path(glob.escape(str(place)), *patterns))
                yield str(place / files[0]) if len(files) == 1 else pattern

    def _exact(self, path: str) -> str | None:
        if moved := self.remapped(path):
            return moved if is_url(moved) or _exists(moved) else None
        if _is_real_url(path):
            return path if _has_driver(path) else None
        candidates = (os.path.expanduser(path), str(self._roots[0] / path))
        return next(filter(_exists, candidates), None)


def is_placeholder(path: str) -> bool:
    return bool(_PLACEHOLDER.search(path))


def _any_shard(shard: re.Match[str]) -> str:
    return f"{shard[1]}{'?' * len(shard[2])}-of-{shard[3]}{shard[4]}"


def _normalised(written: str) -> str:
    """Use single forward slashes, except for the two that start a URL or a network share."""
    path = written.replace("\\", "/")
    return re.sub(r"(?<=[^:/])/{2,}" if is_url(path) else r"(?<=[^/])/{2,}", "/", path)


def _is_real_url(path: str) -> bool:
    return is_url(path) and not is_placeholder(path)


def _exists(pattern: str) -> bool:
    matches = glob.iglob(as_pattern(pattern))  # noqa: PTH207 (may be absolute)
    return os.path.isfile(pattern) or any(map(os.path.isfile, matches))


def _has_driver(url: str) -> bool:
    """Whether the package that opens this URL is installed. If not, a local copy is preferred."""
    driver = _DRIVERS.get(url.partition("://")[0])
    return driver is None or importlib.util.find_spec(driver) is not None
