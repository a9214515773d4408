"""A run in a few plain sentences: its score, its memory, its time, and what would improve it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from steadydet.core.errors import plural
from steadydet.core.sizes import MIB, format_bytes
from steadydet.report.history import History, Stretch
from steadydet.report.page.accuracy import best_remedy
from steadydet.report.text import IOU_LABELS, capitalised, duration, figure, headline

PHASES = {
    "train": "training",
    "data_wait": "waiting for data",
    "eval": "evaluation",
    "checkpoint": "checkpoints",
    "other": "starting and the rest",
}
_MEMORIES = {"ram": "RAM", "vram": "GPU memory"}
_FEWEST_STEPS, _WARM_UP_SHARE = 50, 0.2
_NOISE_SHARE, _NOISE_BYTES = 0.03, 16 * MIB
# The rough share of a phase's time that a change saves, the change, and how to make it.
_Advice = tuple[float, str, str]


class Finding(NamedTuple):
    topic: str
    answer: str
    detail: str
    is_bad: bool = False


def status_of(history: History, *, is_running: bool) -> str:
    if history.ending:
        return history.ending["status"]
    return "running" if is_running else "killed"


def seconds_of(history: History, summary: Mapping[str, Any]) -> dict[str, float]:
    """Seconds by phase: from the summary if the run has ended, and otherwise from its log."""
    seconds = summary.get("seconds", history.seconds)
    parts = {phase: seconds[phase] for phase in PHASES if phase in seconds}
    return parts | {"other": max(seconds["total"] - sum(parts.values()), 0.0)}


def verdict(history: History, summary: Mapping[str, Any], status: str) -> list[Finding]:
    """`summary` is empty unless it belongs to the log's last ending."""
    seconds = seconds_of(history, summary)
    return [
        _state(history, status),
        _score(history, status),
        _peak(history, summary),
        _growth(history),
        _time(seconds),
        _advice(history, seconds),
        Finding("To raise AP", *best_remedy(history)[1:]),
    ]


def _state(history: History, status: str) -> Finding:
    where = f"step {history.step:,} of {history.steps:,}"
    resume = "The run saved no checkpoint, so the same command starts it again."
    if history.saved_step:
        resume = f"The same command resumes the run from step {history.saved_step:,}."
    error = str((history.ending or {}).get("error", ""))[:2000]
    left = f"About {duration(history.last_step.get('seconds_left', 0))} left. "
    left = f"{left * bool(history.last_step)}`steadydet report` draws this page anew."
    answer, detail = {
        "completed": (f"Finished at step {history.step:,}", "The run took all its steps."),
        "early_stopped": (f"Out of patience at {where}", "The score had stopped rising."),
        "running": (f"Running, at {where}", left),
        "interrupted": (f"Stopped at {where}", resume),
        "failed": (f"Failed at {where}", error),
        "crashed": (f"Crashed at {where}", f"{error} {resume}"),
    }.get(status, (f"Killed at {where}", f"The log ends without giving a cause. {resume}"))
    faults = (("non_finite", "skipped step"), ("unreadable_image", "unreadable image"))
    for kind, noun in (*faults, ("damaged", "damaged log line")):
        if history.counts[kind]:
            detail += f" The run has {plural(history.counts[kind], noun)}."
    return Finding("Run", answer, detail.strip(), status in ("failed", "crashed", "killed"))


def _score(history: History, status: str) -> Finding:
    if (best := history.best or history.newest) is None:
        detail = "The run ended before its first evaluation."
        if history.plan.get("eval_seconds") == 0:
            detail = "The run has no validation set. Give it one with --val or --val-split."
        elif status == "running":
            detail = "The first evaluation is still to come."
        return Finding("Best AP", "Not scored", detail)
    scores = [f"{IOU_LABELS[kind]} {figure(row['AP'])}" for kind, row in best["metrics"].items()]
    detail = f"{capitalised(headline(best))}."
    highest = max(row["AP"] for row in best["metrics"].values())
    if highest < 0:
        detail += " AP is undefined, since those images have no objects."
    elif highest == 0:
        detail += " The model found none of the objects."
    return Finding("Best AP", f"{', '.join(scores)} at step {best['step']:,}", detail, highest <= 0)


def _peak(history: History, summary: Mapping[str, Any]) -> Finding:
    peaks, budgets, details = dict(history.peaks), dict(history.budgets), []
    if history.budget_changed:
        details.append("The peak counts from the resume that last changed the budget.")
    if summary and not history.budget_changed:
        peaks["ram"], budgets["ram"] = summary["peak_ram_bytes"], summary["ram_budget_bytes"]
    elif history.plan.get("ranks", 1) > 1:
        details.append("These figures are for the first rank.")
    if not budgets["ram"]:
        return Finding("Peak memory", "Not measured", "The run took no step.")
    if forecast := history.plan.get("ram_bytes"):
        details.append(f"The plan forecast {format_bytes(forecast)} of RAM.")
    used = [kind for kind in _MEMORIES if budgets[kind]]
    sizes = [f"{format_bytes(peaks[k])} of {format_bytes(budgets[k])} {_MEMORIES[k]}" for k in used]
    share = max(peaks[kind] / budgets[kind] for kind in used)
    details.insert(0, f"That is {share:.0%} of the budget.")
    if changes := history.counts["memory"]:
        details.append(f"Lack of memory changed the pace {plural(changes, 'time')}.")
    return Finding("Peak memory", ", ".join(sizes), " ".join(details), share > 1)


