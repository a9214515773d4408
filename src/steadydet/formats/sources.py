"""What one split is read from."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from steadydet.formats.remote import Location


@dataclass(frozen=True)
class RecordSet:
    """TFRecord files that are read as one, in this order."""

    name: str = field(compare=False)
    files: tuple[Location, ...]
    notes: tuple[str, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class LabelSet:
    """One split in a format other than COCO and TFRecord."""

    format: str
    name: str = field(compare=False)
    root: Path = field(compare=False)  # Places in messages are relative to this folder.
    parts: tuple[Path, ...]  # Label files, folders of them, or lists of them.
    subsets: tuple[str, ...] = ()  # Which of a part's own divisions, where it has some.
    without: tuple[Path, ...] = ()  # Lists of the images that are not in it.
    keypoints: bool = False  # They follow each YOLO box, and would pass for a polygon.
    class_file: Path | None = None  # The list of classes that came with it.
    peers: tuple[LabelSet, ...] = field(default=(), compare=False)  # They share its class ids.
    notes: tuple[str, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        return self.name


Source = Path | RecordSet | LabelSet  # One local COCO file or TFRecord is just its path.
