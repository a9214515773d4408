"""An event's figures under the tags of the TF Object Detection API, where it has them."""

import math
from collections.abc import Mapping
from typing import Any

from steadydet.core.sizes import MIB
from steadydet.report.text import printable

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
_MOST_CLASSES = 100  # Beyond that, a chart for each helps nobody.


def scalars(event: Mapping[str, Any]) -> dict[str, float]:
    """Empty for an event that is not charted."""
    figures: dict[str, float] = {}
    if event["kind"] == "step" and _is_charted(event["step"], event["steps"]):
        figures = _of_step(event)
    elif event["kind"] == "evaluation":
        figures = _of_evaluation(event)
    return {tag: float(value) for tag, value in figures.items() if math.isfinite(value)}


def _is_charted(step: int, steps: int) -> bool:
    return step == steps or step % (1 if step <= 1000 else 10 if step <= 100_000 else 100) == 0


def _of_step(event: Mapping[str, Any]) -> dict[str, float]:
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


def _of_evaluation(event: Mapping[str, Any]) -> dict[str, float]:
    figures: dict[str, float] = {}
    classes = [own for own in event["per_class"] if own["objects"]]
    for kind, metrics in event["metrics"].items():
        if event["protocol"] == "coco":
            family, per_class = f"Detection{_SHAPES[kind]}_", "PerformanceByCategory/mAP"
            figures |= {family + _COCO[name]: value for name, value in metrics.items()}
        else:
            family, per_class = f"Pascal{_SHAPES[kind]}_", "PerformanceByCategory/AP@0.5IOU"
            figures[f"{family}Precision/mAP@0.5IOU"] = metrics["AP"]
        for own in classes if len(classes) <= _MOST_CLASSES else ():
            tag = f"{family}{per_class}/{printable(str(own['name'] or own['id']), keep='')[:100]}"
            figures[f"{tag} ({own['id']})" if tag in figures else tag] = own[kind]["AP"]
    return figures
