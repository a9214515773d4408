"""Read another framework's parsed config, and note what becomes of each field."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from steadydet.config.paths import PathFinder
from steadydet.config.translation import Field, Status, Translation
from steadydet.core.errors import InputError, brief
from steadydet.core.text_proto import Entry, Scalar

Value = TypeVar("Value", bool, int, float, str)
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "UTF-8 text"}


class Block:
    """A block of a parsed config. Its methods read fields, and record settings and verdicts.

    An absent block acts as an empty one. Blocks of one name merge, and the last value wins.
    The first verdict on a field stands, so a special case is marked before the general one.
    """

    def __init__(self, occurrences: list[Entry], file: Path, translation: Translation) -> None:
        self._occurrences, self.file, self.translation = occurrences, file, translation
        self.overrides, self.settings = translation.overrides, translation.settings
        self.name = occurrences[0].name if occurrences else ""
        self._entries: list[Entry] = []
        for entry in occurrences:
            if isinstance(entry.value, Scalar):
                block = "a mapping of keys" if entry.file else "a block in braces"
                raise InputError(f"{self._place(entry)} must be {block}, not a value.")
            self._entries += entry.value

    def __bool__(self) -> bool:
        return bool(self._occurrences)

    def has(self, name: str) -> bool:
        return bool(self._named(name))

    def sub(self, *names: str) -> Block:
        block = self
        for name in names:
            block = Block(block._named(name), self.file, self.translation)
        return block

    def each(self, name: str) -> list[Block]:
        return [Block([entry], self.file, self.translation) for entry in self._named(name)]

    def blocks(self) -> list[Block]:
        names = dict.fromkeys(e.name for e in self._entries if not isinstance(e.value, Scalar))
        return [self.sub(name) for name in names]

    def choice(self) -> Block:
        """The inner block, where the config chooses one of several kinds."""
        return next(reversed(self.blocks()), self.sub(""))

    def get(self, name: str, default: Value) -> Value:
        return next(reversed(self.all(name, type(default))), default)

    def all(self, name: str, kind: type[Value]) -> list[Value]:
        """Every value of a repeated field. A YAML null is no value."""
        self.translation.read.update(map(id, self._named(name)))
        stated = [entry for entry in self._named(name) if entry.value or not entry.file]
        return [self._convert(entry, kind) for entry in stated]

    def names(self) -> list[str]:
        return list(dict.fromkeys(entry.name for entry in self._entries))

    def is_block(self, name: str) -> bool:
        return any(not isinstance(entry.value, Scalar) for entry in self._named(name))

    def paths(self, name: str) -> list[str]:
        """Like `all`, but a single backslash in a Windows path does not start an escape."""
        paths = []
        for entry in self._named(name):
            raw = entry.value.raw if isinstance(entry.value, Scalar) else ""
            is_windows = "\\" in raw and "/" not in raw and "\\\\" not in raw.lstrip("\\")
            paths.append(raw if is_windows else self._convert(entry, str))
        return [path.strip() for path in paths if path.strip()]

    def path_finder(self) -> PathFinder:
        return PathFinder(self.file, self.overrides.get("remap") or (), self.translation.notes)

    def setting(self, key: str) -> Any:
        """The value that one of our settings has so far, from an option or from the config."""
        return self.overrides.get(key, self.settings.get(key))

    def carry(
        self, name: str, setting: str, default: Value, convert: Callable[[Value], Any] | None = None
    ) -> Value:
        """Copy a field, or its default, into one of our settings."""
        value = self.get(name, default)
        self.put(setting, convert(value) if convert else value, name, kept=convert is None)
        return value

    def put(self, setting: str, value: Any, *names: str, kept: bool = False) -> None:
        """Set a setting that comes from the named fields, or with no names from the whole block."""
        self.settings[setting] = value
        if entries := self._chosen(names):
            self.translation.origins[setting] = f"{self._place(entries[-1])} gives "
        if setting in self.overrides:
            self.mark("not-needed", f"an option sets {setting}.", *names)
        else:
            self.mark("kept" if kept else "translated", f"{setting} = {_shown(value)}", *names)

    def mark(self, status: Status, note: str, *names: str) -> None:
        """Give a verdict on the named fields and their contents, or with no names on the block.

        A block's unread values, such as misspelt ones, are never called translated.
        """
        read, verdicts = self.translation.read, self.translation.verdicts
        for entry in self._chosen(names):
            for path, leaf in _leaves([entry], ""):
                is_unread = isinstance(leaf.value, Scalar) and id(leaf) not in read
                if names or status != "translated" or not is_unread:
                    verdicts.setdefault(id(leaf), Field(path, status, note, entry.name))

    def expect(self, name: str, value: Value, note: str) -> None:
        """For a field that we always treat as `value`: any other value is marked substituted."""
        self.mark("kept" if self.get(name, value) == value else "substituted", note, name)

    def mark_if_empty(self, status: Status = "not-needed", note: str = "this is empty.") -> None:
        if not self._entries:
            self.mark(status, note)

    def mark_rest(self, status: Status, note: str, prefixes: tuple[str, ...] = ("",)) -> None:
        """Give a verdict on fields with these prefixes, unless they get another, now or later."""
        for entry in self._entries:
            for path, leaf in _leaves([entry], "") if entry.name.startswith(prefixes) else ():
                self.translation.fallback_verdicts[id(leaf)] = Field(path, status, note, entry.name)

    def refuse_task(self, task: str, *names: str) -> None:
        """Refuse fields that change the task, since ignoring them would train the wrong thing."""
        fix = "Remove it to train an ordinary detector."
        self.refuse(f"asks for {task}, which steadydet does not do. {fix}", *names)

    def refuse(self, cause: str, *names: str) -> None:
        """Mark fields unsupported, and keep a run from starting. `cause` follows a field's name."""
        if entries := self._chosen(names):
            self.mark("unsupported", f"{entries[0].name} {cause}", *names)
            self.translation.problems.append(f"{self._place(entries[0])} {cause}")

    def error(self, cause: str) -> InputError:
        place = self._place(self._occurrences[0]) if self._occurrences else self.file
        return InputError(f"{place}: {cause}")

    def _named(self, name: str) -> list[Entry]:
        return [entry for entry in self._entries if entry.name == name]

    def _chosen(self, names: tuple[str, ...]) -> list[Entry]:
        return (
            [entry for entry in self._entries if entry.name in names]
            if names
            else self._occurrences
        )

    def _place(self, entry: Entry) -> str:
        return f"{entry.file or self.file}, line {entry.line:,}: {entry.name}"

    def _convert(self, entry: Entry, kind: type[Value]) -> Value:
        scalar = entry.value
        try:
            if not isinstance(scalar, Scalar) or (scalar.quoted and kind is not str):
                raise ValueError
            if kind is str:
                return kind(scalar.text)
            if kind is bool:
                return kind(_BOOLEANS[scalar.raw.lower()])
            number = float(scalar.raw.lower().removesuffix("f"))
            if not abs(number) < 1e18 or (kind is int and number % 1):  # NaN fails the first test.
                raise ValueError
            return kind(number)
        except (ValueError, KeyError):
            shown = brief(scalar.raw) if isinstance(scalar, Scalar) else "a block"
            raise InputError(f"{self._place(entry)} must be {_KINDS[kind]}, not {shown}.") from None


def list_fields(entries: list[Entry], translation: Translation) -> Translation:
    """Finish a translation: list every field of the config, in order, with its verdict."""
    fields, verdicts = {}, translation.fallback_verdicts | translation.verdicts
    for path, entry in _leaves(entries, ""):
        unknown = Field(path, "unsupported", "this has no counterpart here, and is ignored.", path)
        fields[path] = verdicts.get(id(entry), unknown)._replace(path=path)
    translation.fields[:0] = fields.values()
    return translation


def _leaves(entries: list[Entry], prefix: str) -> Iterator[tuple[str, Entry]]:
    """Each value and empty block with its path. Repeated blocks, but not values, are numbered."""
    counts, seen = Counter(entry.name for entry in entries), Counter[str]()
    for entry in entries:
        path = prefix + entry.name
        if not isinstance(entry.value, Scalar) and counts[entry.name] > 1:
            path += f"[{seen[entry.name]}]"
            seen[entry.name] += 1
        if isinstance(entry.value, Scalar) or not entry.value:
            yield path, entry
        else:
            yield from _leaves(entry.value, f"{path}.")


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_shown, value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)
