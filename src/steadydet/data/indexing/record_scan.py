"""Read a record file once into its journal: checksums, labels, image sizes and masks."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import IO

from filelock import FileLock

from steadydet.core.errors import plural, reading
from steadydet.core.reporter import Reporter
from steadydet.data.indexing.cache import ANNOUNCE_ABOVE_BYTES, file_status
from steadydet.data.indexing.mask_pool import MaskPool
from steadydet.data.indexing.record_files import RecordFile, require_unchanged
from steadydet.data.indexing.record_images import CORRUPT
from steadydet.data.indexing.record_journal import Journal, Scanned, Summary
from steadydet.data.indexing.record_masks import Converted, MaskJob
from steadydet.data.pixels.decode import Header, UnreadableImageError, read_header
from steadydet.data.pixels.embedded import EmbeddedImage
from steadydet.formats.tensorflow.tf_detection import Labels, locate_masks, read_labels
from steadydet.formats.tensorflow.tf_example import Example, Span
from steadydet.formats.tensorflow.tfrecord import Frame, read_frames, record_error


class Scanner:
    """Scans the files of one set. `close` ends the workers that convert masks."""

    def __init__(self, source: object, folder: Path, reporter: Reporter, masks: bool) -> None:
        self._source, self._folder, self._masks = source, folder, masks
        self._reporter = reporter
        self._pool = MaskPool()
        self._bytes_to_scan = 0

    def close(self) -> None:
        self._pool.close()

    def scan(self, file: RecordFile) -> tuple[Journal, Summary]:
        journal = Journal(self._folder, file.digest, masks=self._masks)
        if summary := journal.summary():
            return journal, summary
        other = Journal(self._folder, file.digest, masks=not self._masks)
        if (summary := other.summary()) and not (self._masks and summary.has_masks):
            return other, summary
        self._reporter.progress(f"Indexing {file.origin}")  # The wait for the lock can be long.
        with FileLock(journal.path.with_suffix(".lock")):
            return journal, journal.summary() or self._fill(journal, file)

    def _fill(self, journal: Journal, file: RecordFile) -> Summary:
        before = self._bytes_to_scan
        self._bytes_to_scan += file.status[0]
        if last := journal.recover():
            self._reporter.note(f"Indexing {file.origin} goes on from record {last.number + 1:,}.")
        elif before <= ANNOUNCE_ABOVE_BYTES < self._bytes_to_scan:
            self._reporter.note(
                f"Indexing {self._source}. This happens once, and resumes if it is stopped."
            )
        try:
            with closing(self._entries(file, last)) as entries:
                journal.append(entries)
        finally:
            if file_status(file.path) != file.status:  # The journal's digest is out of date.
                journal.path.unlink()
                require_unchanged(file)
        return journal.finish()

    def _entries(self, file: RecordFile, last: Frame | None) -> Generator[Scanned, None, None]:
        waiting: deque[tuple[Scanned, Future[Converted] | None]] = deque()

        def finished(keep: int) -> Iterator[Scanned]:
            while len(waiting) > keep:
                entry = _with_masks(file, *waiting.popleft())
                done = plural(entry.frame.number + 1, "record")
                share = entry.frame.next_offset / file.status[0]
                yield entry
                self._reporter.progress(f"Indexing {file.origin}: {done}, {share:.0%}")

        with reading(file.origin), file.path.open("rb") as opened:
            for frame in read_frames(opened, file.origin, last):
                try:
                    entry, job = self._entry(file, opened, frame)
                except ValueError as fault:
                    raise record_error(file.origin, frame, fault) from None
                waiting.append((entry, job and self._pool.submit(job)))
                yield from finished(keep=self._pool.backlog)
            yield from finished(keep=0)

    def _entry(
        self, file: RecordFile, opened: IO[bytes], frame: Frame
    ) -> tuple[Scanned, MaskJob | None]:
        example = Example(opened, Span(frame.start, frame.length))
        labels = read_labels(example)
        header = _header(file, labels)
        size = header.width, header.height
        if header.bytes_per_pixel != CORRUPT and labels.declared_size not in (None, size):
            labels.notes.append(
                "images that are not the size their record states keep their real size, "
                "since boxes are shares of it"
            )
        if header.orientation != 1:
            labels.notes.append("EXIF orientations are ignored, as TensorFlow ignores them")
        job = None
        if self._masks and labels.has_masks and header.width:
            stored = locate_masks(example, labels, size)
            spans = [(span.offset, span.length) for span in stored.spans]  # Plain tuples to pickle.
            job = MaskJob(file.path, spans, stored.size if stored.numerical else None, size)
        return Scanned(frame, labels, size, header.bytes_per_pixel, [], []), job


def _header(file: RecordFile, labels: Labels) -> Header:
    if labels.image is None:
        if labels.declared_size is None:
            raise ValueError(
                "it has no image, nor image/width and image/height, so its boxes have no scale. "
                "Store a JPEG or PNG file in image/encoded."
            )
        return Header(*labels.declared_size, orientation=1)
    try:
        return read_header(EmbeddedImage(file.path, *labels.image))
    except UnreadableImageError:  # `check` lists corrupt images, and other commands refuse them.
        return Header(*(labels.declared_size or (0, 0)), orientation=1, bytes_per_pixel=CORRUPT)


def _with_masks(file: RecordFile, entry: Scanned, masks: Future[Converted] | None) -> Scanned:
    if masks is None:
        return entry
    converted = masks.result()
    if converted.fault:
        raise record_error(file.origin, entry.frame, converted.fault)
    return entry._replace(masks=converted.counts, mask_notes=converted.notes)
