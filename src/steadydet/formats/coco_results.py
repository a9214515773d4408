"""Read and write COCO results: one list of detections."""

import json
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from steadydet.core.classes import Category, Id
from steadydet.core.errors import InputError, brief
from steadydet.core.files import make_folder, whole_file
from steadydet.core.instances import Detections
from steadydet.core.masks import Box, Mask
from steadydet.formats import coco_fields as fields
from steadydet.formats.json_stream import open_json


class ResultRecord(NamedTuple):
    image_id: Id
    class_id: Id
    score: float
    xywh: Box | None
    mask: Mask | None


def read_results(path: Path) -> Generator[ResultRecord, None, None]:
    with open_json(path) as stream:
        if stream.peek() == "{":
            raise InputError(
                f"{path} holds an object, as a data set does. Detections are a list of "
                '{"image_id", "category_id", "score", "bbox" or "segmentation"}.'
            )
        for position, entry in enumerate(stream.items()):
            try:
                record = _result(entry)
            except ValueError as error:
                raise InputError(
                    f"{path}, detection [{position}]: {error}. Correct or remove that entry."
                ) from None
            yield record
        stream.finish()


def _result(entry: Any) -> ResultRecord:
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
    return ResultRecord(image_id, fields.identifier(entry, "category_id"), score, xywh, mask)


class ResultWriter:
    def __init__(self, file: TextIO) -> None:
        self._file, self._separator = file, "\n"

    def add(self, image_id: Id, found: Detections, classes: Sequence[Category]) -> None:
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
            self._file.write(self._separator + json.dumps(entry))
            self._separator = ",\n"


@contextmanager
def write_results(path: Path) -> Iterator[ResultWriter]:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --save-detections a file name.")
    if path.is_file() and not _holds_results(path):
        raise InputError(
            f"--save-detections {path} would overwrite a file that holds something else. "
            "Choose another name."
        )
    make_folder(path.parent, "--save-detections")
    with ExitStack() as stack:
        try:
            file = stack.enter_context(whole_file(path))
        except OSError as error:
            raise InputError(
                f"{path}: cannot write it ({error.strerror}). Give --save-detections another file."
            ) from error
        file.write("[")
        yield ResultWriter(file)
        file.write("\n]\n")


def _holds_results(path: Path) -> bool:
    try:
        with closing(read_results(path)) as results:
            next(results, None)
    except InputError:
        return path.stat().st_size == 0
    return True
