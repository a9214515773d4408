"""RF-DETR. Training matches several groups of queries, each on its own, and detecting uses one.

A stage is the proposals or one decoder layer. Guesses list each stage's groups in turn, as layers.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import RfDetrConfig, RfDetrForObjectDetection
from transformers.models.rf_detr.modeling_rf_detr import encode_sinusoidal_position_embedding

from steadydet.core.errors import InputError, first_line
from steadydet.families.family import ModelName
from steadydet.families.rfdetr_presets import DINOV2
from steadydet.models.batch import BatchTargets, Images
from steadydet.models.boxes import take_rows
from steadydet.models.detection_rows import DetectionRows
from steadydet.models.detector import QUERY_CHOICE_LAG, Detector, Features
from steadydet.models.detr import loss as set_loss
from steadydet.models.detr.base import in_float32
from steadydet.models.detr.loss import Guesses, Pairs, Truth
from steadydet.models.recompute import recomputed
from steadydet.models.rfdetr import backbone, mask_loss
from steadydet.models.rfdetr.mask_head import MaskHead
from steadydet.models.spec import ModelSpec
from steadydet.models.weights.rfdetr_files import CLASS_LAYERS, QUERY_TABLES

_PRIOR = 0.01  # A new model's score for everything.
_ANCHOR_SIDE, _EDGE = 0.05, 0.01  # As shares of the input. Anchors nearer the edge are blank.


class Stages(NamedTuple):
    states: list[Tensor]  # For each stage, [images, groups x queries, channels].
    guesses: Guesses


class RfDetr(Detector):
    counts_whole_batch = True
    class_layers = CLASS_LAYERS
    competing_layers: Mapping[str, float] = {"enc_out_class_embed.": QUERY_CHOICE_LAG}
    mask_layers = ("mask_head.",)

    def __init__(self, spec: ModelSpec, backbone_weights: Mapping[str, Tensor] | None) -> None:
        super().__init__(spec)
        if spec.detr.encoder_layers % 4:
            raise InputError(f"{spec.name} needs detr.encoder_layers to be a multiple of 4.")
        try:
            network = RfDetrForObjectDetection(config := _config(spec))
        except ValueError as error:
            raise InputError(
                f"Cannot build {spec.name} with these settings ({first_line(error)})."
            ) from error
        self.model: Any = network.model
        self.class_embed, self.bbox_embed = network.class_embed, network.bbox_embed
        self.mask_head = MaskHead(config) if spec.masks else None
        self._initialise()
        if backbone_weights:
            self.body.load_state_dict(backbone_weights)
        self.body.embeddings.mask_token.requires_grad_(False)  # Only DINOv2's own training uses it.
        self.eval()

    @classmethod
    def new_settings(cls, name: ModelName, backbone: Mapping[str, Tensor] | None) -> dict[str, Any]:
        return name.family.defaults(name)

    @classmethod
    def on_backbone(cls, spec: ModelSpec, file: Path, tensors: Mapping[str, Tensor]) -> Detector:
        try:
            return cls(
                spec, backbone.from_dinov2(tensors, spec.detr.patch, spec.detr.position_grid)
            )
        except (KeyError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "state_dict" not in str(error):
                raise  # Such as a lack of memory.
            raise InputError(
                f"{file} is neither an RF-DETR nor the backbone of {spec.name}. Use --weights "
                f"{DINOV2}, and leave the detr.encoder_* settings alone."
            ) from None

    @property
    def body(self) -> Any:
        return self.model.backbone.backbone

    def backbone_parameters(self) -> list[nn.Parameter]:
        return list(self.body.parameters())

    def backbone_rate(self, name: str) -> float:
        return backbone.rate_by_depth(name, self.spec.detr.encoder_layers)

    def set_frugal(self, frugal: bool) -> None:
        self.frugal = frugal

    def adapted(self, tensors: dict[str, Tensor], source: ModelSpec) -> dict[str, Tensor]:
        """Further queries and groups repeat the trained ones. Each gets its own proposal."""
        ours, theirs = self.spec.detr, source.detr
        groups = torch.arange(ours.groups) % theirs.groups
        rows = groups[:, None] * theirs.queries + torch.arange(ours.queries) % theirs.queries
        for key in tensors.keys() & set(QUERY_TABLES):
            tensors[key] = tensors[key][rows.flatten()]
        for key in [key for key in tensors if key.startswith("model.enc_out")]:
            _, layer, group, leaf = key.split(".", 3)
            trained = tensors.pop(key)
            for copy in range(int(group), ours.groups, theirs.groups):
                tensors[f"model.{layer}.{copy}.{leaf}"] = trained
        return tensors

    def features(self, pixels: Tensor) -> Features:
        maps = backbone.feature_maps(self.body, pixels, frugal=self.frugal)
        return (recomputed(self.model.backbone.projector, maps, when=self.frugal),)

    def stages(self, feature_map: Tensor, groups: int) -> Stages:
        model, memory = self.model, feature_map.flatten(2).mT
        contents, proposals = self._propose(feature_map, groups)
        images, queries = contents.shape[1:3]
        states, nudges = (
            table.weight.unflatten(0, (self.spec.detr.groups, -1))[:groups, :queries].flatten(0, 1)
            for table in (model.query_feat, model.reference_point_embed)
        )
        references = _moved(_by_image(proposals.boxes.detach()), nudges)
        waves = encode_sinusoidal_position_embedding(references, self.spec.channels // 2)
        positions, states = model.decoder.ref_point_head(waves), states.expand(images, -1, -1)
        shape, outputs, parts = tuple(feature_map.shape[2:]), [_by_image(contents)], [proposals]
        for layer in model.decoder.layers:
            decode = partial(_decoded, layer, groups, shape)
            states = recomputed(decode, states, positions, references, memory, when=self.frugal)
            with in_float32(states):
                outputs.append(output := model.decoder.layernorm(states.float()))
                guessed = self.class_embed(output), _moved(references, self.bbox_embed(output))
            parts.append(Guesses(*(p.unflatten(1, (groups, -1)).transpose(0, 1) for p in guessed)))
        return Stages(outputs, Guesses(*map(torch.cat, zip(*parts, strict=True))))

    def losses_from(
        self, features: Features, images: Images, targets: BatchTargets
    ) -> dict[str, Tensor]:
        spec, groups, (feature_map,) = self.spec, self.spec.detr.groups, features
        states, guesses = self.stages(feature_map, groups)
        maps = self.mask_head.maps(feature_map, spec.detr.patch) if self.mask_head else []
        with in_float32(feature_map):
            truth, mask_terms = Truth.of(targets, _frame(images)), []
            if self.mask_head:
                masks = mask_loss.Masks(self.mask_head, maps, states, truth, targets, spec)
                matches = masks.matches(guesses)
                mask_terms = list(masks.losses(matches))
            else:
                matches = set_loss.matches(guesses, truth, spec)
            pairs = Pairs.of(matches, truth)
            by_query = set_loss.iou_aware_loss(guesses, pairs, spec)
            by_query = by_query * set_loss.counted(guesses, pairs, truth)
            terms = [by_query.sum(dim=(1, 2)), *set_loss.box_losses(guesses, pairs, spec)]
            by_stage = torch.stack(
                [term.view(-1, groups).sum(dim=1) for term in terms] + mask_terms
            )
            counts = targets.batch_objects
            by_stage = by_stage * len(counts) / max(groups * sum(counts), 1)
        last = zip(("class", "box", "giou", "mask", "dice"), by_stage[:, -1], strict=False)
        return dict(last) | {"auxiliary": by_stage[:, :-1].sum()}

    @torch.no_grad()
    def detect_from(
        self, features: Features, images: Images, max_dets: int, worst_case: bool
    ) -> DetectionRows:
        (feature_map,), classes = features, len(self.spec.classes)
        states, guesses = self.stages(feature_map, 1)
        logits = guesses.logits[-1].flatten(1)
        best, cells = logits.topk(min(max_dets, logits.shape[1]))
        queries = cells // classes
        shares = set_loss.corners(take_rows(guesses.boxes[-1], queries))
        xyxy = shares * _frame(images)[:, None]
        found = DetectionRows.from_tables(xyxy, cells % classes, best.sigmoid())
        if head := self.mask_head:
            last_map = head.maps(feature_map, self.spec.detr.patch)[-1]
            with in_float32(last_map):
                vectors = head.vectors(take_rows(states[-1], queries))
                grids = head.grids(last_map, vectors, shares, self.spec.mask_size)
            found = found._replace(masks=grids)
        return found.where(found.scores > (-1.0 if worst_case else self.spec.score_threshold))

    def _propose(self, feature_map: Tensor, groups: int) -> tuple[Tensor, Guesses]:
        """Each group's best places, as [groups, images, queries, ...]. Only they get a gradient."""
        model, anchors = self.model, _anchors(feature_map)
        is_clear = ((anchors > _EDGE) & (anchors < 1 - _EDGE)).all(dim=-1, keepdim=True)
        memory, anchors = feature_map.flatten(2).mT * is_clear, anchors * is_clear
        layers, norms = model.enc_output[:groups], model.enc_output_norm[:groups]
        scorers = model.enc_out_class_embed[:groups]
        with torch.no_grad():
            by_group = zip(layers, norms, scorers, strict=True)
            scores = [score(norm(layer(memory))).amax(dim=-1) for layer, norm, score in by_group]
            rows = torch.stack(scores).topk(min(self.spec.detr.queries, memory.shape[1])).indices
        with in_float32(memory):
            picked = take_rows(memory.float(), _by_image(rows))
            contents = _each(layers, picked.unflatten(1, (groups, -1)).transpose(0, 1))
            contents = functional.layer_norm(contents, contents.shape[-1:])
            scales, shifts = (part[:, None, None] for part in _stacked(norms))
            deltas = contents = contents * scales + shifts
            heads = [head.layers for head in model.enc_out_bbox_embed[:groups]]
            for depth, alike in enumerate(zip(*heads, strict=True)):
                deltas = _each(alike, deltas.relu() if depth else deltas)
            return contents, Guesses(_each(scorers, contents), _moved(anchors[rows], deltas))

    def _initialise(self) -> None:
        """As in RF-DETR's own code. transformers' small weights start learning more slowly."""
        for name, module in self.named_modules():
            if name.startswith("model.backbone.backbone") or ".cross_attn." in name:
                continue
            if isinstance(module, nn.Conv2d | nn.Linear | nn.Embedding):
                module.reset_parameters()
            if isinstance(module, nn.Linear) and (".decoder." in name or ".enc_output." in name):
                nn.init.xavier_uniform_(module.weight)
        nn.init.zeros_(self.model.reference_point_embed.weight)
        for head in (self.class_embed, *self.model.enc_out_class_embed):
            nn.init.constant_(head.bias, math.log(_PRIOR / (1 - _PRIOR)))
        for head in (self.bbox_embed, *self.model.enc_out_bbox_embed):
            for parameter in head.layers[-1].parameters():
                nn.init.zeros_(parameter)


