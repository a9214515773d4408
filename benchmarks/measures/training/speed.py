"""What a step and a start cost, beside the peers.

A GPU is used if there is one.
"""

import importlib.util
import itertools
import statistics
import subprocess
import time

import psutil

import steadydet as library
from benchmarks.peers.commands import STOCK, YOLO
from benchmarks.tools.outside import events, measure, module_command, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import both_splits

SQUARE = [(640, 640)]
STOCK_RECIPE = ["optimizer.name=sgd", "optimizer.lr=0.005", "optimizer.ema_decay=0"]
STOCK_RECIPE += ["optimizer.clip_norm=0", "augment.scale=1,1", "augment.colour_chance=0"]


def step(folder):
    """The same ResNet-50 detector from the same state dict, in float32, with stock's SGD."""
    import torch

    from benchmarks.peers import stock

    data, outcomes = both_splits(folder / "data", SQUARE * 10, [8] * 10), []
    steps = 30 if torch.cuda.is_available() else 5
    for family in ("mask-rcnn", "retinanet"):
        both = ["--size", "640,640", "--batch", "2", "--steps", str(steps)]
        peer = [str(data), "--family", family, "--backbone", "resnet50", "--workers", "1", *both]
        peer += ["--weights", "none"] * torch.cuda.is_available()  # A GPU host may be offline.
        torch.manual_seed(0)  # The peer uses the same seed.
        state = stock.build(stock.parse([*peer, "--device", "cpu"]), 2).state_dict()
        torch.save(state, folder / "start.pth")
        del state
        peer_seconds = statistics.median(
            measure([*STOCK, *peer, "--no-eval"]).result["step_seconds"][1:]
        )
        options = ["--model", f"{family}-r50", "--weights", folder / "start.pth", *both]
        options += ["--precision", "fp32", "--val-split", 0, "--out", folder / family]
        options += [f"--set={setting}" for setting in STOCK_RECIPE]
        run = measure(steadydet("train", "--data", data / "train", *options))
        assert run.result["steps"] == steps and not run.result["skipped_steps"]
        seconds = statistics.median(
            event["seconds"] for event in events(folder / family, "step")[1:]
        )
        figures = f"{seconds:.2f} s to {peer_seconds:.2f} s, {peer_seconds / seconds:.2f}x"
        outcomes.append(
            verdict(f"{family}-r50 at least as fast: {figures}", seconds <= peer_seconds)
        )
    return outcomes


def machinery(folder, steps=70, warm_up=8):
    """Time `train` against a bare loop over the same model and batches.

    The bare loop has no memory watch, governor, allocator settings, events or TensorBoard. The two
    take turns, so that drift in the machine's speed affects both.
    """
    data = both_splits(folder / "data", SQUARE * 10, [8] * 10) / "train"
    command = module_command(f"{__package__}.speed_turns")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    sides = {
        kind: psutil.Popen([*command, kind, data, folder / kind, str(steps + 1)], **pipes)
        for kind in ("train", "bare")
    }
    seconds = {kind: [] for kind in sides}
    try:
        for process in sides.values():
            process.stdout.readline()
        for process in sides.values():
            process.suspend()
        for turn in range(steps):
            for kind, process in sorted(sides.items(), reverse=bool(turn % 2)):
                process.resume()
                print(file=process.stdin, flush=True)
                seconds[kind].append(float(process.stdout.readline()))
                process.suspend()
    finally:
        for process in sides.values():
            process.kill()
    whole, bare = (seconds[kind][warm_up:] for kind in ("train", "bare"))
    gaps = [(a - b) / statistics.mean(bare) for a, b in zip(whole, bare, strict=True)]
    cost, error = statistics.mean(gaps), statistics.stdev(gaps) / len(gaps) ** 0.5
    figures = f"{cost:+.1%} (standard error {error:.1%}) of {statistics.mean(bare):.2f} s"
    return [verdict(f"the budget machinery costs under 2%: {figures}", cost < 0.02)]


def nano(folder, images=32, batch=2):
    """`mask-rcnn-nano` and YOLO11n-seg from scratch, on 416 x 416 inputs from `big-masks` images.
    Each peak is of the whole command, with its last evaluation.
    """
    if not importlib.util.find_spec("ultralytics"):
        print("This part is left out: it needs `pip install ultralytics`.")
        return []
    data = both_splits(folder / "data", [(3000, 4000)] * images, [50] * images)
    library.convert(data, folder / "yolo", "yolo", quiet=True)
    peer = [folder / "yolo", "--masks", "--size", 416, "--batch", batch]
    yolo = measure([*YOLO, *peer])
    peer_seconds, outcomes = statistics.mean(yolo.result["step_seconds"][2:]) / batch, []
    for precision in ("auto", "fp32"):
        options = ["--model", "mask-rcnn-nano", "--weights", "none", "--size", 416, "--epochs", 1]
        options += ["--set=resize=stretch", "--batch", batch, "--precision", precision]
        run = measure(steadydet("train", "--data", data, "--out", folder / precision, *options))
        assert run.result["evaluations"]
        steps = events(folder / precision, "step")[2:]
        seconds, waited = (sum(s[key] for s in steps) for key in ("seconds", "data_wait_seconds"))
        per_image, kind = (
            seconds / len(steps) / batch,
            events(folder / precision, "plan")[0]["precision"],
        )
        outcomes += [
            verdict(
                f"{kind}, seconds an image: {per_image:.3f} to {peer_seconds:.3f}",
                per_image <= peer_seconds,
            ),
            verdict(f"{kind}, MiB: {run.peak:.0f} to {yolo.peak:.0f}", run.peak <= yolo.peak),
            verdict(f"{kind}, data wait under 2%: {waited / seconds:.1%}", waited < 0.02 * seconds),
        ]
    return outcomes


def switches(folder):
    """What half precision, channels-last weights, a GPU's branches and compiling do to a step."""
    command = module_command(f"{__package__}.speed_switches")
    print(measure([*command, "faster-rcnn-r18"]).result)
    return []


def help_text(folder):
    marks = [time.perf_counter()]
    for _ in range(15):
        subprocess.run([*module_command("steadydet"), "--help"], capture_output=True, check=True)
        marks.append(time.perf_counter())
    seconds = statistics.median(b - a for a, b in itertools.pairwise(marks))
    return [verdict(f"--help in under 0.3 s: {seconds:.3f} s", seconds < 0.3)]


def main():
    parts = {"help": help_text, "step": step, "machinery": machinery, "nano": nano}
    run_chosen(parts | {"switches": switches}, __doc__)
