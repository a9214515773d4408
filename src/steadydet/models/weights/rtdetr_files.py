"""RT-DETR's own `.pth` files, and older ones of transformers, under transformers' present names.

Imports no torch.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadydet.core.classes import Category
from steadydet.core.coco_classes import COCO_CLASSES
from steadydet.families.family import ModelName
from steadydet.families.names import name_for
from steadydet.models.spec import ModelSpec
from steadydet.models.weights.stored_shapes import stored_shapes
from steadydet.models.weights.transformers_config import HGNETS, RESNETS

if TYPE_CHECKING:
    from torch import Tensor

Tensors = Mapping[str, "Tensor"]
Rules = tuple[tuple[str, str], ...]  # Upstream's name and ours. A # stands for a number.
BODY = "model.backbone.model."
_BLOCK = ("backbone.res_layers.#.blocks.#.", f"{BODY}encoder.stages.#.layers.#.")
_HG_BLOCK = ("backbone.stages.#.blocks.#.", f"{BODY}encoder.stages.#.blocks.#.")
_STARTS: Rules = (  # The first matching rule applies.
    *((f"backbone.conv1.conv1_{n + 1}", f"{BODY}embedder.embedder.{n}") for n in range(3)),
    *((f"{_BLOCK[0]}branch2{c}", f"{_BLOCK[1]}layer.{n}") for n, c in enumerate("abc")),
    ("backbone.res_layers.0.blocks.0.short", f"{BODY}encoder.stages.0.layers.0.shortcut"),
    (f"{_BLOCK[0]}short.conv", f"{_BLOCK[1]}shortcut.1"),
    ("backbone.stem", f"{BODY}embedder"),
    (f"{_HG_BLOCK[0]}aggregation_squeeze_conv", f"{_HG_BLOCK[1]}aggregation.0"),
    (f"{_HG_BLOCK[0]}aggregation_excitation_conv", f"{_HG_BLOCK[1]}aggregation.1"),
    ("backbone.stages", f"{BODY}encoder.stages"),
    *(
        (f"{side}.input_proj.#.{part}", f"model.{side}_input_proj.#.{n % 2}")
        for side in ("encoder", "decoder")
        for n, part in enumerate(("conv", "norm", "0", "1"))
    ),
    ("encoder.encoder.#.layers.#.norm2", "model.encoder.aifi.#.layers.#.final_layer_norm"),
    ("encoder.encoder", "model.encoder.aifi"),
    ("encoder", "model.encoder"),
    ("decoder.decoder", "model.decoder"),
    ("decoder.dec_score_head", "model.decoder.class_embed"),
    ("decoder.dec_bbox_head", "model.decoder.bbox_embed"),
    ("decoder.query_pos_head", "model.decoder.query_pos_head"),
    ("decoder.enc_output.proj", "model.enc_output.0"),
    ("decoder.enc_output.norm", "model.enc_output.1"),
    ("decoder", "model"),
)
_LAYER_PARTS: Rules = (
    ("cross_attn", "encoder_attn"),
    ("out_proj", "o_proj"),
    ("linear1", "mlp.fc1"),
    ("linear2", "mlp.fc2"),
    ("norm1", "self_attn_layer_norm"),
    ("norm2", "encoder_attn_layer_norm"),
    ("norm3", "final_layer_norm"),
)
_BODY_PARTS: Rules = (("conv", "convolution"), ("norm", "normalization"), ("bn", "normalization"))
_EARLIER_NAMES = (
    (r"^(class|bbox)_embed\.", r"model.decoder.\1_embed."),
    (r"\.backbone\.conv_encoder\.", ".backbone."),
    (r"\.out_proj\.", ".o_proj."),
    (r"(\.layers\.\d+)\.fc(\d)", r"\1.mlp.fc\2"),
    (r"^model\.encoder\.encoder\.", "model.encoder.aifi."),
)
_DERIVED = ("num_batches_tracked", "points_scale", ".anchors", ".valid_mask")
_POINT_SHARES = "decoder.decoder.layers.0.cross_attn.num_points_scale"
_BACKBONE_SIGNS = ("conv1.conv1_1.conv.weight", "stem.stem2a.conv.1.weight")


def is_upstream(keys: Iterable[str]) -> bool:
    return "decoder.dec_score_head.0.weight" in keys


def is_upstream_backbone(tensors: Tensors) -> bool:
    return any(sign in tensors for sign in _BACKBONE_SIGNS)


def stored_name(path: Path) -> str | None:
    """The model in a `.pth` file of RT-DETR's."""
    keys = set(stored_shapes(path))
    with suppress(ValueError):  # It is reported when the tensors are read.
        return _name(keys).text if is_upstream(keys) else None
    return None


def from_upstream(tensors: Tensors) -> dict[str, Tensor]:
    renamed: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        name = _renamed(re.sub(r"(stem2[ab]\.conv)\.1\.", r"\1.", key), forward=True)
        owner, is_joined, leaf = name.partition("in_proj_")
        if is_joined:
            parts = zip("qkv", tensor.chunk(3), strict=True)
            renamed |= {f"{owner}{letter}_proj.{leaf}": part for letter, part in parts}
        elif not key.endswith(_DERIVED):
            renamed[name] = tensor
    return renamed