def _config(spec: ModelSpec) -> RfDetrConfig:
    head = spec.detr
    body = {
        "model_type": "rf_detr_dinov2",
        "hidden_size": head.encoder_channels,
        "num_hidden_layers": head.encoder_layers,
        "num_attention_heads": head.encoder_heads,
        "image_size": head.position_grid * head.patch,
        "patch_size": head.patch,
        "num_windows": head.windows,
        "out_indices": [head.encoder_layers * quarter // 4 for quarter in (1, 2, 3, 4)],
    }
    settings: dict[str, Any] = {
        "num_labels": len(spec.classes),
        "d_model": spec.channels,
        "intermediate_size": 4 * spec.channels,
        "num_queries": head.queries,
        "group_detr": head.groups,
        "decoder_layers": head.decoder_layers,
        "decoder_ffn_dim": head.decoder_ffn,
        "decoder_n_points": head.points,
        "decoder_self_attention_heads": head.decoder_heads,
        "decoder_cross_attention_heads": 2 * head.decoder_heads,
    }
    return RfDetrConfig(backbone_config=body, layer_norm_eps=1e-6, **settings)


def _decoded(
    layer: Any,
    groups: int,
    shape: tuple[int, ...],
    states: Tensor,
    positions: Tensor,
    references: Tensor,
    memory: Tensor,
) -> Tensor:
    """One decoder layer. A query attends only to those of its own group."""
    apart = (each.unflatten(1, (groups, -1)).flatten(0, 1) for each in (states, positions))
    states = layer.self_attn_layer_norm(states + layer.self_attn(*apart)[0].view(states.shape))
    seen, _ = layer.cross_attn(
        states,
        encoder_hidden_states=memory,
        position_embeddings=positions,
        reference_points=references[:, :, None],
        spatial_shapes_list=[shape],
    )
    return layer.layer_norm(layer.mlp(layer.cross_attn_layer_norm(states + seen)))


def _anchors(feature_map: Tensor) -> Tensor:
    """A small centred box on each cell."""
    ys, xs = (
        (torch.arange(side, device=feature_map.device) + 0.5) / side
        for side in feature_map.shape[2:]
    )
    centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1).flatten(0, 1)
    return functional.pad(centres, (0, 2), value=_ANCHOR_SIDE)


def _moved(boxes: Tensor, deltas: Tensor) -> Tensor:
    centres, sides = boxes[..., :2], boxes[..., 2:]
    return torch.cat([centres + deltas[..., :2] * sides, deltas[..., 2:].exp() * sides], dim=-1)


def _by_image(grouped: Tensor) -> Tensor:
    """From [groups, images, queries, ...] to [images, groups x queries, ...]."""
    return grouped.transpose(0, 1).flatten(1, 2)


def _stacked(layers: Iterable[Any]) -> tuple[Tensor, Tensor]:
    weights, biases = zip(*((layer.weight, layer.bias) for layer in layers), strict=True)
    return torch.stack(weights), torch.stack(biases)


def _each(layers: Iterable[nn.Linear], grouped: Tensor) -> Tensor:
    """Each group through its own linear layer, in one product."""
    weights, biases = _stacked(layers)
    results = torch.baddbmm(biases[:, None], grouped.flatten(1, 2), weights.mT)
    return results.unflatten(1, grouped.shape[1:3])


def _frame(images: Images) -> Tensor:
    _, height, width, _ = images.pixels.shape
    return Images.single(images.pixels[0], height, width).limits()
