"""Random models, data and budgets: no `train`, `eval`, `predict` or `export` passes its --ram.

`train` starts from the forecast of `plan`. The other commands have no plan, so they start from a
budget that barely holds torch, and take their forecast from the refusal. Every attempt is measured,
and a case counts only if all four commands end by doing their work.
"""

import json
import math
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.tools.outside import MIB, measure, steadydet
from benchmarks.tools.targets import argument_parser, verdict
from benchmarks.workloads.images import both_splits

MODELS = 4 * (
    *("mask-rcnn-nano", "faster-rcnn-nano", "retinanet-r18", "fcos-r18", "ssdlite-mobilenetv3"),
    *("rtdetr-r18", "mask-rcnn-r18", "ssd-r18", "rtdetrv2-r18", "detr-r18"),
) + 2 * ("rfdetr-n", "rfdetr-seg-s")
_BARELY_TORCH_MIB = 540
_MOST_ATTEMPTS = 6


def drawn(rng, low, high):
    """Each end a fifth of the time, and otherwise log-uniform."""
    between = math.exp(rng.uniform(math.log(low), math.log(high)))
    return rng.choice([low, high, between, between, between])


def within(command, mib, margin):
    """Run until a budget is accepted. Returns each attempt's budget and measurement."""
    attempts = []
    while len(attempts) < _MOST_ATTEMPTS:
        attempts.append((mib, run := measure(steadydet(*command, "--ram", f"{mib}M"))))
        if run.status != 3:
            break
        facts = json.loads(run.output)
        wanted = margin * facts.get("ram_bytes", 0) / MIB
        # A plan leaves 8% free, so 5% over a forecast may be refused. Then follow the advice.
        advised = facts.get("suggested_ram_bytes", 1.2 * mib * MIB) / MIB
        mib = math.ceil(wanted if len(attempts) == 1 and wanted > 1.02 * mib else advised)
    return attempts


def case(seed):
    rng, model = random.Random(seed), MODELS[seed % len(MODELS)]
    classes, objects = round(drawn(rng, 1, 5000)), round(drawn(rng, 1, 2000))
    megapixels, margin = drawn(rng, 0.1, 24), rng.choice([1.05, 1.05, rng.uniform(1.05, 1.6)])
    height = round(math.sqrt(megapixels * 1e6 / 1.5))
    wide, tall = (round(1.5 * height), height), (height, round(1.5 * height))
    size, batch = rng.choice([128, 192, 256]), rng.choice([1, 2, 4])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        counts = [objects, 0, rng.randint(0, objects), 1]
        data = both_splits(
            folder / "data", [wide, tall] * 2, counts, scored=3, classes=classes, reach=(0.01, 0.1)
        )
        run, cache = folder / "run", ("--cache-dir", folder / "cache")
        options = ["--data", data, "--model", model, "--weights", "none", "--size", size, *cache]
        options += ["--batch", batch, "--steps", 2, "--device", "cpu"]
        forecast = measure(steadydet("plan", *options)).result["ram_bytes"] / MIB
        results = {
            "train": within(["train", *options, "--out", run], math.ceil(margin * forecast), margin)
        }
        for command in (
            ["eval", run, *cache, "--device", "cpu"],
            [
                "predict",
                run,
                data / "valid",
                "--threshold",
                0,
                "--out",
                folder / "found",
                "--overwrite",
                "--device",
                "cpu",
            ],
            ["export", run, folder / "model.onnx"],
        ):
            more = rng.randint(170, 300) * (
                command[0] == "export"
            )  # Room to start, and then be capped.
            results[command[0]] = within(command, _BARELY_TORCH_MIB + more, margin)
    shares = {verb: max(run.peak / mib for mib, run in tries) for verb, tries in results.items()}
    failures = [tries[-1][1].errors[-600:] for tries in results.values() if tries[-1][1].status]
    figures = ", ".join(
        f"{verb} {shares[verb]:.1%} (ran in {tries[-1][0]}M, try {len(tries)})"
        for verb, tries in results.items()
    )
    title = (
        f"{seed}: {model}, {classes} classes, {objects} objects, {megapixels:.1f} MP, x{margin:.2f}"
    )
    return verdict(
        "\n".join([f"{title}: {figures}", *failures]), max(shares.values()) <= 1 and not failures
    )


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=range(44), help="default: 0 to 43")
    parser.add_argument("--jobs", type=int, default=1, help="cases to run at the same time")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as threads:
        outcomes = list(threads.map(case, arguments.seeds))
    sys.exit(
        not verdict(f"{sum(outcomes)} of {len(outcomes)} cases hold their budgets", all(outcomes))
    )
