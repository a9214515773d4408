"""What exporting holds. Neither the tracer nor onnxruntime can be stopped at a limit, so the
need is worked out before they start. Imports no torch.
"""

import sys

from steadydet.core.errors import DoesNotFitError
from steadydet.core.sizes import MIB, format_bytes
from steadydet.families.estimate import estimate
from steadydet.memory.budget import Budget
from steadydet.models.spec import ModelSpec
from steadydet.report.text import holders
from steadydet.runtime.forecast import (
    PLANNED_SHARE,
    limit_and_fix,
    runtime_bytes,
    sufficient_budget,
)

_ONNX_BYTES = 150 * MIB
_TRACING_BYTES = 300 * MIB
_WEIGHT_COPIES = 4  # The model, its graph, the graph's bytes; or onnxruntime's, as it repacks them.


def refuse_before_torch(ram: Budget, spec: ModelSpec) -> None:
    """Only where the libraries alone would not fit: the rest is measured later."""
    if _runtime(spec) > PLANNED_SHARE * ram.bytes:
        raise refusal(ram, rough_needs(spec))


def rough_needs(spec: ModelSpec) -> dict[str, int]:
    width, height = spec.resizing.canvas([spec.resizing.fitted(*spec.size)])
    return needs(spec, *estimate(spec.parsed_name, width * height), _runtime(spec))


def needs(spec: ModelSpec, weights: int, activations: int, runtime: int) -> dict[str, int]:
    """`activations` are PyTorch's for one image."""
    return {
        "runtime": runtime,
        "tracing": _TRACING_BYTES,
        "weights": _WEIGHT_COPIES * weights,
        "activations": 2 * activations + _region_bytes(spec),
    }


def refusal(ram: Budget, parts: dict[str, int]) -> DoesNotFitError:
    need = sum(parts.values())
    enough = sufficient_budget(need, ram.total)
    limit, fix = limit_and_fix(ram)
    return DoesNotFitError(
        f"Not enough RAM: exporting does not fit in {limit}. It needs about {format_bytes(need)}: "
        f"{holders(parts)}. {fix} --ram {enough // MIB}M.",
        {"ram_bytes": need, "suggested_ram_bytes": enough},
    )


def _runtime(spec: ModelSpec) -> int:
    return runtime_bytes(spec.parsed_name) + _ONNX_BYTES * ("onnxruntime" not in sys.modules)


def _region_bytes(spec: ModelSpec) -> int:
    """PyTorch takes regions in pieces, and the graph all at once, with a few maps alive."""
    name = spec.parsed_name
    if not name.is_rcnn:
        return 0
    width = 2048 if name.single_map else spec.channels
    boxes = max(spec.proposals, 2 * spec.max_dets) * spec.box_pool**2
    masks = spec.masks * spec.max_dets * spec.mask_size**2
    return 4 * 4 * max(width * boxes, max(width // 4, spec.channels) * masks)
