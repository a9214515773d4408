"""Between a spec and transformers' config.json and preprocessor_config.json. Imports no torch."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadydet.core.classes import MAX_CLASSES, Category
from steadydet.core.coco_classes import COCO_CLASSES
from steadydet.core.errors import InputError, brief, first_line
from steadydet.core.sizes import MIB
from steadydet.families.family import ModelName
from steadydet.families.names import name_for
from steadydet.models.spec import WEIGHTS_FILE, ModelSpec, stored_spec
from steadydet.models.weights.rfdetr_files import is_rfdetr, rfdetr_spec
from steadydet.models.weights.stored_shapes import stored_shapes

CONFIG_FILE, PREPROCESSOR_FILE = "config.json", "preprocessor_config.json"
_THEIR_FILES = (WEIGHTS_FILE, "pytorch_model.bin")
_TYPES = {"detr": "detr", "rtdetr": "rt_detr", "rtdetrv2": "rt_detr_v2"}
_CLASS_NAMES = {"detr": "Detr", "rtdetr": "RTDetr", "rtdetrv2": "RTDetrV2"}
_SHARED_KEYS = {  # Ours, and transformers'.
    "channels": "d_model",
    "queries": "num_queries",
    "encoder_layers": "encoder_layers",
    "encoder_ffn": "encoder_ffn_dim",
    "encoder_heads": "encoder_attention_heads",
    "decoder_layers": "decoder_layers",
    "decoder_ffn": "decoder_ffn_dim",
    "decoder_heads": "decoder_attention_heads",
    "auxiliary": "auxiliary_loss",
}
_RTDETR_KEYS = _SHARED_KEYS | {
    "encoder_channels": "encoder_hidden_dim",
    "expansion": "hidden_expansion",
    "points": "decoder_n_points",
    "denoising": "num_denoising",
}
_KEYS = {
    "detr": _SHARED_KEYS | {"dilated": "dilation"},
    "rtdetr": _RTDETR_KEYS,
    "rtdetrv2": _RTDETR_KEYS | {"sampling": "decoder_method"},
}
# Other values of these give the same tensors another meaning, so loading would not notice.
_DETR_FIXED = {"activation_function": "relu", "position_embedding_type": "sine"}
_RTDETR_FIXED = {
    "activation_function": "silu",
    "encoder_activation_function": "gelu",
    "decoder_activation_function": "relu",
    "normalize_before": False,
    "learn_initial_query": False,
    "use_focal_loss": True,
    "encode_proj_layers": [2],
    "num_feature_levels": 3,
    "positional_encoding_temperature": 10000,
    "decoder_offset_scale": 0.5,
    "layer_norm_eps": 1e-5,
    "batch_norm_eps": 1e-5,
}
RESNETS = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
}
HGNETS = {  # The stem's two widths, the first stage's output, inner widths, and blocks.
    "hgnetv2_b4": ([32, 48], 128, [48, 96, 192, 384], [1, 1, 3, 1]),
    "hgnetv2_b5": ([32, 64], 128, [64, 128, 256, 512], [1, 2, 5, 2]),
    "hgnetv2_b6": ([48, 96], 192, [96, 192, 384, 768], [2, 3, 6, 3]),
}
# The published RT-DETR models give six of COCO's classes their Pascal VOC names.
_VOC_NAMES = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch"}
_VOC_NAMES |= {"pottedplant": "potted plant", "diningtable": "dining table", "tvmonitor": "tv"}


def network_config(spec: ModelSpec, levels: list[int] | None) -> dict[str, Any]:
    """`levels` are the maps that a timm backbone is to give."""
    name = spec.parsed_name
    names = [category.name or f"LABEL_{n}" for n, category in enumerate(spec.classes)]
    config: dict[str, Any] = {
        "model_type": _TYPES[name.family.name],
        "architectures": [f"{_CLASS_NAMES[name.family.name]}ForObjectDetection"],
        "id2label": dict(enumerate(names)),
        "label2id": {label: slot for slot, label in enumerate(names)},
        "backbone_config": _backbone_config(spec, levels),
    }
    settings = spec.model_dump()
    config |= {key: settings[setting] for setting, key in _KEYS[name.family.name].items()}
    if name.is_rtdetr:
        config["decoder_in_channels"] = [spec.detr.encoder_channels] * 3
        config["freeze_backbone_batch_norms"] = False  # Its freezing drops timm's activations.
    return config


def preprocessor_config(spec: ModelSpec) -> dict[str, Any]:
    resize, is_rtdetr = spec.resizing, spec.parsed_name.is_rtdetr
    keys = ("shortest_edge", "longest_edge") if resize.mode == "fit" else ("width", "height")
    sides = resize.size if resize.mode == "fit" else resize.fitted(1, 1)
    return {
        "image_processor_type": f"{'RTDetr' if is_rtdetr else 'Detr'}ImageProcessor",
        "do_resize": True,
        "size": dict(zip(keys, sides, strict=True)),
        "do_normalize": True,
        "image_mean": spec.mean,
        "image_std": spec.std,
        "do_pad": not is_rtdetr,
    }


def described_spec(weights: Path) -> ModelSpec | None:
    """The file's spec, if its metadata, shapes or config.json give one. No tensor is read."""
    if spec := stored_spec(weights):
        return spec
    if is_rfdetr(shapes := stored_shapes(weights)):
        with suppress(ValueError):  # It is reported when the tensors are read.
            return rfdetr_spec(shapes, config_beside(weights))
    return transformers_spec(weights.parent) if weights.name in _THEIR_FILES else None


