"""`check` on a million annotations, and its ledger of 200,000 files that no label names."""

import os

from benchmarks.tools.outside import measure, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import blobs, coco_sized

ANNOTATIONS, IMAGES, STRAYS = 1_000_000, 20_000, 200_000


def million(folder):
    """The peer is the checkout that STEADYDET_EARLIER names, such as the last release."""
    data, runs = coco_sized(folder / "set", IMAGES, ANNOTATIONS).parent, []
    for source in (os.environ.get("STEADYDET_EARLIER"), ""):
        if source is not None:
            path = f"import sys; sys.path.insert(0, {source + '/src'!r})\n" * bool(source)
            script = f"{path}from steadydet.cli.main import main; main()"
            runs.append(
                run := measure(
                    steadydet("check", data, "--cache-dir", folder / str(len(runs)), script=script)
                )
            )
            assert run.result["objects"] == ANNOTATIONS
            print(f"{source or 'This checkout'}: {run.seconds:.1f} s, {run.peak:.0f} MiB")
    if len(runs) == 1:
        return [verdict("no peer: set STEADYDET_EARLIER to an earlier checkout", False)]
    time, memory = runs[1].seconds / runs[0].seconds, runs[1].peak / runs[0].peak
    return [
        verdict(
            f"no slower or larger, to within 5% of noise: {time:.2f}x, {memory:.2f}x",
            max(time, memory) <= 1.05,
        )
    ]


def strays(folder):
    blobs(data := folder / "set", [(64, 64)] * 4, [2] * 4)
    for number in range(STRAYS):
        inner = data / "dump" / str(number // 10_000) / str(number // 100)
        inner.mkdir(parents=True, exist_ok=True)
        (inner / f"{number}.{'jpg' if number % 2 else 'txt'}").touch()
    run = measure(steadydet("check", data, "--cache-dir", folder / "cache"))
    entries = run.result["passed_over"]
    figures = f"{len(entries)} lines, {run.seconds:.1f} s, {run.peak:.0f} MiB"
    return [
        verdict(
            f"all are listed in at most 10 lines: {figures}",
            sum(entry["files"] for entry in entries) == STRAYS and len(entries) <= 10,
        )
    ]


def main():
    run_chosen({"million": million, "strays": strays}, __doc__)
