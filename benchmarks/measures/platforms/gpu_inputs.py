"""A child process of `gpu`: write the data and weights of a scenario or a model into a folder.

Arguments: NAME FOLDER BATCH. The output is one JSON object with each trainer's arguments.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks.measures.platforms.gpu_cases import CASES, SIZE
from benchmarks.measures.training.scenarios import SCENARIOS
from benchmarks.workloads.images import LABELS, blobs, repeat
from benchmarks.workloads.scenario_projects import sized
from steadydet.core.reporter import SILENT

CLASSES, MEAN_OBJECTS, PICTURES = 80, 7, sized(128, 4)  # The first two are as in COCO.
STEP_FACTOR = sized(3, 1)  # A scenario runs this many times the steps of a CPU.


def scenario(name, folder):
    project = SCENARIOS[name](folder, "none")
    steps = STEP_FACTOR * project.steps
    return {
        "steadydet": project.arguments(folder / "run", steps, project.evaluations),
        "steps": steps,
    }


def timed_model(name, folder, batch):
    """One epoch covers the run, since a DataLoader stalls between two."""
    data = folder / "data" / "train"
    _write_scenes(data, CASES[name].steps * batch)
    if name.endswith("nano"):
        return {"steadydet": ["--data", data, "--weights", "none"], "peer": [_as_yolo(data)]}
    write_start = _transformers_start if name.startswith("rtdetr") else _torchvision_start
    start, peer_model = write_start(name, data)
    _require_same_model(name, start, peer_model)
    return {
        "steadydet": ["--data", data, "--weights", start],
        "peer": [data.parent, "--start", start],
    }


def _write_scenes(folder, images):
    objects = np.random.default_rng(0).geometric(1 / MEAN_OBJECTS, PICTURES).tolist()
    blobs(folder, [(SIZE, SIZE)] * PICTURES, objects, classes=CLASSES, first_id=0)
    repeat(folder, images)


def _as_yolo(data):
    """Ultralytics wants a validation split even where it scores nothing."""
    import steadydet

    _write_scenes(valid := data.with_name("valid"), 2)
    steadydet.convert(data.parent, yolo := data.parents[1] / "yolo", "yolo", quiet=True)
    shutil.rmtree(valid)
    return yolo


def _torchvision_start(name, data):
    """Save random weights with fitted norm statistics. Default statistics overflow the loss."""
    import torch
    from torchvision.ops import FrozenBatchNorm2d

    from benchmarks.peers import stock

    def fit(norm, inputs):
        norm.running_var, norm.running_mean = torch.var_mean(inputs[0], dim=(0, 2, 3))

    options = [option for option in CASES[name].peer if str(option).startswith("--")]
    args = stock.parse([str(data), *options, "--size=128", "--device=cpu"])
    torch.manual_seed(0)
    model = stock.build(args, CLASSES + (args.family != "retinanet"))
    for layer_name, layer in model.named_modules():
        if isinstance(layer, FrozenBatchNorm2d):
            layer.register_forward_pre_hook(fit)
            if layer_name.endswith("bn3"):  # Small residual branches, as a trained ResNet has.
                layer.weight.fill_(0.2)
    dataset = stock.CocoFolder(data, flip=False, masks=False)
    with torch.no_grad():
        model.backbone(model.transform([dataset[index][1] for index in range(4)])[0].tensors)
    torch.save(model.state_dict(), start := data.parents[1] / "start.pth")
    return start, model


def _transformers_start(name, data):
    import torch
    import transformers

    from benchmarks.peers import stock_rtdetr

    root = data.parent
    (root / "annotations").mkdir()
    for split in ("train2017", "val2017"):
        shutil.copytree(data, root / split)
        (root / split / LABELS).rename(root / "annotations" / f"instances_{split}.json")
    torch.manual_seed(0)
    model = stock_rtdetr.build(CLASSES, stock_rtdetr.QUERIES)
    model.save_pretrained(start := root.with_name("start"))
    transformers.RTDetrImageProcessor().save_pretrained(start)
    return start, model


def _require_same_model(name, start, peer_model):
    """Exit unless both sides train the same parameters. Loading alone does not show that."""
    from steadydet.config.dotted import parse_assignments, validate
    from steadydet.config.schema import Config
    from steadydet.core.classes import Category
    from steadydet.families.names import parse_name
    from steadydet.inference.stored_model import find_weights
    from steadydet.models.build import build, training_spec

    parsed, weights = parse_name(name), find_weights(str(start), SILENT)
    config = validate(Config, parse_assignments(["data=unused", *CASES[name].settings]))
    settings = getattr(config, parsed.section).model_dump(exclude_none=True)
    classes = [Category(number, None) for number in range(CLASSES)]
    model = build(training_spec(parsed, classes, weights, settings), weights, 0, SILENT)
    shapes, peer_shapes = _trained_shapes(model), _trained_shapes(peer_model)
    if differing := shapes.items() ^ peer_shapes.items():
        sys.exit(f"{name} and its peer do not train the same parameters: {sorted(differing)[:4]}")


def _trained_shapes(model):
    return {name: tuple(p.shape) for name, p in model.named_parameters() if p.requires_grad}


def main(name, folder, batch):
    with contextlib.redirect_stdout(sys.stderr):
        folder = Path(folder)
        inputs = timed_model(name, folder, int(batch)) if name in CASES else scenario(name, folder)
    print(json.dumps(inputs, default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
