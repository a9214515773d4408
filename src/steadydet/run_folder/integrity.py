"""Check checkpoints against the checksums in the run's record, before anything loads them."""

import shutil
from contextlib import suppress
from pathlib import Path

from steadydet.core.errors import InputError, explained, reading
from steadydet.core.reporter import Reporter
from steadydet.data.indexing.cache import file_digest
from steadydet.models.spec import WEIGHTS_FILE
from steadydet.run_folder.folder import STATE_FILE, Record, RunFolder, checkpoint_step


def sound_record(folder: RunFolder, reporter: Reporter) -> Record | None:
    """The record to resume from: the newest, or the one before it if a checkpoint is damaged."""
    record = folder.read()
    if not (record and record.kept):
        return record
    if record.weights_sha256:  # An earlier release kept no other checksum.
        record.checksums.setdefault(record.kept[-1], {WEIGHTS_FILE: record.weights_sha256})
    if fault := _fault(folder, record, record.kept[-1], WEIGHTS_FILE, STATE_FILE):
        earlier = record.previous
        if not earlier or _fault(folder, earlier, earlier.step, WEIGHTS_FILE, STATE_FILE):
            raise InputError(
                f"{fault}, and no earlier checkpoint can be resumed. Restore it from a copy"
                f"{_other_start(folder, record)}."
            )
        reporter.note(f"Warning: {fault}, so the run goes back to step {earlier.step:,}.")
        if not _fault(folder, record, record.kept[-1], WEIGHTS_FILE):
            _rescue_weights(folder.checkpoint(record.kept[-1]), reporter)
        kept = [step for step in earlier.kept if step in record.kept]
        record = earlier.model_copy(update={"kept": kept})
    if (
        (best := record.best)
        and best.step != record.kept[-1]
        and (fault := _fault(folder, record, best.step, WEIGHTS_FILE))
    ):
        reporter.note(f"Warning: {fault}. It was the best, so the run chooses another.")
        record.kept = [step for step in record.kept if step != best.step]
        record.best, record.evaluations_since_best, record.evaluated_step = None, 0, 0
        record.scored, record.previous = [], None
    return record


def _rescue_weights(checkpoint: Path, reporter: Reporter) -> None:
    """Going back removes the checkpoint, whose model may be the run's best."""
    copy = checkpoint.with_name(f"rescued-{checkpoint.name}")
    with explained(copy, "cannot copy the sound weights here", "Make room."):
        shutil.copytree(
            checkpoint, copy, ignore=shutil.ignore_patterns(STATE_FILE), dirs_exist_ok=True
        )
    reporter.note(f"That checkpoint's model is sound, and is kept in {copy}.")


def refuse_damaged_weights(path: Path) -> None:
    """Only a file that still lies in its run folder has a checksum to compare with."""
    folder, step, record = (
        RunFolder(path.absolute().parent.parent.parent),
        checkpoint_step(path.absolute().parent),
        None,
    )
    if step and path.name == WEIGHTS_FILE:
        with suppress(InputError):  # Naming a checkpoint is the way out of a damaged record.
            record = folder.read()
    if record and step in record.kept and (fault := _fault(folder, record, step, WEIGHTS_FILE)):
        others = [str(folder.checkpoint(kept)) for kept in record.kept if kept != step]
        fix = f", or name another checkpoint, such as {others[-1]}" if others else ""
        raise InputError(f"{fault}. Restore it from a copy{fix}.")


def _fault(folder: RunFolder, record: Record, step: int, *names: str) -> str | None:
    # An earlier release kept only the newest weights' checksum.
    newest = {WEIGHTS_FILE: record.weights_sha256} if step == record.kept[-1] else {}
    checksums = record.checksums.get(step, newest)
    for name in names:
        path = folder.checkpoint(step) / name
        with reading(path):  # A file that cannot be read now may be sound, so it stops the run.
            if not path.exists():
                return f"{path} is missing"
            if (expected := checksums.get(name)) and file_digest(path) != expected:
                return f"{path} is damaged (its checksum has changed)"
    return None


def _other_start(folder: RunFolder, record: Record) -> str:
    for step in reversed(record.kept):
        if not _fault(folder, record, step, WEIGHTS_FILE):
            return (
                f", or start a new run with --weights {folder.checkpoint(step)} and another --out"
            )
    return ", or start again with another --out"
