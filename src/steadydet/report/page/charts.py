"""The report's charts, as SVG. The page draws the legends, so no class name reaches matplotlib."""

import base64
import io
from collections.abc import Iterator, Mapping
from itertools import cycle
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from steadydet.core.sizes import GIB, MIB, format_bytes
from steadydet.metrics.curves import RECALL_POINTS
from steadydet.metrics.diagnosis import THRESHOLDS
from steadydet.report.history import History
from steadydet.report.text import IOU_LABELS

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c6d31", "#7b52ab", "#8a9a1b")
_INK, _GREY, _RED = "#1c2430", "#9aa3af", "#c62828"
_MOST_MARKS, _FARTHEST_BUDGET = 60, 5
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "steadydet",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-3, 6),
    "grid.color": "#e8ebef",
    "lines.linewidth": 1.4,
}


class Chart:
    """Draw lines, then call `finish`. The page reads `title`, `note`, `legend` and `source`."""

    def __init__(self, title: str, x_label: str, y_label: str, note: str = "") -> None:
        self.title, self.note, self.source = title, note, ""
        self.legend: list[tuple[str, str, bool]] = []  # Each entry is (name, colour, is dashed).
        self._figure = Figure((4.6, 2.9))
        self.axes = self._figure.add_axes((0.15, 0.17, 0.81, 0.76), xlabel=x_label, ylabel=y_label)
        if x_label == "step":
            self.axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            self.axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    def line(
        self, name: str, xs: Any, ys: Any, colour: str, *, dashed: bool = False, **style: Any
    ) -> None:
        if len(xs):
            style = {"marker": "o" if len(xs) < 30 and not dashed else "", "ls": "-"} | style
            style["ls"] = "--" if dashed else style["ls"]
            self.axes.plot(xs, ys, color=colour, markersize=3.5, **style)
            self.legend.append((name, colour, dashed))

    def finish(self, top: float | None = None) -> "Chart":
        self.axes.set_ylim(0, top or 1.08 * max(self.axes.dataLim.y1, 1e-9))
        svg = io.BytesIO()
        self._figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        self._figure.clear()
        self.source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
        return self


def run_charts(history: History) -> list[Chart]:
    with matplotlib.style.context(_STYLE, after_reset=True):
        return list(_run_charts(history)) if "loss" in history.series.names() else []


def diagnostic_charts(diagnostics: Mapping[str, Any]) -> list[Chart]:
    with matplotlib.style.context(_STYLE, after_reset=True):
        names = diagnostics["names"]
        charts = [_curves(kind, curves, names) for kind, curves in diagnostics["curves"].items()]
        has_detections = diagnostics["by_threshold"]["detections"][0]
        return [*charts, _thresholds(diagnostics)] if has_detections else []


def _run_charts(history: History) -> Iterator[Chart]:
    series = history.series
    binned = f"Each point is the mean of {series.width:,} steps." * (series.width > 1)
    chart = Chart("Losses", "step", "loss", binned)
    chart.line("total", *series.means("loss"), _INK)
    for name, colour in zip(history.losses.names(), cycle(_COLOURS)):
        chart.line(name, *history.losses.means(name), colour, linewidth=1)
    yield chart.finish()
    if history.scores:
        yield _scores(history)
    for kind, title in (("ram", "RAM"), ("vram", "GPU memory")):
        if history.budgets[kind]:
            yield _memory(history, kind, title)
    chart, batch = Chart("Throughput", "step", "images a second"), history.plan.get("batch", 1)
    (steps, seconds), (_, waited) = series.means("seconds"), series.means("waited")
    if waited.sum() > 0.02 * seconds.sum():
        ideal = batch / (seconds - waited).clip(1e-4)
        chart.line("with no wait for data", steps, ideal, _COLOURS[1], linewidth=1)
    chart.line("as it ran", steps, batch / seconds.clip(1e-4), _COLOURS[0])
    yield chart.finish()
    chart = Chart("Learning rate", "step", "rate")
    chart.line("learning rate", *series.means("lr"), _COLOURS[0])
    chart.axes.ticklabel_format(axis="y", scilimits=(-2, 6))
    yield chart.finish()


