"""A run learns what its config says, or says why it cannot."""

import json

import coco_files
import pytest
import tiny
import torch
from notes import Notes
from pipelines import SSD, pipeline
from rtdetr_projects import project
from torchvision.ops import sigmoid_focal_loss

import steadydet
from steadydet.config.load import load_any_config
from steadydet.core.geometry.resize import Resize
from steadydet.core.reporter import SILENT
from steadydet.models.build import report_frozen_untrained
from steadydet.models.one_stage.focal import focal_loss
from steadydet.models.weights.files import Weights
from steadydet.runtime.ranks import Ranks
from steadydet.training.assignment import read_assignment
from steadydet.training.label_check import report_tiny_objects
from steadydet.training.schedule import rate_factor


@pytest.mark.parametrize("warmup", [1, 2, 4, 5, 9])
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("MultiStepLR", {"milestones": [1, 3], "gamma": 0.5}),
        ("StepLR", {"step_size": 2, "gamma": 0.5}),
        ("CosineAnnealingLR", {"T_max": 9, "eta_min": 0.00001}),
    ],
)
def test_rtdetrs_scheduler_steps_once_an_epoch_and_waits_for_the_warm_up(
    kind, arguments, warmup, shapes, tmp_path
):
    lines = f"lr_scheduler: {json.dumps({'type': kind} | arguments)}\n"
    lines += f"lr_warmup_scheduler: {{warmup_duration: {warmup}}}\n"
    config, _ = load_any_config({"": project(tmp_path, shapes, lines)}, {}, as_written=False)
    assignment = read_assignment(config, None, Ranks(), SILENT)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-4)
    scheduler, step = getattr(torch.optim.lr_scheduler, kind)(optimizer, **arguments), 0
    for _ in range(9):
        for _ in range(assignment.steps_per_epoch):
            expected = optimizer.param_groups[0]["lr"] * min((step + 1) / warmup, 1)
            factor = rate_factor(
                assignment.schedule, step, assignment.steps, assignment.steps_per_epoch
            )
            assert 1e-4 * factor == pytest.approx(expected), step
            optimizer.step()
            step += 1
        if step >= warmup:
            scheduler.step()


def test_a_run_from_before_a_translation_changed_goes_on_as_it_began(shapes, tmp_path):
    file = project(tmp_path, shapes)
    options = tiny.options(shapes, tmp_path / "run", "ssdlite", steps=1, batch=14)
    steadydet.train(file, **options, schedule={"by_epoch": False})
    index = tmp_path / "run" / "checkpoints" / "index.json"
    record = json.loads(index.read_text())
    del record["requested"]["schedule.by_epoch"], record["resolved"]["schedule.by_epoch"]
    index.write_text(json.dumps(record))
    steadydet.train(file, **options | {"steps": 2})
    assert "translated to schedule.by_epoch=True" in str(tiny.events(tmp_path / "run", "note"))
    assert "by_epoch: false" in (tmp_path / "run" / "config.yaml").read_text()


def test_focal_loss_without_alpha_weighs_both_sides_fully(tmp_path):
    logits, labels = (
        torch.randn(2, 9, 3, generator=torch.Generator().manual_seed(0)),
        torch.arange(18).view(2, 9) % 4 - 1,
    )
    expected = sigmoid_focal_loss(logits, (labels[..., None] == torch.arange(3)).float(), alpha=-1)
    assert focal_loss(logits, labels, torch.ones(2, 9), None, 2.0) == pytest.approx(
        expected.sum().item()
    )
    losses = [
        tiny.model("retinanet", focal_alpha=0.5, use_focal_alpha=used)
        .losses(*tiny.batch([2]))["class"]
        .item()
        for used in (True, False)
    ]
    assert losses[1] == pytest.approx(2 * losses[0])
    for alpha, used in (("", False), ("alpha: 0.5", None)):
        loss = f"loss {{ classification_loss {{ weighted_sigmoid_focal {{ {alpha} }} }} }}"
        file = pipeline(tmp_path, SSD.replace("ssd {", f"ssd {{ {loss}"))
        config = steadydet.translate(file, data="d", as_written=True, quiet=True)["config"]
        assert config["one_stage"]["use_focal_alpha"] is used


def test_freezing_untrained_layers_gets_a_warning(shapes, tmp_path):
    model, boxes_only = tiny.model(), tiny.model("faster-rcnn")
    backbone = Weights(tmp_path, model.backbone.body.state_dict(), None)
    detector = Weights(tmp_path, boxes_only.state_dict(), boxes_only.spec)
    for pattern, start, named in (
        ("backbone", backbone, "random: backbone.fpn."),
        ("backbone.body", backbone, None),
        ("backbone", detector, None),
        ("mask_head", detector, "mask_head"),
    ):
        report_frozen_untrained(model, [pattern], start, said := Notes())
        assert named in said[0] if named else not said
    steadydet.train(**tiny.options(shapes, tmp_path / "run", steps=1, freeze="backbone"))
    assert "stay random: backbone.body" in str(tiny.events(tmp_path / "run", "note"))


def test_objects_under_a_pixel_get_a_warning(tmp_path):
    images = [coco_files.image(1), coco_files.image(2, width=400, height=300)]
    boxes = [(2, [0, 0, 3.9, 90]), (1, [0, 0, 1, 1]), (2, [0, 0, 4.1, 4.1]), (2, [0, 0, 50, 2])]
    annotations = [
        coco_files.annotation(id=n, image_id=image, bbox=box)
        for n, (image, box) in enumerate(boxes)
    ]
    coco_files.picture(tmp_path / "1.png"), coco_files.picture(tmp_path / "2.png", (400, 300))
    split, _ = coco_files.split(
        coco_files.write(tmp_path / "a.json", coco_files.coco(annotations, images))
    )
    report_tiny_objects(split, Resize((75, 100)), None, said := Notes())
    assert "2 of the 4 training objects are under a pixel" in said[0] and "2.png" in said[0]
    report_tiny_objects(split, Resize((300, 400)), None, said := Notes())
    assert not said
    report_tiny_objects(split, Resize((100, 100)), 100, said := Notes())  # Tiles do not shrink.
    assert not said
