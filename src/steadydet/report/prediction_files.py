"""The folder that `predict` fills: COCO results, their list of images, a CSV table, pictures."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from PIL import Image

from steadydet.core.classes import Category
from steadydet.core.errors import InputError, SteadydetError, first_line
from steadydet.core.files import make_folder, remove, whole_file, whole_path, write_json
from steadydet.core.geometry.instances import Detections, to_xyxy
from steadydet.core.windows_paths import length_advice, not_a_device
from steadydet.data.pixels.video import Frame
from steadydet.formats.coco_results import result_lines, write_results
from steadydet.report.text import spreadsheet_cell
from steadydet.report.video_file import video_file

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
            if path.parent == pictures and _was_drawn(path):
                raise InputError(
                    f"--overwrite would remove the input {name}. Choose another --out."
                )
    return out


class PredictionFiles:
    """Pictures appear as they are drawn. The other files appear once they are complete."""

    def __init__(
        self,
        folder: Path,
        classes: Sequence[Category],
        masks: bool,
        frames: bool = False,
        tracks: bool = False,
    ) -> None:
        self.folder, self._classes = folder, classes
        self._extra_columns = ("mask_area",) * masks + ("frame", "time") * frames
        self._extra_columns += ("track_id",) * tracks
        self.videos: list[str] = []  # Those that were drawn, as paths inside the folder.
        self._open_video = ExitStack()
        self._add_frame: Callable[[Image.Image, float], None] | None = None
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
            for earlier in filter(_was_drawn, (folder / PICTURES).glob("*")):
                remove(earlier)
        self.summarise({"status": "running"})
        with ExitStack() as stack:
            self._results = stack.enter_context(write_results(folder / RESULTS))
            self._images, self._separator = stack.enter_context(whole_file(folder / IMAGES)), "\n"
            table = stack.enter_context(whole_file(folder / TABLE))
            self._table = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
            self._table.writerow(_COLUMNS + self._extra_columns)
            categories = json.dumps([category._asdict() for category in self._classes])
            self._images.write(f'{{"info": {{}}, "categories": {categories},\n"images": [')
            stack.enter_context(self._open_video)
            yield
            self._images.write('\n],\n"annotations": []}\n')

    def add(
        self,
        image_id: int,
        name: str,
        detections: Detections,
        facts: dict[str, Any],
        track_ids: Sequence[int | None] | None = None,
    ) -> None:
        self.is_torn = True
        entry = {"id": image_id, "file_name": name} | facts
        self._images.write(self._separator + json.dumps(entry))
        self._separator = ",\n"
        self._results.add(result_lines(image_id, detections, self._classes))
        for row, box in enumerate(to_xyxy(detections.xywh).round(2).tolist()):
            category = self._classes[detections.labels[row]]
            cells = [image_id, name, category.id, str(category)]
            area = detections.masks and int(detections.masks[row].area())
            known = facts | {"mask_area": area, "track_id": track_ids and track_ids[row]}
            extras = map(known.get, self._extra_columns)
            score = round(float(detections.scores[row]), 4)
            self._table.writerow([*map(spreadsheet_cell, cells), score, *box, *extras])
        self.is_torn = False

    def save_picture(self, image_id: int, name: str, picture: Image.Image) -> str:
        path = self._free_path(image_id, name, ".jpg")
        with whole_path(path, ".partial") as partial:
            picture.save(partial, "JPEG", quality=90, comment=_MAKER)
        return f"{PICTURES}/{path.name}"

    def save_frame(self, image_id: int, name: str, picture: Image.Image, frame: Frame) -> str:
        """Add to the video that is being drawn. Call `end_video` before the next one starts."""
        if self._add_frame is None:
            path = self._free_path(image_id, name, ".mp4")
            drawing = video_file(path, picture.size, frame.rate)
            self._add_frame = self._open_video.enter_context(drawing)
            self.videos.append(f"{PICTURES}/{path.name}")
            self.summarise({"status": "running", "videos": self.videos})
        self._add_frame(picture, frame.seconds)
        return self.videos[-1]

    def end_video(self) -> None:
        """A video that cannot be finished is removed, which leaves room for the tables."""
        self._add_frame = None
        try:
            self._open_video.close()
        except Exception as error:  # PyAV has several kinds of error for a failed write.
            raise SteadydetError(
                f"Cannot finish {self.folder / self.videos.pop()} ({first_line(error)}). Make "
                "room, choose another --out, or use --no-pictures."
            ) from error

    def summarise(self, summary: dict[str, Any]) -> None:
        write_json(self.folder / SUMMARY, _STAMP | summary)

    def _free_path(self, image_id: int, name: str, ending: str) -> Path:
        """Name the picture after its image, and add the image's id if that name is taken."""
        folder = self.folder / PICTURES
        folder.mkdir(exist_ok=True)
        stem = Path(name).stem.encode(errors="replace")[:_LONGEST_STEM].decode(errors="ignore")
        stem = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", stem)
        stem = not_a_device(stem)
        path = first_choice = folder / f"{stem}{ending}"
        while os.path.lexists(path):
            path = folder / f"{path.stem}-{image_id}{ending}"
        if advice := length_advice(path):
            raise InputError(f"{path}: cannot write this picture.{advice}")
        self.renamed += path != first_choice
        return path


def _was_drawn(path: Path) -> bool:
    """Users also put files into the pictures folder. Ours have a JPEG comment, or are listed."""
    if path.suffix == ".mp4":
        with suppress(OSError, ValueError, LookupError, TypeError):
            drawn = json.loads((path.parent.parent / SUMMARY).read_bytes())["videos"]
            return f"{PICTURES}/{path.name}" in drawn
    return path.suffix == ".jpg" and _has_mark_near_start(path, _MAKER)


def holds_predictions(folder: Path) -> bool:
    return _has_mark_near_start(folder / SUMMARY, f'"made_by": "{_MAKER}"')


def _has_mark_near_start(path: Path, mark: str) -> bool:
    try:
        with path.open("rb") as file:
            return mark.encode() in file.read(100)
    except OSError:
        return False
