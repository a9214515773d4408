"""Read and write COCO results: one list of detections."""

import json
import math
import struct
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TextIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from steadydet.core.classes import Category, Id
from steadydet.core.errors import InputError, brief, explained
from steadydet.core.files import make_folder, whole_file
from steadydet.core.geometry.instances import Detections, Floats
from steadydet.core.geometry.masks import MAX_PIXELS, Mask, Rle, checked_areas
from steadydet.formats import coco_fields as fields
from steadydet.formats.parsing.json_stream import Single, open_json

_NO_BOX = (math.nan,) * 4
_SINGLES_AT_ONCE = 256
_ExactInFloat = Annotated[float, msgspec.Meta(gt=-(2**53), lt=2**53)]
_MaskSide = Annotated[int, msgspec.Meta(ge=1, le=math.isqrt(MAX_PIXELS))]


class Results(NamedTuple):
    """A stretch of a results file."""

    image_ids: NDArray[Any]  # Integers, or else objects: each an integer or a string.
    class_ids: NDArray[Any]
    scores: Floats
    xywh: Floats  # NaN where a detection has no box.
    masks: list[Mask | None]  # Empty if no detection here has one.
    mask_areas: Floats  # For each of `masks`. NaN unless it is an RLE.


class _Result(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    score: float
    bbox: fields.PlainBox = _NO_BOX
    segmentation: Any = None


class _PlainRle(msgspec.Struct, gc=False):
    size: tuple[_MaskSide, _MaskSide]
    counts: str


class _PlainResult(_Result):
    """A detection with nothing to repair or report, which msgspec can parse quickly."""

    segmentation: _PlainRle | None = None


class _PlainBox(msgspec.Struct, gc=False, omit_defaults=True):
    """A detection of numbers alone. Its ids are floats, so that every field has one size."""

    image_id: _ExactInFloat
    category_id: _ExactInFloat
    score: float
    bbox: fields.PlainBox
    segmentation: None = None  # An entry with a mask is refused.


def _packed_box_layout() -> np.dtype[Any]:
    """Where MessagePack puts the seven numbers of a `_PlainBox`."""
    packed = msgspec.msgpack.encode(_PlainBox(1.0, 2.0, 3.0, (4.0, 5.0, 6.0, 7.0)))
    names = ["image_id", "category_id", "score", "x", "y", "width", "height"]
    offsets = [packed.index(struct.pack(">d", number)) for number in range(1, 8)]
    return np.dtype(
        {"names": names, "formats": [">f8"] * 7, "offsets": offsets, "itemsize": len(packed)}
    )


_PLAIN_RESULTS = msgspec.json.Decoder(list[_PlainResult])
_PLAIN_BOXES = msgspec.json.Decoder(list[_PlainBox])
_PACKED_BOX = _packed_box_layout()


def read_results(path: Path) -> Generator[Results, None, None]:
    with open_json(path) as stream:
        if stream.peek() == "{":
            raise InputError(
                f"{path} holds an object, as a data set does. Detections are a list of "
                '{"image_id", "category_id", "score", "bbox" or "segmentation"}.'
            )
        position = 0
        singles: list[_Result] = []
        for part in stream.batches(_plain_results):
            if isinstance(part, Single):
                try:
                    singles.append(_result(part.value))
                except ValueError as error:
                    raise InputError(
                        f"{path}, detection [{position}]: {error}. Correct or remove that entry."
                    ) from None
            if singles and (len(singles) == _SINGLES_AT_ONCE or not isinstance(part, Single)):
                yield _columns(singles)
                singles = []
            if not isinstance(part, Single):
                yield part
            position += 1 if isinstance(part, Single) else len(part.scores)
        stream.finish()
        if singles:
            yield _columns(singles)


def _plain_results(text: str) -> Results:
    with suppress(ValueError):
        return _plain_boxes(text)
    entries: list[Any] = _PLAIN_RESULTS.decode(text)
    for entry in entries:
        if (mask := entry.segmentation) is not None:
            entry.segmentation = Rle(mask.size[0], mask.size[1], mask.counts.encode())
        elif entry.bbox is _NO_BOX:
            raise ValueError("no shape")
    return _columns(entries)


def _plain_boxes(text: str) -> Results:
    """Packing the entries lets numpy read them, several times faster than a loop over them."""
    entries = _PLAIN_BOXES.decode(text)
    packed = msgspec.msgpack.encode(entries)
    list_header = len(packed) - _PACKED_BOX.itemsize * len(entries)
    rows = np.frombuffer(packed, _PACKED_BOX, offset=list_header)
    numbers = np.array([rows[name] for name in _PACKED_BOX.names or ()], np.float64)
    ids = numbers[:2].astype(np.int64)
    if (ids != numbers[:2]).any():
        raise ValueError("an id is not a whole number")
    return Results(ids[0], ids[1], numbers[2], numbers[3:].T, [], np.zeros(0))


def _result(entry: Any) -> _Result:
    fields.require_object(entry)
    score = fields.number(entry, "score")
    if not math.isfinite(score):
        raise ValueError('"score" is missing or not finite')
    xywh, (mask, broken_polygons) = fields.box(entry), fields.mask(entry)
    if broken_polygons:
        raise ValueError("a polygon has under 3 points or impossible coordinates")
    if xywh is None and entry.get("bbox"):
        raise ValueError(f'"bbox" must be finite, not {brief(entry["bbox"])}')
    if xywh is None and mask is None:
        raise ValueError('it has neither a "bbox" nor a "segmentation"')
    image_id = fields.identifier(entry, "image_id")
    return _Result(image_id, fields.identifier(entry, "category_id"), score, xywh or _NO_BOX, mask)


def _columns(entries: list[_Result]) -> Results:
    masks = [entry.segmentation for entry in entries]
    masks = masks if any(masks) else []
    areas = np.full(len(masks), np.nan)
    coded = [row for row, mask in enumerate(masks) if type(mask) is Rle]
    areas[coded] = checked_areas([masks[row] for row in coded])
    sides = chain.from_iterable([entry.bbox for entry in entries])
    return Results(
        np.array([entry.image_id for entry in entries], object),
        np.array([entry.category_id for entry in entries], object),
        np.fromiter([entry.score for entry in entries], np.float64, len(entries)),
        np.fromiter(sides, np.float64, 4 * len(entries)).reshape(-1, 4),
        masks,
        areas,
    )


def result_lines(image_id: Id, found: Detections, classes: Sequence[Category]) -> str:
    lines = []
    for row in range(len(found)):
        entry: dict[str, Any] = {
            "image_id": image_id,
            "category_id": classes[found.labels[row]].id,
            "bbox": found.xywh[row].tolist(),
            "score": float(found.scores[row]),
        }
        if found.masks is not None:
            rle = found.masks[row]
            entry["segmentation"] = rle.coco() | {"counts": rle.counts.decode()}
        lines.append(json.dumps(entry))
    return ",\n".join(lines)


class ResultWriter:
    def __init__(self, file: TextIO) -> None:
        self._file, self._separator = file, "\n"

    def add(self, lines: str) -> None:
        if lines:
            self._file.write(self._separator + lines)
            self._separator = ",\n"


@contextmanager
def write_results(path: Path) -> Iterator[ResultWriter]:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --save-detections a file name.")
    if path.is_file() and not holds_results(path):
        raise InputError(
            f"--save-detections {path} would overwrite a file that holds something else. "
            "Choose another name."
        )
    make_folder(path.parent, "--save-detections")
    with ExitStack() as stack:
        with explained(path, "cannot write it", "Give --save-detections another file."):
            file = stack.enter_context(whole_file(path))
        file.write("[")
        yield ResultWriter(file)
        file.write("\n]\n")


def holds_results(path: Path) -> bool:
    try:
        with closing(read_results(path)) as results:
            next(results, None)
    except InputError:
        return path.stat().st_size == 0
    return True
