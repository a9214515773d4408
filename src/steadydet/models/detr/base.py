"""What DETR and RT-DETR share. Their layers are transformers', under transformers' names."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForObjectDetection

from steadydet.core.classes import Category, match_classes
from steadydet.core.errors import InputError, first_line
from steadydet.families.family import ModelName
from steadydet.models.backbone import check_backbone, create_body, timm_settings
from steadydet.models.batch import Images
from steadydet.models.detection_rows import DetectionRows
from steadydet.models.detector import Detector, Features
from steadydet.models.detr.loss import corners
from steadydet.models.norms import replace_batch_norms
from steadydet.models.recompute import recomputed
from steadydet.models.spec import ModelSpec
from steadydet.models.weights.rtdetr_files import backbone_from_upstream, is_upstream_backbone
from steadydet.models.weights.transformers_config import (
    CONFIG_FILE,
    HGNETS,
    PREPROCESSOR_FILE,
    RESNETS,
    network_config,
    preprocessor_config,
)


class SetDetector(Detector):
    counts_whole_batch = background_last = True
    optional_layers = ("points_scale", "denoising_class_embed.weight")
    model: Any  # transformers' base model.

    def __init__(self, spec: ModelSpec, strides: tuple[int, ...]) -> None:
        super().__init__(spec)
        self._levels = _timm_levels(spec, strides) if spec.detr.timm_body else None
        config = AutoConfig.for_model(**network_config(spec, self._levels))
        try:
            network = AutoModelForObjectDetection.from_config(config)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"Cannot build {spec.name} with these settings ({first_line(error)})."
            ) from error
        for name, module in network.named_children():
            if name not in ("class_embed", "bbox_embed"):  # RT-DETRv2's aliases of its heads.
                self.add_module(name, module)

    @classmethod
    def new_settings(cls, name: ModelName, backbone: Mapping[str, Tensor] | None) -> dict[str, Any]:
        """New layers get live batch norm, because there are no trained statistics to freeze."""
        settings = name.family.defaults(name) | {"head_norm": "live"}
        is_built_in = name.is_rtdetr and name.backbone in RESNETS | HGNETS
        if backbone is None:
            body = None if is_built_in else name.backbone
            return settings | {"timm_body": body, "backbone_norm": "live", "freeze_stem": False}
        if is_built_in and is_upstream_backbone(backbone):
            return settings
        is_resnet_d = name.backbone in RESNETS and "conv1.0.weight" in backbone
        body, preprocessing = name.backbone + "d" * is_resnet_d, timm_settings(name)
        return settings | {"timm_body": body, "mean": preprocessing.mean, "std": preprocessing.std}

    @classmethod
    def on_backbone(cls, spec: ModelSpec, file: Path, tensors: Mapping[str, Tensor]) -> Detector:
        network: type[Detector] = cls
        if not spec.detr.timm_body:
            return network(spec, backbone_from_upstream(tensors))
        name = spec.parsed_name._replace(backbone=spec.detr.timm_body)
        check_backbone(name, file, tensors)
        return network(spec, create_body(name, file).state_dict())

    def known_classes(self, trained: Sequence[Category]) -> dict[int, int]:
        """Each trained class looks for its match, so the unnamed ones of a `.pth` match by id."""
        matches = match_classes(trained, self.spec.classes)
        return {label: trained_label for trained_label, label in enumerate(matches) if label >= 0}

    @property
    def body(self) -> Any:
        """The backbone, without transformers' wrappers."""
        return getattr(self.model.backbone.model, "_backbone", self.model.backbone.model)

    @property
    def detecting_layers(self) -> int:
        """How many of the decoder's layers run when detecting."""
        return self.spec.detr.eval_layer % self.spec.detr.decoder_layers + 1

    def finish(self, backbone: Mapping[str, Tensor] | None) -> None:
        """Load a pretrained backbone, and settle what is trained."""
        spec, body = self.spec, self.body
        for module in body.modules() if spec.backbone_norm == "frozen" else ():
            if hasattr(
                module, "running_var"
            ):  # timm starts some scales at 0, where frozen ones would stay.
                nn.init.ones_(module.weight)
        replace_batch_norms(body, spec.backbone_norm, spec.norm_eps, keep_names=True)
        replace_batch_norms(self, spec.head_norm, spec.norm_eps, keep_names=True)
        if backbone and (missing := body.load_state_dict(backbone, strict=False).missing_keys):
            raise InputError(f"These weights are not {spec.name}'s backbone: no {missing[0]}.")
        body.requires_grad_(True)
        for module in self._stem() if spec.freeze_stem else ():
            module.requires_grad_(False)
        self.eval()

    def backbone_parameters(self) -> list[nn.Parameter]:
        return list(self.body.parameters())

    def set_frugal(self, frugal: bool) -> None:
        self.frugal = frugal
        blocks = [*self._blocks()]
        if self.spec.detr.timm_body:
            self.body.set_grad_checkpointing(frugal)
        else:
            blocks += [self.body.embedder, *self.body.encoder.stages]
        for block in blocks:
            vars(block).pop("forward", None)
            if frugal:
                block.forward = partial(_recomputed_call, block.forward)

    def write_companions(self, folder: Path) -> None:
        spec = self.spec.changed(decoder_layers=self.detecting_layers)
        files = {CONFIG_FILE: network_config(spec, self._levels)}
        for name, content in (files | {PREPROCESSOR_FILE: preprocessor_config(spec)}).items():
            (folder / name).write_text(json.dumps(content, indent=2), encoding="ascii")

    @torch.no_grad()
    def detect_from(
        self, features: Features, images: Images, max_dets: int, worst_case: bool
    ) -> DetectionRows:
        scores, labels, boxes = self.best_guesses(features, images, max_dets)
        xyxy = corners(boxes) * self.frames(images)[:, None]
        found = DetectionRows.from_tables(xyxy, labels, scores)
        return found if worst_case else found.where(found.scores > self.spec.score_threshold)

    @abstractmethod
    def best_guesses(
        self, features: Features, images: Images, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, labels and centred boxes as shares of the frame: [images, count, ...]."""

    @abstractmethod
    def frames(self, images: Images) -> Tensor:
        """The sides that each image's boxes are relative to, in the form of `Images.limits`."""

    @abstractmethod
    def _blocks(self) -> Iterable[nn.Module]:
        """The layers outside the backbone that frugal mode recomputes."""

    def _stem(self) -> list[nn.Module]:
        """The stem's parameters: everything up to the stride-4 features."""
        body = self.body
        if not self.spec.detr.timm_body:
            return [body.embedder, *body.encoder.stages[: not self.spec.parsed_name.is_rtdetr]]
        fine = [level["module"] for level in body.feature_info.info if level["reduction"] <= 4]
        names = [name for name, _ in body.named_children()]
        last = [
            name for module in fine for name in (module, module.replace(".", "_")) if name in names
        ]
        return [*body.children()][: names.index(last[-1]) + 1 if last else 1]


def in_float32(like: Tensor) -> torch.autocast:
    return torch.autocast(like.device.type, enabled=False)


def _recomputed_call(forward: Any, *arguments: Any, **keywords: Any) -> Any:
    return recomputed(partial(forward, **keywords), *arguments, when=True)


def _timm_levels(spec: ModelSpec, strides: tuple[int, ...]) -> list[int]:
    assert spec.detr.timm_body
    try:
        with torch.device("meta"):
            body: Any = timm.create_model(spec.detr.timm_body, features_only=True)
        reductions = body.feature_info.reduction()
        return [len(reductions) - 1 - reductions[::-1].index(stride) for stride in strides]
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InputError(
            f"{spec.name}: timm's {spec.detr.timm_body} gives no features at strides "
            f"{', '.join(map(str, strides))}. Choose a convolutional backbone, such as r50."
        ) from error
