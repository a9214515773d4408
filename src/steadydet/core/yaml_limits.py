"""Limit a YAML text's size and depth while it is parsed, before any value is built."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from steadydet.core.limits import MAX_DEPTH

TOO_DEEP = f"it is nested over {MAX_DEPTH} deep, the limit"


@dataclass
class _Extent:
    values: int = 1
    depth: int = 0


def within_limits(
    events: Iterable[Any], max_values: int, refusal: Callable[[str], Exception]
) -> Iterator[Any]:
    """Check PyYAML's parser events and pass them on. An alias counts as its expanded value.

    Events are told apart by class name, so that loader workers need not import PyYAML.
    """
    anchors: dict[str | None, _Extent] = {}
    open_collections, total = [(_Extent(), 0)], 0  # Each is paired with the total at its start.
    for event in events:
        kind, added = type(event).__name__, _Extent()
        if kind in ("SequenceStartEvent", "MappingStartEvent"):
            # An alias to a collection that is still open is recursive, so it counts as too large.
            anchors[event.anchor] = endless = _Extent(max_values + 1)
            open_collections.append((endless, total))
        elif kind in ("SequenceEndEvent", "MappingEndEvent"):
            ended, start = open_collections.pop()
            ended.values, ended.depth = total - start, ended.depth + 1
            added = _Extent(0, ended.depth)
        elif kind == "AliasEvent":
            added = anchors.get(event.anchor, added)
        elif kind != "ScalarEvent":
            added.values = 0
        total += added.values
        open_collections[-1][0].depth = max(open_collections[-1][0].depth, added.depth)
        if total > max_values:
            raise refusal(f"with its aliases it has over {max_values:,} values, the limit")
        if len(open_collections) - 1 + added.depth > MAX_DEPTH:
            raise refusal(TOO_DEEP)
        yield event
