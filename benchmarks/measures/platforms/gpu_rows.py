"""The rows of the `gpu` table: their figures, read from watched commands, and their targets."""

import math
import sys
from typing import NamedTuple

from benchmarks.measures.platforms.gpu_cases import WARM_UP
from benchmarks.tools.outside import MIB, events

LEAST_BUSY_PERCENT = 85
SCENARIO_VRAM = 8 << 30
COLUMNS = ["Run", "Trained by", "Micro-batch", "Peak VRAM, MiB", "Budget, MiB", "GPU busy"]
COLUMNS += ["Data wait", "Images/s", "Against the peer", "Seconds"]
_FORMS = [
    "{}",
    "{}",
    "{}",
    "{:,.0f}",
    "{:,.0f}",
    "{:.0f}%",
    "{:.1f}%",
    "{:.1f}",
    "{:.2f}x",
    "{:.0f}",
]


class Row(NamedTuple):
    """One run's figures. A row with a `fault` has no figures, so it meets no target."""

    name: str
    trainer: str
    seconds: float | None = None  # The time of the whole command.
    fault: str = ""
    micro_batch: int | None = None
    peak: int | None = None
    budget: int | None = None
    busy: float | None = None
    wait: float | None = None
    rate: float | None = None


def failed(name, trainer, watched, fault=None):
    if watched.killed:
        fault = "out of time"
    elif not fault:
        last_words = watched.errors.strip().splitlines() or [f"status {watched.status}"]
        fault = last_words[-1][:100].replace("|", "/")
    print(f"{name}, {trainer} failed:\n{watched.errors[-2000:]}", file=sys.stderr, flush=True)
    return Row(name, trainer, watched.seconds, fault)


def peer_row(name, trainer, watched, batch, steps):
    if watched.status:
        return failed(name, trainer, watched)
    try:
        report = watched.result
    except ValueError:
        return failed(name, trainer, watched, "it printed no report")
    if len(report["losses"]) != steps:
        return failed(name, trainer, watched, f"it took {len(report['losses'])} of {steps} steps")
    # A diverged peer drops its NaN boxes, so it does less work and would look faster.
    if not all(map(math.isfinite, report["losses"])):
        return failed(name, trainer, watched, "its loss is not finite")
    timed, end = report["step_seconds"][WARM_UP:], report["last_step_at"]
    busy, rate = watched.busy_percent(end - sum(timed), end), batch * len(timed) / sum(timed)
    return Row(name, trainer, watched.seconds, "", batch, watched.peak, busy=busy, rate=rate)


def steadydet_row(name, trainer, watched, out, steps):
    """A row with memory figures only, since speed means nothing while runs share the GPU."""
    if watched.status:
        return failed(name, trainer, watched)
    summary, (plan,) = watched.result, events(out, "plan")
    if (taken := summary["steps"] - summary["skipped_steps"]) != steps:
        return failed(name, trainer, watched, f"{taken} of {steps} steps were finite")
    graphs = "CUDA graphs" if plan.get("cuda_graphs") else "eager"
    figures = summary["micro_batch"], watched.peak, plan["vram_budget_bytes"]
    return Row(name, f"{trainer} ({plan['precision']}, {graphs})", watched.seconds, "", *figures)


def with_speed(row, watched, out, batch):
    if row.fault:
        return row
    # The last step is left out: with no step after it, it may be reported early.
    first, *timed = events(out, "step")[WARM_UP - 1 : -1]
    start, end = first["time"], timed[-1]["time"]
    return row._replace(
        busy=watched.busy_percent(start, end),
        wait=100 * sum(step["data_wait_seconds"] for step in timed) / (end - start),
        rate=batch * len(timed) / (end - start),
    )


def scenario_target(row):
    """Each target is a sentence, and whether it was met."""
    line = f"{row.name} finishes with --vram 8G, and the driver's figure stays inside it"
    return line, _is_inside_budget(row) and row.budget <= SCENARIO_VRAM


def budget_target(row):
    return f"{row.name}, {row.trainer}: finishes inside its budget", _is_inside_budget(row)


def speed_targets(row, peer, least_ratio):
    ratio = _ratio(row, peer)
    return [
        budget_target(row),
        (
            f"{row.name}: {least_ratio:.1f}x the images a second of {peer.trainer}",
            ratio is not None and ratio >= least_ratio,
        ),
        (
            f"{row.name}: the GPU is {LEAST_BUSY_PERCENT}% busy",
            row.busy is not None and row.busy >= LEAST_BUSY_PERCENT,
        ),
    ]


def line(row, peer=None):
    trainer = f"{row.trainer} (FAILED: {row.fault})" if row.fault else row.trainer
    peak, budget = (size and size / MIB for size in (row.peak, row.budget))
    values = [row.name, trainer, row.micro_batch, peak, budget, row.busy, row.wait, row.rate]
    values += [peer and _ratio(row, peer), row.seconds]
    cells = ("" if v is None else form.format(v) for form, v in zip(_FORMS, values, strict=True))
    return f"| {' | '.join(cells)} |"


def heading():
    return f"| {' | '.join(COLUMNS)} |\n|{' --- |' * len(COLUMNS)}"


def _is_inside_budget(row):
    return not row.fault and 0 < row.peak <= row.budget


def _ratio(row, peer):
    return None if row.fault or peer.fault else row.rate / peer.rate
