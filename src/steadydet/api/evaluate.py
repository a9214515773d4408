"""`steadydet.evaluate`: check the options and the budget, then hand over to `eval_job`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadydet.api import arguments, data_arguments
from steadydet.config.options import EvalOptions, Settings, read_options
from steadydet.core.errors import InputError
from steadydet.formats.discovery.layout import Data, PathLike
from steadydet.inference.eval_request import read_request
from steadydet.report.events import Events
from steadydet.run_folder.watching import Watch
from steadydet.runtime.ranks import Ranks


def evaluate(
    model: PathLike,
    data: Data | None = None,
    *,
    format: str | None = None,
    labels: PathLike | None = None,
    split: str | None = None,
    watch: bool = False,
    subset: float | None = None,
    interval: bool = False,
    protocol: str | None = None,
    save_detections: PathLike | None = None,
    out: PathLike | None = None,
    max_dets: int | None = None,
    size: int | str | tuple[int, int] | None = None,
    tile: int | None = None,
    images: PathLike | None = None,
    remap: Sequence[str] | None = None,
    keep_class: Sequence[str] | None = None,
    rename_class: Sequence[str] | None = None,
    cache_dir: PathLike | None = None,
    ram: int | str | None = None,
    vram: int | str | None = None,
    device: str | None = None,
    precision: str | None = None,
    set: Settings = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Score a run folder, a checkpoint or a hub model on `data`, at the original resolution.

    For a run folder, `data` defaults to the run's validation images, or to the `split` of its
    data. With `watch`, each newest checkpoint of the run is scored until the run ends. `out` is a
    folder for the scores and, without `watch`, for an analysis of the errors.
    """
    given: dict[str, Any] = {"ram": ram, "vram": vram, "device": device, "precision": precision}
    given |= {"max_dets": max_dets, "size": size, "protocol": protocol, "subset": subset}
    given |= {"interval": interval or None, "tile": tile, "split": split}
    given |= {"keep_class": keep_class or None, "rename_class": rename_class or None}
    options, ranks = read_options(EvalOptions, given, set), Ranks.from_environment()
    with ranks.leaving_word(), Events(quiet=quiet or not ranks.leads) as events:
        data_options = data_arguments.data_options(images, remap, cache_dir, labels, format, events)
        run = record = None
        if watch:
            ranks.refuse_several("eval --watch")
            if save_detections:
                raise InputError("--watch scores many checkpoints. Leave out --save-detections.")
            if options.tile is not None:
                raise InputError("--watch sees images as the run does. Leave out --tile.")
            run = Watch(Path(model).expanduser(), events)
            record = run.wait_for_start()
        budget = arguments.budget_of(options, ranks, events)
        request = read_request(os.fspath(model), data or None, data_options, options, watch=watch)
        request.refuse_unless_torch_fits(budget, record.model if record else None)
        from steadydet.inference import eval_job
        from steadydet.report.score_files import ScoreFiles

        files = ScoreFiles(Path(out).expanduser(), events) if out and ranks.leads else None
        if run and record:
            return eval_job.watch(request, run, record, budget, events, files)
        save = data_arguments.optional_path(save_detections)
        return eval_job.evaluate(request, save, budget, ranks, events, files)[0]
