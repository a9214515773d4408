"""Faults that do not stop a run: counted by kind, with the first places where each occurs."""

from collections.abc import Callable
from dataclasses import dataclass, field

Say = Callable[[str], None]  # Where a lower layer sends a line for the user.
_PLACES_KEPT = 3


@dataclass
class Problems:
    counts: dict[str, int] = field(default_factory=dict)
    places: dict[str, list[str]] = field(default_factory=dict)

    def add(self, kind: str, place: str) -> None:
        """`kind` says what is wrong and what is done about it."""
        self.counts[kind] = self.counts.get(kind, 0) + 1
        places = self.places.setdefault(kind, [])
        if len(places) < _PLACES_KEPT:
            places.append(place)

    def report(self, origin: object, say: Say) -> None:
        for kind, count in self.counts.items():
            more = ", ..." if count > _PLACES_KEPT else ""
            say(f"{origin}: {kind} ({count:,}: {', '.join(self.places[kind])}{more}).")
