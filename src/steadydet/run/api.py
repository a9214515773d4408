"""The public verbs. Each returns the object that its command prints with `--json`.

torch is imported only after the options, the data and the budget have been checked.
"""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from steadydet.config.load import flatten, load_config, parse_assignments, validate
from steadydet.config.schema import Config, EvalOptions, ScoreOptions
from steadydet.core.errors import InputError
from steadydet.data.dataset import DataOptions, Split, open_split
from steadydet.formats.layout import Layout
from steadydet.memory.allocator import make_allocation_predictable
from steadydet.memory.budget import Budget, ram_budget
from steadydet.models.spec import parse_name, stored_spec
from steadydet.report.events import Events
from steadydet.run import demo as demo_parts
from steadydet.run.assignment import Assignment, read_assignment, run_folder
from steadydet.run.folder import RunFolder, local_weights
from steadydet.run.forecast import measure_workload, refuse_unless_torch_fits
from steadydet.run.score import score_file

PathLike = str | os.PathLike[str]
Settings = Mapping[str, Any] | Sequence[str] | None


def train(
    config: PathLike | None = None, *, set: Settings = None, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Train a model, or resume the run in `out`.

    `config` is a YAML file. `options` override it, and are the command's options by their
    Python names: `data`, `val`, `model`, `weights`, `size`, `batch`, `steps`, `epochs`, `ram`,
    `out` and so on. `set` reaches nested settings: `{"optimizer.lr": 1e-4}`.

    Raises InputError or DoesNotFitError. On Ctrl-C it saves, then raises KeyboardInterrupt.
    """
    started = time.perf_counter()
    settings = _config(config, options, set)
    folder = run_folder(settings)
    with Events(quiet=quiet) as events, folder.locked():
        assignment, ram = _checked(settings, folder, events)
        from steadydet.run import jobs

        return jobs.train(assignment, folder, ram, events, started)


def plan(
    config: PathLike | None = None, *, set: Settings = None, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Probe what `train` would need with the same arguments. No run folder is touched.

    Raises DoesNotFitError if nothing fits.
    """
    settings = _config(config, options, set)
    with Events(quiet=quiet) as events:
        assignment, ram = _checked(settings, None, events)
        from steadydet.run import jobs

        return jobs.plan(assignment, ram, events)


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    save_detections: PathLike | None = None,
    max_dets: int | None = None,
    size: int | str | tuple[int, int] | None = None,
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
    """Score a run folder, a checkpoint or a hub model on `data`, at the original resolution."""
    given = {"max_dets": max_dets, "size": size, "ram": ram, "vram": vram, "device": device}
    options = validate(EvalOptions, _overrides(given | {"precision": precision}, set))
    source = Path(model).expanduser()
    record = RunFolder(source).read() if source.is_dir() else None
    if options.crowds_are_objects is None:
        crowds_are_objects = bool(record and record.resolved["crowds_are_objects"])
    else:
        crowds_are_objects = options.crowds_are_objects
    data_options = DataOptions(
        images=_path(images),
        remap=[remap] if isinstance(remap, str) else remap or (),
        cache_dir=_path(cache_dir),
        crowds_are_objects=crowds_are_objects,
    )
    with Events(quiet=quiet) as events:
        split = open_split(Layout(Path(data).expanduser()).scoring_file(), data_options, events.say)
        if record and record.data_digests["data"] == split.store.digest:
            events.say(
                f"{source} was trained on {split.source}, so these scores flatter it. "
                "Its summary.json has those on the validation images."
            )
        save = _path(save_detections)
        budget = ram_budget(options.ram, events.say)
        _refuse_tiny_budget(budget, local_weights(source), split, options)
        make_allocation_predictable()
        from steadydet.run import jobs

        return jobs.evaluate(os.fspath(model), split, options, save, budget, events)


def score(
    data: PathLike,
    detections: PathLike,
    *,
    iou_type: str | None = None,
    max_dets: int | None = None,
    protocol: str | None = None,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Score a COCO results file. Needs neither the images nor torch."""
    given = {"iou_type": iou_type, "max_dets": max_dets, "protocol": protocol}
    options = validate(ScoreOptions, _overrides(given, None))
    with Events(quiet=quiet) as events:
        paths = Path(data).expanduser(), Path(detections).expanduser()
        return score_file(*paths, options, _path(cache_dir), events.say)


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
    folder = RunFolder(_path(out) or Path("runs/demo"))
    options = {"ram": ram, "vram": vram, "device": device, "cache_dir": cache_dir}
    options |= {"data": folder.path / "data", "out": folder.path}
    settings = _config(None, options, demo_parts.SETTINGS)
    with Events(quiet=quiet) as events, folder.locked():
        demo_parts.write_data(settings.data, events.say)
        assignment, budget = _checked(settings, folder, events)
        from steadydet.run import jobs

        if not assignment.saved:
            assignment = demo_parts.with_available_weights(assignment, events.say)
        summary = jobs.train(assignment, folder, budget, events, started)
        assert assignment.validation
        pictures = demo_parts.save_pictures(folder.path, assignment.validation, events.say)
        return summary | {"pictures": str(pictures)}


def doctor() -> dict[str, Any]:
    """RAM and its limits, GPUs and their users, and whether this torch build can drive them."""
    from steadydet.run.doctor import examine

    return examine()


def _checked(config: Config, folder: RunFolder | None, events: Events) -> tuple[Assignment, Budget]:
    assignment = read_assignment(config, folder, events.say)
    ram = ram_budget(config.ram, events.say)
    refuse_unless_torch_fits(ram, assignment.name, assignment.workload(), assignment.weight_copies)
    make_allocation_predictable()
    return assignment, ram


def _refuse_tiny_budget(
    ram: Budget, weights: Path | None, split: Split, options: EvalOptions
) -> None:
    # Only our own checkpoints say what they are without torch; for others, assume a large model.
    spec = stored_spec(weights) if weights else None
    name = spec.parsed_name if spec else parse_name("mask-rcnn-r101")
    size = options.size or (spec.size if spec else name.default_size)
    max_dets = options.max_dets or (spec.max_dets if spec else 100)
    workload = measure_workload(None, split, size=size, batch=1, masks=False, max_dets=max_dets)
    refuse_unless_torch_fits(ram, name, workload, copies=0)


def _config(file: PathLike | None, options: Mapping[str, Any], settings: Settings) -> Config:
    return load_config(_path(file), _overrides(options, settings))


def _overrides(options: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    if not isinstance(settings, Mapping):
        settings = parse_assignments([settings] if isinstance(settings, str) else settings or ())
    given = {key: value for key, value in flatten(options) if value is not None}
    nested = dict(flatten(settings))
    if twice := given.keys() & nested.keys():
        raise InputError(f"{min(twice)} is given both as an option and with --set. Keep one.")
    return given | nested


def _path(value: PathLike | None) -> Path | None:
    return None if value is None else Path(value).expanduser()
