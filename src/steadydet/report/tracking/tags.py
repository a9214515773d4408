"""Name an event's figures with the TF Object Detection API's tags, where such tags exist."""

import math
from collections.abc import Mapping
from typing import Any

from steadydet.core.sizes import MIB
from steadydet.report.text import one_line

_ONE_STAGE = {"class": "classification_loss", "box": "localization_loss"}
_TWO_STAGES = {
    "rpn_class": "RPNLoss/objectness_loss",
    "rpn_box": "RPNLoss/localization_loss",
    "class": "BoxClassifierLoss/classification_loss",
    "box": "BoxClassifierLoss/localization_loss",
    "mask": "BoxClassifierLoss/mask_loss",
}
_SIZES = {"s": "small", "m": "medium", "l": "large"}
_COCO = {
    "AP": "Precision/mAP",
    "AP50": "Precision/mAP@.50IOU",
    "AP75": "Precision/mAP@.75IOU",
    **{f"AP{letter}": f"Precision/mAP ({size})" for letter, size in _SIZES.items()},
    **{f"AR{cap}": f"Recall/AR@{cap}" for cap in (1, 10, 100)},
    **{f"AR{letter}": f"Recall/AR@100 ({size})" for letter, size in _SIZES.items()},
}
_SHAPES = {"bbox": "Boxes", "segm": "Masks"}
_MOST_CLASSES = 100  # With more classes, a chart for each is of no use.


def scalars(event: Mapping[str, Any]) -> dict[str, float]:
    """The event's figures by tag. The result is empty for an event that is not charted."""
    figures: dict[str, float] = {}
    if event["kind"] == "step" and _is_charted(event["step"], event["steps"]):
        figures = _step_scalars(event)
    elif event["kind"] == "evaluation":
        figures = _evaluation_scalars(event)
    return {tag: float(value) for tag, value in figures.items() if math.isfinite(value)}


def _is_charted(step: int, steps: int) -> bool:
    return step == steps or step % (1 if step <= 1000 else 10 if step <= 100_000 else 100) == 0


def _step_scalars(event: Mapping[str, Any]) -> dict[str, float]:
    losses, seconds = event["losses"], max(event["seconds"], 1e-4)
    names = _TWO_STAGES if "rpn_box" in losses else _ONE_STAGE
    figures = {f"Loss/{names.get(name, f'{name}_loss')}": value for name, value in losses.items()}
    figures |= {
        "Loss/total_loss": event["loss"],
        "learning_rate": event["lr"],
        "steps_per_sec": 1 / seconds,
        "gradient_norm": event["gradient_norm"],
        "Speed/images_per_sec": event["images_per_second"],
        "Speed/data_wait_share": event["data_wait_seconds"] / seconds,
    }
    for kind in ("ram", "vram"):
        if budget := event[f"{kind}_budget_bytes"]:
            figures[f"Memory/{kind}_mib"] = event[f"{kind}_bytes"] / MIB
            figures[f"Memory/{kind}_budget_mib"] = budget / MIB
    return figures


def _evaluation_scalars(event: Mapping[str, Any]) -> dict[str, float]:
    figures: dict[str, float] = {}
    classes = [entry for entry in event["per_class"] if entry["objects"]]
    for kind, metrics in event["metrics"].items():
        if event["protocol"] == "coco":
            family, per_class = f"Detection{_SHAPES[kind]}_", "PerformanceByCategory/mAP"
            figures |= {family + _COCO[name]: value for name, value in metrics.items()}
        else:
            family, per_class = f"Pascal{_SHAPES[kind]}_", "PerformanceByCategory/AP@0.5IOU"
            figures[f"{family}Precision/mAP@0.5IOU"] = metrics["AP"]
        for entry in classes if len(classes) <= _MOST_CLASSES else ():
            tag = f"{family}{per_class}/{one_line(str(entry['name'] or entry['id']))[:100]}"
            figures[f"{tag} ({entry['id']})" if tag in figures else tag] = entry[kind]["AP"]
    return figures
