"""Open reports in headless Chromium with no network, at 1280 and 400 px, and save screenshots.

    python benchmarks/report_pages.py SCREENSHOTS [RUN...]

With no RUN it makes three small runs: one that ends, one that is killed, and one that detects
nothing. Their classes have names that a careless page would run or typeset.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from browser import chromium
from outside import steadydet, verdict

from steadydet import write_report
from steadydet.data.shapes import write_shapes

NAMES = ["<script>alert(1)</script>", "=1+1 [bold]", "$x^$"]
SMALL = {"channels": 16, "box_features": 32, "rois": 32, "anchor_size": 8, "proposals": 32}
TOP_HEIGHT = 1150  # The verdict and the charts of the run.


def make_runs(folder):
    for seed, (split, images) in enumerate((("train", 60), ("valid", 20))):
        write_shapes(folder / "data" / split, images, 96, seed)
        file = folder / "data" / split / "_annotations.coco.json"
        labels = json.loads(file.read_text())
        labels["categories"] = [{"id": n, "name": name} for n, name in enumerate(NAMES, 1)]
        file.write_text(json.dumps(labels))
    options = ["--data", folder / "data", "--model", "mask-rcnn-test_resnet", "--weights", "none"]
    options += ["--size", 64, "--eval-every", 30, "--set=optimizer.lr=0.004"]
    options += [f"--set=rcnn.{key}={value}" for key, value in SMALL.items()]
    ended, killed, empty = (folder / name for name in ("ended", "killed", "no-detections"))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    for run, more in ((ended, [150]), (empty, [3, "--set=rcnn.score_threshold=1"])):
        command = steadydet("train", *options, "--out", run, "--steps", *more)
        subprocess.run(command, check=True, **quiet)
    command, log = steadydet("train", *options, "--out", killed), killed / "events.jsonl"
    with subprocess.Popen(command, **quiet) as process:
        while process.poll() is None and not (log.exists() and '"step": 40,' in log.read_text()):
            time.sleep(0.1)
        process.kill()
    write_report(killed)
    return {
        ended: ["Finished at step 150", "The worst images", *NAMES],
        killed: ["Killed at step", *NAMES],
        empty: ["The model made no detections", *NAMES],
    }


def check(runs, screenshots):
    outcomes = []
    with chromium() as browser:
        for run, phrases in runs.items():
            for width in (1280, 400):
                page = browser.open(run / "report.html", width)
                browser.screenshot(screenshots / f"{run.name}-{width}.png", width, page["height"])
                if width == 1280:
                    browser.screenshot(screenshots / f"{run.name}-top.png", width, TOP_HEIGHT)
                assert page["width"] == width
                faults = {key: page[key] for key in ("errors", "requests", "broken", "scripts")}
                faults["pixels too wide"] = max(page["overflow"], 0)
                faults["lacks"] = [phrase for phrase in phrases if phrase not in page["text"]]
                faults = {name: fault for name, fault in faults.items() if fault}
                outcomes.append(
                    verdict(f"{run.name} at {width} px: {faults or 'clean'}", not faults)
                )
    return outcomes


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    screenshots, *given = map(Path, sys.argv[1:])
    screenshots.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        runs = {run: ["Best AP"] for run in given} or make_runs(Path(scratch))
        sys.exit(not all(check(runs, screenshots)))
