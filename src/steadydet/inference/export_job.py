"""Exporting, from the point where it needs torch: trace, write and check."""

import gc
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from steadydet.config.options import EvalOptions
from steadydet.config.schema import Resources
from steadydet.core.errors import SteadydetError, explained, first_line, plural
from steadydet.core.geometry.instances import Floats
from steadydet.inference.eval_request import CLASS_EDITS, read_request
from steadydet.inference.export_accuracy import Int8Data, Scores
from steadydet.inference.export_task import ExportTask, rough_needs
from steadydet.inference.stored_model import find_model
from steadydet.memory.allocator import release_free_memory
from steadydet.models.build import build
from steadydet.models.detector import Detector
from steadydet.models.exporting import check, graph, suitability, tensorrt
from steadydet.models.exporting.metadata import metadata
from steadydet.models.exporting.quantizing import quantize
from steadydet.models.exporting.running import ExportedFile, detect
from steadydet.models.exporting.variant import Variant
from steadydet.models.spec import ModelSpec
from steadydet.report.events import Events
from steadydet.run_folder.thresholds import best_thresholds
from steadydet.runtime.forecast import too_little_ram
from steadydet.runtime.out_of_memory import Exhausted, exhausted_memory
from steadydet.runtime.ranks import Ranks
from steadydet.runtime.workplace import Workplace, open_workplace

_KNOWN_BACKBONES = "docs/export.md lists the backbones that are known to work."


class _Reference(NamedTuple):
    """What PyTorch gives, kept so that the model can be freed before the file is run."""

    trials: list[check.Trial]
    class_thresholds: Floats | None
    int8_data: Int8Data | None
    int8_scores: Scores


def write_onnx(task: ExportTask, events: Events) -> dict[str, Any]:
    file, variant = task.file, task.variant
    left = task.ram._replace(bytes=task.ram.bytes - task.parent_bytes)
    with open_workplace(Resources(device="cpu", precision="fp32"), left, Ranks(), events) as place:
        model, reference = _prepared(task, place)
        spec, class_thresholds = model.spec, reference.class_thresholds
        events.note("Tracing the model, which takes a minute or two.")
        traced = _explained(spec, "be traced", graph.whole_graph, model, variant)
        del model
        if class_thresholds is not None:
            graph.keep_over(traced, class_thresholds, variant)
        if variant.tensorrt:
            tensorrt.adapt(traced)
            suitability.refuse_obstacles(spec, traced)
        _save(traced, file)
        del traced
        _release()
        checked = file, reference.trials, class_thresholds, spec.resizing, variant
        agreements = _explained(spec, "run in onnxruntime", check.run_trials, *checked)
        _refuse_disagreement(spec, agreements, variant)
        accuracy = _quantized(task, spec, reference, events)
        facts = metadata(spec, variant)
        if class_thresholds is not None:
            facts[graph.CLASS_THRESHOLDS] = class_thresholds.tolist()
        return {
            **_finished(file, spec, variant, facts),
            "class_thresholds": None,
            **{key: value for key, value in facts.items() if key != "version"},
            "check": [agreement._asdict() for agreement in agreements],
            "int8": accuracy,
        }


def _prepared(task: ExportTask, place: Workplace) -> tuple[Detector, _Reference]:
    options, variant, events = task.options, task.variant, place.events
    weights, spec = find_model(task.source, options, events)
    events.note(f"Exporting {spec.name} ({weights.path}) at size {spec.size[0]},{spec.size[1]}.")
    spec = suitability.suited(spec, variant, events)
    class_thresholds = None
    if options.threshold == "best":
        class_thresholds = best_thresholds(weights.path, spec.classes, events)
    runtime_bytes = task.parent_bytes + place.watch.sample()
    rough = rough_needs(spec, runtime_bytes, weights.nbytes)
    try:
        model = place.guarded(lambda: build(spec, weights, 0, events))
        weights.tensors.clear()
        suitability.refuse_weights(model, variant)
        _release()
        data, scores = _int8_data(task, spec, events), {}
        if data:
            events.note(f"Scoring the model in PyTorch on {plural(len(data.scored), 'image')}.")
            finding = partial(detect, model, class_thresholds=class_thresholds, variant=variant)
            scores = place.guarded(partial(data.scores, finding))
            data.refuse_too_weak(scores)
        trials = place.guarded(lambda: check.make_trials(model, class_thresholds, variant))
    except Exhausted:
        raise too_little_ram(place.ram, rough, None) from None
    _release()
    return model, _Reference(trials, class_thresholds, data, scores)


