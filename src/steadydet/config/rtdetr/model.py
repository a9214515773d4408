"""Translate the model, its starting weights, its criterion and its post-processor."""

from collections.abc import Mapping
from typing import Any

from steadydet.config.blocks import Block
from steadydet.config.model_settings import heeded_settings
from steadydet.families.names import parse_name

_DECODERS = {"RTDETRTransformer": "rtdetr", "RTDETRTransformerv2": "rtdetrv2"}
_CRITERIA = ("SetCriterion", "RTDETRCriterion", "RTDETRCriterionv2")
_TIMM_NAMES = {"DLANet": "dla34", "RegNet": "regnety_040"}
# Each key's setting, and its default in RT-DETR's code.
_ENCODER = {
    "hidden_dim": ("encoder_channels", 256),
    "dim_feedforward": ("encoder_ffn", 1024),
    "nhead": ("encoder_heads", 8),
    "num_encoder_layers": ("encoder_layers", 1),
    "expansion": ("expansion", 1.0),
}
_DECODER = {
    "hidden_dim": ("channels", 256),
    "dim_feedforward": ("decoder_ffn", 1024),
    "nhead": ("decoder_heads", 8),
    "eval_idx": ("eval_layer", -1),
}
_QUERIES = {
    "num_queries": ("queries", 300),
    "num_denoising": ("denoising", 100),
    "label_noise_ratio": ("label_noise", 0.5),
    "box_noise_scale": ("box_noise", 1.0),
    "aux_loss": ("auxiliary", True),
}
_LOSSES = {"loss_vfl": ("class_weight", 0.0), "loss_bbox": ("box_weight", 0.0)}
_LOSSES |= {"loss_giou": ("giou_weight", 0.0)}
_COSTS = {"cost_class": ("class_cost", 2.0), "cost_bbox": ("box_cost", 5.0)}
_COSTS |= {"cost_giou": ("giou_cost", 2.0)}
# Keys that transformers' network allows only one value for. A scalar is a list of one.
_Fixed = dict[str, list[Any]]
_FIXED_RESNET: _Fixed = {
    "variant": ["d"],
    "num_stages": [4],
    "return_idx": [1, 2, 3],
    "act": ["relu"],
}
_FIXED_HGNET: _Fixed = {"return_idx": [1, 2, 3], "use_lab": [False]}
_FIXED_ENCODER: _Fixed = {
    "feat_strides": [8, 16, 32],
    "use_encoder_idx": [2],
    "enc_act": ["gelu"],
    "act": ["silu"],
    "depth_mult": [1.0],
    "pe_temperature": [10000.0],
}
_FIXED_DECODER: _Fixed = {
    "feat_strides": [8, 16, 32],
    "num_levels": [3],
    "activation": ["relu"],
    "learnt_init_query": [False],
    "learn_query_content": [False],
    "query_select_method": ["default"],
    "position_embed_type": ["sine"],
    "eps": [0.01],
}


class Model:
    """The blocks of the config's model, and the model that will be built, which may be another."""

    def __init__(self, root: Block) -> None:
        self.kind, self.block = part(root, root, "model")
        self.backbone_kind, self.backbone = part(root, self.block, "backbone")
        self.encoder_kind, self.encoder = part(root, self.block, "encoder")
        self.decoder_kind, self.decoder = part(root, self.block, "decoder")
        self.written = f"{_DECODERS.get(self.decoder_kind, 'rtdetr')}-{self._backbone_name()}"
        self.name = parse_name(root.overrides.get("model") or self.written)
        self.is_as_written = self.name.is_rtdetr and self.name[2:] == parse_name(self.written)[2:]

    def put(self, block: Block, setting: str, value: Any, *keys: str) -> None:
        if self.name.is_rtdetr and f"detr.{setting}" in heeded_settings(self.name):
            block.put(f"detr.{setting}", value, *keys)
        else:
            block.mark("not-needed", "--model names another model.", *keys)

    def carry(self, block: Block, keys: Mapping[str, tuple[str, Any]]) -> None:
        for key, (setting, default) in keys.items():
            self.put(block, setting, block.get(key, default), key)

    def _backbone_name(self) -> str:
        if self.backbone_kind == "HGNetv2":
            return f"hgnetv2{self.backbone.get('name', 'L').lower()}"
        if self.backbone_kind == "PResNet":
            return f"r{self.backbone.get('depth', 50)}"
        return "other"


