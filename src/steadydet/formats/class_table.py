"""Give the classes that shapes name their ids: the user's own, or else numbers in name order."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from steadydet.core.classes import MAX_CLASSES
from steadydet.core.errors import brief, did_you_mean
from steadydet.core.problems import Problems
from steadydet.formats.class_lists import ClassList
from steadydet.formats.label_map import Item
from steadydet.formats.records import ClassRecord

_LONGEST_NAME = 1000


class ClassTable:
    """Each class gets a provisional number, its link, at first use. Ids are chosen at the end."""

    def __init__(
        self, listed: ClassList | None, origin: object, *, by_index: bool, closed: bool
    ) -> None:
        """If `closed`, a class that is not listed is an error."""
        self._origin, self._closed = origin, closed
        self._names: list[str] = []
        self._ids: list[int | None] = []
        self._links: dict[str | int, int] = {}  # By name, and by id.
        items = listed.items if listed else []
        if listed and listed.counts_from_one:
            items = sorted((item for item in items if not item.is_background), key=lambda i: i.id)
            if by_index:
                order = {key: at for at, key in enumerate(dict.fromkeys(i.id for i in items))}
                items = [item._replace(id=order[item.id]) for item in items]
        self._enter(items)

    def declare(self, names: Iterable[str]) -> None:
        """Add the classes that a label file lists, in its order, after those already known."""
        if not self._closed:
            first = max(filter(None, self._ids), default=0) + 1
            new = [name for name in dict.fromkeys(map(tidy, names)) if name not in self._links]
            self._enter([Item(at, name, "") for at, name in enumerate(filter(None, new), first)])

    def link(self, given: str | int) -> int:
        if (link := self._links.get(given)) is None:
            link = self._links[given] = self._find(given)
        return link

    def records(self, elsewhere: Iterable[str], problems: Problems) -> Iterator[ClassRecord]:
        """`elsewhere` names the other splits' classes, so that a class has the same id in all."""
        for name in elsewhere:
            self.link(name)
        known = [key for key in self._ids if key is not None]
        open_links = [link for link, key in enumerate(self._ids) if key is None]
        names = sorted(self._names[link] for link in open_links)
        ids = {name: at for at, name in enumerate(names, max(known, default=0) + 1)}
        if not known and all(map(_is_number, names)):
            ids = {name: int(name) for name in names}
        alike: dict[str, str] = {}
        for link, (name, key) in enumerate(zip(self._names, self._ids, strict=True)):
            loose = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            if (other := alike.setdefault(loose, name)) != name:
                kind = "class names that look alike, as in another case, are separate classes"
                problems.add(kind, f"{other!r} and {name!r}")
            yield ClassRecord(ids[name] if key is None else key, name, None, link)

    def _enter(self, items: Iterable[Item]) -> None:
        for item in items:
            if item.id not in self._links:
                self._links[item.id] = self._add(tidy(item.shown), item.id)
            for name in filter(None, (item.name, item.display_name)):
                self._links.setdefault(tidy(name), self._links[item.id])

    def _find(self, given: str | int) -> int:
        if isinstance(given, int):
            if self._closed:
                last = max(key for key in self._ids if key is not None)
                raise ValueError(
                    f"the class {given} is not in {self._origin}, which ends at {last}"
                )
            return self._add(str(given), given)
        if (name := tidy(given)) in self._links:
            return self._links[name]
        if not self._closed:
            self._links[name] = self._add(name, None)
            return self._links[name]
        if _is_number(name) and int(name) in self._links:
            return self._links[int(name)]
        hint = did_you_mean(name[:_LONGEST_NAME], self._names).strip()
        raise ValueError(
            f"the class {brief(name)} is not in {self._origin}{f' ({hint})' * bool(hint)}"
        )

    def _add(self, name: str, key: int | None) -> int:
        if "\ufffd" in name:
            raise ValueError(f"the class {brief(name)} is not UTF-8 text; save the file as UTF-8")
        if len(name) > _LONGEST_NAME:
            raise ValueError(f"a class name is over {_LONGEST_NAME:,} characters, the limit")
        if len(self._names) == MAX_CLASSES:
            raise ValueError(f"there are over {MAX_CLASSES:,} classes, which is the limit")
        self._names.append(name)
        self._ids.append(key)
        return len(self._names) - 1


def tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _is_number(name: str) -> bool:
    return bool(re.fullmatch(r"0|[1-9][0-9]{0,8}", name))
