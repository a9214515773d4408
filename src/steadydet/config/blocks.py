"""Read another framework's parsed config, and note what becomes of each field."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from steadydet.config.translation import Field, Status, Translation
from steadydet.core.errors import InputError, brief
from steadydet.core.text_proto import Entry, Scalar

Value = TypeVar("Value", bool, int, float, str)
_FLAGS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "UTF-8 text"}


class _Verdict(NamedTuple):
    status: Status
    note: str
    subject: str


class Ledger:
    """The settings so far, and each field's fate. The first verdict on a field stands."""

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        self.overrides, self.result = overrides, Translation()
        self.verdicts: dict[int, _Verdict] = {}  # By the entry's identity.
        self.read: set[int] = set()
        self.fallbacks: dict[int, _Verdict] = {}

    def put(self, setting: str, value: Any) -> None:
        self.result.settings[setting] = value

    def value(self, setting: str) -> Any:
        return self.overrides.get(setting, self.result.settings.get(setting))

    def add_absent(self, path: str, status: Status, note: str) -> None:
        """For a field that is not in the file, where we do not follow its default."""
        self.result.fields.append(Field(path, status, note, path.rpartition(".")[2]))

    def close(self, entries: list[Entry]) -> Translation:
        unknown = _Verdict("unsupported", "it has no counterpart here, and is ignored.", "")
        fields, verdicts = {}, self.fallbacks | self.verdicts
        for path, entry in _leaves(entries, ""):
            status, note, subject = verdicts.get(id(entry), unknown)
            fields[path] = Field(path, status, note, subject or path)
        self.result.fields[:0] = fields.values()
        return self.result


class Block:
    """An absent block is an empty one. Blocks of one name merge, and the last value wins."""

    def __init__(self, own: list[Entry], file: Path, ledger: Ledger) -> None:
        self._own, self.file, self.ledger = own, file, ledger
        self.name = own[0].name if own else ""
        self._entries: list[Entry] = []
        for entry in own:
            if isinstance(entry.value, Scalar):
                block = "keys of its own" if entry.file else "a block in braces"
                raise InputError(f"{self._place(entry)} must be {block}, not a value.")
            self._entries += entry.value

    def __bool__(self) -> bool:
        return bool(self._own)

    def has(self, name: str) -> bool:
        return bool(self._named(name))

    def sub(self, *names: str) -> Block:
        block = self
        for name in names:
            block = Block(block._named(name), self.file, self.ledger)
        return block

    def each(self, name: str) -> list[Block]:
        return [Block([entry], self.file, self.ledger) for entry in self._named(name)]

    def blocks(self) -> list[Block]:
        names = dict.fromkeys(e.name for e in self._entries if not isinstance(e.value, Scalar))
        return [self.sub(name) for name in names]

    def choice(self) -> Block:
        """The one block inside, of several kinds that could be there."""
        return next(reversed(self.blocks()), self.sub(""))

    def get(self, name: str, default: Value) -> Value:
        return next(reversed(self.all(name, type(default))), default)

    def all(self, name: str, kind: type[Value]) -> list[Value]:
        self.ledger.read.update(map(id, self._named(name)))
        stated = [entry for entry in self._named(name) if entry.value or not entry.file]  # Not ~.
        return [self._convert(entry, kind) for entry in stated]

    def names(self) -> list[str]:
        return list(dict.fromkeys(entry.name for entry in self._entries))

    def is_block(self, name: str) -> bool:
        return any(not isinstance(entry.value, Scalar) for entry in self._named(name))

    def paths(self, name: str) -> list[str]:
        """A lone backslash in a path was meant as one, whatever escape it seems to start."""
        found = []
        for entry in self._named(name):
            raw = entry.value.raw if isinstance(entry.value, Scalar) else ""
            is_windows = "\\" in raw and "/" not in raw and "\\\\" not in raw.lstrip("\\")
            found.append(raw if is_windows else self._convert(entry, str))
        return [path.strip() for path in found if path.strip()]

    def carry(
        self, name: str, setting: str, default: Value, convert: Callable[[Value], Any] | None = None
    ) -> Value:
        """Make a field, or its default, one of our settings."""
        value = self.get(name, default)
        self.put(setting, convert(value) if convert else value, name, kept=convert is None)
        return value

    def put(self, setting: str, value: Any, *names: str, kept: bool = False) -> None:
        """`names` are the fields that the value comes from; with none, the whole block."""
        self.ledger.put(setting, value)
        if entries := self._chosen(names):
            self.ledger.result.origins[setting] = f"{self._place(entries[-1])} gives "
        if setting in self.ledger.overrides:
            self.mark("not-needed", f"an option sets {setting}.", *names)
        else:
            self.mark("kept" if kept else "translated", f"{setting} = {_shown(value)}", *names)

    def mark(self, status: Status, note: str, *names: str) -> None:
        """These fields and all inside them; with no names, the whole block.

        A value that was never read, such as a misspelt one, is not taken along as translated.
        """
        for entry in self._chosen(names):
            for _, leaf in _leaves([entry], ""):
                is_unread = isinstance(leaf.value, Scalar) and id(leaf) not in self.ledger.read
                if names or status != "translated" or not is_unread:
                    self.ledger.verdicts.setdefault(id(leaf), _Verdict(status, note, entry.name))

    def mark_if_empty(self, status: Status, note: str) -> None:
        if not self._entries:
            self.mark(status, note)

    def leave(self, status: Status, note: str, prefixes: tuple[str, ...]) -> None:
        """The verdict on fields whose names start so, unless they get another, now or later."""
        for entry in self._entries:
            for _, leaf in _leaves([entry], "") if entry.name.startswith(prefixes) else ():
                self.ledger.fallbacks[id(leaf)] = _Verdict(status, note, entry.name)

    def refuse(self, task: str, *names: str) -> None:
        """These fields change the task, so training without them would not be what was meant."""
        self.mark("unsupported", f"steadydet does not do {task}.", *names)
        fix = "Remove it to train an ordinary detector."
        self.stop(f"asks for {task}, which steadydet does not do. {fix}", *names)

    def stop(self, cause: str, *names: str) -> None:
        """A problem, which keeps a run from starting."""
        if entries := self._chosen(names):
            self.ledger.result.problems.append(f"{self._place(entries[0])} {cause}")

    def error(self, cause: str) -> InputError:
        place = self._place(self._own[0]) if self._own else self.file
        return InputError(f"{place}: {cause}")

    def _named(self, name: str) -> list[Entry]:
        return [entry for entry in self._entries if entry.name == name]

    def _chosen(self, names: tuple[str, ...]) -> list[Entry]:
        return [entry for entry in self._entries if entry.name in names] if names else self._own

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
                return kind(_FLAGS[scalar.raw.lower()])
            number = float(scalar.raw.lower().removesuffix("f"))
            if not abs(number) < 1e18 or math.isnan(number) or (kind is int and number % 1):
                raise ValueError
            return kind(number)
        except (ValueError, KeyError):
            shown = brief(scalar.raw) if isinstance(scalar, Scalar) else "a block"
            raise InputError(f"{self._place(entry)} must be {_KINDS[kind]}, not {shown}.") from None


def _leaves(entries: list[Entry], prefix: str) -> Iterator[tuple[str, Entry]]:
    """Values and empty blocks. Repeated blocks are numbered; repeated values share a path."""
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
