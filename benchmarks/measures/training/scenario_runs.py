"""Run one side of a scenario, and read its figures."""

import json
import re
import statistics
import sys
import time
from dataclasses import dataclass

import psutil

from benchmarks.tools.outside import MIB, Measured, events, measure, steady_seconds, steadydet

OUR_SECONDS, STOCK_SECONDS, STOCK_MIB = 900, 150, 16 * 1024

# This script runs steadydet, and prints how long one method took.
_TIMED = """
import sys, time
from steadydet.cli.main import main
from steadydet.core.host_settings import dedicate_process
from steadydet.memory.allocator import use_huge_pages
dedicate_process(), use_huge_pages()  # As the command does before it imports torch.
from steadydet.{module} import {owner}

def timed(*arguments, method={owner}.{method}, **options):
    start = time.perf_counter()
    result = method(*arguments, **options)
    print("\\ntimed:", time.perf_counter() - start, file=sys.stderr)
    return result

{owner}.{method} = timed
main()
"""
# `Evaluator.run` covers the same work as stock's timing: reading, predicting and scoring.
_TIMED_EVAL = _TIMED.format(module="inference.evaluation", owner="Evaluator", method="run")
_TIMED_PROBE = _TIMED.format(module="engine.planner", owner="Planner", method="for_training")


@dataclass
class Job:
    """A training or evaluation. If `fate` is set it did not finish, and its peak is too low."""

    label: str
    run: Measured
    seconds: float | None = None  # The time of one training step, or of one evaluated image.
    detections: float | None = None  # The mean number for an image.
    fate: str = ""

    def __str__(self):
        if self.seconds is None:
            return f"{self.label}: {self.fate} after {self.run.seconds:.0f} s, at {self.peak}"
        detections = "" if self.detections is None else f", {self.detections:.0f} found"
        return f"{self.label}: {self.seconds:.2f} s, {self.peak}{detections}"

    @property
    def peak(self):
        return f"{self.run.peak:,.0f} MiB"


class Training:
    """steadydet's run of the user's command, which is killed if it passes its budget."""

    def __init__(self, project, out, steps, evaluations, *, time_probe=False):
        self.project, self.out, self.launched = project, out, time.time()
        script = _TIMED_PROBE if time_probe else None
        command = steadydet("train", *project.arguments(out, steps, evaluations), script=script)
        self.run = self._within_budget(command)
        self.summary, self.plan = self.run.result, events(out, "plan")[0]
        self.steps, self.evaluations = events(out, "step"), events(out, "evaluation")
        seconds = steady_seconds([step["seconds"] for step in self.steps])
        self.job = Job(f"a step of {self.summary['batch']}", self.run, seconds)

    def evaluate(self, detections):
        saved = self.out.with_name("detections.json")
        options = ["--max-dets", detections, "--save-detections", saved]
        run = self._within_budget(steadydet("eval", self.out, *options, script=_TIMED_EVAL))
        images, seconds = run.result["images"], timed_seconds(run)
        count = len(json.loads(saved.read_text()))
        return Job(f"an image, {detections} detections", run, seconds / images, count / images)

    @property
    def seconds_to_first_step(self):
        first = self.steps[0]
        return first["time"] - first["seconds"] + first["data_wait_seconds"] - self.launched

    @property
    def data_wait_share(self):
        """The first step also starts the workers, so it counts only where there is no other."""
        steps = self.steps[1:] or self.steps
        return sum(s["data_wait_seconds"] for s in steps) / sum(s["seconds"] for s in steps)

    @property
    def evaluation_share(self):
        """The share of time, from first step to last, spent neither in steps nor in drawing."""
        start, end = self.steps[0]["time"], self.steps[-1]["time"]
        busy = [
            event
            for event in self.steps + events(self.out, "report")
            if start < event["time"] <= end
        ]
        return 1 - sum(event["seconds"] for event in busy) / (end - start)

    @property
    def indexed(self):
        """The images and the objects that the run says it trains on."""
        counts = re.search(r"Training on ([\d,]+) images, ([\d,]+) objects", self.run.errors)
        return tuple(int(count.replace(",", "")) for count in counts.groups())

    def early_and_late(self):
        """The mean MiB held early and late in the run, during the same kind of work.

        Early is the 2nd and 3rd evaluations, and late is the last two. A run with fewer than five
        evaluations uses the second and the last quarter of its time in steps.
        """
        if len(self.evaluations) >= 5:
            early, late = map(self.run.held_during, (self.evaluations[1:3], self.evaluations[-2:]))
        else:
            held = self.run.held_during(self.steps)
            quarter = max(len(held) // 4, 1)
            early, late = held[quarter : 2 * quarter], held[-quarter:]
        return statistics.mean(early), statistics.mean(late)

    def held_in_evaluations(self):
        return [statistics.mean(self.run.held_during([each]) or [0]) for each in self.evaluations]

    def _within_budget(self, command):
        gib, cache = self.project.ram_gib, self.out.with_name("cache")
        run = measure([*command, "--ram", f"{gib}G", "--cache-dir", cache], 1024 * gib, OUR_SECONDS)
        if run.killed:
            sys.exit(f"killed after {run.seconds:.0f} s, at {run.peak:,.0f} MiB")
        return run


def timed_seconds(run):
    return float(re.findall(r"timed: (.+)", run.errors)[0])


def stock_training(project, batch):
    options = ["--batch", batch, "--steps", project.stock_steps, "--no-eval"]
    job = _stock(f"a step of {batch}", [*project.stock, *options])
    if not job.fate:
        job.seconds = steady_seconds(job.run.result["step_seconds"])
    return job


def stock_evaluation(project, detections):
    """Stock evaluates in a separate process, so that a kill leaves the training figures intact."""
    options = ["--steps", 0, "--detections", detections]
    job = _stock(f"an image, {detections} detections", [*project.stock, *options])
    if not job.fate:
        result = job.run.result
        job.seconds = result["seconds"]["eval"] / result["images"]
        job.detections = result["detections"] / result["images"]
    return job


def _stock(label, command):
    limit = min(STOCK_MIB, 0.85 * psutil.virtual_memory().available / MIB)
    run, fate = measure(command, limit, STOCK_SECONDS), ""
    if run.killed:
        fate = f"killed past {limit / 1024:.0f} GiB" if run.peak > limit else "stopped for time"
    elif run.status:
        print(run.errors[-1500:], flush=True)
        fate = "out of GPU memory" if "CUDA out of memory" in run.errors else "failed"
    return Job(label, run, fate=fate)
