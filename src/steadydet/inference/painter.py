"""Draw what `predict` found, as large as the RAM budget allows, into pictures and videos."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from steadydet.core.errors import DoesNotFitError
from steadydet.core.files import unwritable_folder
from steadydet.data.pixels.decode import UnreadableImageError
from steadydet.data.pixels.photo import Photo
from steadydet.report.drawing.pictures import draw
from steadydet.report.prediction_files import PredictionFiles

if TYPE_CHECKING:
    from steadydet.inference.predictor import Outcome, PredictionSession

_PICTURE_SIDE, _TILED_PICTURE_SIDE = 2048, 4096  # The longest side that is drawn.
_PICTURE_BYTES_PER_PIXEL = 12  # For the picture, a turned copy of it, and one mask.


class FilePainter:
    """Draws and saves each image's picture."""

    def __init__(
        self, session: PredictionSession, files: PredictionFiles, names: list[str], tiled: bool
    ) -> None:
        self._session, self._files, self._names = session, files, names
        self._longest = _TILED_PICTURE_SIDE if tiled else _PICTURE_SIDE

    def peak_bytes(self, photo: Photo) -> int:
        return _picture_within(photo, self._longest).peak_bytes

    def paint(self, outcome: Outcome) -> Outcome:
        image, photo, notes, path = outcome.image, outcome.photo, list(outcome.notes), None
        assert photo
        for side in (self._longest, self._longest // 2, self._longest // 4):
            zoom, (width, height), need = _picture_within(photo, side)
            if self._session.has_room(need):
                break
        try:
            self._session.check_room(photo, need)
            if side < self._longest:
                notes.append(f"To fit in RAM, {image.name} is drawn at {width:,} x {height:,}.")
            picture = photo.decoded(zoom).view((0, 0, *photo.size), (width, height))
            draw(picture, zoom, outcome.detections, self._names, track_ids=outcome.track_ids)
            if image.frame:
                path = self._files.save_frame(image.number, image.name, picture, image.frame)
            else:
                path = self._files.save_picture(image.number, image.name, picture)
        except (UnreadableImageError, DoesNotFitError) as fault:
            notes.append(f"No picture of {image.name}: {fault}.")
        except OSError as fault:
            raise unwritable_folder(self._files.folder, fault) from fault
        return outcome._replace(notes=tuple(notes), picture=path)


class _Picture(NamedTuple):
    zoom: float
    size: tuple[int, int]
    peak_bytes: int


def _picture_within(photo: Photo, side: int) -> _Picture:
    zoom = min(side / max(photo.size), 1.0)
    width, height = (max(round(length * zoom), 1) for length in photo.size)
    drawing = photo.held_bytes(zoom) + _PICTURE_BYTES_PER_PIXEL * width * height
    return _Picture(zoom, (width, height), max(photo.decoding_bytes(zoom), drawing))
