"""Open reports in headless Chromium, offline, at 1280 and 400 px, and save screenshots.

If no run is given, three small ones are made: one that ends, one that is killed, and one that
detects nothing. Their class names are markup that a careless page would run or typeset.
"""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.tools.browser import chromium
from benchmarks.tools.outside import steadydet
from benchmarks.tools.targets import argument_parser, verdict
from benchmarks.workloads.images import LABELS
from benchmarks.workloads.small_models import TINY_RCNN
from steadydet import write_report
from steadydet.data.shapes import write_shapes

NAMES = ["<script>alert(1)</script>", "=1+1 [bold]", "$x^$"]
TOP_HEIGHT = 1150  # This many pixels show the verdict and the charts.


def make_runs(folder):
    for seed, (split, images) in enumerate((("train", 60), ("valid", 20))):
        write_shapes(folder / "data" / split, images, 96, seed)
        file = folder / "data" / split / LABELS
        labels = json.loads(file.read_text())
        labels["categories"] = [{"id": n, "name": name} for n, name in enumerate(NAMES, 1)]
        file.write_text(json.dumps(labels))
    options = ["--data", folder / "data", *TINY_RCNN]
    options += ["--size", 64, "--eval-every", 30, "--set=optimizer.lr=0.004"]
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


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("screenshots", type=Path, help="the folder to save them in")
    parser.add_argument("runs", type=Path, nargs="*")
    args = parser.parse_args()
    args.screenshots.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        runs = {run: ["Best AP"] for run in args.runs} or make_runs(Path(scratch))
        return not all(check(runs, args.screenshots))
