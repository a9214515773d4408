"""The learning rate as a pure function of the step."""

import math
from bisect import bisect_right

from steadydet.config.schema import ScheduleConfig

_LONGEST_DEFAULT_WARMUP = 500


def rate_factor(schedule: ScheduleConfig, step: int, steps: int, epoch_steps: int = 1) -> float:
    """The share of the full rate for `step`, counted from 0, in a run of `steps`."""
    warmup = schedule.warmup_steps
    if warmup is None:
        warmup = min(steps // 10, _LONGEST_DEFAULT_WARMUP)
    lowest = schedule.final_factor if schedule.name == "exponential" else 0.0
    if step < warmup:
        start = 1 / (warmup + 1) if schedule.warmup_from is None else schedule.warmup_from
        follows_on = schedule.name == "manual" and not schedule.by_epoch
        goal = _after_warmup(schedule, warmup, steps, warmup) if follows_on else 1.0
        ramped = start + (goal - start) * step / warmup
        return max(start if schedule.warmup_flat else ramped, lowest)
    if schedule.by_epoch:
        step, warmup = (step // epoch_steps - warmup // epoch_steps) * epoch_steps, 0
    return max(_after_warmup(schedule, step, steps, warmup), lowest)


def _after_warmup(schedule: ScheduleConfig, step: int, steps: int, warmup: int) -> float:
    if schedule.name == "constant":
        return 1.0
    if schedule.name == "step":
        return schedule.gamma ** sum(step >= share * steps for share in schedule.milestones)
    if schedule.name == "manual":
        return (1.0, *schedule.factors)[bisect_right(schedule.boundaries, step)]
    if schedule.name == "exponential":
        decays = (step - warmup) / schedule.decay_steps
        return schedule.gamma ** (math.floor(decays) if schedule.staircase else decays)
    start = warmup + schedule.hold_steps
    done = min(max(step - start, 0) / max((schedule.total_steps or steps) - start, 1), 1)
    left = (1 + math.cos(math.pi * done)) / 2 if schedule.name == "cosine" else 1 - done
    return schedule.final_factor + (1 - schedule.final_factor) * left
