"""DETR. Images are padded, and its attention is told where."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadydet.core.errors import InputError
from steadydet.models.batch import BatchTargets, Images
from steadydet.models.boxes import take_rows
from steadydet.models.detector import SOFTMAX_LAG, Features
from steadydet.models.detr import loss as set_loss
from steadydet.models.detr.base import SetDetector, in_float32
from steadydet.models.detr.loss import Guesses, Truth
from steadydet.models.spec import ModelSpec

_QUERIES = "model.query_position_embeddings.weight"


class Detr(SetDetector):
    class_layers = ("class_labels_classifier.",)
    competing_layers: Mapping[str, float] = {"class_labels_classifier.": SOFTMAX_LAG}
    class_labels_classifier: nn.Linear
    bbox_predictor: nn.Module

    def __init__(self, spec: ModelSpec, backbone: Mapping[str, Tensor] | None) -> None:
        if "resnet" not in spec.parsed_name.backbone:  # transformers breaks the others' norms.
            raise InputError(f"{spec.name}: DETR takes a ResNet. Use detr-r50, or an RT-DETR.")
        super().__init__(spec, strides=(32,))
        self.finish(backbone)

    def adapted(self, tensors: dict[str, Tensor], source: ModelSpec) -> dict[str, Tensor]:
        """Extra queries start near the trained ones. Exact copies could never learn to differ."""
        if _QUERIES not in tensors or source.detr.queries == self.spec.detr.queries:
            return tensors
        trained = len(tensors[_QUERIES])
        rows = tensors[_QUERIES].float()[torch.arange(self.spec.detr.queries) % trained]
        rows[trained:] += 0.3 * rows.std() * torch.randn_like(rows[trained:])
        return tensors | {_QUERIES: rows}

    def features(self, pixels: Tensor) -> Features:
        """The last map. The encoder needs the image sizes, to pass over the padding."""
        maps = self.model.backbone.model(pixels)
        last = (maps.feature_maps if isinstance(maps, dict) else maps)[-1]  # type: ignore[attr-defined]
        return (self.model.input_projection(last),)

    def guesses(self, features: Features, images: Images) -> Guesses:
        model, (last_map,) = self.model, features
        inside = functional.interpolate(images.inside()[None].float(), last_map.shape[2:])[0].bool()
        positions = model.position_embedding(last_map.shape, inside.device, torch.float32, inside)
        # transformers' own forward pass would wait for the GPU to ask whether there is any
        # padding. It takes a mask with four axes as it is.
        positions, may_attend = positions.flatten(2).mT, inside.flatten(1)[:, None, None]
        memory = model.encoder(last_map.flatten(2).mT, may_attend, positions).last_hidden_state
        queries = model.query_position_embeddings.weight.repeat(last_map.shape[0], 1, 1)
        output = model.decoder(
            inputs_embeds=torch.zeros_like(queries),
            spatial_position_embeddings=positions,
            object_queries_position_embeddings=queries,
            encoder_hidden_states=memory,
            encoder_attention_mask=may_attend,
        )
        states, last = output.intermediate_hidden_states, output.last_hidden_state[None]
        with in_float32(last):
            states = (last if states is None else torch.cat([states[:-1], last])).float()
            boxes = self.bbox_predictor(states).sigmoid()
            return Guesses(self.class_labels_classifier(states), boxes)

    def losses_from(
        self, features: Features, images: Images, targets: BatchTargets
    ) -> dict[str, Tensor]:
        spec, guesses, counts = self.spec, self.guesses(features, images), targets.batch_objects
        with in_float32(guesses.boxes):
            truth = Truth.of(targets, self.frames(images))
            pairs = set_loss.match(guesses, truth, spec)
            by_query = set_loss.softmax_loss(guesses, pairs, spec)
            by_query = by_query * set_loss.counted(guesses, pairs, truth)
            matched = sum(min(count, spec.detr.queries) for count in counts)
            weight = matched + spec.detr.background_weight * (
                len(counts) * spec.detr.queries - matched
            )
            boxes = torch.stack(set_loss.box_losses(guesses, pairs, spec)) / max(sum(counts), 1)
            terms = torch.cat([by_query.sum(dim=(1, 2))[None] / weight, boxes]) * len(counts)
        losses = dict(zip(("class", "box", "giou"), terms[:, -1], strict=True))
        return losses | ({"auxiliary": terms[:, :-1].sum()} if spec.detr.auxiliary else {})

    def best_guesses(
        self, features: Features, images: Images, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits, boxes = (part[-1] for part in self.guesses(features, images))
        scores, labels = logits.softmax(dim=-1)[..., :-1].max(dim=-1)
        scores, rows = scores.topk(min(count, self.spec.detr.queries))
        return scores, labels.gather(1, rows), take_rows(boxes, rows)

    def frames(self, images: Images) -> Tensor:
        return images.limits()

    def _blocks(self) -> Iterable[nn.Module]:
        return [*self.model.encoder.layers, *self.model.decoder.layers]