def _int8_data(task: ExportTask, spec: ModelSpec, events: Events) -> Int8Data | None:
    if task.variant.precision != "int8":
        return None
    edits = task.options.model_dump(include=set(CLASS_EDITS), exclude_none=True)
    where = replace(task.data_options, reporter=events)
    request = read_request(task.source, task.data, where, EvalOptions(**edits))
    return Int8Data(spec, task.variant, request.split, events)


def _quantized(
    task: ExportTask, spec: ModelSpec, reference: _Reference, events: Events
) -> dict[str, Any] | None:
    """Rewrite the file in int8, if that was asked for. Returns what it cost."""
    if not (data := reference.int8_data):
        return None
    events.note(f"Calibrating on {plural(len(data.calibrating), 'other image')}.")
    rewrite = partial(quantize, tensorrt=task.variant.tensorrt)
    _explained(spec, "be quantized", rewrite, task.file, data.calibration_inputs())
    _release()
    opened = task.file, spec.resizing, task.variant
    exported = _explained(spec, "run in int8", ExportedFile, *opened)
    scores = data.scores(lambda picture: exported.detect([picture]))
    data.refuse_loss(reference.int8_scores, scores)
    counts = {"calibration_images": len(data.calibrating), "scored_images": len(data.scored)}
    return counts | {"pytorch_ap": reference.int8_scores, "file_ap": scores}


def _finished(
    file: Path, spec: ModelSpec, variant: Variant, facts: dict[str, Any]
) -> dict[str, list[str]]:
    """Give the checked file its metadata and its batch. Returns its inputs and outputs."""
    written = onnx.load(file, "protobuf")
    if variant.tensorrt and variant.precision == "int8":
        suitability.refuse_obstacles(spec, written)
    if isinstance(variant.batch, int):
        graph.fix_batch(written, variant.batch)
    written.producer_name, written.producer_version = "steadydet", ""
    onnx.helper.set_model_props(written, {key: json.dumps(value) for key, value in facts.items()})
    _save(written, file)
    ends = {"inputs": written.graph.input, "outputs": written.graph.output}
    names = {end: [value.name for value in values] for end, values in ends.items()}
    del written, ends
    if isinstance(variant.batch, int):  # Opening it checks every shape against that batch.
        _explained(spec, "run in onnxruntime", ExportedFile, file, spec.resizing, variant)
    return names


def _save(traced: onnx.ModelProto, file: Path) -> None:
    _release()
    with explained(file, "cannot write it", "Make room, or choose another folder."):
        file.write_bytes(traced.SerializeToString())


def _explained(spec: ModelSpec, doing: str, work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except SteadydetError:
        raise
    except Exception as error:  # Neither library has a common base for its errors.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if exhausted_memory(cause):
            raise MemoryError from error
        raise SteadydetError(
            f"{spec.name} could not {doing} ({first_line(cause)[:300]}), so nothing was written. "
            + _KNOWN_BACKBONES
        ) from error


def _refuse_disagreement(
    spec: ModelSpec, agreements: list[check.Agreement], variant: Variant
) -> None:
    if not any(trial.detections for trial in agreements):
        raise SteadydetError(
            f"{spec.name} finds nothing at any score, so its export cannot be checked, and "
            "nothing was written. See whether its training diverged."
        )
    tolerance = check.tolerance_of(variant)
    if worst := next((trial for trial in agreements if not trial.passes(tolerance)), None):
        fix = "Leave out --half." if tolerance is check.FLOAT16 else _KNOWN_BACKBONES
        raise SteadydetError(
            f"On a picture of {worst.size[0]} x {worst.size[1]}, onnxruntime gives only "
            f"{worst.agreeing:,} of {spec.name}'s {worst.detections:,} detections as PyTorch does, "
            f"so nothing was written. {fix}"
        )


def _release() -> None:
    gc.collect()
    release_free_memory()
