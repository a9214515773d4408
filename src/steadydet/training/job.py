"""`plan` and `train`, from the point where they need torch."""

from typing import Any

import torch

from steadydet.memory.budget import Budget
from steadydet.report.events import Events
from steadydet.run_folder.folder import RunFolder
from steadydet.runtime.workplace import open_workplace
from steadydet.training.assignment import Assignment
from steadydet.training.loop import Training
from steadydet.training.startup import get_ready


@torch.enable_grad()  # The caller may have turned it off.
def plan(assignment: Assignment, ram: Budget, events: Events) -> dict[str, Any]:
    with open_workplace(assignment.config, ram, assignment.ranks, events) as place:
        return place.ranks.gather(get_ready(assignment, None, place).plan)[0]


@torch.enable_grad()
def train(
    assignment: Assignment, folder: RunFolder, ram: Budget, events: Events, started: float
) -> dict[str, Any]:
    with open_workplace(assignment.config, ram, assignment.ranks, events) as place:
        ready = get_ready(assignment, folder, place)
        events.emit("plan", **ready.plan)
        return Training(ready, folder, place, started).run()
