"""Start a DETR or an RT-DETR: from nothing, from a backbone, or from a trained one."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from steadydet.core.classes import Category, match_classes
from steadydet.core.coco_classes import COCO_CLASSES
from steadydet.core.errors import InputError, plural
from steadydet.core.reporter import Reporter
from steadydet.families.names import ModelName
from steadydet.models.backbone import check_backbone, create_body, timm_settings
from steadydet.models.detector import Detector
from steadydet.models.spec import ModelSpec, family_settings
from steadydet.models.weights.files import Weights
from steadydet.models.weights.rtdetr_files import backbone_from_upstream, is_upstream_backbone
from steadydet.models.weights.transformers_config import HGNETS, RESNETS

ABOUT_LABELS = ("num_classes", "class_ids")  # Settings of a run that are none of its model's.
FINE_TUNING = {"backbone_norm": "frozen", "head_norm": "frozen", "transposed_positions": False}
_QUERIES = "model.query_position_embeddings.weight"
_MAY_BE_NEW = ("points_scale", "denoising_class_embed.weight")


def new_settings(name: ModelName, backbone: Weights | None) -> dict[str, Any]:
    """For a model whose detecting layers start new. Nothing could settle their frozen norms."""
    settings = family_settings(name) | {"head_norm": "live"}
    has_own_body = name.is_rtdetr and name.backbone in RESNETS | HGNETS
    if not backbone:
        body = None if has_own_body else name.backbone
        return settings | {"timm_body": body, "backbone_norm": "live", "freeze_stem": False}
    if has_own_body and is_upstream_backbone(backbone.tensors):
        return settings
    is_deep = name.backbone in RESNETS and "conv1.0.weight" in backbone.tensors
    usual = timm_settings(name)
    return settings | {
        "timm_body": name.backbone + "d" * is_deep,
        "mean": usual.mean,
        "std": usual.std,
    }


def with_stated_labels(
    weights: Weights, settings: Mapping[str, Any], reporter: Reporter
) -> Weights:
    """RT-DETR's files do not name their classes. The config that they were trained with does."""
    if weights.caveat:
        reporter.note(weights.caveat)
    if not (weights.guessed_classes and weights.spec):
        return weights
    slots, kind = len(weights.spec.classes), settings.get("class_ids")
    if kind and settings.get("num_classes", slots) == slots:
        by_coco = kind == "coco" and slots <= len(COCO_CLASSES)
        ids = [own.id for own in COCO_CLASSES[:slots]] if by_coco else range(slots)
        classes = [Category(number, None) for number in ids]
        return weights._replace(spec=weights.spec.changed(classes=classes))
    if weights.spec.classes == COCO_CLASSES:
        reporter.note(
            f"{weights.path} names no classes and has 80, so they are taken for COCO's. If its "
            "labels are your own category ids, --set detr.class_ids=raw."
        )
    return weights


def build_detr(spec: ModelSpec, start: Weights | None, reporter: Reporter) -> Detector:
    name = spec.parsed_name
    if not (find_spec("transformers") and find_spec("scipy")):
        raise InputError(
            f'{name.text} needs transformers and scipy: pip install "steadydet[detr]".'
        )
    from steadydet.models.detr.network import Detr
    from steadydet.models.detr.rtdetr import RtDetr

    family = RtDetr if name.is_rtdetr else Detr
    if not (start and start.spec):
        return family(spec, _backbone(spec, start) if start else None)
    model = family(spec, None)
    _transfer(model, start, start.spec, reporter)
    return model


def _backbone(spec: ModelSpec, weights: Weights) -> dict[str, Tensor]:
    if not spec.timm_body:
        return backbone_from_upstream(weights.tensors)
    name = spec.parsed_name._replace(backbone=spec.timm_body)
    check_backbone(name, weights.path, weights.tensors)
    return create_body(name, weights.path).state_dict()


def _transfer(model: Detector, weights: Weights, source: ModelSpec, reporter: Reporter) -> None:
    spec, fresh = model.spec, model.state_dict()
    tensors = {
        k: v for k, v in weights.tensors.items() if k in fresh or not k.endswith(_MAY_BE_NEW)
    }
    if source.classes != spec.classes:
        matches = match_classes(source.classes, spec.classes)
        slots = {ours: theirs for theirs, ours in enumerate(matches) if ours >= 0}
        for key in tensors.keys() & fresh.keys():
            if (
                key.startswith(model.class_layers)
                and tensors[key].shape[1:] == fresh[key].shape[1:]
            ):
                tensors[key] = _class_rows(fresh[key], tensors[key], slots, len(spec.classes))
        if len(slots) < len(spec.classes):
            reporter.note(
                f"Kept everything from {weights.path} but the last layers' rows for "
                f"{plural(len(spec.classes) - len(slots), 'new class')}; {len(slots):,} that it "
                "knows keep theirs."
            )
    if _QUERIES in tensors and source.queries != spec.queries:
        tensors[_QUERIES] = _query_rows(tensors[_QUERIES], spec.queries)
    faults = [f"it lacks {k}" for k in fresh if k not in tensors and not k.endswith(_MAY_BE_NEW)]
    faults += [
        f"this does not fit: {key}"
        for key, tensor in tensors.items()
        if key not in fresh or fresh[key].shape != tensor.shape
    ]
    if faults:
        raise InputError(
            f"{weights.path} does not match {spec.name} ({faults[0]}). Use the config that it was "
            "trained with, remove the detr.* settings that change its shape, or choose other "
            "--weights."
        )
    model.load_state_dict(tensors, strict=False)


def _class_rows(fresh: Tensor, source: Tensor, slots: dict[int, int], classes: int) -> Tensor:
    """A row for each class, and in some layers a last one for no object."""
    merged = fresh.clone()
    merged[list(slots)] = source[list(slots.values())].to(merged.dtype)
    if len(merged) > classes:
        merged[-1] = source[-1]
    return merged


def _query_rows(source: Tensor, count: int) -> Tensor:
    """Further queries start near the trained ones, but not on them, or they could never part."""
    rows = source.float()[torch.arange(count) % len(source)]
    rows[len(source) :] += 0.3 * rows.std() * torch.randn_like(rows[len(source) :])
    return rows
