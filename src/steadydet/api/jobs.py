"""The verbs that run a model, from the point where they need torch."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from steadydet.config.model_settings import refuse_foreign_settings
from steadydet.core.errors import InputError
from steadydet.engine.planner import Planner
from steadydet.formats.coco_results import write_results
from steadydet.inference.eval_request import EvalRequest
from steadydet.inference.evaluation import Evaluator, Means
from steadydet.inference.tiled_evaluation import detect_in_tiles, with_tiles
from steadydet.memory.budget import Budget
from steadydet.metrics.scorer import Scorer
from steadydet.models.build import build, model_settings, spec_of
from steadydet.models.detr.start import with_stated_labels
from steadydet.models.spec import WEIGHTS_FILE, ModelSpec
from steadydet.models.weights.files import Weights, read_weights
from steadydet.report.events import Events
from steadydet.run_folder.folder import Record, RunFolder
from steadydet.run_folder.standings import full_metric
from steadydet.run_folder.watching import Watch
from steadydet.runtime.forecast import PLANNED_SHARE, detections_bytes, measure_workload
from steadydet.runtime.governor import Governor
from steadydet.runtime.ranks import Ranks
from steadydet.runtime.stop import StopRequest
from steadydet.runtime.unreadable import UnreadableImages
from steadydet.runtime.workplace import Workplace, open_workplace
from steadydet.training.assignment import Assignment
from steadydet.training.loop import Training
from steadydet.training.startup import find_weights, get_ready


@torch.enable_grad()  # The caller may have turned it off.
def plan(assignment: Assignment, ram: Budget, events: Events) -> dict[str, Any]:
    with open_workplace(assignment.config, ram, assignment.ranks, events.say) as place:
        return place.ranks.gather(get_ready(assignment, None, place, events).plan)[0]


@torch.enable_grad()
def train(
    assignment: Assignment, folder: RunFolder, ram: Budget, events: Events, started: float
) -> dict[str, Any]:
    with open_workplace(assignment.config, ram, assignment.ranks, events.say) as place:
        ready = get_ready(assignment, folder, place, events)
        events.emit("plan", **ready.plan)
        return Training(ready, folder, place, events, started).run()


def evaluate(
    request: EvalRequest, save: Path | None, ram: Budget, ranks: Ranks, events: Events
) -> tuple[dict[str, Any], Scorer]:
    say = events.say
    with open_workplace(request.options, ram, ranks, say) as place:
        weights = find_weights(request.model, say) if ranks.leads else None
        weights = weights and with_stated_labels(weights, request.detr_settings, say)
        stored = ranks.from_leader(weights and spec_of(weights))
        assert stored
        say(f"Evaluating {stored.name} ({weights and weights.path}) on {request.split.describe()}.")
        spec, evaluator = _evaluator(stored, request, events)
        with (
            _means(spec, weights, request, evaluator, place, events) as means,
            write_results(save) if save and ranks.leads else nullcontext() as writer,
        ):
            scorer = evaluator.run(means, writer)
        if save:
            say(f"Saved the detections to {save}.")
        result = evaluator.result(scorer, interval=request.options.interval and ranks.leads)
        return ranks.from_leader(result | _counts(means, place, events)), scorer


def watch(
    request: EvalRequest, run: Watch, record: Record, ram: Budget, events: Events
) -> dict[str, Any]:
    assert record.model
    events.say(f"Watching {run.folder.path}, to score it on {request.split.describe()}.")
    spec, evaluator = _evaluator(record.model, request, events)
    if record.yardstick is None:
        full_metric(
            record.resolved["metric"], evaluator.iou_types, request.options.protocol or "coco"
        )
    history: list[dict[str, Any]] = []
    with (
        open_workplace(request.options, ram, Ranks(), events.say) as place,
        _means(spec, None, request, evaluator, place, events) as means,
        run.feeding(evaluator.yardstick),
    ):
        for step in run.steps(request.options.eval_pause or 0.0):
            start = time.perf_counter()
            try:
                path = run.folder.checkpoint(step) / WEIGHTS_FILE
                means.model.load_state_dict(read_weights(path).tensors)
            except InputError:
                if run.is_kept(step):
                    raise
                continue  # A newer one took its place just now.
            result = evaluator.result(evaluator.run(means), interval=request.options.interval)
            seconds = time.perf_counter() - start
            run.post(step, result, seconds)
            events.terminal.show({"kind": "evaluation", "step": step, "seconds": seconds} | result)
            history.append({"step": step, "metrics": result["metrics"]})
        if not history:
            raise InputError(f"The run in {run.folder.path} ended with no checkpoint to score.")
        ending = {"step": history[-1]["step"], "scored": history, "run_status": run.status()}
        return result | ending | _counts(means, place, events)


def _evaluator(
    stored: ModelSpec, request: EvalRequest, events: Events
) -> tuple[ModelSpec, Evaluator]:
    options = request.options
    refuse_foreign_settings(options, stored.parsed_name)
    chosen = options.model_dump(include={"size", "resize", "max_dets"}, exclude_none=True)
    spec = stored.changed(**chosen, **model_settings(request.detr_settings))
    if spec.classes[0].name is None:
        events.say("These weights name no classes, so their labels are taken for category ids.")
    detect = None
    if tile := options.tile:
        events.say(f"Each image is seen in tiles of {tile:,} pixels, and once as a whole.")
        detect = partial(detect_in_tiles, tile, events.terminal.progress)
    protocol = options.protocol or "coco"
    return spec, Evaluator(spec, request.split, protocol, options.subset, events, detect=detect)


@contextmanager
def _means(
    spec: ModelSpec,
    weights: Weights | None,
    request: EvalRequest,
    evaluator: Evaluator,
    place: Workplace,
    events: Events,
) -> Iterator[Means]:
    if len(set(place.ranks.gather((evaluator.yardstick, request.options.tile)))) > 1:
        raise InputError("The ranks have other labels or options. Give every machine the same.")
    workload = measure_workload(
        None, evaluator.split, resize=spec.resizing, batch=1, masks=False, max_dets=spec.max_dets
    )
    workload = replace(workload, detections_bytes=detections_bytes(spec))
    if tile := request.options.tile:
        workload = with_tiles(workload, evaluator.split, tile, spec.resizing)
    planner = Planner(place, spec, workload, copies=0)
    model = planner.build(lambda: place.device.hold(build(spec, weights, 0, events.say)))
    if weights:
        weights.tensors.clear()  # An old-style file is held in RAM, not mapped.
    place.ranks.copy_from_leader(model.state_dict().values())
    forecast = planner.for_evaluation(model, request.options, events.say, batched=True)
    spare_ram = int(PLANNED_SHARE * place.ram.bytes) - forecast.ram_bytes
    with closing(Governor(model, place, forecast, events)) as governor:
        yield Means(model, governor, UnreadableImages(events), StopRequest(), spare_ram)


def _counts(means: Means, place: Workplace, events: Events) -> dict[str, int]:
    peak = place.report_to_leader(events, means.unreadable)
    return {"unreadable_images": len(means.unreadable.paths), "peak_ram_bytes": peak}
