"""Find the files that a config names, though it was written on Windows or in Colab."""

import glob
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

_DRIVERS = {"gs": "gcsfs", "gcs": "gcsfs", "s3": "s3fs"}
_USUAL_FOLDERS = ("data", "annotations", "dataset", "training", "records", "tfrecords")
_PLACEHOLDER = re.compile(r"PATH_TO_BE_CONFIGURED|\$\{|YOUR_")
_LOOKS_LIKE_RECORDS = re.compile(r"-\d+-of-\d+|\.(tf)?records?(\.gz)?$")
_SHARD = re.compile(r"-(\d+)-of-")


class PathFinder:
    def __init__(self, config: Path, remap: str | Sequence[str], notes: list[str]) -> None:
        folder = Path(os.path.abspath(config)).parent
        self._roots = list(dict.fromkeys([folder, *folder.parents[:2], Path.cwd()]))
        rules = [remap] if isinstance(remap, str) else remap
        self._remap = [rule.replace("\\", "/").partition("=")[::2] for rule in rules]
        self._notes, self._taken = notes, dict[str, str]()

    def find(self, written: str) -> str | None:
        """A path, a pattern or a URL. A guess gets a line, and never serves for two paths."""
        path = re.sub(r"(?<=[^:/])/{2,}", "/", written.replace("\\", "/"))
        for old, new in self._remap:
            if old and (path + "/").startswith(old.rstrip("/") + "/"):
                moved = os.path.expanduser(new).rstrip("/") + path[len(old.rstrip("/")) :]
                return moved if "://" in moved or _exists(moved) else None
        is_url = "://" in path and not _PLACEHOLDER.search(path)
        if is_url and _has_driver(path):
            return path
        for plain in (os.path.expanduser(path), os.path.join(self._roots[0], path)):  # noqa: PTH118
            if not is_url and _exists(plain):
                return plain
        found = next(
            (own for own in self._guesses(path) if self._taken.get(own, path) == path), None
        )
        if found and found not in self._taken:
            self._taken[found] = path
            self._notes.append(f"{written} is read from {found}. --remap OLD=NEW names another.")
        return found or (path if is_url else None)

    def _guesses(self, path: str) -> Iterator[str]:
        """The longest end of the path that is found near the config; then its name alone."""
        *folders, name = [part for part in path.split("/") if part not in ("", ".", "..")] or [""]
        ends = [folders[start:] for start in range(len(folders) + 1)]
        places = [root.joinpath(*end) for end in ends for root in self._roots]
        places += [root / usual for root in self._roots[:2] for usual in _USUAL_FOLDERS]
        places = list(filter(os.path.isdir, dict.fromkeys(places)))
        for place in places:
            if os.path.isfile(place / name):
                yield str(place / name)
            elif _exists(pattern := str(Path(glob.escape(str(place)), name))):
                yield pattern
        # Records are often sharded or renamed after the config was written.
        stem = re.split(r"[-.?*]", name)[0]
        for place in places if stem and _LOOKS_LIKE_RECORDS.search(name.replace("?", "0")) else ():
            kin = [file.name for file in place.glob(f"{glob.escape(stem)}*") if file.is_file()]
            kin = [
                own
                for own in kin
                if _LOOKS_LIKE_RECORDS.search(own) and not own[len(stem)].isalpha()
            ]
            sets = {_SHARD.sub(lambda shard: f"-{'?' * len(shard[1])}-of-", own) for own in kin}
            if len(sets) == 1 and place.is_relative_to(self._roots[0]):
                yield str(place / kin[0] if len(kin) == 1 else Path(glob.escape(str(place)), *sets))


def _exists(pattern: str) -> bool:
    sharded = re.sub(r"@(\d{1,5})$", lambda count: f"-?????-of-{int(count[1]):05}", pattern)
    return os.path.isfile(pattern) or any(map(os.path.isfile, glob.iglob(sharded)))  # noqa: PTH207


def _has_driver(url: str) -> bool:
    """Without one, a copy beside the config is the better hope."""
    driver = _DRIVERS.get(url.partition("://")[0])
    return driver is None or importlib.util.find_spec(driver) is not None
