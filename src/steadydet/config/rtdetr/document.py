"""Merge a YAML file, its includes and `-u` updates into one tree, by RT-DETR's rules.

Mappings merge key by key; a list or a value replaces the earlier one. Values keep file and line.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from steadydet.config.yaml_file import MAX_VALUES, WINDOWS_PATHS, parse_yaml, parse_yaml_text
from steadydet.core.errors import InputError, brief
from steadydet.core.limits import MAX_DEPTH
from steadydet.core.text_proto import Entry, Scalar

INCLUDE = "__include__"
MAX_INCLUDE_DEPTH, _MAX_FILES = 32, 256
_ODD_SPACES = "\x85\xa0\u2028\u2029"  # What \N, \_, \L and \P become in double quotes.
_TRUE = ("true", "yes", "on")


class _Node(NamedTuple):
    value: dict[str, _Node] | list[_Node] | str | None
    file: object
    line: int


def read_document(file: Path, updates: Sequence[str], notes: list[str]) -> list[Entry]:
    reader = _Reader(notes)
    root = reader.with_includes(file, ())
    for update in updates:
        key, equals, text = update.partition("=")
        if not (key and equals):
            raise InputError(f"-u {update}: write it as key=value, like epoches=20.")
        node = reader.tree(parse_yaml_text(text, f"-u {key}", _composed), f"-u {key}")
        for name in reversed(key.strip().split(".", MAX_DEPTH)):
            node = node._replace(value={name: node})
        root = _merged(root, node)
    return _entries(root)


class _Reader:
    def __init__(self, notes: list[str]) -> None:
        self._notes, self._files, self._values = notes, 0, 0

    def with_includes(self, file: Path, above: tuple[str, ...]) -> _Node:
        self._files += 1
        if (real := os.path.realpath(file)) in above:
            raise InputError(f"{file} includes itself, by way of {above[-1]}. Remove that include.")
        if len(above) > MAX_INCLUDE_DEPTH or self._files > _MAX_FILES:
            raise InputError(
                f"{file}: includes go past the limit of {MAX_INCLUDE_DEPTH} levels or {_MAX_FILES} "
                "files. Merge some of them."
            )
        body = self.tree(parse_yaml(file, _composed), file)
        if not isinstance(body.value, dict | None):
            raise InputError(f"{file} must hold settings, one `key: value` a line.")
        merged, listed = _Node({}, file, 1), (body.value or {}).get(INCLUDE, _Node([], file, 1))
        for member in listed.value if isinstance(listed.value, list) else [listed]:
            if member.value is not None:
                merged = _merged(
                    merged, self.with_includes(_included(member, file), (*above, real))
                )
        return _merged(merged, body) if body.value else merged

    def tree(self, node: yaml.Node | None, file: object) -> _Node:
        line = node.start_mark.line + 1 if node else 1
        self._values += 1
        if self._values > MAX_VALUES:
            raise InputError(
                f"{file}, line {line}: with its includes, the config goes past the limit of "
                f"{MAX_VALUES:,} values. Remove what it does not use."
            )
        if node and not node.tag.startswith("tag:yaml.org,2002:"):
            raise InputError(f"{file}, line {line}: the tag {node.tag} is unknown. Remove it.")
        if isinstance(node, yaml.MappingNode):
            return _Node(self._mapping(node, file), file, line)
        if isinstance(node, yaml.SequenceNode):
            return _Node([self.tree(member, file) for member in node.value], file, line)
        if not isinstance(node, yaml.ScalarNode) or node.tag.endswith(":null"):
            return _Node(None, file, line)
        if _has_escapes(node):
            raise InputError(
                f"{file}, line {line}: in double quotes, the backslashes of {brief(node.value)} "
                f"were read as escapes. {WINDOWS_PATHS}"
            )
        if node.tag.endswith(":bool"):
            return _Node("true" if node.value.lower() in _TRUE else "false", file, line)
        return _Node(node.value, file, line)

    def _mapping(self, node: yaml.MappingNode, file: object) -> dict[str, _Node]:
        inherited, members = dict[str, _Node](), dict[str, _Node]()
        for key, value in node.value:
            child, line = self.tree(value, file), key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{file}, line {line}: a key must be a plain name.")
            if key.tag.endswith(":merge"):
                for base in child.value if isinstance(child.value, list) else [child]:
                    inherited = (base.value if isinstance(base.value, dict) else {}) | inherited
                continue
            if key.value in members:
                self._notes.append(f"{file}, line {line}: {key.value} is set twice; the last wins.")
            members[key.value] = child._replace(line=line)
        return inherited | members


def _composed(text: str) -> yaml.Node | None:
    return yaml.compose(text, yaml.SafeLoader)


def _has_escapes(node: yaml.ScalarNode) -> bool:
    """Whether double quotes turned a backslash into a control character or an odd space."""
    written = (node.start_mark.buffer or "")[node.start_mark.pointer : node.end_mark.pointer]
    is_odd = any(c < " " or c in _ODD_SPACES for c in node.value)
    return node.style == '"' and is_odd and "\\" in written


def _included(include: _Node, file: Path) -> Path:
    if isinstance(include.value, str):
        path = file.parent / os.path.expanduser(include.value.replace("\\", "/"))
        if os.path.isfile(path):
            return path.resolve() if ".." in path.parts else path
    raise InputError(
        f"{file}, line {include.line}: the included file {brief(include.value)} does not exist. "
        "Includes start at this file's folder, so copy RT-DETR's whole configs folder."
    )


def _merged(base: _Node, change: _Node) -> _Node:
    if not (isinstance(base.value, dict) and isinstance(change.value, dict)):
        return change
    members = dict(base.value)
    for key, member in change.value.items():
        members[key] = _merged(members[key], member) if key in members else member
    return change._replace(value=members)


def _entries(parent: _Node) -> list[Entry]:
    """A list becomes one entry for each member, and null becomes an empty entry."""
    assert isinstance(parent.value, dict)
    return [entry for name, node in parent.value.items() for entry in _named(name, node)]


def _named(name: str, node: _Node) -> list[Entry]:
    if isinstance(node.value, list) and node.value:
        return [entry for member in node.value for entry in _named(name, member)]
    if isinstance(node.value, str):
        scalar = Scalar(node.value.replace("\\", "\\\\"), quoted=False)
        return [Entry(name, scalar, node.line, node.file)]
    return [Entry(name, _entries(node) if node.value else [], node.line, node.file)]
