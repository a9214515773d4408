"""The folder that `predict` fills: COCO results, their list of images, a CSV table, pictures."""

import csv
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from steadydet.core.classes import Category
from steadydet.core.errors import InputError
from steadydet.core.files import make_folder, remove, whole_file, whole_path, write_json
from steadydet.core.geometry.instances import Detections, to_xyxy
from steadydet.core.windows_paths import length_advice, not_a_device
from steadydet.formats.coco_results import result_lines, write_results
from steadydet.report.text import spreadsheet_cell

SUMMARY, RESULTS, IMAGES = "predictions.json", "detections.json", "images.json"
TABLE, PICTURES = "detections.csv", "pictures"
_OUTPUT_NAMES = (SUMMARY, RESULTS, IMAGES, TABLE, PICTURES)
_MAKER = "steadydet predict"
_STAMP = {"version": 1, "made_by": _MAKER}
_COLUMNS = ("image_id", "image", "class_id", "class_name", "score", "x0", "y0", "x1", "y1")
_LONGEST_STEM = 200  # In bytes. File systems allow 255 for the whole name.


def holds_pictures(folder: str) -> bool:
    """Whether this is the pictures folder of an earlier `predict`."""
    path = Path(os.path.abspath(folder))
    return path.name == PICTURES and holds_predictions(path.parent)


def choose_folder(out: Path | None, overwrite: bool, inputs: Sequence[str]) -> Path:
    """Check the folder without changing it. The default is predictions, or predictions-2 etc."""
    if out is None:
        out, number = Path("predictions"), 1
        while os.path.lexists(out) and not (overwrite and holds_predictions(out)):
            out = Path(f"predictions-{(number := number + 1)}")
    if os.path.exists(out) and not os.path.isdir(out):
        raise InputError(f"--out {out} is a file. Name a folder.")
    if taken := [name for name in _OUTPUT_NAMES if os.path.lexists(out / name)]:
        if not holds_predictions(out):
            raise InputError(
                f"{out / taken[0]} exists, and `predict` did not write it. Choose another --out."
            )
        if not overwrite:
            raise InputError(
                f"{out} holds earlier predictions. Choose another --out, or replace them with "
                "--overwrite."
            )
        pictures = Path(os.path.realpath(out / PICTURES))
        for name in inputs:
            path = Path(os.path.realpath(name))
            if path.parent == pictures and _is_prediction_picture(path):
                raise InputError(
                    f"--overwrite would remove the input {name}. Choose another --out."
                )
    return out


class PredictionFiles:
    """Pictures appear as they are drawn. The other files appear once they are complete."""

    def __init__(self, folder: Path, classes: Sequence[Category], masks: bool) -> None:
        self.folder, self._classes, self._masks = folder, classes, masks
        self.renamed = 0
        self.is_torn = False  # True while an image's rows are half written.

    @contextmanager
    def writing(self) -> Iterator[None]:
        folder = self.folder
        make_folder(folder, "--out")
        if holds_predictions(folder):
            # The table goes first: if a spreadsheet has it open, nothing else has been removed.
            for name in (TABLE, RESULTS, IMAGES):
                for earlier in (folder / name, *folder.glob(f"{name}.*.partial")):
                    remove(earlier)
            for earlier in filter(_is_prediction_picture, (folder / PICTURES).glob("*")):
                remove(earlier)
        self.summarise({"status": "running"})
        with ExitStack() as stack:
            self._results = stack.enter_context(write_results(folder / RESULTS))
            self._images, self._separator = stack.enter_context(whole_file(folder / IMAGES)), "\n"
            table = stack.enter_context(whole_file(folder / TABLE))
            self._table = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
            self._table.writerow(_COLUMNS + ("mask_area",) * self._masks)
            categories = json.dumps([category._asdict() for category in self._classes])
            self._images.write(f'{{"info": {{}}, "categories": {categories},\n"images": [')
            yield
            self._images.write('\n],\n"annotations": []}\n')

    def add(self, image_id: int, name: str, detections: Detections, facts: dict[str, Any]) -> None:
        self.is_torn = True
        entry = {"id": image_id, "file_name": name} | facts
        self._images.write(self._separator + json.dumps(entry))
        self._separator = ",\n"
        self._results.add(result_lines(image_id, detections, self._classes))
        for row, box in enumerate(to_xyxy(detections.xywh).round(2).tolist()):
            category = self._classes[detections.labels[row]]
            cells = [image_id, name, category.id, str(category)]
            area = [] if detections.masks is None else [int(detections.masks[row].area())]
            score = round(float(detections.scores[row]), 4)
            self._table.writerow([*map(spreadsheet_cell, cells), score, *box, *area])
        self.is_torn = False

    def save_picture(self, image_id: int, name: str, picture: Image.Image) -> str:
        """Name the picture after its image, and add the image's id if that name is taken."""
        folder = self.folder / PICTURES
        folder.mkdir(exist_ok=True)
        stem = Path(name).stem.encode(errors="replace")[:_LONGEST_STEM].decode(errors="ignore")
        stem = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", stem)
        stem = not_a_device(stem)
        path = first_choice = folder / f"{stem}.jpg"
        while os.path.lexists(path):
            path = folder / f"{path.stem}-{image_id}.jpg"
        if advice := length_advice(path):
            raise InputError(f"{path}: cannot write this picture.{advice}")
        self.renamed += path != first_choice
        with whole_path(path, ".partial") as partial:
            picture.save(partial, "JPEG", quality=90, comment=_MAKER)
        return f"{PICTURES}/{path.name}"

    def summarise(self, summary: dict[str, Any]) -> None:
        write_json(self.folder / SUMMARY, _STAMP | summary)


def _is_prediction_picture(path: Path) -> bool:
    """Checks the JPEG comment, because users also put their own files into this folder."""
    return path.suffix == ".jpg" and _has_mark_near_start(path, _MAKER)


def holds_predictions(folder: Path) -> bool:
    return _has_mark_near_start(folder / SUMMARY, f'"made_by": "{_MAKER}"')


def _has_mark_near_start(path: Path, mark: str) -> bool:
    try:
        with path.open("rb") as file:
            return mark.encode() in file.read(100)
    except OSError:
        return False
