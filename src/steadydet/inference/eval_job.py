"""`eval` and `eval --watch`, from the point where they need torch."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from steadydet.core.errors import InputError
from steadydet.data.indexing.cache import cache_key
from steadydet.engine.planner import Planner
from steadydet.formats.coco_results import write_results
from steadydet.inference.batching import EvaluationContext
from steadydet.inference.error_analysis import diagnostics_of, write_page, write_tables
from steadydet.inference.eval_request import EvalRequest
from steadydet.inference.evaluation import Evaluator
from steadydet.inference.stored_model import find_labelled_weights, with_options
from steadydet.inference.tiled_evaluation import with_tiles
from steadydet.memory.budget import Budget
from steadydet.metrics.analysis import Analysis
from steadydet.metrics.scorer import Scorer
from steadydet.models.build import spec_of
from steadydet.models.spec import WEIGHTS_FILE, ModelSpec
from steadydet.models.weights.files import Weights, read_weights
from steadydet.report.analysis_files import analysis_folder
from steadydet.report.events import Events
from steadydet.report.score_files import ScoreFiles
from steadydet.run_folder.folder import Record, checkpoint_step
from steadydet.run_folder.integrity import refuse_damaged_weights
from steadydet.run_folder.standings import full_metric
from steadydet.run_folder.thresholds import store_thresholds, threshold_obstacle
from steadydet.run_folder.watching import Watch
from steadydet.runtime.forecast import PLANNED_SHARE, detections_bytes
from steadydet.runtime.governor import Governor
from steadydet.runtime.ranks import Ranks
from steadydet.runtime.stop import StopRequest
from steadydet.runtime.unreadable import UnreadableImages
from steadydet.runtime.workplace import Workplace, open_workplace


def evaluate(
    request: EvalRequest,
    save: Path | None,
    ram: Budget,
    ranks: Ranks,
    events: Events,
    files: ScoreFiles | None = None,
) -> tuple[dict[str, Any], Scorer]:
    """With `files`, the model's errors are analysed too."""
    start, page, diagnostics = time.perf_counter(), None, None
    folder = analysis_folder(files.folder, events) if files else None
    with open_workplace(request.options, ram, ranks, events) as place, ExitStack() as stack:
        weights = (
            find_labelled_weights(request.model, request.options, events) if ranks.leads else None
        )
        stored = ranks.from_leader(weights and spec_of(weights))
        assert stored
        described = f"{stored.name} ({weights and weights.path}) on {request.split.describe()}"
        events.note(f"Evaluating {described}.")
        evaluator = _evaluator(stored, request, events)
        store = evaluator.split.store
        analysis = None
        if folder:
            analysis = Analysis(store, stack.enter_context(TemporaryFile(dir=folder)))
        with (
            _open_context(weights, request, evaluator, place) as context,
            write_results(save) if save and ranks.leads else nullcontext() as writer,
        ):
            scorer = evaluator.run(context, writer, analysis)
            if analysis:
                diagnostics = diagnostics_of(analysis, scorer, evaluator, context.governor)
        if save:
            events.note(f"Saved the detections to {save}.")
        result = evaluator.result(scorer, interval=request.options.interval and ranks.leads)
        if files and folder and weights and analysis and diagnostics:
            files.add(checkpoint_step(weights.path.parent), result, time.perf_counter() - start)
            write_tables(folder, analysis, evaluator, diagnostics["threshold"], events)
            if obstacle := threshold_obstacle(weights.path, request.split, diagnostics):
                events.note(f"No thresholds are stored, since {obstacle}.")
            else:
                store_thresholds(weights.path, store.classes, diagnostics, events)
            page = {"subject": described, "scored": result, "diagnostics": diagnostics}
        result = ranks.from_leader(result | _counts(context, place))
    del context, weights
    if folder and page:
        write_page(folder, page, ram, events)
    return result, scorer


def watch(
    request: EvalRequest,
    run: Watch,
    record: Record,
    ram: Budget,
    events: Events,
    files: ScoreFiles | None,
) -> dict[str, Any]:
    assert record.model
    events.note(f"Watching {run.folder.path}, to score it on {request.split.describe()}.")
    evaluator = _evaluator(record.model, request, events)
    if record.yardstick is None:
        full_metric(
            record.resolved["metric"], evaluator.iou_types, request.options.protocol or "coco"
        )
    history: list[dict[str, Any]] = []
    yardstick = evaluator.yardstick
    if changes := request.options.head_settings():  # Such scores are not comparable with the run's.
        yardstick = cache_key(yardstick, changes)
    with (
        open_workplace(request.options, ram, Ranks(), events) as place,
        _open_context(None, request, evaluator, place) as context,
        run.feeding(yardstick),
    ):
        for step in run.steps(request.options.eval_pause or 0.0):
            start = time.perf_counter()
            try:
                path = run.folder.checkpoint(step) / WEIGHTS_FILE
                refuse_damaged_weights(path)
                context.model.load_state_dict(read_weights(path).tensors)
            except InputError:
                if run.is_kept(step):
                    raise
                continue  # The run has just replaced this checkpoint with a newer one.
            result = evaluator.result(evaluator.run(context), interval=request.options.interval)
            seconds = time.perf_counter() - start
            run.post(step, result, seconds)
            if files:
                files.add(step, result, seconds)
            events.terminal.show({"kind": "evaluation", "step": step, "seconds": seconds} | result)
            history.append({"step": step, "metrics": result["metrics"]})
        if not history:
            raise InputError(f"The run in {run.folder.path} ended with no checkpoint to score.")
        ending = {"step": history[-1]["step"], "scored": history, "run_status": run.status()}
        return result | ending | _counts(context, place)


def _evaluator(stored: ModelSpec, request: EvalRequest, events: Events) -> Evaluator:
    options = request.options
    spec, protocol = with_options(stored, options, events), options.protocol or "coco"
    if spec.tile:
        events.note(f"Each image is seen in tiles of {spec.tile:,} pixels, and once as a whole.")
    return Evaluator(spec, request.split, protocol, options.subset, events)


@contextmanager
def _open_context(
    weights: Weights | None, request: EvalRequest, evaluator: Evaluator, place: Workplace
) -> Iterator[EvaluationContext]:
    spec = evaluator.spec
    if len(set(place.ranks.gather(evaluator.yardstick))) > 1:
        raise InputError("The ranks differ in labels or options. Give every machine the same.")
    workload = replace(request.workload(spec), detections_bytes=detections_bytes(spec))
    if tile := spec.tile:
        workload = with_tiles(workload, evaluator.split, tile, spec.resizing)
    model, forecast = Planner(place, spec, workload, copies=0).for_inference(
        weights, request.options
    )
    spare_ram = int(PLANNED_SHARE * place.ram.bytes) - forecast.ram_bytes
    with closing(Governor(model, place, forecast)) as governor:
        unreadable = UnreadableImages(place.events)
        yield EvaluationContext(model, governor, unreadable, StopRequest(), lambda: spare_ram)


def _counts(context: EvaluationContext, place: Workplace) -> dict[str, int]:
    peak = place.report_to_leader(context.unreadable)
    return {"unreadable_images": len(context.unreadable.paths), "peak_ram_bytes": peak}
