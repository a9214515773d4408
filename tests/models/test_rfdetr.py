"""RF-DETR beside the rfdetr package and transformers, and the ways in which it starts."""

import argparse

import numpy as np
import pytest
import tiny
import torch
import transformers
from notes import Notes
from rfdetr_oracle import as_weights, their_model, their_targets
from safetensors.torch import save_file

import steadydet
from steadydet.core.classes import Category
from steadydet.core.coco_classes import COCO_CLASSES
from steadydet.core.reporter import SILENT
from steadydet.families.names import parse_name
from steadydet.models.build import build
from steadydet.models.detr import loss as set_loss
from steadydet.models.rfdetr import backbone, mask_loss, network
from steadydet.models.weights import files, hub
from steadydet.models.weights.files import Weights, read_weights
from steadydet.models.weights.rfdetr_files import from_rfdetr, rfdetr_spec
from steadydet.models.weights.transformers_config import described_spec
from steadydet.training import assignment

WIDTH, HEIGHT = 192, 96


def shake(model):
    """New models have layers of zeros, which would hide a fault."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def labelled(counts, masks):
    """Boxes of 56 pixels, so that each cell of a mask's grid is one pixel."""
    rng, samples = np.random.default_rng(0), []
    for count in counts:
        corners = rng.integers(0, (WIDTH - 56, HEIGHT - 56), (count, 2))
        grids = (rng.random((count, 7, 7)) < 0.6).repeat(8, 1).repeat(8, 2) if masks else None
        pixels = rng.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
        xyxy = np.hstack([corners, corners + 56])
        samples.append(tiny.sample(pixels, xyxy, rng.integers(0, 3, count), masks=grids))
    return samples


@pytest.fixture(scope="module", params=["rfdetr-n", "rfdetr-seg-s"])
def twins(request, tmp_path_factory):
    theirs, losses = their_model(request.param, num_queries=20, num_select=20, group_detr=3)
    weights = as_weights(shake(theirs), tmp_path_factory.mktemp("rfdetr") / "best.pth")
    assert weights.spec.name == request.param
    assert described_spec(weights.path) == weights.spec
    return build(weights.spec, weights, 0, SILENT), theirs, losses


