"""The public verbs. Each returns the object that its command prints with `--json`.

torch is imported only after the options, the data and the budget have been checked.
"""

import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from steadydet.api import arguments
from steadydet.api import demo as demo_parts
from steadydet.api.arguments import Settings
from steadydet.api.compare import compare_models
from steadydet.api.score import score_file
from steadydet.config.load import validate
from steadydet.config.schema import CompareOptions, Config, EvalOptions, ScoreOptions
from steadydet.config.translation import Translation
from steadydet.core.errors import InputError
from steadydet.formats.discovery.layout import Data, Layout, PathLike
from steadydet.inference.eval_request import read_request, refuse_tiny_budget
from steadydet.memory.allocator import shrink_kernel_caches
from steadydet.memory.budget import Budget
from steadydet.report.events import Events
from steadydet.run_folder.folder import RunFolder
from steadydet.run_folder.watching import Watch
from steadydet.runtime.forecast import refuse_unless_torch_fits, torch_fits
from steadydet.runtime.ranks import Ranks
from steadydet.training.assignment import (
    Assignment,
    read_assignment,
    refuse_unlike_ranks,
    run_folder,
)


def train(
    config: PathLike | None = None, *, set: Settings = None, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Train a model, or resume the run in `out`.

    `config` is our YAML, a pipeline.config or RT-DETR's YAML. `options` override it, and are the
    command's options by their Python names: `data`, `val`, `model`, `weights`, `size`, `batch`,
    `steps`, `ram`, `out` and so on. `set` reaches nested settings: `{"optimizer.lr": 1e-4}`.

    Raises InputError or DoesNotFitError. On Ctrl-C it saves, then raises KeyboardInterrupt.
    """
    started, ranks = time.perf_counter(), Ranks.from_environment()
    with _events(quiet, ranks) as events:
        settings = arguments.runnable_config(config, options, set, events)
        arguments.refuse_missing_trackers(settings.report)
        folder = run_folder(settings)
        with folder.locked() if ranks.leads else nullcontext():
            assignment, ram = _checked(settings, folder, ranks, events)
            from steadydet.api import jobs

            return jobs.train(assignment, folder, ram, events, started)


def plan(
    config: PathLike | None = None, *, set: Settings = None, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Probe what `train` would need with the same arguments. No run folder is touched.

    Raises DoesNotFitError if nothing fits.
    """
    ranks = Ranks.from_environment()
    with _events(quiet, ranks) as events:
        settings = arguments.runnable_config(config, options, set, events)
        assignment, ram = _checked(settings, None, ranks, events)
        from steadydet.api import jobs

        return jobs.plan(assignment, ram, events)


def translate(
    config: PathLike | None = None, *, set: Settings = None, **options: Any
) -> dict[str, Any]:
    """The settings that `train` would take from the same arguments, and each field's fate."""
    settings, translation = arguments.config_of(config, options, set)
    translation = translation or Translation()
    return {
        "config": settings.model_dump(mode="json"),
        "fields": [
            {"path": f.path, "status": f.status, "note": f.note} for f in translation.fields
        ],
        "notes": translation.notes,
        "problems": translation.problems,
    }


def evaluate(
    model: PathLike,
    data: Data | None = None,
    *,
    labels: PathLike | None = None,
    watch: bool = False,
    subset: float | None = None,
    interval: bool = False,
    protocol: str | None = None,
    save_detections: PathLike | None = None,
    max_dets: int | None = None,
    size: int | str | tuple[int, int] | None = None,
    tile: int | None = None,
    images: PathLike | None = None,
    remap: Sequence[str] | None = None,
    cache_dir: PathLike | None = None,
    ram: int | str | None = None,
    vram: int | str | None = None,
    device: str | None = None,
    precision: str | None = None,
    set: Settings = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Score a run folder, a checkpoint or a hub model on `data`, at the original resolution.

    A run folder's own validation images are the default. With `watch`, each newest checkpoint of
    a run is scored until the run ends.
    """
    given: dict[str, Any] = {"ram": ram, "vram": vram, "device": device, "precision": precision}
    given |= {"max_dets": max_dets, "size": size, "protocol": protocol, "subset": subset}
    given |= {"interval": interval or None, "tile": tile}
    options, ranks = (
        validate(EvalOptions, arguments.overrides(given, set)),
        Ranks.from_environment(),
    )
    with _events(quiet, ranks) as events:
        where = arguments.data_options(images, remap, cache_dir, labels, events)
        run = record = None
        if watch:
            ranks.refuse_several("eval --watch")
            if save_detections:
                raise InputError("--watch scores many checkpoints. Leave out --save-detections.")
            if options.tile:
                raise InputError("--watch scores as the run itself does. Leave out --tile.")
            run = Watch(Path(model).expanduser(), events.say)
            record = run.wait_for_start()
        budget = arguments.budget_of(options, ranks, events)
        layout = Layout(data) if data else None
        request = read_request(os.fspath(model), layout, where, options, events.say, watch=watch)
        refuse_tiny_budget(request, budget, record.model if record else None)
        from steadydet.api import jobs

        if run and record:
            return jobs.watch(request, run, record, budget, events)
        return jobs.evaluate(
            request, arguments.optional_path(save_detections), budget, ranks, events
        )[0]


def compare(
    a: PathLike,
    b: PathLike,
    data: Data | None = None,
    *,
    labels: PathLike | None = None,
    images: PathLike | None = None,
    remap: Sequence[str] | None = None,
    cache_dir: PathLike | None = None,
    set: Settings = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Test whether `b` scores better than `a` on `data` by more than the choice of images explains.

    Each is a model, or a `.json` file of COCO results. `options` are the command's: `metric`,
    `max_dets`, `protocol`, `iou_type`, `ram`, `vram`, `device` and `precision`.
    """
    Ranks.from_environment().refuse_several("compare")
    chosen = validate(CompareOptions, arguments.overrides(options, set))
    sides = {"a": os.fspath(a), "b": os.fspath(b)}
    with Events(quiet=quiet) as events:
        where = arguments.data_options(images, remap, cache_dir, labels, events)
        layout = Layout(data) if data else None
        return sides | compare_models(list(sides.values()), layout, where, chosen, events)


def score(
    data: Data,
    detections: PathLike,
    *,
    labels: PathLike | None = None,
    iou_type: str | None = None,
    max_dets: int | None = None,
    protocol: str | None = None,
    interval: bool = False,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Score a COCO results file. Needs neither the images nor torch."""
    given = {"iou_type": iou_type, "max_dets": max_dets, "protocol": protocol}
    options = validate(ScoreOptions, arguments.overrides(given, None))
    with Events(quiet=quiet) as events:
        source = Layout(data).scoring_file()
        where = arguments.data_options(None, None, cache_dir, labels, events)
        if isinstance(data, str | os.PathLike) and os.path.isdir(data):
            events.say(f"Scoring against {source}.")
        scorer = score_file(source, Path(detections).expanduser(), options, where, events.say)
        return scorer.result(interval=interval)


def demo(
    out: PathLike | None = None,
    *,
    ram: int | str | None = None,
    vram: int | str | None = None,
    device: str | None = None,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Generate a small segmentation set, train on it, and save pictures of the predictions."""
    started = time.perf_counter()
    Ranks.from_environment().refuse_several("demo")
    folder = RunFolder(arguments.optional_path(out) or Path("runs/demo"))
    options = {"ram": ram, "vram": vram, "device": device, "cache_dir": cache_dir}
    options |= {"data": folder.path / "data", "out": folder.path}
    settings, _ = arguments.config_of(None, options, demo_parts.SETTINGS)
    with Events(quiet=quiet) as events, folder.locked():
        demo_parts.write_data(folder.path / "data", events.say)
        assignment, budget = _checked(settings, folder, Ranks(), events)
        from steadydet.api import jobs

        if not assignment.saved:
            assignment = demo_parts.with_available_weights(assignment, events.say)
        summary = jobs.train(assignment, folder, budget, events, started)
        assert assignment.validation
        pictures = demo_parts.save_pictures(folder.path, assignment.validation, events.say)
        return summary | {"pictures": str(pictures)}


def doctor() -> dict[str, Any]:
    """RAM and its limits, GPUs and their users, and whether this torch build can drive them."""
    from steadydet.runtime.doctor import examine

    return examine()


def _events(quiet: bool, ranks: Ranks) -> Events:
    return Events(quiet=quiet or not ranks.leads)


def _checked(
    config: Config, folder: RunFolder | None, ranks: Ranks, events: Events
) -> tuple[Assignment, Budget]:
    if len(set(config.augment.batch_scales)) > 1:
        shrink_kernel_caches()
    ram = arguments.budget_of(config, ranks, events)
    record = folder.read() if folder and ranks.leads else None
    record = ranks.from_leader(record) if torch_fits(ram) else record
    assignment = read_assignment(config, record, ranks, events)
    refuse_unless_torch_fits(ram, assignment.name, assignment.workload(), assignment.weight_copies)
    refuse_unlike_ranks(assignment)
    return assignment, ram
