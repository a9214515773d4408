"""What an export is asked to do, and a rough estimate of what it holds. Imports no torch."""

from pathlib import Path
from typing import NamedTuple

from steadydet.config.options import ExportOptions
from steadydet.core.sizes import MIB
from steadydet.data.options import DataOptions
from steadydet.formats.discovery.layout import Data
from steadydet.memory.budget import Budget
from steadydet.memory.usage import held_bytes
from steadydet.models.exporting.variant import Variant
from steadydet.models.spec import ModelSpec, RcnnSpec
from steadydet.runtime.forecast import import_bytes

_ONNX_BYTES = 150 * MIB
_WEIGHT_COPIES = 4  # The model, its graph, the graph's bytes; or onnxruntime's, as it repacks them.


class ExportTask(NamedTuple):
    source: str
    file: Path
    options: ExportOptions
    variant: Variant
    data: Data | None  # For int8. None stands for a run's validation images.
    data_options: DataOptions
    ram: Budget
    parent_pid: int
    parent_bytes: int  # The part of the budget that the parent process holds.


def rough_needs(spec: ModelSpec, runtime: int | None = None, weights: int = 0) -> dict[str, int]:
    """Without `runtime`, the child process that exports has yet to start and read `weights`."""
    name = spec.parsed_name
    width, height = spec.resizing.canvas([spec.resizing.fitted(*spec.size)])
    model = name.family.estimate(name, width * height)
    return {
        "runtime": runtime or held_bytes() + import_bytes(name) + _ONNX_BYTES,
        "weights": _WEIGHT_COPIES * (weights or model.weights),
        "activations": model.activations + _region_bytes(spec),
    }


def _region_bytes(spec: ModelSpec) -> int:
    """PyTorch takes regions in pieces, and the graph all at once, with a few maps alive."""
    if not isinstance(head := spec.head, RcnnSpec):
        return 0
    width = 2048 if spec.parsed_name.single_map else spec.channels
    boxes = max(head.proposals, 2 * spec.max_dets) * head.box_pool**2
    masks = spec.masks * spec.max_dets * spec.mask_size**2
    return 4 * 4 * max(width * boxes, max(width // 4, spec.channels) * masks)
