"""DETR. Images are padded, and its attention is told where."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from steadydet.core.errors import InputError
from steadydet.models import set_loss
from steadydet.models.detector import Images, Target
from steadydet.models.set_detector import SetDetector, batch_objects, in_float32
from steadydet.models.set_loss import Guesses, Truth
from steadydet.models.spec import ModelSpec


class Detr(SetDetector):
    class_layers = ("class_labels_classifier.",)
    class_labels_classifier: nn.Linear
    bbox_predictor: nn.Module

    def __init__(self, spec: ModelSpec, backbone: Mapping[str, Tensor] | None) -> None:
        if "resnet" not in spec.parsed_name.backbone:  # transformers breaks the others' norms.
            raise InputError(f"{spec.name}: DETR takes a ResNet. Use detr-r50, or an RT-DETR.")
        super().__init__(spec, strides=(32,))
        self.finish(backbone)

    def guesses(self, images: Images) -> Guesses:
        pixels = self.normalised(images)
        inside = torch.zeros_like(pixels[:, 0], dtype=torch.bool)
        for mask, (height, width) in zip(inside, images.sizes, strict=True):
            mask[:height, :width] = True
        output = self.model(pixels, inside)
        states, last = output.intermediate_hidden_states, output.last_hidden_state[None]
        with in_float32(pixels):
            states = (last if states is None else torch.cat([states[:-1], last])).float()
            boxes = self.bbox_predictor(states).sigmoid()
            return Guesses(self.class_labels_classifier(states), boxes)

    def losses(self, images: Images, targets: list[Target]) -> dict[str, Tensor]:
        spec, guesses, counts = self.spec, self.guesses(images), batch_objects(targets)
        with in_float32(guesses.boxes):
            truths = [Truth.of(t, *size) for t, size in zip(targets, images.sizes, strict=True)]
            pairs = set_loss.match(guesses, truths, spec)
            by_query = set_loss.softmax_loss(guesses, pairs, spec)
            by_query = by_query * set_loss.counted(guesses, pairs, truths)
            matched = sum(min(count, spec.queries) for count in counts)
            weight = matched + spec.background_weight * (len(counts) * spec.queries - matched)
            boxes = torch.stack(set_loss.box_losses(guesses, pairs, spec)) / max(sum(counts), 1)
            terms = torch.cat([by_query.sum(dim=(1, 2))[None] / weight, boxes]) * len(counts)
        losses = dict(zip(("class", "box", "giou"), terms[:, -1], strict=True))
        return losses | ({"auxiliary": terms[:, :-1].sum()} if spec.auxiliary else {})

    def best_guesses(self, images: Images, count: int) -> tuple[Tensor, Tensor, Tensor]:
        logits, boxes = (part[-1] for part in self.guesses(images))
        scores, labels = logits.softmax(dim=-1)[..., :-1].max(dim=-1)
        scores, rows = scores.topk(min(count, self.spec.queries))
        return scores, labels.gather(1, rows), boxes.take_along_dim(rows[..., None], dim=1)

    def frames(self, images: Images) -> list[tuple[int, int]]:
        return images.sizes

    def _blocks(self) -> Iterable[nn.Module]:
        return [*self.model.encoder.layers, *self.model.decoder.layers]
