"""The run folder: its lock, its record, and its checkpoint folders. Imports no torch.

`checkpoints/index.json` holds the record, and names the checkpoints that count. It is replaced
atomically once they are on disk, and no checkpoint that it names is changed or removed.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from filelock import FileLock, Timeout
from pydantic import AfterValidator, BaseModel, ValidationError

from steadydet.core.errors import InputError
from steadydet.core.files import is_held, make_folder, read_versioned_json, write_json
from steadydet.core.tensorflow.saved import find_saved, find_saved_inside, refuse_lone_shard
from steadydet.core.urls import escaped, without_secrets
from steadydet.models.spec import WEIGHTS_FILE, ModelSpec
from steadydet.run_folder.removal import discard

STATE_FILE = "training.safetensors"
_INNER_LENGTH = 64  # The length of the longest path inside a run folder.
_RUN_FILES = (
    *("config.yaml", "summary.json", "events.jsonl", "checkpoints"),
    *("report.html", "diagnostics.json"),
)


def _scrubbed(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: without_secrets(escaped(value)) for key, value in settings.items()}


_Settings = Annotated[dict[str, Any], AfterValidator(_scrubbed)]


class Best(BaseModel):
    step: int
    score: float
    result: dict[str, Any]


class Record(BaseModel):
    """All that resuming needs besides tensors. Randomness follows from the seed and the step."""

    version: Literal[1] = 1
    requested: _Settings  # The settings as the user gave them.
    resolved: _Settings  # The settings with every default filled in.
    data_digests: dict[str, str | None]
    image_digests: dict[str, str] = {}
    model: ModelSpec | None = None  # Lets a watcher get ready before the first checkpoint.
    held_out: bool = False  # Whether the validation images were split off the training file.
    status: str = "running"  # Once the run has ended, this is the status in its summary.
    resources: str = ""  # The device and budgets that the micro-batch was chosen for.
    planned_micro_batch: int | None = None
    micro_batch: int | None = None  # Less than planned while memory is short.
    time_budget: float | None = None  # In seconds, with `timed_steps` the steps that fill it.
    timed_steps: int | None = None
    timed_from: int = 0  # The step at which that budget was given.
    step: int = 0
    kept: list[int] = []  # The steps that have a checkpoint, oldest first.
    weights_sha256: str | None = None
    checksums: dict[int, dict[str, str]] = {}  # The SHA-256 of each kept step's files, by name.
    previous: "Record | None" = None  # The record to go back to, if this step's files are damaged.
    learner: dict[str, Any] = {}
    best: Best | None = None
    evaluations: int = 0
    evaluations_since_best: int = 0
    counted_step: int = 0  # The last step whose score counted toward patience.
    evaluated_step: int = 0
    scored: list[int] = []  # The kept steps that have a score.
    yardstick: str | None = None  # Identifies the validation images and settings; see `Evaluator`.
    eval_interval: int | None = None
    eval_seconds: float | None = None
    skipped_steps: int = 0
    non_finite_streak: int = 0
    unreadable_images: list[str] = []
    peak_ram_bytes: int = 0
    seconds: dict[str, float] = dict.fromkeys(
        ("total", "train", "data_wait", "eval", "checkpoint"), 0.0
    )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self._index = self.checkpoints / "index.json"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08}"

    def read(self) -> Record | None:
        if not self._index.exists():
            if saved := sorted(self.checkpoints.glob(f"step-{'[0-9]' * 8}/{WEIGHTS_FILE}")):
                raise InputError(
                    f"{self._index} is missing. Restore it from a copy, or start a new run with "
                    f"--weights {saved[-1].parent} and another --out."
                )
            return None
        try:
            return Record.model_validate(read_versioned_json(self._index, 1))
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                f"{self._index} is damaged ({fault['loc'][0]}: {fault['msg']}). "
                "Start a new run from one of its checkpoints with --weights."
            ) from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system holds the lock, so it is released however the process ends."""
        self._refuse_foreign_files()
        is_new = not self.path.exists()
        make_folder(self.path, "--out", _INNER_LENGTH)
        lock = FileLock(self.path / ".lock", timeout=1)  # A watcher may hold it for a moment.
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}. Wait for it to end, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.path}: cannot write here ({error.strerror}). Choose another --out."
            ) from error
        try:
            yield
        finally:
            lock.release()
            if is_new and not self._index.exists():  # The run was refused before it began.
                with suppress(OSError):
                    (self.path / ".lock").unlink(missing_ok=True)
                    self.path.rmdir()

    def is_locked(self) -> bool:
        return is_held(self.path / ".lock")

    def commit(self, record: Record) -> None:
        """Write the record, then remove every checkpoint that it does not keep."""
        self.checkpoints.mkdir(exist_ok=True)
        write_json(self._index, record.model_dump(mode="json"))
        kept = [self.checkpoint(step) for step in record.kept]
        stale = [entry for entry in self.checkpoints.glob("step-*") if entry not in kept]
        resumable = (*record.kept[-1:], record.previous and record.previous.step)
        stale += [
            self.checkpoint(step) / STATE_FILE for step in record.kept if step not in resumable
        ]
        for entry in (*stale, *self.checkpoints.glob("index.json.*.partial")):
            discard(entry)

    def mark(self, status: str) -> None:
        """Store a new status, and keep the rest of the record as the last checkpoint saved it."""
        if record := self.read():
            write_json(self._index, record.model_dump(mode="json") | {"status": status})

    def _refuse_foreign_files(self) -> None:
        if self.read():
            return
        for name in _RUN_FILES:
            entry = self.path / name
            if entry.is_file() or any(f.suffix != ".partial" for f in entry.glob("*")):
                raise InputError(
                    f"{self.path} is not a steadydet run, and its {name} would be overwritten. "
                    "Choose another --out."
                )


def checkpoint_step(folder: Path) -> int:
    """The step in a checkpoint folder's name, or 0 for any other folder."""
    number = folder.name.removeprefix("step-")
    return int(number) if number != folder.name and number.isdecimal() else 0


def local_weights(source: Path) -> Path | None:
    """The weights file that a run folder, a checkpoint or a file stands for. Also TensorFlow's."""
    if not source.is_dir():
        return find_saved(source) or (source if source.exists() else None)
    if (source / WEIGHTS_FILE).exists():
        return source / WEIGHTS_FILE
    folder = RunFolder(source)
    record = folder.read()
    if record is None or not record.kept:
        if saved := find_saved(source) or find_saved_inside(source):
            return saved
        refuse_lone_shard(source)
        raise InputError(
            f"{source} holds no checkpoint. Name a run folder that has saved one, "
            "a checkpoint folder or a weights file."
        )
    return folder.checkpoint(record.best.step if record.best else record.kept[-1]) / WEIGHTS_FILE
