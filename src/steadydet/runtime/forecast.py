"""Forecast a run's memory, and word the refusal when it does not fit. Imports no torch."""

import sys
from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from steadydet.core.errors import DoesNotFitError
from steadydet.core.geometry.resize import Resize
from steadydet.core.sizes import MIB, format_bytes, round_up
from steadydet.data.dataset import Split
from steadydet.data.loading.augment import Augmentation
from steadydet.data.loading.sample import sample_bytes
from steadydet.data.loading.tiling import TILES_PER_VISIT, most_in_a_tile
from steadydet.families.family import ModelName
from steadydet.memory.budget import Budget
from steadydet.memory.usage import held_bytes
from steadydet.models.spec import ModelSpec
from steadydet.report.text import holders
from steadydet.runtime.pace import Pace

PLANNED_SHARE = 0.92  # The rest is headroom: a long run peaks a little above any probe.
_IMPORTS = {"torch": 300 * MIB, "torchvision": 140 * MIB}  # torchvision's includes timm.
_WORKER_BYTES = 40 * MIB
_METRIC_BYTES_PER_DETECTION = 64  # For boxes and masks, with room to sort one class.
_METRIC_BYTES_PER_CLASS = 8 * 1024  # Its scores, its diagnostics, and their copies while saved.
_METRIC_BYTES_PER_OBJECT = 32
_BYTES_PER_DETECTION = 56  # A box, a label and a score, as fetched and as kept.
_BATCHES_IN_REACH = 4
_TOO_LOW_SHARE, _RAISE_BY = 0.85, 1.3


@dataclass(frozen=True)
class Workload:
    """The most that the data can demand, worked out from the stored sizes alone."""

    canvas: tuple[int, int]
    objects: int
    sample_bytes: int
    decode_bytes: int
    batch: int
    metric_bytes: int
    scored_canvas: tuple[int, int] = (0, 0)
    smaller_canvases: tuple[tuple[int, int], ...] = ()  # The canvases of the other batch scales.
    sends_ahead: bool = False  # See `Feed.send_ahead`.
    detections_bytes: int = 0  # The size of one image's detections, until they are scored.

    @property
    def pixels(self) -> int:
        return self.canvas[0] * self.canvas[1]

    def loader_bytes(self, pace: Pace) -> int:
        held = max(self.batch, pace.eval_batch)
        if self.sends_ahead:  # The samples, and a pinned buffer that torch may round up twofold.
            held += 3 * pace.micro_batch
        # Batched results wait in two queues: for earlier images' results, then for a worker.
        results = 2 * evaluation_reach(pace) * self.detections_bytes
        if not pace.workers:
            return self.decode_bytes + held * self.sample_bytes + results
        workers = pace.workers * (_WORKER_BYTES + self.decode_bytes + self.sample_bytes)
        # The training queue stays full while the evaluation's fills.
        return workers + 2 * pace.prefetch + (held + 1) * self.sample_bytes + results


def evaluation_reach(pace: Pace) -> int:
    """How many consecutive images an evaluation batch is picked from, or 0 without batches."""
    return _BATCHES_IN_REACH * pace.eval_batch if pace.eval_batch > 1 else 0


def detections_bytes(spec: ModelSpec) -> int:
    """An upper bound on the size of the model's output for one image."""
    return spec.max_dets * (_BYTES_PER_DETECTION + 4 * spec.masks * spec.mask_size**2)


