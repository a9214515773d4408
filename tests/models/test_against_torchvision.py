"""The same state dict and input give stock torchvision's outputs."""

import numpy as np
import pytest
import tiny
import torch
from pycocotools import mask as mask_api
from torchvision.models import detection
from torchvision.models.detection import _utils as stock_utils
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import project_masks_on_boxes
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import (
    MultiScaleRoIAlign,
    box_iou,
    generalized_box_iou,
    nms,
    sigmoid_focal_loss,
)

from steadydet.core.geometry.masks import Polygons
from steadydet.core.geometry.paste import paste
from steadydet.core.reporter import SILENT
from steadydet.models import boxes, matching, scratch, suppression
from steadydet.models.anchors import GridAnchors, anchor_generator
from steadydet.models.batch import Images
from steadydet.models.build import build, spec_of
from steadydet.models.one_stage.focal import focal_loss
from steadydet.models.rcnn.proposals import propose
from steadydet.models.rcnn.roi_align import Pyramid
from steadydet.models.rcnn.roi_targets import mask_targets
from steadydet.models.rcnn.rpn import AnchorScores
from steadydet.models.weights.files import read_weights

HEIGHT, WIDTH = 150, 200


def limit_scratch(patch, count):
    patch.setattr(scratch, "_CPU_BYTES", count)
    patch.setattr(scratch, "_GPU_BYTES_PER_IMAGE", count)


def stock_model(builder, classes):
    """Random weights, with norm statistics taken from a picture to keep activations in range."""
    torch.manual_seed(0)
    model = builder(
        weights=None,
        weights_backbone=None,
        num_classes=classes,
        min_size=HEIGHT,
        max_size=WIDTH,
        rpn_pre_nms_top_n_test=100,
        rpn_post_nms_top_n_test=100,
        box_detections_per_img=20,
        box_batch_size_per_image=16,
    )
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.uniform_(0.5, 1).mul_(0.2 if name.endswith("bn3") else 1)
    model.train()
    target = {"boxes": torch.tensor([[9.0, 9, 90, 90]]), "labels": torch.tensor([1])}
    target["masks"] = torch.ones((1, HEIGHT, WIDTH), dtype=torch.uint8)
    with torch.no_grad():
        model([picture().permute(2, 0, 1) / 255], [target])
    model.roi_heads.box_predictor.cls_score.weight.data *= 5 + classes / 20
    return model.eval()


