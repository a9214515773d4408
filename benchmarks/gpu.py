"""Training on a CUDA GPU as its driver sees it, beside stock; then the other speed benchmarks.

Each side has its own defaults and random weights, on generated 640 px images. For equal models and
weights, see speed.py.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from generate import both_splits
from gpu_watch import first_gpu, watch, why_no_gpu
from outside import MIB, STOCK, events, steadydet, verdict

from steadydet.core.cores import usable_cores

OTHERS = ("speed.py", "scenarios.py")
COLUMNS = ["Model", "Trained by", "Micro-batch", "Peak VRAM, MiB", "Budget, MiB", "GPU busy"]
COLUMNS += ["Data wait", "Images/s", "Against stock"]


class Case(NamedTuple):
    family: str
    depth: int  # Of its ResNet.
    size: int = 640
    batch: int = 4
    steps: int = 120
    # Our options, for each row after stock's.
    rows: tuple = (("--precision=fp32",), (), ("--vram=2G",))

    @property
    def model(self):
        return f"{self.family}-r{self.depth}"

    @property
    def warm_up(self):
        return max(self.steps // 6, 1)

    @property
    def shared_options(self):
        return ["--device=cuda", "--weights=none"] + [
            f"--{name}={getattr(self, name)}" for name in ("size", "batch", "steps")
        ]


CASES = [Case("mask-rcnn", 50), Case("faster-rcnn", 18), Case("retinanet", 50)]


class Row(NamedTuple):
    trainer: str
    micro_batch: int | None = None
    peak: int | None = None
    budget: int | None = None
    busy: float | None = None
    wait: float | None = None
    rate: float | None = None


def stock_row(case, data, run):
    workers = min(usable_cores() - 1, 4)
    options = [f"--family={case.family}", f"--backbone=resnet{case.depth}", f"--workers={workers}"]
    watched = run([*STOCK, data, *options, *case.shared_options, "--no-eval"])
    if watched.status:
        return _failed("stock", watched)
    timed = watched.result["step_seconds"][case.warm_up :]
    busy = watched.busy_percent(watched.printed_at - sum(timed), watched.printed_at)
    # Boxes that are not numbers are dropped, which leaves it less to do.
    trainer = "stock, fp32" + " (its loss became NaN)" * ("loss nan" in watched.errors)
    rate = case.batch * len(timed) / sum(timed)
    return Row(trainer, case.batch, watched.peak, None, busy, None, rate)


def our_row(case, options, data, out, run):
    trainer = " ".join(["steadydet", *options])
    common = ["--data", data, "--out", out, "--model", case.model, *case.shared_options]
    watched = run(steadydet("train", *common, *options, f"--eval-every={case.steps}"))
    if watched.status:
        return _failed(trainer, watched)
    (plan,), (first, *timed) = events(out, "plan"), events(out, "step")[case.warm_up - 1 :]
    seconds = timed[-1]["time"] - first["time"]
    print(f"{case.model}, {trainer}: {_source(watched)}", file=sys.stderr, flush=True)
    return Row(
        trainer if "--precision" in trainer else f"{trainer}, {plan['precision']}",
        timed[-1]["micro_batch"],
        watched.peak,
        plan["vram_budget_bytes"],
        watched.busy_percent(first["time"], timed[-1]["time"]),
        100 * sum(step["data_wait_seconds"] for step in timed) / seconds,
        case.batch * len(timed) / seconds,
    )


def table(cases, folder, run):
    """Prints it, and returns whether each target was met. `run` watches a command."""
    lines, targets = [COLUMNS, ["---"] * len(COLUMNS)], []
    for case in cases:
        sizes = [(case.size, case.size)] * 16 * case.batch
        data = both_splits(folder / case.model, sizes, [7] * len(sizes))
        stock = stock_row(case, data, run)
        ours = [
            our_row(case, options, data, data / f"run-{number}", run)
            for number, options in enumerate(case.rows)
        ]
        lines += [[case.model, *_cells(row, stock)] for row in (stock, *ours)]
        for row in ours:
            name, ran = f"{case.model}, {row.trainer}", row.rate is not None
            targets.append((f"{name}: inside its budget", ran and 0 < row.peak <= row.budget))
            targets.append((f"{name}: waits for data under 2% of the time", ran and row.wait < 2))
        fastest = max(row.rate or 0 for row in ours)
        targets.append((f"{case.model}: as many images/s as stock", fastest >= (stock.rate or 0)))
    print(*(f"| {' | '.join(cells)} |" for cells in lines), "", sep="\n")
    return [verdict(*target) for target in targets]


def _cells(row, stock):
    peak, budget = (size and size / MIB for size in (row.peak, row.budget))
    ratio = row.rate and stock.rate and row.rate / stock.rate
    values = [row.trainer, row.micro_batch, peak, budget, row.busy, row.wait, row.rate, ratio]
    forms = ["{}", "{}", "{:,.0f}", "{:,.0f}", "{:.0f}%", "{:.1f}%", "{:.1f}", "{:.2f}x"]
    return ["" if v is None else form.format(v) for form, v in zip(forms, values, strict=True)]


def _source(watched):
    whose = "the process's own figure" if watched.is_own_figure else "the device's, less its start"
    return f"{watched.peak / MIB:,.0f} MiB at most, by {whose}"


def _failed(trainer, watched):
    print(f"{trainer} failed:\n{watched.errors[-2000:]}", file=sys.stderr, flush=True)
    cause = "out of memory" if "out of memory" in watched.errors else f"status {watched.status}"
    return Row(f"{trainer} (failed: {cause})")


def main():
    if reason := why_no_gpu():
        sys.exit(reason)
    print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}, {usable_cores()} cores\n")
    with tempfile.TemporaryDirectory() as folder:
        outcomes = table(CASES, Path(folder), partial(watch, uuid=first_gpu()))
    os.environ["HF_HUB_OFFLINE"] = "1"  # They then use random weights, unless others are cached.
    for name in OTHERS:
        print(f"\n== {name}", flush=True)
        if sys.platform == "linux":
            outcomes.append(not subprocess.call([sys.executable, Path(__file__).with_name(name)]))
        else:
            print("Left out: it reads RAM as only Linux reports it.")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