def backbone_from_upstream(tensors: Tensors) -> dict[str, Tensor]:
    whole = from_upstream({f"backbone.{key}": tensor for key, tensor in tensors.items()})
    return {key.removeprefix(BODY): tensor for key, tensor in whole.items()}


def from_transformers(tensors: Tensors) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in tensors.items():
        for pattern, replacement in _EARLIER_NAMES:
            key = re.sub(pattern, replacement, key)
        if not key.endswith(_DERIVED):
            renamed[key] = tensor
    return renamed


def upstream_name(name: str) -> str:
    return _renamed(re.sub(r"\.[qkv]_proj\.", ".in_proj_", name), forward=False)


def upstream_spec(tensors: Tensors) -> ModelSpec:
    """The spec that the tensors' shapes imply. Raises ValueError if it cannot be built."""
    keys = {key for key in tensors if key.endswith("weight")}

    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, key)) for key in keys)

    def rows(layer: str) -> int:
        return len(tensors[f"{layer}.weight"])

    if "decoder.tgt_embed.weight" in keys:
        raise ValueError("it has learned queries")
    name, slots = _name(set(tensors)), rows("decoder.dec_score_head.0")
    if rows("decoder.enc_score_head") != slots:
        raise ValueError("it picks its queries without classes")
    samples = rows("decoder.decoder.layers.0.cross_attn.attention_weights")  # Of all heads.
    points = samples // (8 * 3)
    if (shares := tensors.get(_POINT_SHARES)) is not None:  # Only v2 has them: one for each point.
        if shares.max() > 1.01 * shares.min():
            raise ValueError("its num_points differ by level")
        points = len(shares) // 3
    width = rows("encoder.lateral_convs.0.conv")
    settings: dict[str, Any] = {
        "name": name.text,
        "size": name.default_size,
        "classes": COCO_CLASSES if slots == 80 else [Category(n, None) for n in range(slots)],
        "transposed_positions": True,
        "channels": rows("decoder.decoder.layers.0.linear2"),
        "decoder_ffn": rows("decoder.decoder.layers.0.linear1"),
        "decoder_layers": count(r"decoder\.decoder\.layers\.\d+\.linear1\.weight"),
        "encoder_channels": width,
        "encoder_ffn": rows("encoder.encoder.0.layers.0.linear1"),
        "encoder_layers": count(r"encoder\.encoder\.0\.layers\.\d+\.linear1\.weight"),
        "expansion": rows("encoder.fpn_blocks.0.conv1.conv") / width,
        "points": points,
        "decoder_heads": samples // (3 * max(points, 1)),
        "denoising": 100 * ("decoder.denoising_class_embed.weight" in keys),
    }
    return ModelSpec.model_validate(name.family.defaults(name) | settings)


def _name(keys: set[str]) -> ModelName:
    family = "rtdetrv2" if _POINT_SHARES in keys else "rtdetr"
    return name_for(family, _backbone({key for key in keys if key.endswith("weight")}))


def _backbone(keys: set[str]) -> str:
    def blocks(stages: str) -> list[int]:
        starts = [f"backbone.{stages}.{stage}.blocks." for stage in range(4)]
        return [len({k.split(".")[4] for k in keys if k.startswith(start)}) for start in starts]

    kind = "bottleneck" if any(".branch2c." in key for key in keys) else "basic"
    found = [name for name, shape in RESNETS.items() if shape == (kind, blocks("res_layers"))]
    found += [name for name, shape in HGNETS.items() if shape[-1] == blocks("stages")]
    if not found or not any(f"backbone.{sign}" in keys for sign in _BACKBONE_SIGNS):
        raise ValueError("transformers lacks its backbone, which is neither ResNet-D nor HGNetv2")
    return found[0]


def _renamed(name: str, *, forward: bool) -> str:
    for pattern, replacement in _patterns(_STARTS, forward):
        name, found = re.subn(f"^{pattern}", replacement, name)
        if found:
            break
    in_body = name.startswith((BODY, "backbone."))
    for pattern, replacement in _patterns(_BODY_PARTS if in_body else _LAYER_PARTS, forward):
        name = re.sub(rf"(?<=\.){pattern}", replacement, name)
    return name


@cache
def _patterns(rules: Rules, forward: bool) -> list[tuple[str, str]]:
    patterns = []
    for old, new in rules if forward else sorted((r[::-1] for r in rules), key=_longest_first):
        for group in range(1, new.count("#") + 1):
            new = new.replace("#", rf"\g<{group}>", 1)
        patterns.append((re.escape(old).replace(r"\#", r"(\d+)") + r"(?=\.)", new))
    return patterns


def _longest_first(rule: tuple[str, str]) -> int:
    return -len(rule[0])
