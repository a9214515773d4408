"""Try CUDA graphs, and keep them only if they fit, give the same gradients and are faster."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from steadydet.core.errors import first_line
from steadydet.engine.graphs import FeatureGraph
from steadydet.engine.learner import Learner
from steadydet.engine.planner import Planner
from steadydet.engine.probe import probe_training, trial_pass
from steadydet.models.batch import Images
from steadydet.runtime.devices import CudaDevice, Device, Graphs
from steadydet.runtime.forecast import Forecast
from steadydet.runtime.out_of_memory import Exhausted, attempt
from steadydet.runtime.workplace import Workplace
from steadydet.training.assignment import Assignment

_SURVEYED_STEPS = 100
_LEAST_SHARE = 0.05  # A shape gets a graph if at least this share of the batches has it.
_TIMED_PASSES = 5
_MOST_DIFFERENCE = 0.05  # As a share of the gradient's norm. Some kernels add in any order.
_MOST_TIME = 0.97  # As a share of the time without graphs.


class _RejectedError(Exception):
    """The message is the reason that follows "Running without CUDA graphs:"."""


def with_graphs(
    forecast: Forecast,
    assignment: Assignment,
    learner: Learner,
    planner: Planner,
    place: Workplace,
) -> Forecast:
    """Fill `place.device.graphs` and add them to the forecast, or tell the user why not."""
    device, canvases = place.device, _usual_canvases(assignment)
    reason = "they do not fit in the budget beside the largest step"
    if not isinstance(device, CudaDevice):
        reason, canvases = f"the device is {device.name}", []
    while canvases and not forecast.pace.frugal:
        try:
            return attempt(partial(_try_graphs, forecast, canvases, learner, planner, place))
        except Exhausted:  # Each shape keeps its own input and outputs, so fewer may fit.
            canvases = canvases[: len(canvases) // 2]
        except _RejectedError as error:
            reason, canvases = str(error), []
        except RuntimeError as error:  # Ending a failed capture raises a second error.
            reason, canvases = f"capturing failed ({first_line(error.__context__ or error)})", []
        device.graphs.clear()
        device.release()
    place.events.note(f"Running without CUDA graphs: {reason}.")
    return forecast


def _try_graphs(
    forecast: Forecast,
    canvases: list[tuple[int, int]],
    learner: Learner,
    planner: Planner,
    place: Workplace,
) -> Forecast:
    device, pace, workload = place.device, forecast.pace, forecast.workload
    assert isinstance(device, CudaDevice)
    graphs: Graphs = {}
    pool = device.graph_pool()
    for width, height in canvases:
        shape = (pace.micro_batch, height, width)
        blank = torch.zeros((*shape, 3), dtype=torch.uint8, device=device.torch)
        pixels = learner.model.normalised(Images(blank, blank.new_ones((len(blank), 2)).float()))
        graphs[shape] = FeatureGraph(learner.model, device, pixels, pool)
    # Rarer shapes and evaluation run without graphs, and cannot borrow the graphs' memory.
    worst = probe_training(learner, place, workload.canvas, workload.objects, pace.micro_batch)
    if memory := planner.shortage(worst, pace):
        raise Exhausted(memory)

    passes = [trial_pass(learner, device, canvas, 1, pace.micro_batch) for canvas in canvases]
    for run_pass in passes:
        _compare_gradients(learner, device, graphs, run_pass)
    device.graphs.clear()
    plain_seconds = _seconds(device, passes[0])
    device.graphs.update(graphs)
    share = _seconds(device, passes[0]) / plain_seconds
    if share > _MOST_TIME:
        raise _RejectedError(f"they are no faster, taking {share:.2f} of the time")
    device.release()

    vram, ram = forecast.vram_parts, forecast.ram_parts
    return replace(
        forecast,
        vram_parts=vram | {"graphs": max(worst.vram - sum(vram.values()) + vram["evaluation"], 0)},
        ram_parts=ram | {"runtime": max(ram["runtime"], worst.ram)},
        step_seconds=share * forecast.step_seconds,
    )


def _usual_canvases(assignment: Assignment) -> list[tuple[int, int]]:
    """The common canvases among the first batches, commonest first."""
    batches, steps = assignment.batches(), range(min(assignment.steps, _SURVEYED_STEPS))
    counts = Counter(batches.plan(step).canvas for step in steps).most_common()
    least = min(_LEAST_SHARE * len(steps), counts[0][1])
    return [canvas for canvas, count in counts if count >= least]


def _compare_gradients(
    learner: Learner,
    device: Device,
    graphs: Graphs,
    run_pass: Callable[[], object],
) -> None:
    """The graphs were captured on blank pixels, so this catches a graph that ignores its input."""
    device.graphs.clear()
    learner.zero_gradients()
    run_pass()
    expected, norm = learner.gradients.clone(), learner.gradient_norm()
    device.graphs.update(graphs)
    learner.zero_gradients()
    run_pass()
    learner.gradients.sub_(expected)
    if not (difference := float(learner.gradient_norm() / norm)) <= _MOST_DIFFERENCE:
        raise _RejectedError(f"their gradient differs from the usual one by {difference:.0%}")


def _seconds(device: Device, run_pass: Callable[[], object]) -> float:
    seconds = []
    for _ in range(_TIMED_PASSES):
        start = time.perf_counter()
        run_pass()
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
