"""From an assignment to a learner that is known to fit, and the plan that says how."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steadydet.config.schema import OptimizerConfig
from steadydet.core.classes import Category, match_classes
from steadydet.core.errors import brief, listing, plural
from steadydet.core.reporter import Reporter
from steadydet.core.sizes import round_up
from steadydet.data.combining.class_edits import numbered_like
from steadydet.data.combining.joined_classes import grown_classes
from steadydet.data.loading.tiling import most_in_a_tile
from steadydet.data.size_advice import crowding_advice
from steadydet.engine.learner import Learner
from steadydet.engine.optimizers import report_idle_groups
from steadydet.engine.planner import Planner
from steadydet.inference.evaluation import Evaluator
from steadydet.inference.stored_model import find_weights
from steadydet.inference.tiled_evaluation import count_views, with_tiles
from steadydet.models.backbone import timm_settings
from steadydet.models.build import (
    build,
    freeze,
    is_detector,
    report_frozen_untrained,
    spec_of,
    training_spec,
    weight_spread,
)
from steadydet.models.spec import WEIGHTS_FILE, DetrSpec, ModelSpec
from steadydet.models.tensorflow.description import tensorflow_spec
from steadydet.models.weights import files
from steadydet.report.text import duration
from steadydet.run_folder.folder import RunFolder
from steadydet.run_folder.standings import full_metric
from steadydet.runtime.forecast import Forecast, detections_bytes
from steadydet.runtime.heap import with_reuse_part
from steadydet.runtime.workplace import Workplace
from steadydet.training.assignment import Assignment, with_optimizer_defaults
from steadydet.training.checkpoints import restore_checkpoint
from steadydet.training.graph_trial import with_graphs
from steadydet.training.side_sizes import with_report_part, with_room_for_trackers
from steadydet.training.timetable import steps_within

_CLASSES_NAMED = 30


@dataclass(frozen=True)
class Ready:
    assignment: Assignment  # With every default chosen.
    learner: Learner
    evaluator: Evaluator | None
    forecast: Forecast
    plan: dict[str, Any]


def get_ready(assignment: Assignment, folder: RunFolder | None, place: Workplace) -> Ready:
    saved, ranks, reporter = assignment.saved, place.ranks, place.events
    if not assignment.name.family.fixed_models:
        timm_settings(assignment.name)  # An unknown backbone is reported before any download.
    # Only the leader reads weights. The others get them from it.
    checkpoint = folder.checkpoint(saved.kept[-1]) if folder and saved and ranks.leads else None
    start, choice = None, None
    if checkpoint:
        choice = spec_of(files.read_weights(checkpoint / WEIGHTS_FILE)), assignment.config.optimizer
    elif ranks.leads:
        start = _starting_weights(assignment, reporter)
        start = start and files.with_stated_labels(start, assignment.model_settings, reporter)
        choice = _first_choices(assignment, start, reporter)
    choice = ranks.from_leader(choice)
    assert choice
    spec, config = choice[0], assignment.config.model_copy(update={"optimizer": choice[1]})
    training = numbered_like(assignment.training, spec.classes)
    assignment, evaluator = replace(assignment, config=config, training=training), None
    _report_crowded_images(assignment, spec, reporter)
    if split := assignment.validation:
        evaluator = Evaluator(spec, split, config.protocol, config.eval_subset, reporter)
        full_metric(config.metric, evaluator.iou_types, config.protocol)

    def make_learner() -> Learner:
        model = place.device.hold(build(spec, start, config.seed, reporter))
        freeze(model, config.freeze)
        if ranks.leads and not saved:
            report_frozen_untrained(model, config.freeze, start, reporter)
        report_idle_groups(model, config.optimizer, reporter)
        learner = Learner(model, config.optimizer, place.device)
        if checkpoint:
            restore_checkpoint(checkpoint, learner)
        if saved:
            learner.restore_numbers(saved.learner)
        return learner

    workload = with_room_for_trackers(assignment.workload(), config.report)
    workload = replace(workload, detections_bytes=detections_bytes(spec))
    if evaluator and spec.tile:
        tiled = with_tiles(workload, evaluator.split, spec.tile, spec.resizing)
        workload = replace(tiled, decode_bytes=workload.decode_bytes)
    planner = Planner(place, spec, workload, assignment.weight_copies)
    learner = planner.build(make_learner)
    start = None  # An old-style file is held in RAM, not mapped.
    with learner.averaged() as model:
        ranks.copy_from_leader(model.state_dict().values())
    ranks.copy_from_leader(learner.state_tensors().values())
    reporter.progress("Probing the worst case...")
    largest = config.micro_batch or _earlier_micro_batch(assignment, place)
    forecast = planner.for_training(learner, config, largest, evaluator is not None)
    if forecast.pace.micro_batch < min(config.micro_batch or 0, forecast.workload.batch):
        reporter.note(
            f"micro_batch {config.micro_batch} does not fit; using {forecast.pace.micro_batch}."
        )
    if spec.has_live_norm and forecast.pace.micro_batch < config.batch:
        reporter.note(
            f"Batch norm is live and sees {plural(forecast.pace.micro_batch, 'image')} of the "
            f"batch's {config.batch} at a time, so this split is inexact: another micro-batch "
            "would learn slightly differently."
        )
    if config.cuda_graphs:
        forecast = with_graphs(forecast, assignment, learner, planner, place)
    forecast = with_reuse_part(with_report_part(forecast, config.report, place.ram), place.ram)
    views = count_views(evaluator.split, spec.tile) if evaluator else 0
    eval_seconds = math.ceil(views / ranks.size) * forecast.image_seconds
    if config.time and not assignment.timed_steps:
        steps = _steps_in_time(assignment, forecast.step_seconds, eval_seconds, reporter)
        assignment = replace(assignment, timed_steps=ranks.from_leader(steps))
    plan = _describe(assignment, eval_seconds, forecast, place)
    return Ready(assignment, learner, evaluator, forecast, plan)


def resources_key(assignment: Assignment, place: Workplace) -> str:
    config = assignment.config
    return f"{place.device.name} {config.ram} {config.vram} {config.micro_batch} {place.ranks.size}"


def _first_choices(
    assignment: Assignment, start: files.Weights | None, reporter: Reporter
) -> tuple[ModelSpec, OptimizerConfig]:
    config = assignment.config
    pretrained = "nothing" if not start else "detector" if is_detector(start) else "backbone"
    spread = weight_spread(start) if start and pretrained == "backbone" else 0.0
    config = with_optimizer_defaults(
        config, assignment.name, pretrained=pretrained, weight_spread=spread
    )
    classes = assignment.training.store.classes
    if start and start.is_checkpoint:
        classes = _continued_classes(spec_of(start).classes, classes, reporter)
    spec = training_spec(assignment.name, classes, start, assignment.model_settings)
    reporter.note(
        f"Model {spec.name} for {plural(len(spec.classes), 'class')} at size "
        f"{spec.size[0]},{spec.size[1]}, from {config.weights if start else 'random'} weights."
    )
    return spec, config.optimizer


def _continued_classes(
    earlier: list[Category], in_data: list[Category], reporter: Reporter
) -> list[Category]:
    classes = grown_classes(earlier, in_data)
    matches = zip(earlier, match_classes(earlier, classes), strict=True)
    if dropped := [brief(str(category)) for category, match in matches if match < 0]:
        reporter.note(
            f"The data lacks {plural(len(dropped), 'class')} of the earlier model, which this one "
            f"will not find: {listing(dropped, _CLASSES_NAMED)}. If they only have other names, "
            "use --rename-class DATA_NAME=MODEL_NAME."
        )
    if changed := set(classes) - set(in_data):
        ids = [f"{brief(str(each))} is {each.id}" for each in classes if each in changed]
        reporter.note(
            "Classes keep the earlier model's ids, and new ones follow. So unlike in the data, "
            f"{listing(ids, _CLASSES_NAMED)}."
        )
    return classes


def _report_crowded_images(assignment: Assignment, spec: ModelSpec, reporter: Reporter) -> None:
    if not isinstance(head := spec.head, DetrSpec):
        return
    most = most_in_a_tile(assignment.training, spec.tile)
    patches = math.inf
    if spec.parsed_name.accepts("groups"):  # Each of RF-DETR's queries starts from its own patch.
        sides = (round_up(side, head.patch * head.windows) for side in spec.size)
        patches = math.prod(sides) // head.patch**2
    if most > patches:
        reporter.note(
            f"Warning: at this size {spec.name} has {patches:,} patches, and finds at most one "
            f"object for each. The data has up to {most:,} at once. Raise --size, or use --tile."
        )
    if advice := crowding_advice(most, spec.name, head.queries, tiled=bool(spec.tile)):
        reporter.note(advice)
    elif most <= min(head.queries, patches) < assignment.augmentation.most_objects(most):
        reporter.note(
            f"A mixed sample can hold more objects than {spec.name} has queries. In that step the "
            "others get no match."
        )
    if head.denoising and most > head.most_denoised:
        reporter.note(
            f"Denoising takes a random {head.most_denoised:,} objects of an image that has more."
        )


def _earlier_micro_batch(assignment: Assignment, place: Workplace) -> int | None:
    """With the same resources a run keeps its micro-batch, and so its rounding."""
    saved = assignment.saved
    return (
        saved.planned_micro_batch
        if saved and saved.resources == resources_key(assignment, place)
        else None
    )


def _starting_weights(assignment: Assignment, reporter: Reporter) -> files.Weights | None:
    name, config = assignment.name, assignment.config
    source, wanted = config.weights or "none", None
    if source == "none":
        return None
    if source == "imagenet":
        return files.read_weights(files.imagenet_file(name, reporter))
    if source == "coco":
        other_way = " Or start from --weights imagenet."
        return files.read_weights(files.coco_file(name, reporter, other_way))
    if config.tf_network:
        wanted = tensorflow_spec(name.text, assignment.model_settings)
        wanted = wanted.changed(classes=list(assignment.training.store.classes))
    # Only a continued run's label map is sure to be its checkpoint's too.
    labels = str(config.labels) if config.first_step and isinstance(config.labels, Path) else None
    return find_weights(source, reporter, labels, wanted)


def _steps_in_time(
    assignment: Assignment, step_seconds: float, eval_seconds: float, reporter: Reporter
) -> int:
    config, saved = assignment.config, assignment.saved
    spent = time.perf_counter() - assignment.started + (saved.seconds["total"] if saved else 0)
    interval = assignment.eval_interval(step_seconds, eval_seconds)
    more = steps_within((config.time or 0) - spent, step_seconds, eval_seconds, interval)
    if not more:
        reporter.note(
            f"Warning: --time {duration(config.time or 0)} has no room for a step after "
            f"{duration(spent)} spent, and {duration(eval_seconds)} for an evaluation. Raise it, "
            "or shorten the evaluation with --eval-subset."
        )
    return saved.step + more if saved else config.first_step + max(more, 1)


def _describe(
    assignment: Assignment, evaluation: float, forecast: Forecast, place: Workplace
) -> dict[str, Any]:
    config, pace = assignment.config, forecast.pace
    steps_left = max(
        assignment.steps - (assignment.saved.step if assignment.saved else config.first_step), 0
    )
    training = steps_left * forecast.step_seconds
    ram_parts = place.ram.for_machine(forecast.ram_parts)
    interval = assignment.eval_interval(forecast.step_seconds, evaluation)
    return {
        "fits": True,
        "ram_bytes": sum(ram_parts.values()),
        "vram_bytes": sum(forecast.vram_parts.values()),
        "ram_budget_bytes": place.ram.total,
        "vram_budget_bytes": place.device.vram_budget,
        "ram_parts": ram_parts,
        "vram_parts": forecast.vram_parts,
        "model": config.model,
        "device": place.device.name,
        "ranks": place.ranks.size,
        "precision": place.device.precision,
        "steps": assignment.steps,
        "batch": config.batch,
        "micro_batch": pace.micro_batch,
        "eval_batch": pace.eval_batch,
        "workers": pace.workers,
        "prefetch_bytes": pace.prefetch,
        "activation_checkpointing": pace.frugal,
        "cuda_graphs": bool(place.device.graphs),
        "tile": config.tile or None,
        "balance": config.balance,
        "size_advice": assignment.size_advice,
        "step_seconds": forecast.step_seconds,
        "eval_seconds": evaluation,
        "total_seconds": training + evaluation * -(-steps_left // interval),
    }
