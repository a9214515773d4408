"""Faults that do not stop a run: counted by kind, with the first places where each occurs."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from steadydet.core.errors import listing
from steadydet.core.reporter import Reporter

_PLACES_KEPT = 100
_PLACES_SHOWN = 3


@dataclass
class Problems:
    counts: dict[str, int] = field(default_factory=dict)
    places: dict[str, list[str]] = field(default_factory=dict)

    def add(self, kind: str, place: str) -> None:
        """`kind` says what is wrong and what is done about it."""
        self.add_many(kind, 1, [place])

    def add_many(self, kind: str, count: int, places: Iterable[str]) -> None:
        self.counts[kind] = self.counts.get(kind, 0) + count
        kept = self.places.setdefault(kind, [])
        kept.extend(islice(places, _PLACES_KEPT - len(kept)))

    def report(self, origin: object, reporter: Reporter) -> None:
        for kind, count in self.counts.items():
            examples = listing(self.places[kind], _PLACES_SHOWN)
            reporter.problem(f"{origin}: {kind} ({count:,}: {examples}).")
