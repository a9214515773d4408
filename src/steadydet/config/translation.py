"""What another framework's config becomes: our settings, and a verdict on each of its fields."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Status = Literal["kept", "translated", "substituted", "not-needed", "unsupported"]
# Our defaults augment a little, but another framework makes only the changes that its config lists.
NO_AUGMENTATION: dict[str, Any] = {"augment.scale": (1.0, 1.0)} | {
    f"augment.{name}": 0.0 for name in ("flip", "brightness", "contrast", "saturation", "hue")
}


class Field(NamedTuple):
    path: str
    status: Status
    note: str
    subject: str  # The field or block that the verdict was given to. The summary lists this name.


class Translation:
    """Filled in by `Block`s while a config is read. `overrides` are the user's options."""

    def __init__(
        self, overrides: Mapping[str, Any], began_as: Mapping[str, Any] | None = None
    ) -> None:
        """`began_as` holds the settings of the stored run that is being resumed."""
        self.overrides, self.began_as = overrides, began_as or {}
        self.settings = dict(NO_AUGMENTATION)  # The keys are dotted.
        self.origins: dict[str, str] = {}  # The place that each setting came from, for errors.
        self.fields: list[Field] = []
        self.notes: list[str] = []
        self.problems: list[str] = []  # Any problem keeps a run from starting.
        # The next three identify a parsed entry by its id().
        self.read: set[int] = set()
        self.verdicts: dict[int, Field] = {}
        self.fallback_verdicts: dict[int, Field] = {}

    def add_absent(self, path: str, note: str) -> None:
        """Report a field that the config leaves out, and whose default we do not follow."""
        self.fields.append(Field(path, "substituted", note, path.rpartition(".")[2]))

    def summary(self) -> list[str]:
        """One line for each group of fields that are not used as written."""
        groups: dict[tuple[str, str], dict[str, None]] = {}
        for field in self.fields:
            if field.status in ("substituted", "unsupported"):
                groups.setdefault((field.status, field.note), {})[field.subject] = None
        return [
            f"  {status}: {', '.join(subjects)}: {note}"
            for (status, note), subjects in sorted(groups.items(), key=lambda group: group[0][0])
        ]
