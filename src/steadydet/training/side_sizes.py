"""The RAM that the report's and trackers' processes add to the forecast. Imports no torch."""

from dataclasses import replace

from steadydet.config.schema import ReportConfig
from steadydet.core.sizes import MIB
from steadydet.memory.budget import Budget
from steadydet.report.page import DRAWING_BYTES
from steadydet.runtime.forecast import PLANNED_SHARE, Forecast, Workload

TRACKER_BYTES = {"mlflow": 85 * MIB, "wandb": 70 * MIB}


def with_room_for_trackers(workload: Workload, settings: ReportConfig) -> Workload:
    """Count the trackers as metric bytes, which the planner keeps free beside the model."""
    return replace(workload, metric_bytes=workload.metric_bytes + _tracker_bytes(settings))


def with_report_part(forecast: Forecast, settings: ReportConfig, ram: Budget) -> Forecast:
    """Move the trackers' bytes into a "report" part, and add the drawing's bytes if they fit.

    `forecast` must come from `with_room_for_trackers`. Drawing happens between steps, so only what
    it needs beyond a step's memory counts.
    """
    parts, trackers = dict(forecast.ram_parts), _tracker_bytes(settings)
    parts["evaluation"] -= trackers
    beyond = settings.html * DRAWING_BYTES - parts.get("activations", 0) - parts["evaluation"]
    drawing = max(min(beyond, int(PLANNED_SHARE * ram.bytes) - forecast.ram_bytes), 0)
    if trackers + drawing:
        # Parts are later multiplied by the number of ranks, but only the leader has this one.
        parts["report"] = (trackers + drawing) // ram.ranks
    return replace(forecast, ram_parts=parts)


def _tracker_bytes(settings: ReportConfig) -> int:
    return sum(size for name, size in TRACKER_BYTES.items() if getattr(settings, name))
