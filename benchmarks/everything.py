"""Run every benchmark that needs no further input, and print all the figures.

A short one runs three times, and a figure that varies is shown as its median and range. This takes
most of a day on two cores, so results are kept in FOLDER, and the same command goes on from there.
Results of other source code are measured again.
"""

import hashlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks import DATA, ROOT
from benchmarks.tools.outside import module_command
from benchmarks.tools.targets import argument_parser

# Each line is a benchmark, then the parts of it that are run one by one.
THRICE = """
scoring hotcoco arrays
loading coco big-masks
own-loop evaluator samples
speed help
memory demo
evaluation large-image
data-tools
report-cost long-log
"""
ONCE = """
scoring boxes masks crowded intervals
own-loop labels
scenarios big-masks eval-cliff will-not-fit idle-gpu slow-leak
speed step machinery switches nano
operations
memory crowded models
budget budgets split forecast families flat kills
evaluation share
labels coco tenfold
readers tenfold limits
ledger million strays
prediction flat long-video huge tiny-objects
report-cost in-a-run
monitoring
detr agreement crowded epochs shapes raccoon
as-written big-masks eval-cliff will-not-fit idle-gpu
tensorflow-projects own-masks one-stage batch-64-gpu configs
rfdetr step box-step large-masks shapes
sampling time balance tiles
onnx-accuracy
random-budgets
windows demo will-not-fit kills moves
install --borrow
fuzz 60
"""
NEED_INPUT = ("model-accuracy", "label-errors", "importers", "tensorflow-models")
_NUMBER = re.compile(r"([-+]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?)")
_VERDICT = re.compile(r"^(?:met   |MISSED)")


def jobs(folder):
    """Each benchmark's arguments, with its number of runs. A GPU's come first."""
    listed = {("gpu",): 1} if torch.cuda.is_available() else {}
    for runs, lines in ((3, THRICE), (1, ONCE)):
        for name, *parts in map(str.split, lines.strip().splitlines()):
            listed |= dict.fromkeys([(name, part) for part in parts] or [(name,)], runs)
    listed["report-pages", str(folder / "screenshots")] = 1
    for part in ("steps", "bccd"):
        listed["real-sets", part, str(DATA)] = 1
    for peer in ("stock", "ultralytics"):
        listed["accuracy", peer] = 1
    return listed


def source_digest():
    files = sorted(path for path in (ROOT / "src").rglob("*") if path.suffix in (".py", ".html"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def measured(arguments, runs, folder):
    """Each run's output. A run that fails without naming a missed target is not kept."""
    path = folder / f"{'-'.join(Path(word).name for word in arguments)}.{source_digest()}.json"
    kept = json.loads(path.read_text()) if path.exists() else []
    while len(kept) < runs:
        start, command = time.monotonic(), [*module_command("benchmarks"), *arguments]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if done.returncode and ("MISSED" not in done.stdout or "Traceback" in done.stderr):
            return [f"{done.stdout}FAILED {done.stderr[-2000:]}"]
        kept.append(f"{done.stdout}This took {time.monotonic() - start:.0f} s.")
        path.write_text(json.dumps(kept))
    return kept


def with_spread(outputs):
    """Several runs' outputs as one. Lines that differ in more than numbers are all shown."""
    runs = [output.splitlines() for output in outputs]
    if len(runs) == 1 or len(set(map(len, runs))) > 1:
        return "\n".join(outputs)
    return "\n".join(map(_merged_line, zip(*runs, strict=True)))


def _merged_line(lines):
    if misses := sum(line.startswith("MISSED") for line in lines):
        lines = [_VERDICT.sub(f"MISSED in {misses} of {len(lines)}:", line) for line in lines]
    pieces = [_NUMBER.split(line) for line in lines]
    if len({"".join(piece[::2]).replace(" ", "") for piece in pieces}) > 1:
        return "\n".join(lines)
    merged = pieces[0]
    for place in range(1, len(merged), 2):
        values = sorted((piece[place] for piece in pieces), key=lambda n: float(n.replace(",", "")))
        if values[0] != values[-1]:
            merged[place] = f"{values[len(values) // 2]} ({values[0]} to {values[-1]})"
    return "".join(merged)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("only", nargs="*", metavar="NAME", help='such as budget or "budget flat"')
    args = parser.parse_args()
    (folder := args.folder.absolute()).mkdir(parents=True, exist_ok=True)
    listed, chosen = jobs(folder), []
    for words in map(str.split, args.only or [""]):
        if not (found := [job for job in listed if list(job[: len(words)]) == words]):
            parser.error(f"unknown: {' '.join(words)}")
        chosen += found
    is_good = True
    for job in dict.fromkeys(chosen):
        print(f"\n# {' '.join(job)}", flush=True)
        print(text := with_spread(measured(job, listed[job], folder)), flush=True)
        is_good &= "MISSED" not in text and "FAILED" not in text
    print(f"\nNot run, since they need your own files: {', '.join(NEED_INPUT)}.")
    sys.exit(not is_good)
