"""Each image's file, size and orientation for `Dataset`, as a memory-mapped column in the cache."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from steadydet.core.files import whole_folder
from steadydet.data.columns import Blobs, BlobWriter
from steadydet.data.dataset import Split
from steadydet.data.indexing.cache import made_once, writing_to
from steadydet.data.pixels.embedded import EmbeddedImage, ImageFile

_TABLE_VERSION = 1


class Entry(NamedTuple):
    image: int  # The image's row in the store.
    file: ImageFile
    width: int
    height: int
    orientation: int


class ImageTable:
    def __init__(self, folder: Path) -> None:
        self._entries = Blobs(folder, "entries")

    def __getitem__(self, index: int) -> Entry:
        image, (path, *inside), frame = json.loads(self._entries[index])
        return Entry(image, EmbeddedImage(Path(path), *inside) if inside else Path(path), *frame)


def save_table(split: Split) -> Path:
    """The folder is named by its content, so processes that save the same table share it."""

    def write(folder: Path) -> None:
        with whole_folder(folder) as partial:
            column = BlobWriter(partial, "entries")
            for entry in _entries(split):
                column.append(entry)
            column.flush()

    digest = hashlib.sha256()
    for entry in _entries(split):
        digest.update(entry)
    folder = split.store.folder / f"table-v{_TABLE_VERSION}-{digest.hexdigest()[:24]}"
    with writing_to(split.store.folder.parent):
        made_once(folder, Path.is_dir, write)
    return folder


def _entries(split: Split) -> Iterator[bytes]:
    for image in map(int, split.images):
        file = split.path(image)
        place: list[object] = [str(file)]
        if isinstance(file, EmbeddedImage):
            place = [str(file.file), file.offset, file.length, file.place, file.name]
        yield json.dumps([image, place, split.frames[image, :3].tolist()]).encode()