def config_beside(weights: Path) -> dict[str, Any]:
    return _read(weights.parent / CONFIG_FILE) if weights.name in _THEIR_FILES else {}


def transformers_spec(folder: Path) -> ModelSpec | None:
    """What a folder saved by transformers holds; None if it has no config of a DETR."""
    config = _read(folder / CONFIG_FILE)
    family = next(
        (ours for ours, theirs in _TYPES.items() if theirs == config.get("model_type")), None
    )
    if family is None:
        return None
    try:
        name, timm_body = _backbone_of(config, family)
        for key, value in (_RTDETR_FIXED if name.is_rtdetr else _DETR_FIXED).items():
            if config.get(key, value) != value:
                raise ValueError(f"{key} is {brief(config[key])}, and only {value} is supported")
        # Keys that are left out have transformers' defaults, whatever the backbone.
        settings = name.family.defaults(name_for(family, "resnet50")) | {
            "auxiliary": name.is_rtdetr
        }
        settings |= {
            ours: config[theirs] for ours, theirs in _KEYS[family].items() if theirs in config
        }
        settings |= {"name": name.text, "timm_body": timm_body, "classes": _classes(config)}
        settings |= _preprocessing(_read(folder / PREPROCESSOR_FILE), name)
        settings["freeze_stem"] = name.family.defaults(name).get("freeze_stem", True)
        settings["dilated"] = bool(settings.get("dilated"))
        return ModelSpec.model_validate(settings)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"{folder / CONFIG_FILE}: cannot build this model ({first_line(error)}). "
            "docs/models.md lists the ones that can be built."
        ) from None


def preprocessing_caveat(folder: Path, spec: ModelSpec) -> str | None:
    """A warning, if steadydet will prepare images differently from the model's training."""
    file, (short, long) = folder / PREPROCESSOR_FILE, spec.size
    if not _read(file):
        return (
            f"{folder} has no {PREPROCESSOR_FILE}, so its size is taken to be {short},{long}, with "
            "the usual pixel values. If it was trained otherwise, save its processor there too."
        )
    if not spec.parsed_name.family.pads and not spec.resize:
        return (
            f"{file} keeps each image's shape, but {spec.name} stretches images here. Its scores "
            "may be lower until it is fine-tuned."
        )
    return None


