"""The one change most likely to raise a run's AP. Each suspicion comes with a rough gain in AP."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from steadydet.core.errors import plural
from steadydet.report.history import History
from steadydet.report.text import figure

_LEAST_GAIN = 0.01
_RECOVERED_SHARE = 0.5  # Of a gap, the part that a remedy is taken to close.
_EARLY_SHARE = 0.7  # Of the run. The usual schedule still has its full rate there.
_RARE_SHARE = 0.2  # Of the commonest class's objects.
_FEWEST_OBJECTS = 3  # With fewer, a class's AP is noise.
_FALLING_LOSS, _HARDLY_LEARNED = 0.9, 0.05


class Remedy(NamedTuple):
    gain: float
    change: str
    reason: str


def best_remedy(history: History) -> Remedy:
    if (best := history.best or history.newest) is None:
        return Remedy(0, "Nothing to say yet", "The run has no score.")
    kind = list(best["metrics"])[-1]
    remedies = [
        *_from_progress(history, best, kind),
        *_from_sizes(history, best["metrics"][kind]),
        *_from_classes(best, kind, bool(history.plan.get("balance"))),
    ]
    nothing = (
        "The score has settled, and neither small objects nor rare classes hold it back. Look at "
        "the worst images for faulty labels, or try a larger model."
    )
    return max([Remedy(_LEAST_GAIN, "No clear weakness", nothing), *remedies])


def _from_progress(history: History, best: Mapping[str, Any], kind: str) -> Iterator[Remedy]:
    scores = {step: row[kind]["AP"] for step, row in sorted(history.scores.items()) if kind in row}
    last_step, last = list(scores.items())[-1]
    top, early = best["metrics"][kind]["AP"], [s for s in scores if s <= _EARLY_SHARE * last_step]
    if best["step"] in early:
        yield Remedy(
            top - last,
            "Augment more, or add images",
            f"It is overfitted: AP peaked at step {best['step']:,}, and then fell from "
            f"{figure(top)} to {figure(last)}. Raise augment.mosaic, and widen "
            "augment.scale.",
        )
        return
    longer = "Try twice the --steps, --epochs or --time."
    if early:
        before = scores[early[-1]]
        rise = f"AP rose from {figure(before)} at step {early[-1]:,} to {figure(top)}"
        gain = _RECOVERED_SHARE * (top - before)
        yield Remedy(gain, "Train longer", f"It is undertrained: {rise}. {longer}")
    if 0 <= top < _HARDLY_LEARNED:
        reason = f"It has hardly learned yet. {longer} If that fails, see docs/troubleshooting.md."
        yield Remedy(_HARDLY_LEARNED, "Train longer", reason)
    elif not early and len(losses := history.series.means("loss")[1]) >= 8:
        _, before, after, _ = (float(part.mean()) for part in np.array_split(losses, 4))
        if after < _FALLING_LOSS * before:
            gain = _RECOVERED_SHARE * (1 - after / before) * (1 - top)
            reason = f"It is undertrained: its loss was still falling. {longer}"
            yield Remedy(gain, "Train longer", reason)


def _from_sizes(history: History, figures: Mapping[str, float]) -> Iterator[Remedy]:
    small, larger = figures.get("APs", -1), max(figures.get(key, -1) for key in ("APm", "APl"))
    change = "Show small objects larger"
    if advice := history.plan.get("size_advice"):  # There may be no larger objects to compare.
        yield Remedy(_RECOVERED_SHARE**2 * (1 - figures["AP"]), change, str(advice))
    if 0 <= small < larger / 2:
        reason = f"Small objects have an AP of {figure(small)}, and larger ones {figure(larger)}."
        remedy = f"Raise --size{'' if history.plan.get('tile') else ', or use --tile'}."
        gain = _RECOVERED_SHARE * (larger - figures["AP"])
        yield Remedy(gain, change, f"{reason} {advice or remedy}")


def _from_classes(best: Mapping[str, Any], kind: str, is_balanced: bool) -> Iterator[Remedy]:
    classes = [entry for entry in best["per_class"] if entry["objects"] >= _FEWEST_OBJECTS]
    counts = np.array([entry["objects"] for entry in classes])
    scores = np.array([entry[kind]["AP"] for entry in classes])
    if (is_rare := counts < _RARE_SHARE * counts.max(initial=0)).any():
        rare, common = float(scores[is_rare].mean()), float(scores[~is_rare].mean())
        remedy = "" if is_balanced else ", or use --balance"
        yield Remedy(
            _RECOVERED_SHARE * float(is_rare.mean()) * (common - rare),
            "Show rare classes more",
            f"AP is {figure(rare)} for {plural(int(is_rare.sum()), 'rare class')}, and "
            f"{figure(common)} for the others. Label more of them{remedy}.",
        )
