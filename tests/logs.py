"""Generated run folders. The log has only the events and fields that the first release wrote."""

import base64
import io
import json

import numpy as np
from PIL import Image

from steadydet.core.geometry.instances import Detections, Objects
from steadydet.core.sizes import GIB, MIB
from steadydet.metrics.diagnosis import Diagnosis, Example
from steadydet.metrics.mistakes import judge

FIGURES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
PLAN = {"model": "faster-rcnn-r18", "device": "cuda:0", "precision": "bf16", "ranks": 1}
PLAN |= {"batch": 4, "micro_batch": 4, "workers": 2, "activation_checkpointing": False}
PLAN |= {"ram_bytes": GIB, "eval_seconds": 3.0}


class Log:
    def __init__(self, run):
        run.mkdir(exist_ok=True)
        self.run, self.time, self.step = run, 1.7e9, 0
        self._file = (run / "events.jsonl").open("w")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()

    def emit(self, kind, after=0.0, **fields):
        self.time += after
        self._file.write(
            json.dumps({"version": 1, "time": self.time, "kind": kind} | fields) + "\n"
        )

    def start(self, step=0, steps=1000, **plan):
        self.step, self.steps = step, steps
        self.emit("plan", after=3600, **PLAN | plan)
        self.emit("start", step=step, steps=steps, message="Saving.")

    def train(self, count, loss=1.0, wait=0.0, ram=lambda step: 900 * MIB, **changes):
        for self.step in range(self.step + 1, self.step + count + 1):  # noqa: B020
            fields = {"step": self.step, "steps": self.steps, "loss": loss, "lr": 1e-3}
            fields |= {"losses": {"class": loss / 4, "box": 3 * loss / 4}, "micro_batch": 4}
            fields |= {"seconds": 0.1 + wait, "data_wait_seconds": wait, "seconds_left": 9}
            fields |= {"gradient_norm": 1.0, "images_per_second": 40.0}
            fields |= {"ram_bytes": ram(self.step), "ram_budget_bytes": 2 * GIB}
            fields |= {"vram_bytes": 3 * GIB, "vram_budget_bytes": 4 * GIB}
            self.emit("step", after=0.1 + wait, **fields | changes)

    def evaluate(self, score, best=True, names=("cat", "dog"), seconds=1.0, saving=0.5):
        self.emit("checkpoint", after=saving, step=self.step)
        own = {"objects": 5, "bbox": {"AP": score, "AP50": score}}
        fields = {"step": self.step, "best": best, "seconds": seconds + saving, "by": "run"}
        fields |= {"images": 10, "estimate": False, "protocol": "coco", "max_dets": 100}
        fields["metrics"] = {"bbox": dict.fromkeys(FIGURES, score)}
        fields["per_class"] = [{"id": n, "name": name} | own for n, name in enumerate(names)]
        self.emit("evaluation", after=seconds, **fields)

    def end(self, status="completed", **details):
        self.emit("end", status=status, step=self.step, **details)


def diagnose(log, names, noise=False):
    """Each class has one object that is found, and one that is taken for the next class."""
    diagnosis, boxes = Diagnosis(len(names)), np.array([[0.0, 0, 9, 9], [20, 0, 9, 9]])
    for label in range(len(names)):
        objects = Objects(boxes, np.array([label] * 2), np.ones(2), *np.zeros((2, 2), bool), [])
        found = Detections(boxes, np.array([label, (label + 1) % len(names)]), np.full(2, 0.9))
        diagnosis.add(Example(label, judge(objects, found, "coco"), found))
    curves = {"mean": [0.5] * 101, "classes": [[label, [0.5] * 101] for label in range(7)]}
    file, pixels = io.BytesIO(), np.random.default_rng(0).integers(0, 256, (448, 902, 3), np.uint8)
    Image.fromarray(pixels * noise).save(file, "JPEG", quality=80)
    jpeg = base64.b64encode(file.getvalue()).decode()
    worst = [{"name": names[0], "jpeg": jpeg, "objects": 2, "correct": 1, "wrong": 1}] * 8
    more = {"version": 1, "step": log.step, "names": names, "worst": worst}
    stored = diagnosis.result({}) | more | {"curves": {"bbox": curves}}
    (log.run / "diagnostics.json").write_text(json.dumps(stored))
