"""What the processes that show a run hold, and their part of its forecast. Imports no torch."""

from dataclasses import replace

from steadydet.config.schema import ReportConfig
from steadydet.core.sizes import MIB
from steadydet.memory.budget import Budget
from steadydet.runtime.forecast import PLANNED_SHARE, Forecast, Workload

DRAWING_BYTES = 75 * MIB  # For a moment, between two steps.
TRACKER_BYTES = {"mlflow": 85 * MIB, "wandb": 70 * MIB}


def with_room_for_trackers(workload: Workload, settings: ReportConfig) -> Workload:
    """For the planner, which keeps a metric's bytes free beside the model."""
    return replace(workload, metric_bytes=workload.metric_bytes + _tracker_bytes(settings))


def with_report_part(forecast: Forecast, settings: ReportConfig, ram: Budget) -> Forecast:
    """Of a workload with that room. Drawing adds what it needs beyond a step, where that fits."""
    parts, trackers = dict(forecast.ram_parts), _tracker_bytes(settings)
    parts["evaluation"] -= trackers
    beyond = settings.html * DRAWING_BYTES - parts.get("activations", 0) - parts["evaluation"]
    drawing = max(min(beyond, int(PLANNED_SHARE * ram.bytes) - forecast.ram_bytes), 0)
    if trackers + drawing:  # The first rank alone has them, and each part counts for every rank.
        parts["report"] = (trackers + drawing) // ram.ranks
    return replace(forecast, ram_parts=parts)


def _tracker_bytes(settings: ReportConfig) -> int:
    return sum(size for name, size in TRACKER_BYTES.items() if getattr(settings, name))
