"""The four TensorFlow scenarios on TensorFlow's own networks, from random weights.

`tensorflow` runs the API's train.py on `big-masks`, in the TensorFlow 1 Python that
STEADYDET_TEST_TENSORFLOW names. It runs the config as it is, and then with short queues and ever
fewer masks in an image, until it fits in 16 GiB.
"""

import os
import re
import statistics
from functools import partial

from benchmarks.measures.training.scenario_runs import STOCK_MIB, Training
from benchmarks.measures.training.scenarios import SCENARIOS
from benchmarks.tools.outside import measure
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads import scenario_projects as projects

_RAM_GIB = {"big-masks": 3, "eval-cliff": 3, "will-not-fit": 4, "idle-gpu": 4}
_STEPS = 4
_SHORT_QUEUES = {
    "train_config": "batch_queue_capacity: 1 num_batch_queue_threads: 1 prefetch_queue_capacity: 1",
    "train_input_reader": "shuffle: false num_readers: 1 num_prefetch_batches: 1 "
    "num_parallel_batches: 1",
}


def scenario(name, folder):
    project = SCENARIOS[name](folder, "none")
    project.command.append("--as-written")
    project.ram_gib, steps = _RAM_GIB[name], min(project.steps, _STEPS)
    run = Training(project, folder / "run", steps, 1)
    step, scoring = (max(run.run.held_during(spans)) for spans in (run.steps, run.evaluations))
    taken = run.summary["steps"] - run.summary["skipped_steps"]
    seconds = run.evaluations[0]["seconds"] / run.evaluations[0]["images"]
    print(f"{run.plan['model']}, {run.job}; {seconds:.1f} s for an evaluated image")
    return [
        verdict(f"runs inside {project.ram_gib} GiB: {run.job.peak}", taken == steps),
        verdict(
            f"evaluation needs less than a step: {scoring:,.0f} and {step:,.0f} MiB", scoring < step
        ),
    ]


def tensorflow(folder):
    for masks, queues in ((50, "default"), (50, "short"), (10, "short"), (1, "short")):
        (inner := folder / f"{masks}-{queues}").mkdir()
        projects.big_masks(inner, "none", masks)
        text = (config := inner / "pipeline.config").read_text().replace("/data/", f"{inner}/")
        text = re.sub(r"fine_tune_checkpoint:.*|schedule {\s*step: 0[^}]*}", "", text)
        for section, fields in _SHORT_QUEUES.items() if queues == "short" else ():
            text = re.sub(rf"{section}:? *{{", rf"\g<0> {fields}", text)
        config.write_text(re.sub(r"num_steps:.*", f"num_steps: {_STEPS}", text))
        command = [os.environ["STEADYDET_TEST_TENSORFLOW"], "-m", "object_detection.legacy.train"]
        flags = [f"--pipeline_config_path={config}", f"--train_dir={inner / 'run'}"]
        run = measure([*command, *flags], STOCK_MIB, 300)
        title = f"{masks} masks, {queues} queues"
        if seconds := re.findall(r"\(([\d.]+) sec/step", run.errors):
            print(f"{title}: {statistics.median(map(float, seconds)):.1f} s a step")
        print(f"{title}: {'killed' if run.killed else 'ended'} at {run.peak:,.0f} MiB")
        if not run.killed:
            return [verdict("TensorFlow takes its steps", bool(seconds))]
    return [verdict("TensorFlow holds one mask in an image", False)]


def main():
    parts = {name: partial(scenario, name) for name in _RAM_GIB}
    run_chosen(parts | {"tensorflow": tensorflow}, __doc__)
