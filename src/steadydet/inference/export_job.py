"""Exporting, from the point where it needs torch: trace, write and check."""

import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from steadydet.config.options import ExportOptions
from steadydet.config.schema import Resources
from steadydet.core.errors import InputError, SteadydetError, explained, first_line
from steadydet.core.geometry.instances import Floats
from steadydet.core.sizes import GIB, format_bytes
from steadydet.inference import export_budget
from steadydet.inference.stored_model import find_model
from steadydet.memory.allocator import release_free_memory
from steadydet.memory.budget import Budget
from steadydet.models.build import build
from steadydet.models.detector import Detector
from steadydet.models.exporting import check, graph
from steadydet.models.spec import ModelSpec
from steadydet.report.events import Events
from steadydet.run_folder.thresholds import best_thresholds
from steadydet.runtime.forecast import too_little_ram
from steadydet.runtime.out_of_memory import Exhausted, exhausted_memory
from steadydet.runtime.ranks import Ranks
from steadydet.runtime.workplace import Workplace, open_workplace

_LARGEST_WEIGHTS = int(1.95 * GIB)  # A protocol buffer ends at 2 GiB.


def write_onnx(
    source: str, file: Path, options: ExportOptions, ram: Budget, parent_bytes: int, events: Events
) -> dict[str, Any]:
    """`parent_bytes` is the part of the budget that the parent process holds."""
    left = ram._replace(bytes=ram.bytes - parent_bytes)
    with open_workplace(Resources(device="cpu", precision="fp32"), left, Ranks(), events) as place:
        model, trials, class_thresholds = _prepared(source, options, place, parent_bytes)
        spec = model.spec
        events.note("Tracing the model, which takes a minute or two.")
        traced = _explained(spec, "be traced", graph.whole_graph, model)
        del model
        if class_thresholds is not None:
            graph.keep_over(traced, class_thresholds)
        _release()
        with explained(file, "cannot write it", "Make room, or choose another folder."):
            file.write_bytes(traced.SerializeToString())
        del traced
        _release()
        checking = partial(check.run_trials, file, trials, class_thresholds)
        agreements = _explained(spec, "run in onnxruntime", checking)
        _refuse_disagreement(spec, agreements)
        return {
            "outputs": list(trials[0].expected),
            **{key: value for key, value in graph.metadata(spec).items() if key != "version"},
            "class_thresholds": None if class_thresholds is None else class_thresholds.tolist(),
            "check": [agreement._asdict() for agreement in agreements],
        }


def _prepared(
    source: str, options: ExportOptions, place: Workplace, parent_bytes: int
) -> tuple[Detector, list[check.Trial], Floats | None]:
    weights, spec = find_model(source, options, place.events)
    place.events.note(
        f"Exporting {spec.name} ({weights.path}) at size {spec.size[0]},{spec.size[1]}."
    )
    class_thresholds = None
    if options.threshold == "best":
        class_thresholds = best_thresholds(weights.path, spec.classes, place.events)
    if spec.tile:
        place.events.note(
            f"Warning: this model was trained on tiles of {spec.tile:,} pixels, and the file does "
            "not cut them. Give it one tile at a time."
        )
    rough = export_budget.rough_needs(spec, parent_bytes + place.watch.sample(), weights.nbytes)
    try:
        model = place.guarded(lambda: build(spec, weights, 0, place.events))
        weights.tensors.clear()
        size = sum(tensor.nbytes for tensor in model.state_dict().values())
        if size > _LARGEST_WEIGHTS:
            raise InputError(
                f"{spec.name} has {format_bytes(size)} of weights, and one ONNX file holds under "
                "2 GiB. Train a smaller backbone."
            )
        _release()
        trials = place.guarded(lambda: check.make_trials(model, class_thresholds))
    except Exhausted:
        raise too_little_ram(place.ram, rough, None) from None
    _release()
    return model, trials, class_thresholds


def _explained(spec: ModelSpec, doing: str, work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except Exception as error:  # Neither library has a common base for its errors.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if exhausted_memory(cause):
            raise MemoryError from error
        raise SteadydetError(
            f"{spec.name} could not {doing} ({first_line(cause)[:300]}), so nothing was written. "
            "docs/export.md lists the backbones that are known to work."
        ) from error


def _refuse_disagreement(spec: ModelSpec, agreements: list[check.Agreement]) -> None:
    if not any(trial.detections for trial in agreements):
        raise SteadydetError(
            f"{spec.name} finds nothing at any score, so its export cannot be checked, and "
            "nothing was written. See whether its training diverged."
        )
    if worst := next((trial for trial in agreements if not trial.passes), None):
        raise SteadydetError(
            f"On a picture of {worst.size[0]} x {worst.size[1]}, onnxruntime gives only "
            f"{worst.agreeing:,} of {spec.name}'s {worst.detections:,} detections as PyTorch does, "
            "so nothing was written. docs/export.md lists the backbones that are known to work."
        )


def _release() -> None:
    gc.collect()
    release_free_memory()
