"""What another framework's config becomes: our settings, and an account of each of its fields."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Status = Literal["kept", "translated", "substituted", "not-needed", "unsupported"]


class Field(NamedTuple):
    path: str
    status: Status
    note: str
    subject: str  # The block that it was judged with, which stands for it in a summary.


@dataclass
class Translation:
    settings: dict[str, Any] = field(default_factory=dict)  # By dotted key.
    origins: dict[str, str] = field(default_factory=dict)  # Where each came from, for errors.
    fields: list[Field] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # Any of them stops a run.

    def summary(self) -> list[str]:
        """Lines for all that is not done as it was written."""
        groups: dict[tuple[str, str], dict[str, None]] = {}
        for own in self.fields:
            if own.status in ("substituted", "unsupported"):
                groups.setdefault((own.status, own.note), {})[own.subject] = None
        return [
            f"  {status}: {', '.join(subjects)}: {note}"
            for (status, note), subjects in sorted(groups.items(), key=lambda group: group[0][0])
        ]
