"""The RAM budget is held and forecast, memory stays flat, and kills change no result."""

import random
import re
import statistics
import subprocess
import time

from benchmarks.tools.outside import MIB, events, measure, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import both_splits
from benchmarks.workloads.small_models import NARROW_R18
from steadydet.core.sizes import parse_bytes


def train_within(budget, data, run, *options):
    command = steadydet("train", "--data", data, "--out", run, "--ram", budget, *options)
    return measure(command, kill_above=parse_bytes(budget) / MIB)


def advised_budget(refused):
    return re.search(r"Use --ram (\w+)", refused.errors)[1]


def budgets(folder):
    data = both_splits(folder / "data", [(640, 640)] * 48, [30] * 48, scored=4)
    options = ["--model", "mask-rcnn-r18", "--size", 320, "--batch", 16]
    outcomes, logs = [], []
    for budget in ("1.5G", "2.5G", "6G"):
        run = train_within(budget, data, folder / budget, *options, "--steps", 5)
        logs.append(events(folder / budget, "step"))
        pace = f"micro-batch {run.result['micro_batch']}, {logs[-1][-1]['seconds']:.1f} s a step"
        outcomes.append(verdict(f"{budget} holds: {run.peak:.0f} MiB, {pace}", not run.killed))
    steps = list(zip(*logs, strict=True))
    losses = [[event["loss"] for event in step] for step in steps]
    first, *later = [(max(step) - min(step)) / min(step) for step in losses]
    same = all(len({event["batch_id"] for event in step}) == 1 for step in steps)
    refused = train_within("300M", data, folder / "tiny", *options, "--steps", 2)
    advice = advised_budget(refused)
    advised = train_within(advice, data, folder / "tiny", *options, "--steps", 2)
    return [
        *outcomes,
        verdict("the same samples", same),
        verdict(f"first losses agree to 1e-4: {first:.1e}", first < 1e-4),
        verdict(f"the next four to 1%: {max(later):.2%}", max(later) < 0.01),
        verdict(
            f"300M exits 3 within 30 s: {refused.seconds:.1f} s, holding {refused.peak:.0f} MiB",
            refused.status == 3 and refused.seconds < 30,
        ),
        verdict(f"the advised {advice} works: {advised.peak:.0f} MiB", advised.status == 0),
    ]


def split(folder):
    """Compare two micro-batch sizes, since the runs of `budgets` may all choose the same one."""
    data = both_splits(folder / "data", [(640, 640)] * 48, [30] * 48)
    options = ["--model", "mask-rcnn-r18", "--size", 320, "--batch", 16, "--steps", 1]
    options += ["--val-split", 0, "--precision", "fp32"]
    losses = []
    for size in (1, 4):
        run = folder / str(size)
        trained = train_within("6G", data / "train", run, *options, f"--set=micro_batch={size}")
        assert trained.result["micro_batch"] == size
        losses.append(events(run, "step")[0]["loss"])
    gap = abs(losses[1] / losses[0] - 1)
    return [verdict(f"micro-batches of 1 and 4 agree to 1e-4 in float32: {gap:.1e}", gap < 1e-4)]


def families(folder):
    """For families other than Mask R-CNN, check a refusal's advised budget and the forecast."""
    data = both_splits(folder / "data", [(640, 480), (480, 640)] * 2, [8, 8, 8, 2000], scored=1)
    outcomes = []
    for model in ("retinanet-r50", "fcos-r18", "ssdlite-mobilenetv3", "faster-rcnn-r50-c4"):
        options = ["--model", model, "--weights", "none", "--size", 320, "--batch", 2, "--steps", 2]
        refused = train_within("300M", data, folder / model, *options)
        advice = advised_budget(refused)
        run = train_within(advice, data, folder / model, *options)
        assert run.result["steps"] == 2
        error = events(folder / model, "plan")[0]["ram_bytes"] / MIB / run.peak - 1
        figures = f"{model} in {advice}: {run.peak:.0f} MiB, forecast {error:+.1%}"
        outcomes.append(verdict(figures, abs(error) < 0.15))
    return outcomes


