"""Whole runs on the Windows builds of Python and torch, under Wine.

These runs show that the commands work there. Wine's speed and memory say nothing about Windows'.
"""

import json
import random
import subprocess
import time

from benchmarks import ROOT
from benchmarks.tools.outside import events, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads import scenario_projects
from steadydet.data.shapes import write_shapes

WINDOWS_PYTHON = ROOT / ".ci" / "windows-python"
SMALL_RUN = ["train", "--data=data", "--model=mask-rcnn-nano", "--weights=none", "--size=64"]
SMALL_RUN += ["--batch=2", "--precision=fp32", "--cache-dir=cache", "--set=report.html=false"]
KILLS, KILLS_WHILE_STARTING, STEPS = 10, 2, 30


def on_windows(*arguments):
    return [WINDOWS_PYTHON, *steadydet(*arguments)[1:]]


def result(command, folder):
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    done.check_returncode()
    return json.loads(done.stdout)


def demo(folder):
    metrics = result(on_windows("demo", "--out", r"runs\demo"), folder)["metrics"]
    box, mask = metrics["bbox"]["AP50"], metrics["segm"]["AP50"]
    return [
        verdict(f"held-out AP50 over 0.9: boxes {box:.3f}, masks {mask:.3f}", min(box, mask) > 0.9)
    ]


def will_not_fit(folder):
    """The user's flags and batch of 64, with paths spelled as Windows users write them."""
    scenario_projects.SMOKE = True
    scenario_projects.will_not_fit(folder, "none")
    config = folder / "pipeline.config"
    config.write_text(config.read_text().replace('"/data/', '"C://ws//'))
    flags = [r"--model_dir=models\my_ssd", r"--pipeline_config_path=.\pipeline.config"]
    small = ["--num_train_steps=1", "--size=64", "--weights=none", "--ram=3G"]
    summary = result(on_windows("train", *flags, *small), folder)
    target = f"a batch of {summary['batch']} in micro-batches of {summary['micro_batch']}, scored"
    return [verdict(target, (summary["samples"], summary["evaluations"]) == (64, 1))]


def kills(folder):
    """Every step is saved, so that many kills fall inside a save."""
    _write_data(folder)
    command = [*SMALL_RUN, f"--steps={STEPS}", "--eval-every=10", "--set=checkpoint.steps=1"]
    unbroken, run = result(on_windows(*command, "--out=a"), folder), folder / "b"
    steps = events(folder / "a", "step")
    cycle = (steps[-1]["time"] - steps[0]["time"]) / (STEPS - 1)
    targets = sorted(random.sample(range(1, STEPS - 5), KILLS - KILLS_WHILE_STARTING))
    for _ in range(KILLS_WHILE_STARTING):
        targets.insert(random.randrange(len(targets)), None)
    for target in targets:
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with subprocess.Popen(on_windows(*command, "--out=b"), cwd=folder, **quiet) as process:
            launched = time.time()
            while target and not _has_stepped(run, target, launched):
                assert process.poll() is None, "The run ended before it was killed."
                time.sleep(0.02)
            time.sleep(random.uniform(0, cycle if target else 8))
            process.kill()
        left = [path.name for path in run.rglob("*.partial")]
        print(f"killed {f'after step {target}' if target else 'while starting'}, leaving {left}")
    resumed = result(on_windows(*command, "--out=b"), folder)
    same = all(resumed[key] == unbroken[key] for key in ("weights_sha256", "metrics"))
    starts = [event["step"] for event in events(run, "start")]
    return [verdict(f"{KILLS} kills end with an unbroken run's weights; starts at {starts}", same)]


def moves(folder):
    """One run goes from Linux to Windows and back, beside one that stays on Linux."""
    _write_data(folder)
    command = [*SMALL_RUN, "--set=schedule.total_steps=6"]
    result(steadydet(*command, "--steps=6", "--out=stays"), folder)
    for system, steps in ((steadydet, 2), (on_windows, 4), (steadydet, 6)):
        result(system(*command, f"--steps={steps}", "--out=moves"), folder)
    starts = [event["step"] for event in events(folder / "moves", "start")]
    pairs = list(zip(*(events(folder / run, "step") for run in ("stays", "moves")), strict=True))
    same_batches = all(stays["batch_id"] == moved["batch_id"] for stays, moved in pairs)
    gap = max(abs(moved["loss"] / stays["loss"] - 1) for stays, moved in pairs)
    return [
        verdict(f"the run resumes at steps {starts[1:]}", starts == [0, 2, 4]),
        verdict(f"the same batches, and losses within 1%: {gap:.1e}", same_batches and gap < 0.01),
    ]


def _write_data(folder):
    write_shapes(folder / "data" / "train", images=14, side=80, seed=0)
    write_shapes(folder / "data" / "valid", images=3, side=80, seed=1)


def _has_stepped(run, step, since):
    steps = events(run, "step") if (run / "events.jsonl").exists() else []
    return any(event["step"] >= step and event["time"] > since for event in steps)


def main():
    run_chosen(
        {"demo": demo, "will-not-fit": will_not_fit, "kills": kills, "moves": moves}, __doc__
    )