def _scores(history: History) -> Chart:
    chart, steps = Chart("AP", "step", "AP"), sorted(history.scores)
    for kind, colour in zip(IOU_LABELS, _COLOURS, strict=False):
        scored = [step for step in steps if history.scores[step].get(kind, {}).get("AP", -1) >= 0]
        for name in ("AP", "AP50"):
            values = [history.scores[step][kind][name] for step in scored]
            marker = "o" if len(scored) < 30 else ""
            label, style = f"{IOU_LABELS[kind]} {name}", {"marker": marker, "clip_on": False}
            style["markerfacecolor"] = "white" if name == "AP50" else colour
            chart.line(label, scored, values, colour, dashed=name == "AP50", **style)
    if history.best:
        chart.axes.axvline(history.best["step"], color=_GREY, linestyle="--", linewidth=1)
        chart.legend.append(("best", _GREY, True))
    chart.axes.set_xlim(0, 1.03 * max(history.step, steps[-1], 1))
    return chart.finish(None if chart.axes.dataLim.y1 > 0.01 else 1.0)


def _memory(history: History, kind: str, title: str) -> Chart:
    series = history.series
    steps, peaks = series.peaks(f"{kind}_bytes")
    highest = max(peaks.max(), history.peaks[kind], 1)
    unit, size = ("GiB", GIB) if highest >= 2 * GIB else ("MiB", MIB)
    note = "The chart shows the first rank." * (history.plan.get("ranks", 1) > 1)
    chart = Chart(title, "step", unit, note)
    chart.line("peak of the steps", steps, peaks / size, _COLOURS[0])
    steps, budgets = series.peaks(f"{kind}_budget_bytes")
    label, marker = f"budget, {format_bytes(history.budgets[kind])}", "_" * (len(steps) == 1)
    if budgets.min() > _FARTHEST_BUDGET * highest:  # Drawing the budget would flatten the usage.
        chart.legend.append((f"{label}, is above the chart", _RED, True))
    else:
        chart.line(label, steps, budgets / size, _RED, dashed=True, marker=marker)
    if marked := sorted(history.scores):
        # Many full-height marks would hide the chart, so they shrink to ticks.
        height, frame = 1 if len(marked) <= _MOST_MARKS else 0.05, chart.axes.get_xaxis_transform()
        chart.axes.vlines(marked, 0, height, _GREY, linewidth=0.6, transform=frame, zorder=1)
        chart.legend.append(("evaluations", _GREY, False))
    if kind == "ram":
        steps, peaks = series.peaks("eval_ram_bytes")
        chart.line("peak of the evaluations", steps, peaks / size, _COLOURS[1], marker="o", ls="")
    return chart.finish()


def _curves(kind: str, curves: Mapping[str, Any], names: list[str]) -> Chart:
    note = "At IoU 0.5." + " The commonest classes are shown." * (len(names) > len(_COLOURS))
    chart = Chart(f"Precision and recall, {IOU_LABELS[kind]}", "recall", "precision", note)
    chart.line("mean of the classes", RECALL_POINTS, curves["mean"], _INK, linewidth=2, zorder=3)
    for (label, curve), colour in zip(curves["classes"], _COLOURS, strict=False):
        chart.line(names[label], RECALL_POINTS, curve, colour, linewidth=1)
    chart.axes.set_xlim(0, 1)
    return chart.finish(1.03)


def _thresholds(diagnostics: Mapping[str, Any]) -> Chart:
    chart = Chart("Score threshold", "threshold", "share")
    counts, objects = diagnostics["by_threshold"], max(diagnostics["objects"], 1)
    correct, detections = np.array(counts["correct"]), np.array(counts["detections"])
    defined = detections > 0
    precision = correct[defined] / detections[defined]
    chart.line("F1", THRESHOLDS, 2 * correct / (detections + objects), _INK, linewidth=2, zorder=3)
    chart.line("precision", THRESHOLDS[defined], precision, _COLOURS[0], marker="")
    chart.line("recall", THRESHOLDS, correct / objects, _COLOURS[1])
    if diagnostics["correct"]:
        chart.line("best F1", [diagnostics["threshold"]] * 2, [0, 1.03], _GREY, dashed=True)
    chart.axes.set_xlim(0, 1)
    return chart.finish(1.03)
