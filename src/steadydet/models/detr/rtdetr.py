"""RT-DETR and RT-DETRv2. transformers' layers are called one by one, since its own forward pass
makes denoising queries without a cap and from the global random state.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steadydet.core.errors import InputError
from steadydet.models.batch import BatchTargets, Images
from steadydet.models.boxes import take_rows
from steadydet.models.detector import QUERY_CHOICE_LAG, Features
from steadydet.models.detr import loss as set_loss
from steadydet.models.detr.base import SetDetector, in_float32
from steadydet.models.detr.denoising import Denoising
from steadydet.models.detr.loss import Guesses, Pairs, Truth
from steadydet.models.norms import FrozenNorm, LiveNorm
from steadydet.models.spec import ModelSpec
from steadydet.models.weights.rtdetr_files import upstream_name

_PRIOR = 0.01  # A new model's score for everything.


class _Memory(NamedTuple):
    """The encoder's three maps as one sequence."""

    features: Tensor
    shapes: list[tuple[int, int]]

    @classmethod
    def of(cls, maps: Features) -> "_Memory":
        features = torch.cat([level.flatten(2).transpose(1, 2) for level in maps], dim=1)
        return cls(features, [(level.shape[2], level.shape[3]) for level in maps])


class RtDetr(SetDetector):
    class_layers = tuple(
        f"model.{name}."
        for name in ("decoder.class_embed", "enc_score_head", "denoising_class_embed")
    )
    competing_layers: Mapping[str, float] = {"enc_score_head.": QUERY_CHOICE_LAG}

    def __init__(self, spec: ModelSpec, backbone: Mapping[str, Tensor] | None) -> None:
        layer, layers = spec.detr.eval_layer, spec.detr.decoder_layers
        if not -layers <= layer < layers:
            raise InputError(
                f"detr.eval_layer = {layer}, but the decoder has {layers} "
                "layers, counted from 0. Use -1 for the last."
            )
        super().__init__(spec, strides=(8, 16, 32))
        self._initialise()
        if spec.detr.transposed_positions:
            for block in self.model.encoder.aifi:
                block.position_embedding = _TransposedPositions(block.position_embedding)
        self._captured_positions: list[Tensor] = []
        for block in self.model.encoder.aifi:
            block.position_embedding.register_forward_hook(partial(_keep, self._captured_positions))
        for layer in self.model.decoder.layers if spec.detr.sampling == "discrete" else ():
            layer.encoder_attn.sampling_offsets.requires_grad_(False)  # Rounding has no gradient.
        self.finish(backbone)

    def features(self, pixels: Tensor) -> Features:
        """The encoder's three maps."""
        model = self.model
        maps = model.backbone.model(pixels).feature_maps
        maps = model.encoder(list(_projected(model.encoder_input_proj, maps))).last_hidden_state
        return _projected(model.decoder_input_proj, maps)

    def losses_from(
        self, features: Features, images: Images, targets: BatchTargets
    ) -> dict[str, Tensor]:
        spec, counts, memory = self.spec, targets.batch_objects, _Memory.of(features)
        truth = Truth.of(targets, self.frames(images))
        contents, proposals = self._propose(memory)
        references, ordinary = proposals.boxes[0].detach(), contents.shape[1]
        plan = Denoising(spec, counts) if spec.detr.denoising and spec.detr.auxiliary else None
        mask = plan.may_attend(ordinary, contents.device) if plan else None
        if plan:
            chosen = list(map(plan.chosen_rows, truth.counts, targets.host_seeds))
            labels, boxes = plan.inputs(truth, chosen, targets.host_seeds)
            contents = torch.cat([self.model.denoising_class_embed(labels), contents], dim=1)
            references = torch.cat([_logit(boxes).sigmoid(), references], dim=1)
        decoded = self._decode(memory, contents, references, mask, spec.detr.decoder_layers)
        with in_float32(references):
            both = zip(proposals, decoded, strict=True)
            guesses = Guesses(*(torch.cat([first, rest[:, :, -ordinary:]]) for first, rest in both))
            pairs = set_loss.match(guesses, truth, spec)
            terms = self._terms(guesses, pairs, set_loss.counted(guesses, pairs, truth))
            terms = terms * len(counts) / max(sum(counts), 1)
            losses = dict(zip(("class", "box", "giou"), terms[:, -1], strict=True))
            losses["auxiliary"] = terms[:, :-1].sum() * spec.detr.auxiliary
            if plan:
                restored = Guesses(*(part[:, :, : plan.used] for part in decoded))
                terms = self._terms(
                    restored, plan.pairs(truth, chosen, spec.detr.decoder_layers), 1.0
                )
                losses["denoising"] = terms.sum() * len(counts) / plan.copies
        return losses

    def best_guesses(
        self, features: Features, images: Images, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A query may be among the best for several classes."""
        memory, layers = _Memory.of(features), self.detecting_layers
        contents, proposals = self._propose(memory)
        decoded = self._decode(memory, contents, proposals.boxes[0], None, layers)
        logits, classes = decoded.logits[-1].flatten(1), len(self.spec.classes)
        best, cells = logits.topk(min(count, logits.shape[1]))
        boxes = take_rows(decoded.boxes[-1], cells // classes)
        return best.sigmoid(), cells % classes, boxes

    def frames(self, images: Images) -> Tensor:
        _, height, width, _ = images.pixels.shape
        return Images.single(images.pixels[0], height, width).limits()

    def pattern_name(self, name: str) -> str:
        """RT-DETR's name for the parameter, so that the patterns in its configs still match."""
        owner, _, leaf = name.rpartition(".")
        if "._backbone." not in name:
            return upstream_name(name)
        is_norm = isinstance(self.get_submodule(owner), FrozenNorm | LiveNorm)
        return f"backbone.{owner.partition('._backbone.')[2]}{'.norm' * is_norm}.{leaf}"

    def _terms(self, guesses: Guesses, pairs: Pairs, weights: Tensor | float) -> Tensor:
        """[class, box and GIoU losses, layers]"""
        by_query = set_loss.varifocal_loss(guesses, pairs, self.spec) * weights
        return torch.stack(
            [by_query.sum(dim=(1, 2)), *set_loss.box_losses(guesses, pairs, self.spec)]
        )

    def _propose(self, memory: _Memory) -> tuple[Tensor, Guesses]:
        """The best places become the queries. Only they need a box, or a gradient."""
        model, features = self.model, memory.features
        anchors, valid = model.generate_anchors(tuple(memory.shapes), device=features.device)
        with torch.no_grad():
            scores = model.enc_score_head(model.enc_output(features * valid)).amax(dim=-1)
            rows = scores.topk(min(self.spec.detr.queries, scores.shape[1])).indices
        with in_float32(features):
            picked = take_rows(features, rows).float() * valid[0, rows]
            contents = model.enc_output(picked)
            boxes = (model.enc_bbox_head(contents) + anchors[0, rows]).sigmoid()
            return contents.detach(), Guesses(model.enc_score_head(contents)[None], boxes[None])

    def _decode(
        self, memory: _Memory, states: Tensor, references: Tensor, mask: Tensor | None, layers: int
    ) -> Guesses:
        decoder, logits, boxes = self.model.decoder, [], []
        # transformers only checks the shapes, which would make a GPU wait.
        shapes = torch.tensor(memory.shapes, device="cpu")
        for depth in range(layers):
            states = decoder.layers[depth](
                states,
                object_queries_position_embeddings=decoder.query_pos_head(references),
                reference_points=references[:, :, None],
                spatial_shapes=shapes,
                spatial_shapes_list=memory.shapes,
                encoder_hidden_states=memory.features,
                encoder_attention_mask=mask,
            ).float()
            with in_float32(states):
                logits.append(decoder.class_embed[depth](states))
                boxes.append((decoder.bbox_embed[depth](states) + _logit(references)).sigmoid())
            references = boxes[-1].detach()
        return Guesses(torch.stack(logits), torch.stack(boxes))

    def _blocks(self) -> Iterable[nn.Module]:
        encoder = self.model.encoder
        return [*encoder.aifi, *encoder.fpn_blocks, *encoder.pan_blocks, *self.model.decoder.layers]

    def _initialise(self) -> None:
        """Initialise as RT-DETR does. The near-zero norms of transformers stall learning."""
        model, decoder = self.model, self.model.decoder
        for name, module in model.named_modules():
            if name.startswith("backbone") or ".encoder_attn." in name:
                continue
            if isinstance(module, nn.Conv2d | nn.Linear | nn.BatchNorm2d | nn.Embedding):
                module.reset_parameters()
            spread = ("query_pos_head", "decoder_input_proj", "enc_output", ".self_attn.")
            if isinstance(module, nn.Conv2d | nn.Linear) and any(part in name for part in spread):
                nn.init.xavier_uniform_(module.weight)
        for head in (model.enc_score_head, *decoder.class_embed):
            nn.init.constant_(head.bias, math.log(_PRIOR / (1 - _PRIOR)))
        for head in (model.enc_bbox_head, *decoder.bbox_embed):
            for parameter in head.layers[-1].parameters():
                nn.init.zeros_(parameter)


class _TransposedPositions(nn.Module):
    """RT-DETR's own code counts positions by columns, which matters if the input is not square."""

    def __init__(self, positions: nn.Module) -> None:
        super().__init__()
        self.positions = positions

    def forward(self, width: int, height: int, **others: Any) -> Tensor:
        return self.positions(width=height, height=width, **others)


def _keep(captured: list[Tensor], module: nn.Module, inputs: object, positions: Tensor) -> None:
    """Keeps the position embeddings alive for CUDA graphs, since transformers' cache drops them."""
    if positions.is_cuda and torch.cuda.is_current_stream_capturing():
        captured.append(positions)


def _projected(layers: Iterable[nn.Module], maps: Iterable[Tensor]) -> Features:
    return tuple(layer(level) for layer, level in zip(layers, maps, strict=True))


def _logit(shares: Tensor) -> Tensor:
    shares = shares.clamp(0, 1)
    return (shares.clamp(min=1e-5) / (1 - shares).clamp(min=1e-5)).log()
