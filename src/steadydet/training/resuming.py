"""Compare what a command asks for with what its saved run began with. Imports no torch."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from steadydet.config.dotted import flatten, validate
from steadydet.config.schema import Config, ReportConfig, Resources
from steadydet.core.errors import InputError
from steadydet.core.reporter import Reporter
from steadydet.core.urls import without_secrets
from steadydet.data.dataset import Split
from steadydet.data.image_digest import image_digest
from steadydet.run_folder.folder import Record

# Settings that may change on resuming: paths, speed and length. The data is compared by content.
_MAY_CHANGE = {
    *Resources.model_fields.keys() - {"precision"},
    *("micro_batch", "cuda_graphs", "steps", "epochs", "checkpoint.minutes", "checkpoint.keep"),
    *("time", "checkpoint.steps", "schedule.total_steps", "labels", "val_labels", "format"),
    *("data", "val", "images", "val_images", "remap", "cache_dir", "out"),
    *(f"report.{name}" for name in ReportConfig.model_fields),
}


def fixed_settings(config: Config) -> dict[str, Any]:
    """The settings that a run keeps. A signed address stays the same when it is signed anew."""
    settings = flatten(config.model_dump(mode="json"))
    return without_secrets({key: value for key, value in settings if key not in _MAY_CHANGE})


def resumed_config(config: Config, saved: Record) -> Config:
    return validate(Config, dict(flatten(config.model_dump())) | _settings_of(saved))


def refuse_changes(
    saved: Record,
    requested: Mapping[str, Any],
    data_digests: Mapping[str, str | None],
    translated: Collection[str],
    folder: Path,
    reporter: Reporter,
) -> None:
    """`translated` names the settings that came from a foreign config."""
    changes, earlier = [], _settings_of(saved)
    for key, value in requested.items():
        if value in (saved.requested.get(key), earlier[key]):
            continue
        if key in translated and key not in saved.resolved:
            reporter.note(
                f"This run began before its config was translated to {key}={value}, so it goes on "
                "without that. A new --out would use it."
            )
        else:
            changes.append(
                f"  {key}: {earlier[key]} -> {'its default' if value is None else value}"
            )
    changes += [
        f"  {key}: its labels are not the ones that the run began with"
        for key, digest in data_digests.items()
        if digest != saved.data_digests[key]
    ]
    if changes:
        raise InputError(
            f"{folder} holds a run with other settings:\n" + "\n".join(changes) + "\n"
            "Only budgets, devices and length may change. Repeat the first command to resume, "
            f"or choose another --out (--weights {folder} starts it from this run's model)."
        )


def note_images(record: Record, splits: Mapping[str, Split | None], reporter: Reporter) -> None:
    """Record the images' digests. A change only warns, since a corrupt image must be replaced."""
    for key, split in splits.items():
        if not (digest := split and image_digest(split, reporter)):
            continue
        if record.image_digests.get(key, digest) != digest:
            reporter.note(
                f"Warning: images of {split.source} have changed since step {record.step:,} was "
                "saved, and their labels have not. If that is a mistake, stop and restore them."
            )
        record.image_digests = record.image_digests | {key: digest}


def _settings_of(saved: Record) -> dict[str, Any]:
    """A setting that is newer than the run had its default there."""
    return fixed_settings(Config(data=".")) | saved.resolved
