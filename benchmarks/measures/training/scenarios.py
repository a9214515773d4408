"""Five users' runs that broke other trainers, beside stock PyTorch.

Real configs are read from STEADYDET_TEST_DATA; without it, minimal ones stand in. A GPU is used if
there is one. STEADYDET_SMOKE=1 shrinks everything for a trial, whose figures mean nothing.
"""

import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.measures.training.scenario_runs import (
    Training,
    stock_evaluation,
    stock_training,
    timed_seconds,
)
from benchmarks.tools.targets import argument_parser, parse_with_parts, verdict
from benchmarks.workloads import scenario_projects as projects

SCENARIOS = {
    "big-masks": projects.big_masks,
    "eval-cliff": projects.eval_cliff,
    "will-not-fit": projects.will_not_fit,
    "idle-gpu": projects.idle_gpu,
    "slow-leak": projects.slow_leak,
}
COLUMNS = ["Peak", "Growth", "Data wait", "Training", "Evaluation"]
MOST_GROWTH, MOST_DATA_WAIT, MOST_EVALUATION = 0.05, 0.02, 0.1
GPU_STEP_FACTOR = 10  # A GPU runs this many times the steps of a CPU.
_HAS_GPU = "import torch; assert torch.cuda.is_available()"
_HAS_IMAGENET = "import timm; timm.create_model('resnet50', pretrained=True)"


