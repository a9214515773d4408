"""The small preset, and the settings that came with it."""

import pytest
import tiny
import torch

import steadydet
from steadydet import InputError
from steadydet.core.reporter import SILENT
from steadydet.families.names import parse_name
from steadydet.inference.stored_model import find_weights
from steadydet.models.build import build, spec_of, training_spec
from steadydet.models.spec import ModelSpec


def group_widths(model):
    norms = [own for own in model.modules() if isinstance(own, torch.nn.GroupNorm)]
    return {norm.num_channels // norm.num_groups for norm in norms}


def test_the_preset_is_a_backbone_with_a_variant():
    preset = parse_name("mask-rcnn-nano")
    assert (preset.family.name, *preset[2:]) == ("mask-rcnn", "mobilenetv4_conv_small", "nano")
    assert parse_name("faster-rcnn-r18-nano")[2:] == ("resnet18", "nano")
    assert parse_name("fcos-convnext_nano")[2:] == ("convnext_nano", None)
    with pytest.raises(InputError, match="Did you mean mask-rcnn-nano"):
        parse_name("maskrcnn-nano")


@pytest.mark.parametrize("model", ["mask-rcnn-nano", "faster-rcnn-nano"])
def test_it_trains_and_its_checkpoint_scores_the_same(model, shapes, tmp_path):
    options = tiny.options(shapes, tmp_path, model=model, rcnn={"score_threshold": 0}, steps=2)
    summary = steadydet.train(**options)
    again = steadydet.evaluate(tmp_path, device="cpu", precision="fp32")
    assert (summary["skipped_steps"], again["metrics"]) == (0, summary["metrics"])
    weights = find_weights(str(tmp_path), SILENT)
    loaded = build(spec_of(weights), weights, 0, SILENT)
    assert sum(own.numel() for own in loaded.parameters()) < 2.5e6
    assert min(group_widths(loaded)) == 16


def test_a_checkpoint_that_names_neither_setting_keeps_its_groups_and_its_loss():
    spec = training_spec(parse_name("mask-rcnn-r18"), tiny.CLASSES, None, {"size": (64, 64)})
    stored = spec.model_dump()
    del stored["group_width"], stored["dice_weight"]
    older = ModelSpec.model_validate(stored)
    assert older.rcnn.dice_weight == 0 < spec.rcnn.dice_weight
    assert group_widths(build(older, None, 0, SILENT).roi_heads) == {8}
    assert group_widths(build(spec, None, 0, SILENT).roi_heads) == {16}


def test_dice_adds_what_a_half_sure_mask_misses():
    images, targets = tiny.batch([4])
    targets.masks[:] = False
    losses = []
    for weight in (0, 3):
        model = tiny.model(dice_weight=weight)
        torch.nn.init.zeros_(model.roi_heads.mask_predictor.mask_fcn_logits.weight)
        losses.append(model.losses(images, targets)["mask"].item())
    assert losses[1] - losses[0] == pytest.approx(3 * (1 - 1 / (28 * 28 / 2 + 1)))