def forecast(folder):
    mixed = both_splits(folder / "mixed", [(640, 480), (480, 640), (900, 500)] * 4, [8] * 12)
    large = both_splits(folder / "large", [(4000, 3000)] * 4, [50] * 4)
    counts = [3] * 7 + [2000]
    last = both_splits(folder / "crowded-last", [(1024, 768)] * 8, counts, reach=(0.005, 0.02))
    cases = [
        ("mask-rcnn-r18", "320", 4, "1.2G", mixed),
        ("mask-rcnn-r18", "256,448", 8, "4G", mixed),
        ("mask-rcnn-r18", "800,1333", 1, "1.4G", large),
        ("mask-rcnn-r18", "512,864", 2, "2G", last),
        ("faster-rcnn-r18", "160", 8, "1.1G", mixed),
        ("faster-rcnn-r50", "320,512", 2, "2.5G", mixed),
        ("mask-rcnn-r50", "300,400", 1, "1.8G", large),
        ("mask-rcnn-r50-v2", "256", 1, "3G", mixed),
    ]
    outcomes = []
    for number, (model, size, batch, budget, data) in enumerate(cases):
        options = ["--model", model, "--weights", "imagenet", "--size", size, "--batch", batch]
        planned = measure(steadydet("plan", "--data", data, "--ram", budget, *options)).result
        run = train_within(budget, data, folder / str(number), *options, "--steps", 4)
        error = planned["ram_bytes"] / MIB / run.peak - 1
        pace = (
            f"micro-batch {planned['micro_batch']}"
            + ", checkpointing" * planned["activation_checkpointing"]
        )
        outcomes.append(
            verdict(
                f"{model} at {size}, batch {batch}, {data.name}, --ram {budget} ({pace}): "
                f"peak {run.peak:.0f} MiB, forecast {error:+.1%}",
                abs(error) <= 0.15 and run.status == 0,
            )
        )
    return outcomes


def flat(folder):
    """2,000 steps of varying shapes, 20 evaluations, 64 MB of /dev/shm and 256 descriptors."""
    rng = random.Random(0)
    sizes = [(rng.randint(100, 500), rng.randint(100, 500)) for _ in range(200)]
    data = both_splits(folder / "data", sizes, [rng.randint(0, 12) for _ in sizes], scored=12)
    options = [*NARROW_R18, "--size", "96,256", "--batch", 1, "--steps", 2000, "--eval-every", 100]
    limits = 'mount -t tmpfs -o size=64M shm /dev/shm && ulimit -n 256 && exec "$@"'
    command = steadydet("train", "--data", data, "--out", folder / "run", *options)
    run = measure(["unshare", "--map-root-user", "--mount", "sh", "-c", limits, "sh", *command])
    assert run.result["evaluations"] == 20
    steps, tenths = events(folder / "run", "step"), []
    for part in (steps[200:400], steps[1800:]):
        seen = [sample for sample in run.trace if part[0]["time"] <= sample[0] <= part[-1]["time"]]
        held = [sample[1] for sample in seen]
        files = statistics.median(sample[2] for sample in seen)
        seconds = statistics.median(event["seconds"] for event in part)
        tenths.append((max(held), statistics.mean(held), seconds, files))
    names = ("peak MiB", "mean MiB", "seconds a step", "open files")
    return [
        verdict(
            f"{name}, tenths 2 and 10, within {limit:.0%}: {a:.4g} to {b:.4g} ({b / a - 1:+.1%})",
            b <= a * (1 + limit),
        )
        for name, limit, a, b in zip(names, (0.02, 0.02, 0.1, 0), *tenths, strict=True)
    ]


def kills(folder):
    """Kill a run at 20 random instants. Every third kill waits until a save is under way."""
    data = both_splits(folder / "data", [(200, 150), (150, 200)] * 10, [4] * 20, scored=4)
    options = ["--data", data, *NARROW_R18, "--size", "96,128", "--steps", 80, "--eval-every", 10]
    options += ["--set", "checkpoint.minutes=0.008"]
    expected = measure(steadydet("train", *options, "--out", folder / "unbroken")).result
    run, rng, during_saves = folder / "broken", random.Random(0), 0
    command = steadydet("train", *options, "--out", run)
    for number in range(20):
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as process:
            for line in process.stderr:
                if b"Saving to" in line or b"resumes from" in line:
                    break
            time.sleep(rng.uniform(0, 1.5))
            while number % 3 == 0 and process.poll() is None and not _saving(run):
                time.sleep(0.002)
            assert process.poll() is None, "the run ended before all the kills"
            process.kill()
        during_saves += _saving(run)
    result = measure(command).result
    resumed = len({event["step"] for event in events(run, "start")})
    print(
        f"{during_saves} kills were during a save; the run started from {resumed} different steps"
    )
    return [
        verdict(f"the same {key}", result[key] == expected[key])
        for key in ("weights_sha256", "metrics")
    ]


def _saving(run):
    return any((run / "checkpoints").glob("*.partial"))


def main():
    run_chosen({b.__name__: b for b in (budgets, split, families, forecast, flat, kills)}, __doc__)
