"""How a data set is opened."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from steadydet.core.reporter import SILENT, NotesTo, Reporter


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    format: str | None = None  # Decides between the formats that a folder holds.
    images: Path | None = None
    val_images: Path | None = None  # Replaces `images` for the validation split.
    remap: Sequence[str] = ()
    cache_dir: Path | None = None
    crowds_are_objects: bool = False
    labels: str | None = None  # A label map or a list of classes: a path or a URL.
    val_labels: str | None = None  # Replaces `labels` for the validation split.
    masks: bool = True  # False leaves the masks of TFRecords unread.
    reporter: Reporter = field(default=SILENT, compare=False)

    def without_notes(self) -> "DataOptions":
        return replace(self, reporter=NotesTo(SILENT.note, self.reporter))
