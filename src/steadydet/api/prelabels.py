"""`predict --to`: the detections go to a folder in the cache, and from there into a data set."""

import gc
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from steadydet.api.convert import checked_writer, write_data_set
from steadydet.core.errors import InputError, explained
from steadydet.core.reporter import Reporter
from steadydet.data.combining.class_edits import ClassEdits
from steadydet.data.indexing.cache import cache_folder
from steadydet.data.options import DataOptions
from steadydet.data.pixels.image_inputs import Inputs
from steadydet.report.prediction_files import RESULTS

# Predicts into the folder that its argument gives, and returns the summary.
PredictInto = Callable[[Callable[[], Path]], dict[str, Any]]


class Prelabels:
    """The constructor refuses what could not be written, so that no work is wasted."""

    def __init__(self, to: str, out: Path | None, overwrite: bool, inputs: Inputs) -> None:
        self._to, self._out = str(to).lower(), out or Path("prelabelled")
        if overwrite:
            raise InputError(
                "--to never replaces a data set, since it may hold corrections. Leave out "
                "--overwrite, and name a new or empty folder with --out."
            )
        if len(inputs.paths) != inputs.total:
            raise InputError("--to copies image files. Name files, folders or patterns in a list.")
        checked_writer(self._to, self._out)

    def write(self, predict_into: PredictInto, reporter: Reporter) -> dict[str, Any]:
        """Returns `predict`'s summary. If anything fails, the detections so far are kept."""
        fix = "Free some space, or name another folder in STEADYDET_CACHE."
        with explained(cache := cache_folder(None), "cannot keep the detections here", fix):
            folder = Path(tempfile.mkdtemp(prefix="detections-", dir=cache))
        try:
            summary = predict_into(lambda: folder)
            gc.collect()  # Free the model, so that copying an image has room.
            options = DataOptions(cache_dir=folder, reporter=reporter)
            data_set = write_data_set(folder, self._out, self._to, options, ClassEdits())
        except BaseException:
            if (folder / RESULTS).exists():
                reporter.note(
                    "To write the detections so far as a data set: "
                    f'steadydet convert "{folder}" "{self._out}" --to {self._to}'
                )
            else:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)
        return summary | {"out": str(self._out), "data_set": data_set}
