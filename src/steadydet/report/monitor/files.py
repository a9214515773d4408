"""What `monitor` writes: the readings as CSV, and their picture."""

import csv
from pathlib import Path
from typing import Any

import numpy as np

from steadydet.core.files import whole_path
from steadydet.core.host_settings import ignoring_warnings
from steadydet.core.sizes import MIB
from steadydet.memory.timeline import RAM, SHM, Reading, Timeline
from steadydet.memory.trend import Trace
from steadydet.report.text import one_line, spreadsheet_cell

_COLUMNS = ("seconds", "process", "pid", "ram_bytes", "shared_bytes", "gpu_bytes", "gpu_percent")
_MOST_LINES = 8
_LIMIT_IN_VIEW = 3  # A limit over this many times the peak would flatten the lines.


def append_rows(path: Path, reading: Reading) -> None:
    """Add a row for each process, one for their total, and one for /dev/shm and for each GPU."""
    rows: list[tuple[Any, ...]] = []
    for member in reading.members:
        role = spreadsheet_cell(member.role)
        on_gpus = sum(gpu.bytes_by_pid.get(member.pid, 0) for gpu in reading.gpus)
        rows.append((role, member.pid, member.ram, member.shared, on_gpus, ""))
    shared, on_gpus = (sum(row[column] for row in rows) for column in (3, 4))
    rows.append(("total", "", reading.held, shared, on_gpus, ""))
    if reading.shm:
        rows.append((SHM, "", "", reading.shm.total - reading.shm.free, "", ""))
    rows += [(f"GPU {gpu.number}", "", "", "", gpu.used, gpu.busy_percent) for gpu in reading.gpus]
    with path.open("a", encoding="utf-8", newline="") as file:
        heading = [] if file.tell() else [_COLUMNS]
        csv.writer(file).writerows(heading + [(f"{reading.seconds:.2f}", *row) for row in rows])


def draw(path: Path, timeline: Timeline, growing: set[str]) -> None:
    from matplotlib.figure import Figure  # Imported late: it is most of the monitor's memory.

    kinds = list(timeline.totals)
    units = (("hours", 3600), ("minutes", 60), ("seconds", 1))
    unit, scale = next((u for u in units if timeline.seconds >= 3 * u[1]), units[-1])
    heights = [1 if kind == SHM else 2.5 for kind in kinds] + [1] * bool(timeline.busy)
    figure = Figure(figsize=(11, 0.6 + 1.5 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, kind in zip(panels, kinds, strict=False):
        total, limit = timeline.totals[kind], timeline.limits[kind]
        label = "whole command" if kind == RAM else "all programs"
        _plot(panel, total, label, (scale, MIB), color="black")
        if kind == SHM:
            _plot(panel, timeline.shared, "shared by the command", (scale, MIB))
        usages = sorted(
            timeline.usages[kind].items(),
            key=lambda item: (item[0] not in growing, -item[1].trace.peak),
        )
        for role, usage in usages[:_MOST_LINES]:
            label = one_line(role) + ": grows" * (role in growing)
            _plot(panel, usage.trace, label, (scale, MIB), linewidth=1 + 1.2 * (role in growing))
        if limit.total < _LIMIT_IN_VIEW * total.peak:
            panel.axhline(limit.total / MIB, color="firebrick", linestyle="--", label=limit.name)
        panel.set_ylabel(f"{kind}, MiB")
    for kind, trace in timeline.busy.items():
        _plot(panels[-1], trace, kind, (scale, 1))
        panels[-1].set_ylabel("busy, %")
    for panel in panels:
        panel.set_ylim(bottom=0)
        panel.grid(alpha=0.3)
        legend = panel.legend(handles=panel.lines, loc="upper left", bbox_to_anchor=(1, 1))
        for text in legend.get_texts():
            text.set_parse_math(False)
    panels[-1].set_xlabel(unit)
    # matplotlib warns of glyphs that its font lacks, in its caller's name.
    with ignoring_warnings(rf"matplotlib|{__name__}"), whole_path(path) as partial:
        figure.savefig(partial, format="png")


def _plot(panel: Any, trace: Trace, label: str, units: tuple[int, int], **style: Any) -> None:
    times, lows, highs = trace.columns() / np.array([units[0], units[1], units[1]])[:, None]
    label = f" {label}" if label.startswith("_") else label  # Legends skip a leading "_".
    (line,) = panel.plot(times, highs, label=label, **style)
    panel.fill_between(times, lows, highs, color=line.get_color(), alpha=0.25, linewidth=0)