def picture():
    blocks = torch.randint(0, 256, (HEIGHT // 10, WIDTH // 10, 3), dtype=torch.uint8)
    return blocks.repeat_interleave(10, dim=0).repeat_interleave(10, dim=1)


def in_old_layout(state):
    """The key names of the published v1 files."""
    renamed = {}
    for key, value in state.items():
        key = key.replace("rpn.head.conv.0.0.", "rpn.head.conv.")
        for n in range(4):
            key = key.replace(f"_blocks.{n}.0.", f"_blocks.{n}.")
            key = key.replace(f"mask_head.{n}.0.", f"mask_head.mask_fcn{n + 1}.")
        if "num_batches_tracked" not in key:
            renamed[key] = value
    return renamed


@pytest.mark.parametrize(
    ("builder", "name", "published"),
    [
        (detection.maskrcnn_resnet50_fpn, "mask-rcnn-r50", False),
        (detection.maskrcnn_resnet50_fpn, "mask-rcnn-r50", True),
        (detection.maskrcnn_resnet50_fpn_v2, "mask-rcnn-r50-v2", False),
        (detection.fasterrcnn_resnet50_fpn, "faster-rcnn-r50", False),
    ],
)
def test_detections_equal_stock(builder, name, published, tmp_path):
    stock = stock_model(builder, 91 if published else 5)
    state = stock.state_dict()
    if published:
        state = in_old_layout(state)
        for module in stock.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.eps = 1e-30  # Stock loads these weights with no epsilon.
    torch.save(state, tmp_path / "stock.pth")
    weights = read_weights(tmp_path / "stock.pth")
    spec = spec_of(weights)
    assert spec.name == name
    assert spec.classes[0].name == ("person" if published else None)
    ours = build(spec.changed(proposals=100), weights, 0, SILENT)

    pixels = picture()
    padded = torch.zeros((1, 160, 224, 3), dtype=torch.uint8)
    padded[0, :HEIGHT, :WIDTH] = pixels
    with torch.no_grad():
        (expected,) = stock([pixels.permute(2, 0, 1) / 255])
        (found,) = ours.detect(Images.single(padded[0], HEIGHT, WIDTH), 20)

    assert len(expected["scores"].unique()) == 20
    assert (found.labels + 1).tolist() == expected["labels"].tolist()
    torch.testing.assert_close(found.scores, expected["scores"], atol=1e-5, rtol=0)
    torch.testing.assert_close(found.xyxy, expected["boxes"], atol=1e-3, rtol=0)
    if spec.masks:
        rles = [
            paste(soft, box, HEIGHT, WIDTH, whole_pixels=spec.whole_pixel_masks).coco()
            for soft, box in zip(found.masks.numpy(), found.xyxy.numpy(), strict=True)
        ]
        chances = expected["masks"][:, 0].numpy()
        decided = np.abs(chances - 0.5) > 1e-5
        assert (chances > 0.5).sum() > 1000
        assert (mask_api.decode(rles).transpose(2, 0, 1) == (chances > 0.5))[decided].all()


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("high", "low", "keep_best"), [(0.7, 0.3, True), (0.5, 0.5, False)])
def test_chunked_matching_equals_stock(seed, high, low, keep_best, branches, monkeypatch):
    limit_scratch(monkeypatch, 50_000 if seed else 10**8)
    rng, counts = np.random.default_rng(seed), (7, 45, 1, 20)
    objects = torch.zeros(4, 64, 4)
    for padded, count in zip(objects, counts, strict=True):
        # Whole numbers and repeats make ties.
        padded[:count] = tiny.random_boxes(rng, 40).round().repeat(2, 1)[:count]
    candidates = torch.stack([tiny.random_boxes(rng, 700).round() for _ in counts])
    candidates = candidates[0] if keep_best else candidates  # All images share their anchors.
    padded = boxes.PaddedBoxes(objects, counts)
    found = matching.match(padded, candidates, high, low, keep_best=keep_best)
    for image, count in enumerate(counts):
        overlaps = box_iou(objects[image, :count], candidates.expand(4, -1, -1)[image])
        assert found[image].equal(stock_utils.Matcher(high, low, keep_best)(overlaps))


@pytest.mark.parametrize("scratch_bytes", [100, 10**6])
def test_an_object_that_overlaps_no_anchor_makes_none_positive(scratch_bytes, monkeypatch):
    limit_scratch(monkeypatch, scratch_bytes)
    anchors = tiny.random_boxes(np.random.default_rng(0), 50)
    far_away = boxes.PaddedBoxes(torch.tensor([[[500.0, 500, 510, 510]] * 2]), (2,))
    assert (matching.match(far_away, anchors, 0.7, 0.3, keep_best=True) == -1).all()


@pytest.mark.parametrize("seed", range(8))
def test_suppressing_many_lists_at_once_equals_stock(seed, monkeypatch):
    limit_scratch(monkeypatch, 10 ** (4 + seed % 4))
    rng, iou = np.random.default_rng(seed), [0.3, 0.7][seed % 2]
    xyxy = tiny.random_boxes(rng, 6 * 301).view(2, 3, 301, 4)
    usable = torch.tensor(rng.random((2, 3, 301)) < 0.9)
    found = suppression.survivors(xyxy, usable, iou, exact=True)
    for kept, listed, wanted in zip(*(t.flatten(0, 1) for t in (found, xyxy, usable)), strict=True):
        rows = wanted.nonzero()[:, 0]
        assert kept.nonzero()[:, 0].equal(rows[nms(listed[rows], -rows.float(), iou)])
    assert 0 < found.sum() < usable.sum()


def test_a_long_chain_of_overlaps_is_exact_on_request_and_else_keeps_more():
    xyxy = torch.tensor([0.0, 0, 10, 10]) + torch.arange(40)[:, None] * torch.tensor([1, 0, 1, 0])
    lists = xyxy[None, None], torch.ones((1, 1, 40), dtype=torch.bool)
    exact, quick = (suppression.survivors(*lists, 0.7, exact=flag)[0, 0] for flag in (True, False))
    assert exact.tolist() == [True, False] * 20
    assert quick[:12].equal(exact[:12])
    assert quick[exact].all()


@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2.0), (0.9, 1.5), (0.5, 0.0)])
def test_the_focal_loss_and_its_gradient_equal_stock(alpha, gamma, monkeypatch):
    limit_scratch(monkeypatch, 5000)
    torch.manual_seed(0)
    logits = (6 * torch.randn(3, 50, 7)).requires_grad_()
    labels, weights = torch.randint(-2, 7, (3, 50)), torch.rand(3, 50)
    goals = (labels[..., None] == torch.arange(7)).float()
    expected = (sigmoid_focal_loss(logits, goals, alpha, gamma).sum(dim=2) * weights).sum()
    found = focal_loss(logits, labels, weights, alpha, gamma)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(3 * loss, logits) for loss in (found, expected))
    )