def part(root: Block, owner: Block, key: str) -> tuple[str, Block]:
    """A component's class and arguments, given inline with `type` or in a top-level block."""
    if owner.is_block(key):
        inline = owner.sub(key)
        kind = inline.get("type", "")
        inline.mark("kept", f"the class is {kind}.", "type")
        return kind, inline
    kind = owner.get(key, "")
    return kind, root.sub(kind)


def translate_model(root: Block) -> Model:
    model = Model(root)
    if "model" not in root.overrides:
        _refuse_unknown_parts(root, model)
    root.put("model", model.written, "model")
    for key in ("backbone", "encoder", "decoder"):
        if not model.block.is_block(key):
            model.block.mark("translated", f"model = {model.written}", key)
    if model.is_as_written:
        _translate_shape(model)
    model.carry(model.decoder, _QUERIES)
    _translate_start(root, model)
    _translate_criterion(root, model)
    if root.has("num_classes"):
        model.put(root, "num_classes", root.get("num_classes", 80), "num_classes")
    datasets = root.sub("train_dataloader", "dataset")
    remaps = root.get("remap_mscoco_category", datasets.get("remap_mscoco_category", False))
    for block in (root, datasets, root.sub("val_dataloader", "dataset")):
        model.put(block, "class_ids", "coco" if remaps else "raw", "remap_mscoco_category")
    _, postprocessor = part(root, root, "postprocessor")
    count = root.get("num_top_queries", postprocessor.get("num_top_queries", 300))
    for block in (root, postprocessor):
        block.put("max_dets", count, "num_top_queries")
    root.mark("kept", "the best pairs of query and class are the detections.", "postprocessor")
    for block in (model.backbone, model.encoder, model.decoder) if not model.is_as_written else ():
        block.mark_rest("not-needed", "another model is built.")
    used = (model.backbone_kind, model.decoder_kind, part(root, root, "criterion")[0])
    unused = [kind for kind in ("PResNet", *_DECODERS, *_CRITERIA) if kind not in used]
    root.mark("not-needed", "nothing in the config uses this block.", *unused)
    return model


def _refuse_unknown_parts(root: Block, model: Model) -> None:
    advice = "steadydet builds RT-DETR and RT-DETRv2. Choose one of its models with --model."
    if model.kind != "RTDETR":
        root.refuse(f"is {model.kind}. {advice}", "model")
        return
    for key, kind, known in (
        ("encoder", model.encoder_kind, ["HybridEncoder"]),
        ("decoder", model.decoder_kind, _DECODERS),
    ):
        if kind not in known:
            model.block.refuse(f"is {kind}. {advice}", key)
    if model.written.endswith("-other"):
        lacks = f"transformers' RT-DETR has no {model.backbone_kind} backbone."
        model.backbone.mark("unsupported", lacks)
        stand_in = model.written.replace("other", _TIMM_NAMES.get(model.backbone_kind, "r50"))
        fix = f"Use PResNet or HGNetv2, or one of timm's with --model {stand_in}."
        model.block.refuse(f"cannot be built: {lacks} {fix}", "backbone")


