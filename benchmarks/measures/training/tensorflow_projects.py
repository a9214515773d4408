"""Real TF Object Detection API projects, run from their unedited files.

The files are read from STEADYDET_TEST_DATA.
"""

import sys

from benchmarks import DATA, ROOT
from benchmarks.tools.outside import MIB, events, measure, steadydet
from benchmarks.tools.targets import run_chosen, verdict
from benchmarks.workloads.images import both_splits

CONFIGS = DATA / "tfod_configs"
RETINANET = CONFIGS / "official/tf2/ssd_resnet50_v1_fpn_640x640_coco17_tpu-8.config"
ON_A_SIMULATED_GPU = f"""
import sys; sys.path.insert(0, {str(ROOT / "tests")!r})
from simulated_gpu import simulated_gpu
from steadydet.cli.main import run
with simulated_gpu(8 * 10**9):
    sys.exit(run(sys.argv[1:]))
"""
ONE_STEP_EACH = """
import json, shutil, sys, steadydet
data, out, *files = sys.argv[1:]
options = {"data": data, "size": 64, "batch": 1, "steps": 1, "val_split": 0, "weights": "none"}
options |= {"out": out, "workers": 0}
outcomes, seen = dict.fromkeys(files, ""), {}
for as_written in (False, True):
    for file in files:
        translated = steadydet.translate(file, as_written=as_written, **options)
        config = translated["config"]
        # Configs with equal settings share one run. With as_written, equal models are enough.
        model = json.dumps([config[key] for key in ("model", "rcnn", "one_stage")])
        key = json.dumps([config, translated["problems"]])
        if key not in seen and not (as_written and model in seen):
            try:
                summary = steadydet.train(file, as_written=as_written, quiet=True, **options)
                seen[key] = seen[model] = "its step was not finite" * summary["skipped_steps"]
            except steadydet.SteadydetError as error:
                seen[key] = str(error)
            print(file, config["model"], seen[key], file=sys.stderr)
            shutil.rmtree(out, ignore_errors=True)
        outcomes[file] = outcomes[file] or seen.get(key, seen.get(model))
print(json.dumps(outcomes))
"""


def own_masks(folder):
    config = DATA / "tfod_masks" / "mask_rcnn_inception_v2_coco.config"
    options = ["--model", "mask-rcnn-r18", "--size", "160,256"]
    run = measure(steadydet("train", config, "--out", folder, *options))
    scores, steps = run.result["metrics"]["segm"], run.result["steps"]
    figures = f"{scores['AP50']:.3f} (AP {scores['AP']:.3f}), {steps} steps, {run.seconds:.0f} s"
    return [verdict(f"mask AP50 over 0.8: {figures}, {run.peak:.0f} MiB", scores["AP50"] > 0.8)]


def batch_64_gpu(folder):
    data = both_splits(folder / "data", [(640, 480)] * 64, [5] * 64, scored=1)
    options = [f"--pipeline_config_path={RETINANET}", f"--model_dir={folder / 'run'}"]
    options += ["--num_train_steps=1", "--data", data]
    run = measure(steadydet("train", *options, script=ON_A_SIMULATED_GPU))
    summary, (step,) = run.result, events(folder / "run", "step")
    held = f"{step['vram_bytes'] / MIB:.0f} MiB on it"
    figures = f"micro-batch {summary['micro_batch']}, {held}, {step['seconds']:.0f} s"
    return [verdict(f"a step of 64 on a simulated 8 GB GPU: {figures}", summary["samples"] == 64)]


def all_configs(folder):
    """Each config takes a step at 64 px from random weights, with and without --as-written."""
    data = both_splits(folder / "data", [(96, 64)], [3]) / "train"
    files = sorted(CONFIGS.rglob("*.config"))
    run = measure([sys.executable, "-c", ONE_STEP_EACH, data, folder / "run", *files])
    refused = {file: reason for file, reason in run.result.items() if reason}
    print(*(f"refused: {reason.splitlines()[0]}" for reason in refused.values()), sep="\n")
    ran = [file.parent.name == "users" for file in files if str(file) not in refused]
    return [
        verdict(f"all 12 users' configs take a step: {sum(ran)}", sum(ran) == 12),
        verdict(f"90 of 104 official ones do: {ran.count(False)}", ran.count(False) >= 90),
    ]


def one_stage_models(folder):
    from steadydet.api.demo import write_data
    from steadydet.core.reporter import SILENT

    write_data(folder / "data", SILENT)
    outcomes = []
    for model, settings in (
        ("retinanet-r18", ["channels=64", "anchor_size=16"]),
        ("fcos-r18", ["channels=64"]),
        ("ssdlite-r18", []),
    ):
        options = ["--model", model, "--size", 128, "--steps", 200, "--out", folder / model]
        options += [f"--set=one_stage.{setting}" for setting in settings]
        run = measure(steadydet("train", "--data", folder / "data", *options))
        scores = run.result["metrics"]["bbox"]
        figures = f"AP50 {scores['AP50']:.3f}, AP {scores['AP']:.3f}, {run.seconds:.0f} s"
        outcomes.append(verdict(f"{model} learns the demo data: {figures}", scores["AP50"] >= 0.8))
    return outcomes


def main():
    parts = {"own-masks": own_masks, "batch-64-gpu": batch_64_gpu}
    run_chosen(parts | {"configs": all_configs, "one-stage": one_stage_models}, __doc__)
