"""Hold a YAML text to its limits while it is parsed, before anything is built from it."""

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
    """PyYAML's parser events. An alias counts as all that it stands for.

    Events are told apart by name, since loader workers import this layer and need no YAML.
    """
    anchors: dict[str | None, _Extent] = {}
    opened, total = [(_Extent(), 0)], 0  # Each with the total at its start.
    for event in events:
        kind, own = type(event).__name__, _Extent()
        if kind in ("SequenceStartEvent", "MappingStartEvent"):
            # Until it ends, an alias of it is inside it, and so has no end.
            anchors[event.anchor] = endless = _Extent(max_values + 1)
            opened.append((endless, total))
        elif kind in ("SequenceEndEvent", "MappingEndEvent"):
            ended, start = opened.pop()
            ended.values, ended.depth = total - start, ended.depth + 1
            own = _Extent(0, ended.depth)
        elif kind == "AliasEvent":
            own = anchors.get(event.anchor, own)
        elif kind != "ScalarEvent":
            own.values = 0
        total += own.values
        opened[-1][0].depth = max(opened[-1][0].depth, own.depth)
        if total > max_values:
            raise refusal(f"with its aliases it has over {max_values:,} values, the limit")
        if len(opened) - 1 + own.depth > MAX_DEPTH:
            raise refusal(TOO_DEEP)
        yield event