def test_anchors_equal_stock():
    spec, sides = tiny.model("retinanet").spec, [(12, 20), (6, 10), (3, 5), (2, 3), (1, 2)]
    images, maps = ImageList(torch.zeros(1, 3, 96, 160), [(96, 160)]), map(torch.zeros, sides)
    (expected,) = anchor_generator(spec, 5)(images, list(maps))
    assert torch.cat(GridAnchors(spec, 5)((96, 160), sides)).equal(expected)


def test_box_coding_equals_stock():
    rng = np.random.default_rng(0)
    targets, references = tiny.random_boxes(rng, 50), tiny.random_boxes(rng, 50)
    coder = stock_utils.BoxCoder((10.0, 10.0, 5.0, 5.0))
    deltas = coder.encode_single(targets, references)
    torch.testing.assert_close(boxes.encode(targets, references, (10, 5)), deltas)
    expected = coder.decode_single(9 * deltas, references)
    torch.testing.assert_close(boxes.decode(9 * deltas, references, (10, 5)), expected)


@pytest.mark.parametrize("method", ["pool_by_lookup", "pool_by_kernel"])
def test_region_pooling_and_its_gradient_equal_stock(method, monkeypatch):
    monkeypatch.setattr(Pyramid, "pool_by_lookup", getattr(Pyramid, method))
    torch.manual_seed(0)
    maps = [torch.randn(2, 3, 512 // s, 768 // s, requires_grad=True) for s in (4, 8, 16, 32)]
    odd = torch.tensor([[0, 0, 768, 512], [760, 500, 768, 512], [5, 5, 5.1, 5.1], [-40, -9, 9, 9]])
    regions = [
        torch.cat([tiny.random_boxes(np.random.default_rng(n), 30, 768, 512), odd]) for n in (0, 1)
    ]
    names = list("0123")
    expected = MultiScaleRoIAlign(names, 7, 2)(
        dict(zip(names, maps, strict=True)), regions, [(512, 768)] * 2
    )
    found = Pyramid(maps, 224).pool(torch.cat(regions), torch.arange(2).repeat_interleave(34), 7)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    upstream = torch.randn_like(expected)
    ours, theirs = (torch.autograd.grad(pooled, maps, upstream) for pooled in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_box_local_mask_targets_agree_with_full_size_ones(seed):
    rng = np.random.default_rng(seed)
    angles = np.sort(rng.uniform(0, 2 * np.pi, 9))
    points = 400 + rng.uniform(150, 300, (9, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    polygon = Polygons([points.ravel().tolist()])
    box = torch.tensor([*points.min(0), *points.max(0)], dtype=torch.float32)
    regions = box + torch.tensor(rng.uniform(-60, 60, (8, 4)), dtype=torch.float32)
    bitmap = torch.tensor(mask_api.decode(polygon.to_rle(800, 800).coco()))
    expected = project_masks_on_boxes(bitmap[None], regions, torch.zeros(8, dtype=torch.long), 28)
    grid = torch.tensor(polygon.sample(tuple(box.tolist()), 56, 56).copy())
    found = mask_targets(grid.expand(8, -1, -1), box.expand(8, -1), regions, 28)
    # Stock averages over each cell and we read its centre, so only cells on the outline differ.
    assert (found - expected).abs().mean() < 0.02
    assert ((found > 0.5) == (expected > 0.5))[(expected - 0.5).abs() > 0.3].all()


@pytest.mark.parametrize("seed", range(6))
def test_proposals_equal_stock_where_many_boxes_lie_outside_the_image(seed, branches):
    rng, sizes = np.random.default_rng(seed), [40 + 500 * (seed % 3), 300, 20]
    anchors = tiny.random_boxes(rng, sum(sizes), 300, 300) / 3 + 30 * (seed % 2)
    anchors += torch.tensor(rng.uniform(0, 200, (sum(sizes), 2)), dtype=torch.float32).tile(2)
    logits = torch.tensor(rng.permutation(sum(sizes)) / 300 - 2, dtype=torch.float32)
    scores = AnchorScores(anchors, logits[None], torch.zeros_like(anchors)[None], sizes)
    limits = torch.tensor([[WIDTH, HEIGHT] * 2]).float()
    proposals = propose(scores, limits, 900, tiny.model().spec, exact=True)
    found, rows = proposals.xyxy[proposals.present], proposals.anchor_rows[proposals.present]
    counts = {"training": 900, "testing": 900}
    stock = RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, counts, counts, 0.7)
    (expected,), _ = stock.filter_proposals(anchors[None], logits, [(HEIGHT, WIDTH)], sizes)
    assert (anchors[:, 1] > HEIGHT).sum() > 50
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(found[:, :2], anchors[rows, :2])


@pytest.mark.parametrize("variant", ["", "-v2"])
def test_proposal_losses_and_their_gradients_equal_stock(variant):
    everything = 10_000  # Neither side then samples.
    model = tiny.model(name=f"faster-rcnn-test_resnet{variant}", rpn_samples=everything)
    rpn = model.rpn
    torch.manual_seed(0)
    for parameter in rpn.parameters():
        parameter.data.normal_(std=0.1)
    sides = [(16, 24), (8, 12), (4, 6), (2, 3), (1, 2)]
    features = [torch.randn(2, 16, *own, requires_grad=True) for own in sides]
    pixels, (_, targets) = torch.zeros(2, 3, 64, 96), tiny.batch([3, 5], crowds=False)
    found = rpn.losses(features, rpn.scores((64, 96), features, *rpn(features)), targets)
    counts = {"training": 9, "testing": 9}
    settings = (0.7, 0.3, everything, 0.5, counts, counts, 0.7)
    stock = RegionProposalNetwork(anchor_generator(model.spec, 5), rpn.head, *settings).train()
    expected = 0
    for image, count in enumerate(targets.objects.counts):
        target = {"boxes": targets.objects.xyxy[image, :count]}
        maps = {str(n): level[image, None] for n, level in enumerate(features)}
        _, own = stock(ImageList(pixels[:1], [(64, 96)]), maps, [target])
        expected = expected + torch.stack([*own.values()])
    torch.testing.assert_close(torch.stack([*found.values()]), expected)
    inputs = [*features, *rpn.parameters()]
    gradients = (torch.autograd.grad(sum(own), inputs) for own in (found.values(), expected))
    torch.testing.assert_close(*gradients, atol=1e-7, rtol=1e-3)


def test_paired_overlaps_equal_stock():
    a, b = (tiny.random_boxes(np.random.default_rng(seed), 60) for seed in (0, 1))
    found = boxes.paired_overlaps(a[:, None], b)
    torch.testing.assert_close(found, (box_iou(a, b), generalized_box_iou(a, b)))