def _translate_shape(model: Model) -> None:
    backbone, encoder, decoder = model.backbone, model.encoder, model.decoder
    backbone.mark("translated", f"model = {model.written}", "depth", "name")
    _require(backbone, _FIXED_HGNET if model.backbone_kind == "HGNetv2" else _FIXED_RESNET)
    _require(encoder, _FIXED_ENCODER)
    _require(decoder, _FIXED_DECODER)
    model.carry(encoder, _ENCODER)
    model.carry(decoder, _DECODER)
    depths = ("num_layers", "num_decoder_layers")
    model.put(decoder, "decoder_layers", decoder.get(depths[0], decoder.get(depths[1], 6)), *depths)
    points = decoder.all("num_points", int) or [decoder.get("num_decoder_points", 4)]
    if len(set(points)) > 1:
        _require(decoder, {"num_points": points[:1] * 3})
    model.put(decoder, "points", points[0], "num_points", "num_decoder_points")
    model.carry(decoder, {"cross_attn_method": ("sampling", "default")})
    encoder.mark("not-needed", "the backbone determines this.", "in_channels")
    encoder.mark("not-needed", "this changes only the names in a checkpoint.", "version")
    decoder.mark("not-needed", "the encoder determines this.", "feat_channels")
    for block in (encoder, decoder):
        if block.get("dropout", 0.0):
            block.mark("unsupported", "dropout would make a split batch inexact.", "dropout")
        block.mark("kept", "dropout is off.", "dropout")


def _require(block: Block, fixed: _Fixed) -> None:
    for key, wanted in fixed.items():
        if (block.all(key, type(wanted[0])) or wanted) != wanted:
            shown = wanted[0] if len(wanted) == 1 else wanted
            block.refuse(f"can only be {shown} here. Set it to that.", key)
        block.mark("kept", "steadydet uses the same value.", key)


def _translate_start(root: Block, model: Model) -> None:
    backbone = model.backbone
    stages = backbone.get("freeze_at", -1)
    model.put(backbone, "freeze_stem", stages >= 0, "freeze_at")
    if stages > 0 and model.name.is_rtdetr:
        last = min(stages, 4)
        stage = rf"(res_layers\.|stages[._])[0-{last - 1}]|layer[1-{last}]"
        root.settings["freeze"] = [rf"^backbone\.({stage})\."]
    is_frozen = backbone.get("freeze_norm", model.backbone_kind == "PResNet")
    model.put(backbone, "backbone_norm", "frozen" if is_frozen else "live", "freeze_norm")
    if not is_frozen:
        model.put(backbone, "head_norm", "live", "freeze_norm")
    finder = root.path_finder()
    start = next((key for key in ("resume", "tuning") if root.get(key, "")), None)
    if start == "resume" and "weights" not in root.overrides:
        root.mark("substituted", "only the weights are taken; training starts anew.", start)
    if start or "weights" in root.overrides:
        backbone.mark("not-needed", "other weights are named.", "pretrained")
    if start:
        written = root.get(start, "")
        root.put("weights", finder.find(written, required=True) or written, start)
    elif (source := backbone.get("pretrained", "false")) in ("true", "false"):
        if source == "true":
            backbone.mark("substituted", "timm's ImageNet weights stand in.", "pretrained")
        backbone.put("weights", "imagenet" if source == "true" else "none", "pretrained")
    else:
        backbone.put("weights", finder.find(source, required=True) or source, "pretrained")
    root.mark("not-needed", "this is empty, or resume takes precedence.", "resume", "tuning")


def _translate_criterion(root: Block, model: Model) -> None:
    kind, criterion = part(root, root, "criterion")
    if kind not in _CRITERIA or set(criterion.all("losses", str)) != {"vfl", "boxes"}:
        note = "the loss is always RT-DETR's: varifocal, L1 and GIoU."
        root.mark("substituted", note, "criterion")
        criterion.mark("substituted", note, "losses", "weight_dict", "alpha", "gamma")
    else:
        model.carry(criterion.sub("weight_dict"), _LOSSES)
        model.carry(criterion, {"alpha": ("focal_alpha", 0.2), "gamma": ("focal_gamma", 2.0)})
    _, matcher = part(root, criterion, "matcher")
    model.carry(matcher.sub("weight_dict"), _COSTS)
    model.carry(matcher, {"alpha": ("cost_alpha", 0.25), "gamma": ("cost_gamma", 2.0)})
    criterion.mark("kept", "the losses are varifocal, L1 and GIoU.", "losses")
    if not root.is_block("criterion"):
        root.mark("kept", "each image is matched separately, with paired IoU.", "criterion")
    _require(root, {"use_focal_loss": [True]})