def _growth(history: History) -> Finding:
    stretch, topic = history.longest, "Memory growth"
    if stretch.steps < _FEWEST_STEPS:
        return Finding(topic, "Too short to tell", f"Judging needs {_FEWEST_STEPS} steps in a row.")
    trends = [_trend(stretch, k, history.budgets[k]) for k in _MEMORIES if history.budgets[k]]
    grown = [answer for answer, _ in trends if answer]
    detail = " ".join(detail for _, detail in trends)
    return Finding(topic, ", ".join(grown) or "Flat", detail, bool(grown))


def _trend(stretch: Stretch, kind: str, budget: int) -> tuple[str, str]:
    """Compare the medians of the first and the last third of the steps after the warm-up."""
    steps, sizes = stretch.memory.means(kind)
    settled = int(_WARM_UP_SHARE * len(steps))
    (start, _, end), (early, middle, late) = (
        [float(np.median(third)) for third in np.array_split(column[settled:], 3)]
        for column in (steps, sizes)
    )
    name, rise = _MEMORIES[kind], late - early
    detail = (
        f"A step held {format_bytes(early)} of {name} around step {start:,.0f}, "
        f"and {format_bytes(late)} around step {end:,.0f}."
    )
    if rise <= max(_NOISE_SHARE * early, _NOISE_BYTES):
        return "", detail
    if early + rise / 5 < middle < late - rise / 5 and late < budget:  # A steady rise, not a jump.
        full = end + (budget - late) * (end - start) / rise
        detail += f" At that rate, memory reaches the budget near step {full:,.0f}."
        return f"{name} grows {format_bytes(1000 * rise / (end - start))} in 1,000 steps", detail
    return f"{name} grew by {format_bytes(rise)}", detail


def _time(seconds: Mapping[str, float]) -> Finding:
    if not (total := sum(seconds.values())):
        return Finding("Time", "Not measured", "The run took no step.")
    ranked = sorted(seconds, key=lambda phase: -seconds[phase])
    first, *rest = (f"{seconds[phase] / total:.0%} {PHASES[phase]}" for phase in ranked)
    return Finding("Time", f"{duration(total)}, {first}", f"Then {', '.join(rest)}.")


def _advice(history: History, seconds: Mapping[str, float]) -> Finding:
    """Recommend the change that would save the most time."""
    if not (history.last_step and (total := sum(seconds.values()))):
        return Finding("To go faster", "Nothing to say yet", "The run took no step.")
    saving = "Raise checkpoint.minutes, or put --out on a faster disk. Each evaluation saves too."
    changes = {
        "train": _training_advice(history),
        "data_wait": _loading_advice(history),
        "eval": _evaluation_advice(history, seconds["eval"] / total),
        "checkpoint": (0.8, "Save less often", saving),
    }
    phase = max(changes, key=lambda phase: changes[phase][0] * seconds[phase])
    _, answer, how = changes[phase]
    cost = f"{PHASES[phase].capitalize()} took {duration(seconds[phase])} of {duration(total)}."
    return Finding("To go faster", answer, f"{cost} {how}")


def _training_advice(history: History) -> _Advice:
    plan = history.plan
    if plan.get("device", "cpu") == "cpu":
        return 0.8, "Use a GPU", "The run used the CPU, where a smaller --size helps most."
    rank_batch = -(-plan["batch"] // plan["ranks"])
    if plan["activation_checkpointing"] or 2 * history.last_step["micro_batch"] <= rank_batch:
        how = "To fit, each step was split or partly computed twice. Raise --vram, or lower --size."
        return 0.3, "Give it more GPU memory", how
    if plan["precision"] == "fp32" and plan["device"].startswith("cuda"):
        return 0.3, "Use half precision", "On a GPU with tensor cores, try --precision fp16."
    return 0.3, "Use smaller images", "A lower --size is faster, but small objects may suffer."


def _loading_advice(history: History) -> _Advice:
    workers = history.plan.get("workers", 0)
    if history.loading_was_cut:
        return 1.0, "Give it more RAM", "Loading is cut back when memory is short. Raise --ram."
    more = max(2 * workers, 2)
    how = (
        f"The run had {plural(workers, 'loader worker')}. Try --set workers={more} if cores "
        "and --ram allow, or move the images to a faster disk."
    )
    return 1.0, "Load with more workers", how


def _evaluation_advice(history: History, share: float) -> _Advice:
    if (count := history.counts["evaluation_by_run"]) < 3 or share <= 0.05:
        images = (history.newest or {}).get("images", 0)
        how = f"--eval-subset {max(images // 4, 2)} estimates AP from a quarter of the images."
        return 0.75 * (images >= 8), "Evaluate on fewer images", how
    how = f"The run evaluated {count:,} times. Try --eval-share 0.05, and no --eval-every."
    return 1 - max(0.05 / share, 1 / count), "Evaluate less often", how
