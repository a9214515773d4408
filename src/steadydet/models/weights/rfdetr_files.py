"""RF-DETR's weights, in the rfdetr package's layout or in transformers'. Imports no torch."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from steadydet.core.classes import Category
from steadydet.core.coco_classes import COCO_CLASSES
from steadydet.families.names import parse_name
from steadydet.families.rfdetr_presets import SHAPES
from steadydet.models.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

CLASS_LAYERS = ("class_embed.", "model.enc_out_class_embed.")
QUERY_TABLES = ("model.query_feat.weight", "model.reference_point_embed.weight")
_BODY, _DECODER = "model.backbone.backbone.", "model.decoder.layers."
_COCO_SLOTS = 91  # One for each of COCO's ids.
_ATTENTION = {"attention.query": "q", "attention.key": "k", "attention.value": "v"}
_ATTENTION |= {"output.dense": "o"}
_RENAMES = (  # Each applies in turn.
    (r"^(model\.|_orig_mod\.)+", ""),
    (r"^transformer\.", ""),
    (r"^refpoint_embed", "reference_point_embed"),
    (r"^backbone\.0\.encoder\.encoder", "backbone.backbone"),
    (r"^backbone\.0\.projector\.stages\.0\.0", "backbone.projector.projector_layer"),
    (r"^backbone\.0\.projector\.stages\.0\.1", "backbone.projector.layer_norm"),
    (r"\.m\.", ".bottlenecks."),
    (r"\.cv(\d)\.", r".conv\1."),
    (r"\.bn\.", ".norm."),
    (r"^decoder\.norm", "decoder.layernorm"),
    (r"^(decoder.*)norm1", r"\1self_attn_layer_norm"),
    (r"^(decoder.*)norm2", r"\1cross_attn_layer_norm"),
    (r"^(decoder.*)norm3", r"\1layer_norm"),
    (r"\.linear(\d)", r".mlp.fc\1"),
    (r"\.out_proj", ".o_proj"),
    (r"^segmentation_head\.bias", "segmentation_bias"),
    (r"^segmentation_head\.", ""),
    (r"^(blocks\.\d+)\.norm", r"\1.layernorm"),
    (r"\.dwconv", ".depthwise_conv"),
    (r"\.pwconv1", ".pointwise_conv"),
    (r"\.norm_in", ".norm"),
    (r"_block\.layers\.0", "_block.mlp.fc1"),
    (r"_block\.layers\.2", "_block.mlp.fc2"),
    (r"^(?=blocks|spatial_features|query_features|segmentation_bias)", "mask_head."),
    (r"^(?!class_embed|bbox_embed|mask_head)", "model."),
)


def is_rfdetr(keys: Iterable[str]) -> bool:
    return any(key.endswith("enc_out_class_embed.0.weight") for key in keys)


def with_attention_names(key: str) -> str:
    """DINOv2's files have older names for the attention layers."""
    for old, letter in _ATTENTION.items():
        key = key.replace(f"attention.{old}", f"attention.{letter}_proj")
    return key


def rfdetr_spec(shapes: Mapping[str, Sequence[int]], stated: Mapping[str, Any]) -> ModelSpec:
    """Raises ValueError if the model cannot be built.

    `stated` is transformers' config.json, or the settings that rfdetr saves beside the tensors.
    """
    shapes = {_renamed(key): shape for key, shape in shapes.items()}
    try:
        settings = _shape_settings(shapes)
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from None
    if settings["patch"] not in (12, 16):
        raise ValueError("only the sizes Nano to Large are supported, not the older Base and Large")
    side, masks = settings["position_grid"] * settings["patch"], "mask_head.segmentation_bias"
    nearest = min(
        (name for name in SHAPES if ("-seg" in name) == (masks in shapes)),
        key=lambda name: (
            abs(SHAPES[name].decoder_layers - settings["decoder_layers"]),
            abs(SHAPES[name].side - side),
        ),
    )
    name = parse_name(nearest)
    if windows := (stated.get("backbone_config") or stated).get("num_windows"):
        settings["windows"] = windows
    classes = _classes(shapes["class_embed.weight"][0], stated)
    settings |= {"name": nearest, "size": (side, side), "classes": classes}
    return ModelSpec.model_validate(name.family.defaults(name) | settings)


def from_rfdetr(tensors: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    """The tensors under our names, without the rows of class slots that are never trained."""
    renamed, rows = dict[str, "Tensor"](), [int(category.id) for category in spec.classes]
    for key, tensor in tensors.items():
        name = _renamed(key)
        owner, is_joined, leaf = name.partition("in_proj_")
        if is_joined:
            parts = zip("qkv", tensor.chunk(3), strict=True)
            renamed |= {f"{owner}{letter}_proj.{leaf}": part for letter, part in parts}
        elif not key.endswith("_kp_active_mask"):
            renamed[name] = tensor[rows] if name.startswith(CLASS_LAYERS) else tensor
    return renamed


def _renamed(key: str) -> str:
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return with_attention_names(key)


def _shape_settings(shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, key)) for key in shapes)

    if any("keypoint" in key for key in shapes):
        raise ValueError("it finds keypoints")
    _, positions, width = shapes[f"{_BODY}embeddings.position_embeddings"]
    (queries, channels), groups = shapes[QUERY_TABLES[0]], count(r"model\.enc_output\.\d+\.bias")
    heads = max(channels // 32, 1)
    return {
        "patch": shapes[f"{_BODY}embeddings.patch_embeddings.projection.weight"][-1],
        "position_grid": math.isqrt(positions - 1),
        "encoder_channels": width,
        "encoder_heads": max(width // 64, 1),
        "encoder_layers": count(rf"{_BODY}encoder\.layer\.\d+\.norm1\.bias"),
        "channels": channels,
        "groups": groups,
        "queries": queries // max(groups, 1),
        "decoder_layers": count(rf"{_DECODER}\d+\.mlp\.fc1\.bias"),
        "decoder_ffn": shapes[f"{_DECODER}0.mlp.fc1.bias"][0],
        "decoder_heads": heads,
        "points": shapes[f"{_DECODER}0.cross_attn.attention_weights.bias"][0] // (2 * heads),
    }


def _classes(slots: int, stated: Mapping[str, Any]) -> list[Category]:
    """Each class has its slot's number for an id."""
    names = stated.get("id2label") or stated.get("class_names") or {}
    listed = names.items() if isinstance(names, Mapping) else enumerate(names)
    named = [
        Category(int(slot), str(name))
        for slot, name in listed
        if int(slot) < slots and name not in ("N/A", f"LABEL_{slot}")
    ]
    coco_names = [category.name for category in COCO_CLASSES]
    if slots == _COCO_SLOTS and [category.name for category in named] in ([], coco_names):
        return COCO_CLASSES
    return sorted(named) or [Category(slot, None) for slot in range(slots)]
