"""`predict --to`: the detections go to a folder in the cache, and from there into a data set."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from steadydet.api.convert import checked_writer, write_data_set
from steadydet.core.errors import InputError
from steadydet.core.reporter import Reporter
from steadydet.data.combining.class_edits import ClassEdits
from steadydet.data.indexing.cache import cache_folder, writing_to
from steadydet.data.options import DataOptions
from steadydet.data.pixels.image_inputs import Inputs


class Prelabels:
    """The constructor refuses what could not be written, so that no work is wasted."""

    def __init__(self, to: str, out: Path | None, overwrite: bool, inputs: Inputs) -> None:
        self._to, self.out = str(to).lower(), out or Path("prelabelled")
        if overwrite:
            raise InputError(
                "--to never replaces a data set, since it may hold corrections. Leave out "
                "--overwrite, and name a new or empty folder with --out."
            )
        if len(inputs.paths) != inputs.total:
            raise InputError("--to copies image files. Name files, folders or patterns in a list.")
        checked_writer(self._to, self.out)

    @staticmethod
    def new_folder() -> Path:
        """A folder for the detections. It outlives a failure, so that they are not lost."""
        with writing_to(cache := cache_folder(None), "cannot keep the detections here"):
            return Path(tempfile.mkdtemp(prefix="detections-", dir=cache))

    def advice(self, folder: Path) -> str:
        command = f'steadydet convert "{folder}" "{self.out}" --to {self._to}'
        return f"To write them as a data set: {command}"

    def write(self, folder: Path, reporter: Reporter) -> dict[str, Any]:
        """Returns the result of `convert`."""
        options = DataOptions(cache_dir=folder, reporter=reporter)
        try:
            result = write_data_set(folder, self.out, self._to, options, ClassEdits())
        except BaseException:
            reporter.note(f"{folder} keeps the detections. {self.advice(folder)}")
            raise
        shutil.rmtree(folder, ignore_errors=True)
        return result
