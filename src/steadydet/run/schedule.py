"""The learning rate as a pure function of the step."""

import math

from steadydet.config.schema import ScheduleConfig

_LONGEST_DEFAULT_WARMUP = 500


def rate_factor(schedule: ScheduleConfig, step: int, steps: int) -> float:
    """The share of the full rate for `step`, counted from 0, in a run of `steps`."""
    warmup = schedule.warmup_steps
    if warmup is None:
        warmup = min(steps // 10, _LONGEST_DEFAULT_WARMUP)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    if schedule.name == "constant":
        return 1.0
    if schedule.name == "step":
        return schedule.gamma ** sum(step >= share * steps for share in schedule.milestones)
    done = (step - warmup) / max(steps - warmup, 1)
    left = (1 + math.cos(math.pi * done)) / 2 if schedule.name == "cosine" else 1 - done
    return schedule.final_factor + (1 - schedule.final_factor) * left
