"""What indexing has learned of each record so far: an append-only file, with checksums.

A journal is named by the record file's content and does not depend on label maps, so it stays valid
after a kill, a move or a change of classes.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from steadydet.core.errors import InputError
from steadydet.core.files import sync, whole_file
from steadydet.formats.tensorflow.tf_detection import ClassTag, Labels
from steadydet.formats.tensorflow.tfrecord import Frame, framed, read_frames


class Scanned(NamedTuple):
    frame: Frame
    labels: Labels
    size: tuple[int, int]  # The image's real width and height.
    bytes_per_pixel: int
    masks: list[bytes]  # RLE counts for each box, or an empty list.
    mask_notes: list[str]


class Summary(NamedTuple):
    journal_bytes: int
    records: int
    has_box_lists: bool
    has_masks: bool
    tags: list[tuple[ClassTag, int]]  # Each tag, with the number of the first record that uses it.


_ENTRY = msgspec.msgpack.Decoder(Scanned)


class Journal:
    def __init__(self, folder: Path, digest: str, *, masks: bool) -> None:
        self.path = folder / f"{'masks' if masks else 'boxes'}-{digest[:24]}.journal"
        self._summary = self.path.with_suffix(".json")

    def summary(self) -> Summary | None:
        """None until the journal is complete."""
        with suppress(OSError, msgspec.DecodeError):
            summary = msgspec.json.decode(self._summary.read_bytes(), type=Summary)
            if summary.journal_bytes == self.path.stat().st_size:
                return summary
        return None

    def recover(self) -> Frame | None:
        """Cut off an entry that a kill left half written. Returns the last finished record."""
        last, end = None, 0
        self.path.touch()
        with suppress(InputError):
            for frame, entry in self._read():
                last, end = entry.frame, frame.next_offset
        with self.path.open("r+b") as file:
            file.truncate(end)
        return last

    def append(self, entries: Iterator[Scanned]) -> None:
        with self.path.open("ab") as file:
            for entry in entries:
                file.write(framed(msgspec.msgpack.encode(entry)))
                if entry.masks:  # Masks are slow to convert, so a kill should not lose them.
                    file.flush()

    def finish(self) -> Summary:
        records, has_box_lists, has_masks = 0, False, False
        tags: dict[ClassTag, int] = {}
        for entry in self.entries():
            records += 1
            has_box_lists |= entry.labels.has_box_lists
            has_masks |= entry.labels.has_masks
            for box in entry.labels.boxes:
                tags.setdefault(box.tag, entry.frame.number)
        sync(self.path)
        size = self.path.stat().st_size
        summary = Summary(size, records, has_box_lists, has_masks, list(tags.items()))
        with whole_file(self._summary) as file:
            file.write(msgspec.json.encode(summary).decode())
        return summary

    def entries(self) -> Iterator[Scanned]:
        try:
            yield from (entry for _, entry in self._read())
        except InputError:
            self._summary.unlink(missing_ok=True)
            raise InputError(
                f"{self.path}, in the cache, is damaged. Repeat the command to rebuild it."
            ) from None

    def _read(self) -> Iterator[tuple[Frame, Scanned]]:
        with self.path.open("rb") as file:
            for frame in read_frames(file, self.path):
                file.seek(frame.start)
                yield frame, _ENTRY.decode(file.read(frame.length))
