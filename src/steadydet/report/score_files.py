"""The folder that `eval --out` names: the newest scores as JSON, and all of them in TensorBoard."""

from pathlib import Path
from typing import Any

from steadydet.core.files import make_folder, unwritable_folder, write_json
from steadydet.core.reporter import Reporter
from steadydet.report.tracking.tensorboard import TensorBoard


class ScoreFiles:
    def __init__(self, folder: Path, reporter: Reporter) -> None:
        make_folder(folder, "--out")
        self.folder, self._board = folder, TensorBoard(folder, None, reporter)

    def add(self, step: int, result: dict[str, Any], seconds: float) -> None:
        self._board.add({"kind": "evaluation", "step": step, "seconds": seconds} | result)
        try:
            write_json(self.folder / "scores.json", {"version": 1, "step": step} | result)
        except OSError as error:
            raise unwritable_folder(self.folder, error) from error
