"""Find each image's bytes inside a set of TFRecord files."""

from collections.abc import Sequence

import numpy as np

from steadydet.core.errors import InputError
from steadydet.core.geometry.instances import Ints
from steadydet.data.columns import read_column
from steadydet.data.indexing.cache import cache_key
from steadydet.data.indexing.record_files import RecordFile
from steadydet.data.pixels.decode import UnreadableImageError, read_header
from steadydet.data.pixels.embedded import EmbeddedImage
from steadydet.data.store import Store

PLACES = "image_places"  # For each image: file, record, offset, length and decode cost.
CORRUPT = -1  # The decode cost of an image whose header cannot be read.


class RecordImages:
    """The store only numbers the files, so a moved set is never read from its old place."""

    def __init__(self, store: Store, files: Sequence[RecordFile]) -> None:
        self.store, self._files = store, files
        self._places = read_column(store.folder, PLACES, "q").reshape(-1, 5)

    @property
    def files_key(self) -> str:
        return cache_key([file.digest for file in self._files])

    def image(self, image: int) -> EmbeddedImage:
        number, record, offset, length, _ = self._places[image].tolist()
        file, name = self._files[number], self.store.image_name(image)
        return EmbeddedImage(file.path, offset, length, f"{file.origin}, record {record:,}", name)

    def absent(self) -> Ints:
        """The images whose record holds no bytes."""
        return np.flatnonzero(self._places[:, 3] == 0)

    def corrupt(self) -> Ints:
        return np.flatnonzero(self._places[:, 4] == CORRUPT)

    def fault(self, image: int) -> str:
        """Why a corrupt image cannot be read."""
        try:
            read_header(self.image(image))
        except UnreadableImageError as error:
            return str(error)
        return f"it was unreadable when indexed; delete {self.store.folder.parent} to try again"

    def refuse_corrupt(self) -> None:
        if len(corrupt := self.corrupt()):
            raise InputError(
                f"{self.image(corrupt[0])}: cannot read its image: {self.fault(corrupt[0])} "
                f"({len(corrupt):,} of {len(self.store):,} cannot be read). Store a JPEG or PNG "
                "file in image/encoded, or write the records without this one."
            )

    def frames(self) -> Ints:
        """The same columns as `check_images` returns. EXIF orientation is never applied."""
        upright = np.ones(len(self.store), np.int64)
        return np.column_stack([self.store.sizes, upright, self._places[:, 4]])

    def keys(self, images: Ints) -> Ints:
        """Like `file_keys`: images that are read from one record get equal keys."""
        paths = [file.path.resolve() for file in self._files]
        places = (self._places[image, :2].tolist() for image in images)
        return np.fromiter((hash((paths[file], record)) for file, record in places), np.int64)