def measure_workload(
    training: Split | None,
    scored: Split | None,
    *,
    resize: Resize,
    batch: int,
    masks: bool,
    max_dets: int,
    augmentation: Augmentation | None = None,
    ranks: int = 1,
    tile: int | None = None,
) -> Workload:
    canvases, pixels, decode_bytes = [], 0, 0
    for split, is_trained_on in ((training, True), (scored, False)):
        if split is None:
            continue
        settings = augmentation if augmentation and is_trained_on else Augmentation()
        largest = resize.scaled(max(settings.batch_scales, default=1))
        if settings.batch_scales_stop_epoch is not None:
            largest = max(largest, resize)
        frames = np.unique(split.frames[split.images], axis=0)
        sides, area = frames[:, :2], frames[:, 0] * frames[:, 1]
        fitted = np.array([largest.fitted(*size) for size in sides.tolist()])
        drafted = (
            area * np.minimum((2 * settings.largest_zoom * fitted / sides).max(axis=1), 1) ** 2
        )
        drafted = area if resize.is_pointwise and not is_trained_on else drafted
        if tile and is_trained_on:
            tiles = [largest.fitted(*size) for size in sides.clip(max=tile).tolist()]
            drafted, fitted = area, np.vstack([fitted, tiles])
        decode_bytes = max(decode_bytes, int((area * frames[:, 3] + 8 * drafted).max()))
        pixels = max(pixels, int(fitted.prod(axis=1).max()))
        if settings.rotate90 and resize.mode == "fit":
            fitted = np.vstack([fitted, fitted[:, ::-1]])
        # A training batch can pair the widest image with the tallest. A single image cannot.
        mixes = is_trained_on and batch > 1
        widest = fitted.max(axis=0) if mixes else fitted[fitted.prod(axis=1).argmax()]
        canvases.append(largest.canvas([(int(widest[0]), int(widest[1]))]))
    augmentation, objects = augmentation or Augmentation(), 0
    if training:
        objects = augmentation.most_objects(most_in_a_tile(training, tile))
    finished = sample_bytes(pixels, objects, masks, resize.is_pointwise)
    if augmentation.is_strong:  # Mixing and turning copy the picture and its labels.
        decode_bytes += 12 * pixels + 2 * finished
    if tile:  # A worker makes and sends several tiles together, and the queue takes them all.
        decode_bytes += 3 * TILES_PER_VISIT * finished
    scales = augmentation.batch_scales
    scaled = {sized.canvas([sized.fitted(1, 1)]) for sized in map(resize.scaled, scales)}
    return Workload(
        smaller_canvases=tuple(sorted(scaled - {canvases[0]})),
        canvas=canvases[0],
        scored_canvas=canvases[-1],
        objects=objects,
        sample_bytes=finished,
        decode_bytes=decode_bytes + _resampling_bytes(resize, pixels),
        batch=-(-batch // ranks),
        metric_bytes=_metric_bytes(scored, max_dets) if scored else 0,
    )


def _metric_bytes(scored: Split, max_dets: int) -> int:
    return (
        len(scored) * max_dets * _METRIC_BYTES_PER_DETECTION
        + len(scored.store.classes) * _METRIC_BYTES_PER_CLASS
        + int(scored.object_counts().sum()) * _METRIC_BYTES_PER_OBJECT
    )


def worst_workload(resize: Resize) -> Workload:
    """The workload for images of unknown sizes: the largest shape that any image can take."""
    canvas = resize.canvas([resize.fitted(*resize.size[::-1])])
    pixels = canvas[0] * canvas[1]
    finished = sample_bytes(pixels, 0, masks=False, floats=resize.is_pointwise)
    return Workload(canvas, 0, finished, _resampling_bytes(resize, pixels), 1, 0, canvas)


def _resampling_bytes(resize: Resize, pixels: int) -> int:
    return 32 * pixels + 32 * MIB if resize.is_pointwise else 8 * pixels


@dataclass(frozen=True)
class Forecast:
    """The parts add up to the peak, so "evaluation" counts only the memory beyond a step's."""

    pace: Pace
    workload: Workload
    ram_parts: dict[str, int]
    vram_parts: dict[str, int] = field(default_factory=dict)
    step_seconds: float = 0.0
    image_seconds: float = 0.0  # The time to evaluate one image.

    @property
    def ram_bytes(self) -> int:
        return sum(self.ram_parts.values())

    def ram_at(self, pace: Pace) -> int:
        """Estimate the RAM peak at a pace that was not probed."""
        activations = self.ram_parts.get("activations", 0)
        fixed = self.ram_bytes - activations - self.ram_parts["loader"]
        share = pace.micro_batch / self.pace.micro_batch
        share *= 0.5 if pace.frugal and not self.pace.frugal else 1
        return fixed + int(activations * share) + self.workload.loader_bytes(pace)


def rough_parts(name: ModelName, workload: Workload, copies: int) -> dict[str, int]:
    """`copies` counts the extra sets of the weights' size: gradients, optimizer state and EMA."""
    model = name.family.estimate(name, workload.pixels)
    return {
        "weights": model.weights,
        "optimizer": copies * model.weights,
        "activations": model.activations,
    }


def import_bytes(model: ModelName | None, imported: Container[str] = ()) -> int:
    imports = _IMPORTS | dict(model.family.extra_imports if model else {})
    return sum(size for name, size in imports.items() if name not in imported)


def runtime_bytes(model: ModelName | None = None) -> int:
    """What this process holds, or will once it has imported its libraries."""
    return held_bytes() + import_bytes(model, sys.modules)


def torch_fits(ram: Budget) -> bool:
    """Whether there is room to import torch. The import alone can exceed a small budget."""
    return runtime_bytes() <= PLANNED_SHARE * ram.bytes


def limit_and_fix(ram: Budget) -> tuple[str, str]:
    """Two phrases for a refusal: the budget's name, and the advice that precedes "--ram N"."""
    if ram.origin == "--ram":
        return f"--ram {format_bytes(ram.total)}", "Use"
    limit = f"the budget of {format_bytes(ram.total)}, which the {ram.origin} sets"
    return limit, "Close other programs or raise that limit, to make room for"


def too_little_ram(
    ram: Budget, parts: dict[str, int], size: tuple[int, int] | None
) -> DoesNotFitError:
    limit, fix = limit_and_fix(ram)
    subject = "this does" if ram.ranks == 1 else f"the {ram.ranks} ranks on this machine do"
    cause = f"RAM: {subject} not fit in {limit}"
    return _does_not_fit("ram", cause, ram.total, ram.for_machine(parts), fix, size)


def too_little_vram(
    budget: int, parts: dict[str, int], size: tuple[int, int] | None, others: str
) -> DoesNotFitError:
    cause = f"GPU memory: this does not fit in the budget of {format_bytes(budget)}"
    return _does_not_fit("vram", cause, budget, parts, f"{others} Make room for".lstrip(), size)


def sufficient_budget(need: int, failed: int) -> int:
    """A round budget that holds `need` with headroom, and is above the budget that `failed`."""
    return round_up(int(1.05 * max(need / PLANNED_SHARE, failed)), 50 * MIB)


def _does_not_fit(
    option: str,
    cause: str,
    budget: int,
    parts: dict[str, int],
    fix: str,
    size: tuple[int, int] | None,
) -> DoesNotFitError:
    need = sum(parts.values())
    amount = f"It needs about {format_bytes(need)}"
    if need < _TOO_LOW_SHARE * budget:  # The estimate would have fitted, so it says little.
        need, amount = int(_RAISE_BY * budget), "It needs more than was estimated"
    enough = sufficient_budget(need, budget)
    smaller = f", or --size {size[0]},{size[1]}" if size else ""
    return DoesNotFitError(
        f"Not enough {cause}, even one image at a time. {amount}: {holders(parts)}. "
        f"{fix} --{option} {enough // MIB}M{smaller}.",
        {f"{option}_bytes": need, f"suggested_{option}_bytes": enough},
    )
