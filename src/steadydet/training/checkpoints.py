"""Save a learner into a run folder, and restore it."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from steadydet.config.schema import CheckpointConfig
from steadydet.core.errors import InputError, SteadydetError, first_line
from steadydet.core.files import FileInUseError, whole_folder, write_fix
from steadydet.engine.learner import Learner
from steadydet.models.spec import WEIGHTS_FILE
from steadydet.models.weights.files import write_weights
from steadydet.models.weights.tensor_file import write_tensors
from steadydet.report.events import Events
from steadydet.run_folder.folder import STATE_FILE, Record, RunFolder
from steadydet.run_folder.recipe import recipe_metadata

_STATE_VERSION = {"version": "1"}


class Checkpoints:
    def __init__(
        self,
        folder: RunFolder,
        record: Record,
        learner: Learner,
        settings: CheckpointConfig,
        events: Events,
    ) -> None:
        self._folder, self._learner = folder, learner
        self._settings, self._events = settings, events
        self._tried_at = time.monotonic()
        self._saved = _snapshot(record) if record.kept else None

    def is_due(self, step: int) -> bool:
        every, minutes = self._settings.steps, (time.monotonic() - self._tried_at) / 60
        return minutes >= self._settings.minutes or bool(every and step % every == 0)

    def last(self, record: Record) -> str:
        return str(self._folder.checkpoint(record.kept[-1])) if record.kept else "none yet"

    def save(self, record: Record, claim: Callable[[], int | None], *, required: bool) -> bool:
        """Save `record`'s step. On failure, return False and leave the run folder as it was.

        `claim` returns the step that a watcher is scoring. That checkpoint is kept, since it may
        turn out to be the best.
        """
        try:
            self._commit(record, claim)
        except (OSError, MemoryError) as error:
            message = (
                f"Could not save step {record.step:,} in {self._folder.path} "
                f"({getattr(error, 'strerror', None) or first_line(error)}). "
                f"The last checkpoint: {self.last(record)}."
            )
            is_held_open = isinstance(error, FileInUseError)
            if is_held_open and (unlisted := self._folder.checkpoint(record.step)).exists():
                message += f" To keep this step, copy {unlisted} for --weights."
            message += f" {write_fix(error)}"
            if required:
                raise SteadydetError(f"{message}, and repeat the command.") from error
            self._events.emit("checkpoint_failed", message=f"{message} before the next save.")
            return False
        finally:
            self._tried_at = time.monotonic()
        return True

    def _commit(self, record: Record, claim: Callable[[], int | None]) -> None:
        is_new = record.step not in record.kept
        checksums = record.checksums | ({record.step: self._write(record)} if is_new else {})
        digest = checksums[record.step][WEIGHTS_FILE] if is_new else record.weights_sha256
        newest = sorted({*record.kept, record.step})[-self._settings.keep :]
        previous = self._saved if is_new else record.previous
        previous = previous if previous and previous.step in newest else None
        wanted = [claim(), *(each.best.step for each in (record, previous) if each and each.best)]
        kept = sorted({*newest, *(step for step in record.kept if step in wanted)})
        changes = {
            "kept": kept,
            "weights_sha256": digest,
            "checksums": {step: files for step, files in checksums.items() if step in kept},
            "previous": previous,
        }
        self._folder.commit(record.model_copy(update=changes))
        for name, value in changes.items():  # Only now, since the commit may fail.
            setattr(record, name, value)
        self._saved = _snapshot(record)
        if is_new:
            self._events.emit("checkpoint", step=record.step, weights_sha256=digest)

    def _write(self, record: Record) -> dict[str, str]:
        """Returns each file's SHA-256."""
        with whole_folder(self._folder.checkpoint(record.step)) as partial:
            state = write_tensors(
                partial / STATE_FILE, self._learner.state_tensors(), _STATE_VERSION
            )
            with self._learner.averaged() as model:
                model.write_companions(partial)
                notes = recipe_metadata(record.resolved, model.spec)
                weights = write_weights(
                    partial / WEIGHTS_FILE, model.state_dict(), model.spec, notes
                )
        return {WEIGHTS_FILE: weights, STATE_FILE: state}


def _snapshot(record: Record) -> Record:
    """A copy that later steps do not change."""
    return record.model_copy(update={"seconds": dict(record.seconds), "previous": None})


def restore_checkpoint(checkpoint: Path, learner: Learner) -> None:
    with learner.averaged() as model:
        _load_into(model.state_dict(), checkpoint / WEIGHTS_FILE)
    _load_into(learner.state_tensors(), checkpoint / STATE_FILE)


def _load_into(tensors: dict[str, torch.Tensor], path: Path) -> None:
    try:
        with safe_open(path, "pt") as file, torch.no_grad():
            for name, tensor in tensors.items():
                tensor.copy_(file.get_tensor(name))
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is damaged or missing ({first_line(error)}). Start a new run from an "
            "earlier checkpoint with --weights FOLDER and another --out."
        ) from None
