"""`steadydet.train` and `steadydet.plan`: check the input, then hand over to `training.job`."""

import time
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from steadydet.api import arguments
from steadydet.config.options import Settings
from steadydet.config.schema import Config
from steadydet.core.errors import InputError
from steadydet.data.loading.user_transform import Transform, name_of
from steadydet.formats.discovery.layout import PathLike
from steadydet.inference.early_check import early_parts, refuse_before_torch
from steadydet.memory.allocator import shrink_kernel_caches
from steadydet.memory.budget import Budget
from steadydet.report.events import Events
from steadydet.run_folder.folder import RunFolder
from steadydet.run_folder.integrity import sound_record
from steadydet.runtime.forecast import torch_fits
from steadydet.runtime.ranks import Ranks
from steadydet.training.assignment import (
    Assignment,
    read_assignment,
    refuse_unlike_ranks,
    run_folder,
)
from steadydet.training.listening import OnEvent, listening


def train(
    config: PathLike | None = None,
    *,
    set: Settings = None,
    transform: Transform | None = None,
    on_event: OnEvent | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train a model, or resume the run in `out`.

    `config` is our YAML, a pipeline.config or RT-DETR's YAML. `options` override it; they are the
    command's options by their Python names: `data`, `val`, `model`, `weights`, `size`, `batch`,
    `steps`, `ram`, `out` and so on. `set` reaches nested settings: `{"optimizer.lr": 1e-4}`.
    `data` and `val` may also be objects that yield samples. `transform(image, boxes, masks, seed)`
    returns a training sample's changed image, boxes and masks. docs/extending.md describes both.
    `on_event` is called with each event of `events.jsonl`. If it returns "stop", the run is saved
    and its summary returned.

    Raises InputError or DoesNotFitError. Ctrl-C saves the run, then raises KeyboardInterrupt.
    """
    started, ranks = time.perf_counter(), Ranks.from_environment()
    with (
        ranks.leaving_word(),
        Events(quiet=quiet or not ranks.leads) as events,
        listening(on_event if ranks.leads else None, events),
    ):
        options |= {"transform": None if transform is None else name_of(transform)}
        settings, translated = arguments.runnable_config(config, options, set, events)
        if settings.transform and transform is None:
            raise InputError(
                f"The settings name a transform, {settings.transform}, and a name imports nothing. "
                "Pass the function to steadydet.train(transform=...), or remove that setting."
            )
        arguments.refuse_missing_trackers(settings.report)
        folder = run_folder(settings)
        with folder.locked() if ranks.leads else nullcontext():
            assignment, ram = checked_assignment(settings, folder, ranks, events, translated)
            from steadydet.training import job

            return job.train(replace(assignment, transform=transform), folder, ram, events, started)


def plan(
    config: PathLike | None = None, *, set: Settings = None, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Probe what `train` would need with the same arguments. No run folder is touched.

    Raises DoesNotFitError if nothing fits.
    """
    ranks = Ranks.from_environment()
    with ranks.leaving_word(), Events(quiet=quiet or not ranks.leads) as events:
        options.pop("transform", None)  # It keeps each sample's size, so the plan is the same.
        settings, _ = arguments.runnable_config(config, options, set, events)
        assignment, ram = checked_assignment(settings, None, ranks, events)
        from steadydet.training import job

        return job.plan(assignment, ram, events)


def checked_assignment(
    config: Config,
    folder: RunFolder | None,
    ranks: Ranks,
    events: Events,
    translated: Collection[str] = (),
) -> tuple[Assignment, Budget]:
    if len(set(config.augment.batch_scales)) > 1:
        shrink_kernel_caches()
    ram = arguments.budget_of(config, ranks, events)
    record = sound_record(folder, events) if folder and ranks.leads else None
    record = ranks.from_leader(record) if torch_fits(ram) else record
    assignment = read_assignment(config, record, ranks, events, translated)
    parts = early_parts(assignment.name, assignment.workload(), assignment.weight_copies)
    refuse_before_torch(ram, parts)
    refuse_unlike_ranks(assignment)
    return assignment, ram
