"""Whether one model is really better than another, on the same images."""

import gc
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadydet.api import arguments
from steadydet.api.arguments import budget_of
from steadydet.config.load import validate
from steadydet.config.options import (
    CompareOptions,
    EvalOptions,
    ScoreOptions,
    Settings,
    read_options,
)
from steadydet.core.errors import InputError
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import DataOptions
from steadydet.formats.discovery.layout import Data, Layout, PathLike
from steadydet.inference.early_check import checkpoint_spec
from steadydet.inference.eval_request import EvalRequest, read_request
from steadydet.inference.score_job import score_file
from steadydet.metrics.bootstrap import paired_test
from steadydet.metrics.scorer import Scorer
from steadydet.report.events import Events
from steadydet.run_folder.folder import RunFolder
from steadydet.run_folder.standings import full_metric
from steadydet.runtime.ranks import Ranks

_LEVEL = 0.05
_FEW_IMAGES = 30
_Scored = tuple[dict[str, Any], Scorer]  # A result, and the matches behind it.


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
    chosen = read_options(CompareOptions, options, set)
    sides = {"a": os.fspath(a), "b": os.fspath(b)}
    with Events(quiet=quiet) as events:
        where = arguments.data_options(images, remap, cache_dir, labels, events)
        layout = Layout(data) if data else None
        return sides | _compare(list(sides.values()), layout, where, chosen, events)


def _compare(
    sides: Sequence[str],
    data: Layout | None,
    where: DataOptions,
    options: CompareOptions,
    events: Events,
) -> dict[str, Any]:
    """Both are scored by the same rules. Where two runs differ in those, the wider one holds."""
    models = [side for side in sides if not side.lower().endswith(".json")]
    caps = [spec.max_dets for spec in map(checkpoint_spec, models) if spec]
    records = list(filter(None, (RunFolder(Path(model).expanduser()).read() for model in models)))
    splits = {(r.data_digests["val"], r.held_out and r.resolved["val_split"]) for r in records}
    share_a_split = len(records) == 2 and len(splits) == 1
    if data is None and not share_a_split:
        raise InputError("These are not two runs with one validation set, so give --data.")
    uncrowd = options.crowds_are_objects
    if uncrowd is None:
        uncrowd = any(record.resolved["crowds_are_objects"] for record in records)
    protocols = {record.resolved["protocol"] for record in records}
    protocol = options.protocol or (protocols.pop() if len(protocols) == 1 else "coco")
    rules: dict[str, Any] = {"protocol": protocol}
    if cap := options.max_dets or max(caps, default=ScoreOptions().max_dets if models else None):
        rules["max_dets"] = cap
    full_metric(options.metric, ("bbox", "segm"), protocol)  # Before any long work.
    scored = {}
    for side in sorted(set(sides), key=lambda side: (side in models, side)):  # Quick ones first.
        if side in models:
            resources = options.model_dump(exclude={"iou_type", "metric"})
            settings = validate(EvalOptions, resources | rules | {"crowds_are_objects": uncrowd})
            request = read_request(side, data, where, settings, held_out=share_a_split)
            scored[side] = _score_model(request, events)
        else:
            assert data
            scorer = score_file(
                data.scoring_file(),
                Path(side).expanduser(),
                ScoreOptions(iou_type=options.iou_type, **rules),
                replace(where, crowds_are_objects=uncrowd),
            )
            scored[side] = scorer.result(), scorer
    return _test(scored[sides[0]], scored[sides[1]], options, where.reporter)


def _score_model(request: EvalRequest, events: Events) -> _Scored:
    gc.collect()  # The first model makes room for the second.
    budget = budget_of(request.options, Ranks(), events)
    request.refuse_unless_torch_fits(budget)
    from steadydet.inference import eval_job

    return eval_job.evaluate(request, None, budget, Ranks(), events)


def _test(
    first: _Scored, second: _Scored, options: CompareOptions, reporter: Reporter
) -> dict[str, Any]:
    (ours, a), (theirs, b) = first, second
    kinds = [kind for kind in a.tallies if kind in b.tallies and options.iou_type in (None, kind)]
    if not kinds:
        raise InputError("One of the two lacks boxes, or masks. Use --iou-type bbox.")
    if not options.iou_type and len(kinds) < max(len(a.tallies), len(b.tallies)):
        reporter.note(f"Only {kinds[0]} is compared, which both have.")
    kind, figure = full_metric(options.metric, kinds, ours["protocol"])
    tests = {
        k: paired_test(a.tallies[k], b.tallies[k], ours["metrics"][k], theirs["metrics"][k])
        for k in kinds
    }
    if ours["images"] < _FEW_IMAGES:
        reporter.note(f"With under {_FEW_IMAGES} images, the intervals and p-values are rough.")
    test = tests[kind][figure]
    return {key: ours[key] for key in ("images", "protocol", "max_dets")} | {
        "metric": f"{kind}.{figure}",
        "better": None if test["p_value"] >= _LEVEL else "b" if test["difference"] > 0 else "a",
        "metrics": tests,
    }