def test_detections_of_an_oblong_input_are_rfdetrs(twins):
    ours, theirs, _ = twins
    images, _ = tiny.uploaded(labelled([1, 1], False), (WIDTH, HEIGHT))
    with torch.no_grad():
        expected, found = theirs.eval()(ours.normalised(images)), ours.detect(images, 30)
        (feature_map,) = ours.features(ours.normalised(images))
        states, _ = ours.stages(feature_map, 1)
    scores, cells = expected["pred_logits"].flatten(1).sigmoid().topk(30)
    shares = set_loss.corners(expected["pred_boxes"].take_along_dim(cells[..., None] // 3, dim=1))
    frame = torch.tensor([WIDTH, HEIGHT] * 2)
    for image, each in enumerate(found):
        torch.testing.assert_close(each.scores, scores[image], atol=1e-5, rtol=0)
        torch.testing.assert_close(each.xyxy / frame, shares[image], atol=1e-4, rtol=0)
        assert each.labels.equal(cells[image] % 3)
    if head := ours.mask_head:
        with torch.no_grad():
            last_map, vectors = head.maps(feature_map, 12)[-1], head.vectors(states[-1])
        logits = expected["pred_masks"]
        torch.testing.assert_close(vectors.logits(last_map), logits, atol=2e-3, rtol=0)
        # A grid over a box of whole cells shows exactly those cells.
        box = torch.tensor([10 / 48, 4 / 24, 18 / 48, 12 / 24]).expand(2, 20, 4)
        cut = logits[..., 4:12, 10:18].sigmoid().flatten(0, 1)
        torch.testing.assert_close(head.grids(last_map, vectors, box, 8), cut, atol=2e-3, rtol=0)


def test_losses_and_gradients_are_rfdetrs(twins, monkeypatch):
    count = WIDTH * HEIGHT // 256
    points = torch.rand(3 * count + count // 4, 2)  # Both sides draw these, for every mask.

    def their_draw(masks, drawn, _, device):
        return (points[:drawn] if drawn >= count else points[-drawn:]).repeat(masks, 1, 1)

    def our_draw(seeds, first, drawn):
        return points[:drawn].repeat(len(seeds), max(drawn // len(points), 1), 1)

    monkeypatch.setattr(torch, "rand", their_draw)
    monkeypatch.setattr(mask_loss, "random_points", our_draw)
    # Rounding can flip one ReLU, which moves a batch's gradients by 3e-4. A fault shows in all.
    errors = (gradient_error(*twins, counts) for counts in ([4, 0, 25], [3, 0, 25], [5, 1, 22]))
    assert any(error < 1e-4 for error in errors)


def gradient_error(ours, theirs, their_losses, counts):
    """The largest relative error of a parameter's gradient. Also checks the losses."""
    ours.zero_grad()
    theirs.zero_grad()
    samples = labelled(counts, ours.spec.masks)
    images, targets = tiny.uploaded(samples, (WIDTH, HEIGHT))
    expected = their_losses(theirs.train()(ours.normalised(images)), their_targets(samples))
    losses = {name: loss / 3 for name, loss in ours.losses(images, targets).items()}
    names = {"class": "ce", "box": "bbox", "giou": "giou", "mask": "mask_ce", "dice": "mask_dice"}
    for name in losses.keys() - {"auxiliary"}:
        assert losses[name].item() == pytest.approx(expected[f"loss_{names[name]}"].item(), 1e-4)
    total, their_total = sum(losses.values()), sum(expected.values())
    assert total.item() == pytest.approx(their_total.item(), rel=1e-5)
    (total + their_total).backward()
    wanted = {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
    wanted = from_rfdetr(wanted, ours.spec)
    gradients = {name: p.grad for name, p in ours.named_parameters() if p.requires_grad}
    assert gradients.keys() == wanted.keys()
    errors = [(g - wanted[n]).norm() / (wanted[n].norm() + 1e-2) for n, g in gradients.items()]
    return max(errors)


@pytest.mark.parametrize("counts", [[0, 0], [4, 1]])
def test_large_logits_in_bf16_give_finite_losses(counts):
    model = tiny.model("rfdetr-seg")
    with torch.no_grad():
        model.class_embed.bias.copy_(torch.tensor([200.0, -200, 7]))
        model.mask_head.segmentation_bias.fill_(200)
    with torch.autocast("cpu", torch.bfloat16):
        loss = sum(model.losses(*tiny.batch(counts)).values())
    loss.backward()
    assert loss.isfinite() and loss > 100
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_random_points_cover_the_image_evenly():
    points = mask_loss.random_points(torch.tensor([5, 2**62]), 1000, 20_000)
    for image in points:
        cells = torch.histogramdd(image, [10, 10], range=[0, 1, 0, 1]).hist
        assert cells.min() > 140 and cells.max() < 260
    assert not points[0].equal(points[1])


@pytest.mark.parametrize("layout", ["saved", "in memory"])
@pytest.mark.parametrize("family", ["rfdetr", "rfdetr-seg"])
def test_a_folder_of_transformers_gives_its_detections(family, layout, tmp_path):
    config = network._config(tiny.model(family).spec)
    config.id2label = {0: "N/A", 1: "cat", 2: "dog"}
    kind = "InstanceSegmentation" if "seg" in family else "ObjectDetection"
    theirs = shake(getattr(transformers, f"RfDetrFor{kind}")(config).eval())
    theirs.save_pretrained(tmp_path)
    if layout == "in memory":
        save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    weights = read_weights(tmp_path / "model.safetensors")
    assert weights.spec.classes == [Category(1, "cat"), Category(2, "dog")]
    assert described_spec(weights.path) == weights.spec
    ours, (images, _) = build(weights.spec, weights, 0, SILENT), tiny.batch([0], height=96)
    with torch.no_grad():
        for scorer in theirs.get_submodule(
            "model" + ".model" * ("seg" in family)
        ).enc_out_class_embed:
            scorer.bias[0] = -50  # An unused slot is trained to lose.
        expected = theirs(ours.normalised(images)).logits[0, :, 1:].flatten().sigmoid().topk(5)
        torch.testing.assert_close(ours.detect(images, 5)[0].scores, expected.values)


def test_rfdetrs_own_checkpoint_names_its_classes_and_windows(twins, tmp_path):
    beside = {"args": argparse.Namespace(class_names=["cat", "dog"], num_windows=1)}
    weights = as_weights(twins[1], tmp_path / "best.pth", **beside)
    assert weights.spec.classes == [Category(0, "cat"), Category(1, "dog")]
    assert weights.spec.detr.windows == 1 and len(weights.tensors["class_embed.bias"]) == 2
    shapes = {key: tensor.shape for key, tensor in twins[1].state_dict().items()}
    assert rfdetr_spec(shapes | {"class_embed.weight": (91, 256)}, {}).classes == COCO_CLASSES
    with pytest.raises(ValueError, match="keypoints"):
        rfdetr_spec(shapes | {"keypoint_embed.weight": (1,)}, {})


def test_a_trained_model_takes_more_queries_fewer_groups_and_a_mask_head():
    source = shake(tiny.model("rfdetr"))
    start, notes = Weights("old", source.state_dict(), source.spec), Notes()
    spec = source.spec.changed(name="rfdetr-seg-s", queries=24, groups=2)
    model = build(spec, start, 0, notes)
    assert model.model.query_feat.weight[24:40].equal(source.model.query_feat.weight[16:32])
    assert model.model.enc_output[1].weight.equal(source.model.enc_output[1].weight)
    assert "mask head starts untrained" in notes[0]


def test_dinov2_fills_the_backbone_and_keeps_its_features():
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "num_hidden_layers": 12, "num_attention_heads": 1}
    dino = transformers.Dinov2Model(transformers.Dinov2Config(**shape, image_size=84)).eval()
    start = Weights("dino", dino.state_dict(), None)
    body = tiny.model("rfdetr", start=start, patch=14, windows=1, position_grid=6).body
    pixels = torch.randn(1, 3, 84, 84)
    ours = backbone.feature_maps(body, pixels, frugal=False)[-1].flatten(2).mT
    torch.testing.assert_close(ours, dino(pixels).last_hidden_state[:, 1:], atol=1e-5, rtol=0)
    with pytest.raises(steadydet.InputError, match="neither an RF-DETR nor the backbone"):
        tiny.model("rfdetr", start=start, encoder_channels=32)


def test_without_the_published_weights_it_says_so_and_starts_from_dinov2(monkeypatch):
    def refuse(repository, *_):
        raise hub.DownloadError(repository)

    name, notes = parse_name("rfdetr-seg-m"), Notes()
    monkeypatch.setattr(assignment, "hub_file", refuse)
    monkeypatch.setattr(files, "hub_file", refuse)
    assert assignment._default_weights(name, notes) == "facebook/dinov2-small"
    assert "Roboflow/rf-detr-seg-medium cannot be downloaded" in notes[0]
    with pytest.raises(hub.DownloadError):  # Weights that were asked for are never replaced.
        files.coco_file(name, notes)
