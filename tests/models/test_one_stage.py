"""RetinaNet, FCOS, SSD and SSDLite against stock torchvision."""

import re

import numpy as np
import pytest
import tiny
import torch
from torchvision.models import detection, mobilenet_v3_large

from steadydet import InputError
from steadydet.core.classes import Category
from steadydet.core.reporter import SILENT
from steadydet.models import scratch
from steadydet.models.batch import Images
from steadydet.models.build import build, freeze, spec_of
from steadydet.models.detection_rows import DetectionRows
from steadydet.models.weights.files import read_weights, write_weights


def full_tail_ssdlite(**options):
    """What people get who start from torchvision's ImageNet backbone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            detection.ssdlite,
            "mobilenet_v3_large",
            lambda norm_layer, **_: mobilenet_v3_large(norm_layer=norm_layer),
        )
        return detection.ssdlite320_mobilenet_v3_large(**options)


CASES = {
    "retinanet-r50": (detection.retinanet_resnet50_fpn, (160, 224)),
    "retinanet-r50 published": (detection.retinanet_resnet50_fpn, (160, 224)),
    "retinanet-r50-v2": (detection.retinanet_resnet50_fpn_v2, (160, 224)),
    "fcos-r50": (detection.fcos_resnet50_fpn, (160, 224)),
    "ssdlite-mobilenetv3": (detection.ssdlite320_mobilenet_v3_large, (320, 320)),
    "ssdlite-mobilenetv3 full": (full_tail_ssdlite, (320, 320)),
    "ssd-vgg16": (detection.ssd300_vgg16, (300, 300)),
}


def picture(height, width):
    blocks = torch.randint(0, 256, (height // 4, width // 4, 3), dtype=torch.uint8)
    return blocks.repeat_interleave(4, dim=0).repeat_interleave(4, dim=1)


def stock_and_ours(case, folder):
    """Random weights, with norm statistics taken from pictures to keep activations in range."""
    (builder, (height, width)), published = CASES[case], case.endswith("published")
    torch.manual_seed(0)
    size = {} if case.startswith("ssd") else {"min_size": height, "max_size": width}
    stock = builder(weights=None, weights_backbone=None, num_classes=91 if published else 4, **size)
    for name, module in stock.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum, module.eps = 1.0, 1e-30 if published else module.eps
            module.weight.data.uniform_(0.5, 1).mul_(0.2 if name.endswith("bn3") else 1)
    if case == "ssd-vgg16":
        stock.backbone.features[0].weight.data /= 50
    if not case.startswith("ssd"):
        for layer in stock.head.classification_head.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.weight.data *= 3
    if case == "fcos-r50":
        stock.head.regression_head.bbox_reg.bias.data += 2
        stock.head.classification_head.cls_logits.bias.data += 1
    pixels = picture(height, width)
    with torch.no_grad():
        pictures = [own.permute(2, 0, 1) / 255 for own in (pixels, picture(height, width))]
        if case != "ssd-vgg16":
            stock.head(
                list(stock.backbone(stock.transform.eval()(pictures * 2)[0].tensors).values())
            )
    state = stock.eval().state_dict()
    if published:
        state = {in_old_layout(key): value for key, value in state.items() if "tracked" not in key}
    torch.save(state, folder / "stock.pth")
    weights = read_weights(folder / "stock.pth")
    return stock, build(spec_of(weights), weights, 0, SILENT), pixels


def in_old_layout(key):
    key = re.sub(r"(_blocks\.\d)\.0\.", r"\1.", key)
    return re.sub(r"head\.conv\.(\d)\.0\.", lambda match: f"head.conv.{2 * int(match[1])}.", key)


@pytest.mark.parametrize("case", CASES)
def test_detections_equal_stock(case, tmp_path):
    stock, ours, pixels = stock_and_ours(case, tmp_path)
    assert ours.spec.name == case.split()[0]
    with torch.no_grad():
        (expected,) = stock([pixels.permute(2, 0, 1) / 255])
        (found,) = ours.detect(Images.single(pixels, *pixels.shape[:2]), 30)
    has_size = (expected["boxes"][:, 2:] > expected["boxes"][:, :2]).all(dim=1)
    expected = {key: value[has_size][:30] for key, value in expected.items()}
    assert len(expected["scores"].unique()) == 30
    assert [ours.spec.classes[label].id for label in found.labels] == expected["labels"].tolist()
    torch.testing.assert_close(found.scores, expected["scores"], atol=2e-4, rtol=0)
    torch.testing.assert_close(found.xyxy, expected["boxes"], atol=0.05, rtol=0)


@pytest.mark.parametrize(
    "case", ["retinanet-r50", "retinanet-r50-v2", "fcos-r50", "ssdlite-mobilenetv3"]
)
def test_one_images_losses_equal_stock(case, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "_CPU_BYTES", 32_000)
    stock, ours, pixels = stock_and_ours(case, tmp_path)
    rng = np.random.default_rng(1)
    xyxy, ids = tiny.random_boxes(rng, 5, *pixels.shape[1::-1]), torch.tensor([1, 2, 3, 1, 2])
    stock.training = True  # Its losses, with the norms as they are.
    expected = stock([pixels.permute(2, 0, 1) / 255], [{"boxes": xyxy, "labels": ids}])
    sample = tiny.sample(pixels, xyxy, ids - int(ours.has_background))
    found = ours.losses(*tiny.uploaded([sample], pixels.shape[1::-1]))
    names = {"class": "classification", "box": "bbox_regression", "centre": "bbox_ctrness"}
    torch.testing.assert_close(
        {names[key]: loss for key, loss in found.items()}, expected, atol=0, rtol=1e-3
    )


@pytest.mark.parametrize("family", ["retinanet", "fcos", "ssdlite"])
def test_a_known_class_keeps_its_rows_at_every_anchor(family, tmp_path):
    source, (images, _) = tiny.model(family), tiny.batch([0])
    write_weights(tmp_path / "w", source.state_dict(), source.spec)
    classes = [Category(7, "cat"), Category(9, "square")]
    model = tiny.model(family, classes=classes, start=read_weights(tmp_path / "w"))
    square = 1 + model.has_background
    levels = (one.levels(one.features(one.normalised(images)), images) for one in (source, model))
    for old, new in zip(*levels, strict=True):
        torch.testing.assert_close(new.logits[..., square], old.logits[..., square])
        assert new.offsets.equal(old.offsets)


@pytest.mark.parametrize(
    "name",
    [
        "retinanet-test_efficientnet-lite",
        "ssd-test_convnext",
        "mask-rcnn-r18-atrous",
        "faster-rcnn-inception_v3-c4",
    ],
)
def test_variants_give_every_trained_parameter_a_gradient(name):
    family = {"ret": "retinanet", "ssd": "ssdlite"}.get(name[:3], "mask-rcnn-c4")
    model = tiny.model(family, name=name)
    sum(model.losses(*tiny.batch([3])).values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    if "rcnn" in name:
        (single,) = model.backbone(torch.zeros(1, 3, 64, 96))
        assert single.shape[2:] == ((8, 12) if "atrous" in name else (4, 6))


def test_freezing_by_pattern():
    model = tiny.model("retinanet")
    freeze(model, [r"^backbone\."])
    assert {name.split(".")[0] for name, p in model.named_parameters() if p.requires_grad} == {
        "head"
    }
    with pytest.raises(InputError, match=r"matches no parameter.*backbone\.body"):
        freeze(model, ["encoder"])
    with pytest.raises(InputError, match="no parameter to train"):
        freeze(model, ["head"])


@pytest.mark.parametrize("family", ["retinanet", "fcos", "ssdlite"])
def test_suppressing_every_candidate_gives_the_detections(family):
    model, (images, _) = tiny.model(family), tiny.batch([1, 1])
    with torch.no_grad():
        features = model.features(model.normalised(images))
        expected = model.detect_from(features, images, 10, False)
        candidates = model.unsuppressed(features, images, 10)
    found = candidates.where(candidates.scores > 0).suppressed(2, model.spec.nms_iou, 10)
    assert len(found.scores) == 20
    torch.testing.assert_close(found[:4], expected[:4])


def test_a_cap_for_each_class_counts_within_each_image():
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(4, (200,), generator=generator).sort().values * 2  # Some are empty.
    labels = torch.randint(5, (200,), generator=generator)
    rows = DetectionRows(images, torch.zeros(200, 4), labels, torch.arange(200))
    pairs = list(zip(images.tolist(), labels.tolist(), strict=True))
    expected = [row for row, pair in enumerate(pairs) if pairs[:row].count(pair) < 3]
    assert rows.first_of_each_class(8, 5, 3).scores.tolist() == expected
