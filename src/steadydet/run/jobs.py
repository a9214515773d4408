"""The verbs that run a model, from the point where they need torch."""

from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torch

from steadydet.config.schema import EvalOptions
from steadydet.data.dataset import Split
from steadydet.formats.coco_results import write_results
from steadydet.memory.budget import Budget
from steadydet.models.build import build, spec_of
from steadydet.report.events import Events
from steadydet.run.assignment import Assignment
from steadydet.run.evaluation import Evaluator
from steadydet.run.folder import RunFolder
from steadydet.run.forecast import measure_workload
from steadydet.run.governor import Governor
from steadydet.run.planner import Planner
from steadydet.run.startup import find_weights, get_ready
from steadydet.run.stop import StopRequest
from steadydet.run.training import Training
from steadydet.run.unreadable import UnreadableImages
from steadydet.run.workplace import open_workplace


@torch.enable_grad()  # The caller may have turned it off.
def plan(assignment: Assignment, ram: Budget, events: Events) -> dict[str, Any]:
    with open_workplace(assignment.config, ram, events.say) as place:
        return get_ready(assignment, None, place, events).plan


@torch.enable_grad()
def train(
    assignment: Assignment, folder: RunFolder, ram: Budget, events: Events, started: float
) -> dict[str, Any]:
    with open_workplace(assignment.config, ram, events.say) as place:
        ready = get_ready(assignment, folder, place, events)
        events.emit("plan", **ready.plan)
        return Training(ready, folder, place, events, started).run()


def evaluate(
    source: str, split: Split, options: EvalOptions, save: Path | None, ram: Budget, events: Events
) -> dict[str, Any]:
    say = events.say
    with open_workplace(options, ram, say) as place:
        weights = find_weights(source, say)
        spec = spec_of(weights)
        spec = spec.changed(**options.model_dump(include={"size", "max_dets"}, exclude_none=True))
        say(f"Evaluating {spec.name} ({weights.path}) on {split.describe()}.")
        if spec.classes[0].name is None:
            say("These weights name no classes, so label n is taken to be category id n.")
        evaluator = Evaluator(spec, split, events)
        workload = measure_workload(
            None, split, size=spec.size, batch=1, masks=False, max_dets=spec.max_dets
        )
        planner = Planner(place, spec, workload, copies=0)
        model = planner.build(lambda: build(spec, weights, 0, say).to(place.device.torch))
        weights.tensors.clear()  # An old-style file is held in RAM, not mapped.
        forecast = planner.for_evaluation(model, options, say)
        unreadable = UnreadableImages(events)
        with (
            closing(Governor(model, place, forecast, events)) as governor,
            write_results(save) if save else nullcontext() as writer,
        ):
            result = evaluator.run(model, governor, unreadable, StopRequest(), writer)
        if save:
            say(f"Saved the detections to {save}.")
        counts = {"unreadable_images": len(unreadable.paths), "peak_ram_bytes": place.watch.peak}
        return result | counts
