"""`steadydet.compare`: test whether one model is really better than another."""

import gc
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadydet.api import arguments, data_arguments
from steadydet.config.options import (
    CompareOptions,
    EvalOptions,
    ScoreOptions,
    Settings,
    read_options,
)
from steadydet.core.errors import InputError
from steadydet.core.reporter import Reporter
from steadydet.data.finding.run_data import scoring_source
from steadydet.data.options import DataOptions
from steadydet.formats.discovery.layout import Data, PathLike
from steadydet.inference.early_check import checkpoint_spec
from steadydet.inference.eval_request import CLASS_EDITS, EvalRequest, read_request
from steadydet.inference.score_job import score_file
from steadydet.metrics.bootstrap import paired_test
from steadydet.metrics.scorer import Scorer
from steadydet.report.events import Events
from steadydet.run_folder.folder import Record, RunFolder
from steadydet.run_folder.standings import full_metric
from steadydet.runtime.ranks import Ranks

_SIGNIFICANCE_LEVEL = 0.05
_FEW_IMAGES = 30
_Scored = tuple[dict[str, Any], Scorer]  # A result, and the matches behind it.


def compare(
    a: PathLike,
    b: PathLike,
    data: Data | None = None,
    *,
    format: str | None = None,
    labels: PathLike | None = None,
    images: PathLike | None = None,
    remap: Sequence[str] | None = None,
    cache_dir: PathLike | None = None,
    set: Settings = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Test whether `b` scores better than `a` on `data` by more than the choice of images explains.

    `a` and `b` are each a model, or a `.json` file of COCO results. `options` are the command's:
    `metric`, `max_dets`, `protocol`, `iou_type`, `keep_class`, `rename_class`, `ram`, `vram`,
    `device` and `precision`.
    """
    Ranks.from_environment().refuse_several("compare")
    checked = read_options(CompareOptions, options, set)
    sides = {"a": os.fspath(a), "b": os.fspath(b)}
    with Events(quiet=quiet) as events:
        data_options = data_arguments.data_options(images, remap, cache_dir, labels, format, events)
        return sides | _compare(list(sides.values()), data or None, data_options, checked, events)


def _compare(
    sides: Sequence[str],
    data: Data | None,
    data_options: DataOptions,
    options: CompareOptions,
    events: Events,
) -> dict[str, Any]:
    """Score both sides by the same rules. If two runs have different rules, use the wider one."""
    models = [side for side in sides if not side.lower().endswith(".json")]
    caps = [spec.max_dets for spec in map(checkpoint_spec, models) if spec]
    records = list(filter(None, (RunFolder(Path(model).expanduser()).read() for model in models)))
    splits = {(r.data_digests["val"], r.held_out and r.resolved["val_split"]) for r in records}
    share_a_split = len(records) == 2 and len(splits) == 1
    if data is None and not share_a_split:
        raise InputError("These are not two runs with one validation set, so give --data.")
    count_crowds = options.crowds_are_objects
    if count_crowds is None:
        count_crowds = any(record.resolved["crowds_are_objects"] for record in records)
    protocols = {record.resolved["protocol"] for record in records}
    protocol = options.protocol or (protocols.pop() if len(protocols) == 1 else "coco")
    rules: dict[str, Any] = {"protocol": protocol}
    if cap := options.max_dets or max(caps, default=ScoreOptions().max_dets if models else None):
        rules["max_dets"] = cap
    full_metric(options.metric, ("bbox", "segm"), protocol)  # Refuses a bad metric before scoring.
    scored, edits = {}, _class_edits(options, records, len(models) < len(sides), events)
    for side in sorted(set(sides), key=lambda side: (side in models, side)):  # Files come first.
        if side in models:
            resources = options.model_dump(exclude={"iou_type", "metric"})
            settings = read_options(
                EvalOptions, resources | rules | edits | {"crowds_are_objects": count_crowds}
            )
            request = read_request(side, data, data_options, settings, held_out=share_a_split)
            scored[side] = _score_model(request, events)
        else:
            assert data
            scorer = score_file(
                scoring_source(data, data_options),
                Path(side).expanduser(),
                ScoreOptions(iou_type=options.iou_type, **rules),
                replace(data_options, crowds_are_objects=count_crowds),
            )
            scored[side] = scorer.result(), scorer
    return _test_difference(scored[sides[0]], scored[sides[1]], options, data_options.reporter)


def _class_edits(
    options: CompareOptions, records: Sequence[Record], has_files: bool, reporter: Reporter
) -> dict[str, Any]:
    """The class options for both sides. Where one is None, each run repeats its own."""
    given = {key: getattr(options, key) or () for key in CLASS_EDITS}
    stored = [[set(record.resolved.get(key) or ()) for key in CLASS_EDITS] for record in records]
    if any(given.values()):
        if has_files:
            raise InputError(
                "--keep-class and --rename-class do not apply to a file of detections. Write the "
                "data with them by `steadydet convert`, and give that with --data."
            )
    elif len(stored) == 2 and stored[0] == stored[1]:
        return dict.fromkeys(CLASS_EDITS)
    elif any(map(any, stored)):
        if not has_files:
            raise InputError(
                "The two models were not trained with the same --keep-class and --rename-class. "
                "Give `compare` the ones to score both by."
            )
        reporter.note("Warning: the run's --keep-class and --rename-class are not applied here.")
    return given


def _score_model(request: EvalRequest, events: Events) -> _Scored:
    gc.collect()  # Free the first model before the second is loaded.
    budget = arguments.budget_of(request.options, Ranks(), events)
    request.refuse_unless_torch_fits(budget)
    from steadydet.inference import eval_job

    return eval_job.evaluate(request, None, budget, Ranks(), events)


def _test_difference(
    first: _Scored, second: _Scored, options: CompareOptions, reporter: Reporter
) -> dict[str, Any]:
    (result_a, a), (result_b, b) = first, second
    kinds = [kind for kind in a.tallies if kind in b.tallies and options.iou_type in (None, kind)]
    if not kinds:
        raise InputError("One side lacks the boxes or masks to compare. Use --iou-type bbox.")
    if not options.iou_type and len(kinds) < max(len(a.tallies), len(b.tallies)):
        reporter.note(f"Only {kinds[0]} is compared, since one side has nothing else.")
    kind, figure = full_metric(options.metric, kinds, result_a["protocol"])
    tests = {
        k: paired_test(a.tallies[k], b.tallies[k], result_a["metrics"][k], result_b["metrics"][k])
        for k in kinds
    }
    if result_a["images"] < _FEW_IMAGES:
        reporter.note(f"With under {_FEW_IMAGES} images, the intervals and p-values are rough.")
    test = tests[kind][figure]
    return {key: result_a[key] for key in ("images", "protocol", "max_dets")} | {
        "metric": f"{kind}.{figure}",
        "better": None
        if test["p_value"] >= _SIGNIFICANCE_LEVEL
        else "b"
        if test["difference"] > 0
        else "a",
        "metrics": tests,
    }
