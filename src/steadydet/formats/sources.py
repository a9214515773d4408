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

    format: str  # Its key in `FORMATS`.
    name: str = field(compare=False)
    root: Path = field(compare=False)  # Places in messages are relative to this folder.
    parts: tuple[Path, ...]  # Label files, folders of them, or lists of them.
    subsets: tuple[str, ...] = ()  # The subsets to read, of a file that holds several splits.
    without: tuple[Path, ...] = ()  # Lists of images to leave out.
    keypoints: bool = False  # Keypoints follow each YOLO box, and must not be read as a polygon.
    numbered: bool = False  # LabelMe's names, such as cow-1, number the objects of an image.
    class_file: Path | None = None  # The list of classes that came with it.
    part_lists: tuple[tuple[Path, Path], ...] = ()  # Each part's own list, where the lists differ.
    first_rules: bool = False  # Read as the first release did, for a run that began then.
    peers: tuple[LabelSet, ...] = field(
        default=(), compare=False
    )  # Splits with the same class ids.
    notes: tuple[str, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        return self.name


Source = Path | RecordSet | LabelSet  # One local COCO file or TFRecord is just its path.
Splits = dict[str, list[LabelSet]]  # If a split has several sources, the user must name one.