class Scenario:
    """One scenario's runs. `rows` fills as figures arrive, so a failure keeps the earlier ones."""

    def __init__(self, name, on_gpu):
        self.name, self.on_gpu = name, on_gpu
        self.rows, self.jobs = {"steadydet": {}, "stock": {}}, {"steadydet": [], "stock": []}
        self.outcomes = []

    def run(self, folder, weights):
        project = SCENARIOS[self.name](folder, weights)
        if self.on_gpu:
            project.steps *= GPU_STEP_FACTOR
        print(
            f"shortened to {project.steps} steps (stock {project.stock_steps}) and "
            f"{project.images[1]} validation images, of which stock scores the distinct ones",
            flush=True,
        )
        evaluations = self.attempt(self._run_steadydet, project, folder)
        stock = self.attempt(self._run_stock, project)
        if evaluations and stock and self.name in ("big-masks", "eval-cliff"):
            self._compare(evaluations, stock)

    def _run_steadydet(self, project, folder):
        """Train and evaluate. Returns the evaluation jobs, keyed by their cap on detections."""
        training = Training(project, folder / "run", project.steps, project.evaluations)
        plan, row = training.plan, self.rows["steadydet"]
        print(
            f"{plan['model']} on {plan['device']} in {plan['precision']}, micro-batch "
            f"{training.summary['micro_batch']}; first step after "
            f"{training.seconds_to_first_step:.0f} s with indexing, end after "
            f"{training.run.seconds:.0f} s"
        )
        self._note("steadydet", "Training", training.job)
        self._check_whole(project, training)
        if len(training.evaluations) >= 5:
            print("MiB in each evaluation:", *(f"{n:.0f}" for n in training.held_in_evaluations()))
        early, late = training.early_and_late()
        growth, wait = late / early - 1, training.data_wait_share
        row["Growth"], row["Data wait"] = f"{growth:+.1%}", f"{wait:.2%}"
        line = f"grows by under {MOST_GROWTH:.0%}: {early:,.0f} to {late:,.0f} MiB, {growth:+.1%}"
        self._check(line, growth < MOST_GROWTH)
        self._check(f"data wait under {MOST_DATA_WAIT:.0%}: {wait:.2%}", wait < MOST_DATA_WAIT)
        if not project.evaluations:
            share, count = training.evaluation_share, len(training.evaluations) - 1
            line = f"evaluates as it trains, in {MOST_EVALUATION:.0%} of the clock at most"
            self._check(f"{line}: {count} times, {share:.1%}", count and share <= MOST_EVALUATION)
        if self.name == "big-masks":
            again = Training(project, folder / "again", 1, 1, time_probe=True)
            seconds, probe = again.seconds_to_first_step, timed_seconds(again.run)
            line = f"a second start steps within 15 s plus the probe of {probe:.1f} s"
            self._check(f"{line}: {seconds:.1f} s", seconds <= 15 + probe)
        return {
            cap: self._note("steadydet", "Evaluation", training.evaluate(cap))
            for cap in project.detections
        }

    def _check_whole(self, project, training):
        summary, peak = training.summary, training.run.peak
        taken = summary["steps"] - summary["skipped_steps"]
        self._check(
            f"finishes inside {project.ram_gib} GiB: {peak:,.0f} MiB, {taken} steps of "
            f"{summary['batch']}, {summary['evaluations']} evaluations",
            peak < 1024 * project.ram_gib
            and taken == project.steps
            and project.evaluations in (None, summary["evaluations"]),
        )
        images, objects = training.indexed
        scored = {
            (event["images"], sum(row["objects"] for row in event["per_class"]))
            for event in training.evaluations
        }
        expected = list(zip(project.images, project.objects, strict=True))
        self._check(
            f"keeps every image and box: {images:,} with {objects:,} in training, "
            f"{', '.join(f'{n:,} with {boxes:,}' for n, boxes in scored)} in each evaluation",
            [(images, objects), *scored] == expected,
        )

    def _run_stock(self, project):
        """Train and evaluate. Returns the last cap on detections that was tried, and its job."""
        for batch in project.batches:
            if self._note("stock", "Training", stock_training(project, batch)).seconds:
                break
        for cap in project.detections:
            if (job := self._note("stock", "Evaluation", stock_evaluation(project, cap))).seconds:
                break
        if any(noted.fate == "failed" for noted in self.jobs["stock"]):
            self._check("stock runs, unless it lacks memory or time", False)
        return cap, job

    def _compare(self, evaluations, stock):
        if self.on_gpu:
            print("The peaks are not compared: on a GPU, stock's masks lie in its memory, not RAM.")
        else:
            ratio = self._peak("stock") / self._peak("steadydet")
            self._check(f"stock's peak is 5x ours or more: {ratio:.1f}x", ratio >= 5)
        cap, stock_job = stock
        if not stock_job.seconds:
            self._check("stock finishes an evaluation to compare with", False)
            return
        counts = evaluations[cap].detections, stock_job.detections
        self._check(
            f"both find {cap} an image: {counts[0]:g} and {counts[1]:g}", counts == (cap, cap)
        )
        ratio = stock_job.seconds / evaluations[cap].seconds
        self._check(f"stock's evaluation takes 8x ours or more: {ratio:.1f}x", ratio >= 8)

    def _note(self, side, column, job):
        print(f"{side}, {job}", flush=True)
        row, jobs = self.rows[side], self.jobs[side]
        jobs.append(job)
        row[column] = "; ".join(filter(None, [row.get(column), str(job)]))
        row["Peak"] = f"{'over ' * any(noted.fate for noted in jobs)}{self._peak(side):,.0f} MiB"
        return job

    def _peak(self, side):
        return max(job.run.peak for job in self.jobs[side])

    def _check(self, target, met):
        self.outcomes.append(verdict(target, bool(met)))

    def attempt(self, work, *arguments):
        try:
            return work(*arguments)
        except (Exception, SystemExit):  # The other side, and the other scenarios, still run.
            traceback.print_exc()
            self._check(f"{self.name} runs to its end", False)
            return None


def _succeeds(code):
    """Run Python code in another process, so that this process never imports torch."""
    return not subprocess.run([sys.executable, "-c", code], capture_output=True).returncode


def main():
    names = parse_with_parts(argument_parser(__doc__), SCENARIOS).names
    on_gpu, weights = _succeeds(_HAS_GPU), "imagenet" if _succeeds(_HAS_IMAGENET) else "none"
    print(f"Both sides use --weights {weights} in place of COCO's, and none for slow-leak.")
    print("Stock is in float32. Where it is killed, its peak and its time are lower bounds.")
    scenarios = [Scenario(name, on_gpu) for name in names]
    for scenario in scenarios:
        print(f"== {scenario.name}", flush=True)
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            scenario.attempt(scenario.run, Path(folder), weights)
        print(f"{scenario.name} took {time.monotonic() - start:.0f} s", flush=True)
    table = [["Scenario", "Trainer", *COLUMNS], ["---"] * (len(COLUMNS) + 2)]
    for scenario in scenarios:
        for side, row in scenario.rows.items():
            table.append([f"`{scenario.name}`", side, *(row.get(key, "") for key in COLUMNS)])
    print("", *(f"| {' | '.join(cells)} |" for cells in table), sep="\n")
    return not all(outcome for scenario in scenarios for outcome in scenario.outcomes)