def _backbone_config(spec: ModelSpec, levels: list[int] | None) -> dict[str, Any]:
    name = spec.parsed_name
    if spec.detr.timm_body:
        return {
            "model_type": "timm_backbone",
            "backbone": spec.detr.timm_body,
            "use_pretrained_backbone": False,
            "out_indices": levels,
            "output_stride": 16 if spec.detr.dilated else None,
        }
    if name.backbone in HGNETS:
        stem, first, inner, blocks = HGNETS[name.backbone]
        widths = [first, 512, 1024, 2048]
        return {
            "model_type": "hgnet_v2",
            "stem_channels": [3, *stem],
            "stage_in_channels": [stem[1], *widths[:3]],
            "stage_mid_channels": inner,
            "stage_out_channels": widths,
            "stage_num_blocks": blocks,
            "hidden_sizes": widths,
            "out_indices": [2, 3, 4],
        }
    kind, depths = RESNETS[name.backbone]
    return {
        "model_type": "rt_detr_resnet" if name.is_rtdetr else "resnet",
        "layer_type": kind,
        "depths": depths,
        "hidden_sizes": [(64 if kind == "basic" else 256) << stage for stage in range(4)],
        "out_indices": [2, 3, 4] if name.is_rtdetr else [4],
    }


def _backbone_of(config: Mapping[str, Any], family: str) -> tuple[ModelName, str | None]:
    nested = config.get("backbone_config") or {}
    kind = nested.get("model_type")
    if kind == "timm_backbone" or (not nested and (family == "detr" or config.get("backbone"))):
        body = nested.get("backbone") or config.get("backbone") or "resnet50"
        if not re.fullmatch(r"[\w.]+", body):
            raise ValueError(f"its backbone, {brief(body)}, is not one of timm's")
        return name_for(family, body.removesuffix("d") if body[:-1] in RESNETS else body), body
    found = []
    if kind == "hgnet_v2":
        blocks = nested.get("stage_num_blocks", [1, 1, 3, 1])
        found = [name for name, shape in HGNETS.items() if shape[-1] == blocks]
    elif kind in (None, "resnet" if family == "detr" else "rt_detr_resnet"):
        shape = nested.get("layer_type", "bottleneck"), nested.get("depths", [3, 4, 6, 3])
        found = [name for name in RESNETS if RESNETS[name] == shape]
    if not found:
        raise ValueError(f"its {kind} backbone is not supported")
    return name_for(family, found[0]), None


def _classes(config: Mapping[str, Any]) -> list[Category]:
    labels = {int(slot): str(name) for slot, name in (config.get("id2label") or {}).items()}
    count = len(labels) or min(config.get("num_labels", 2), MAX_CLASSES)
    names = [labels.get(slot, f"LABEL_{slot}") for slot in range(count)]
    if [_VOC_NAMES.get(name, name) for name in names] == [
        category.name for category in COCO_CLASSES
    ]:
        return COCO_CLASSES
    return [Category(n, None if name == f"LABEL_{n}" else name) for n, name in enumerate(names)]


def _preprocessing(config: Mapping[str, Any], name: ModelName) -> dict[str, Any]:
    size, settings = config.get("size"), dict[str, Any](size=name.default_size)
    if isinstance(size, int):
        settings["size"] = size, max(size, config.get("max_size", 1333))
    elif size and size.get("height"):
        settings["size"] = sorted((size["height"], size["width"]))
        settings["resize"] = "stretch-tall" if size["height"] > size["width"] else "stretch"
    elif size:
        short = size.get("shortest_edge") or size["max_height"]
        settings["size"] = sorted((short, size.get("longest_edge") or size.get("max_width", short)))
    if config.get("do_normalize", not name.is_rtdetr):
        usual = ModelSpec.model_fields
        return settings | {
            key: config.get(f"image_{key}") or usual[key].default for key in ("mean", "std")
        }
    return settings | {"mean": (0.0,) * 3, "std": (1.0,) * 3}


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            found = json.loads(stream.read(16 * MIB))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"{file}: cannot read it ({first_line(error)}). Save or download the model again."
        ) from None
    return found if isinstance(found, dict) else {}
