"""Find, download and read weight files. Nothing here unpickles code."""

import argparse
import hashlib
import pickle
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torchvision.models import get_model_weights

from steadydet.core.classes import Category
from steadydet.core.coco_classes import COCO_CLASSES
from steadydet.core.errors import InputError, first_line
from steadydet.core.reporter import Reporter
from steadydet.families.family import ModelName
from steadydet.families.names import COCO_MODELS, coco_source
from steadydet.models.backbone import timm_settings
from steadydet.models.spec import SPEC_KEY, ModelSpec, stored_spec
from steadydet.models.weights import rfdetr_files, rtdetr_files
from steadydet.models.weights.download import download
from steadydet.models.weights.hub import DownloadError, hub_file
from steadydet.models.weights.tensor_file import write_tensors
from steadydet.models.weights.transformers_config import (
    RESNETS,
    config_beside,
    preprocessing_caveat,
    transformers_spec,
)

_WRAPPER_KEYS = ("ema", "module", "model", "state_dict", "model_state_dict")


class Weights(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]  # Mapped from the file wherever its format allows.
    spec: ModelSpec | None  # Neither a backbone nor torchvision's detectors have one.
    guessed_classes: bool = False  # RT-DETR's files do not name theirs.
    caveat: str | None = None  # A warning to show when these weights are used.
    untrained: tuple[str, ...] = ()  # The keys of the model's tensors that these do not fill.
    is_checkpoint: bool = False  # Whether steadydet trained them.

    @property
    def nbytes(self) -> int:
        """Their size in a model, where every number takes four bytes."""
        return 4 * sum(tensor.numel() for tensor in self.tensors.values())


def imagenet_file(name: ModelName, reporter: Reporter) -> Path:
    if name.is_tensorflows:
        raise InputError(
            f"{name.text} starts from a TensorFlow checkpoint. Name one with --weights, or train "
            "from scratch with --weights none."
        )
    if repository := name.family.backbone_weights:
        return hub_file(repository, reporter, " Or train from scratch, with --weights none.")
    if name.is_rtdetr and name.backbone in RESNETS:
        deep = timm_settings(name._replace(backbone=f"{name.backbone}d")).hf_hub_id
        try:
            return hub_file(deep, reporter)
        except DownloadError:
            reporter.note(
                f"{deep}, RT-DETR's ResNet-D, cannot be downloaded, so the plain ResNet stands in."
            )
    if repository := timm_settings(name).hf_hub_id:
        return hub_file(repository, reporter, " Or train from scratch, with --weights none.")
    raise InputError(
        f"timm has no pretrained weights for {name.backbone}. "
        "Pass --weights FILE, or --weights none to train from scratch."
    )


def coco_file(name: ModelName, reporter: Reporter, other_way: str = "") -> Path:
    """`other_way` ends the message of a failed download."""
    if not (source := coco_source(name)):
        raise InputError(
            f"There are no published COCO weights for {name.text}. "
            f"Use --weights imagenet, or one of: {', '.join(COCO_MODELS)}."
        )
    if "/" in source:
        return hub_file(source, reporter, other_way)
    address = get_model_weights(source).COCO_V1.url
    path = _cached(address.rpartition("/")[2])
    if not path.exists():
        reporter.note(f"Downloading {address}.")
        download(address, path, path.stem.rpartition("-")[2], other_way)
    return path


def web_weights(address: str, reporter: Reporter) -> Weights:
    """Many files are called best.pth, so the cached copy is named after the whole address."""
    path = _cached(f"{hashlib.sha256(address.encode()).hexdigest()[:24]}.pth")
    if path.exists():
        with suppress(InputError):  # An unreadable copy is replaced.
            return read_weights(path)
    reporter.note(f"Downloading {address}.")
    download(address, path)
    try:
        return read_weights(path)
    except InputError as error:
        with suppress(OSError):
            path.unlink()
        raise InputError(str(error).replace(str(path), address)) from None


def read_weights(path: Path) -> Weights:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        tensors, stated = (load_file(path), {}) if is_safetensors else _read_torch(path)
        return _described(path, tensors, stated)
    except OSError as error:
        cause = error.strerror or first_line(error)
    except pickle.UnpicklingError:
        cause = "it holds more than tensors, and code in a weights file is never run"
    except (SafetensorError, RuntimeError, EOFError, ValueError, KeyError, IndexError) as error:
        cause = first_line(error)
    raise InputError(
        f"{path}: cannot read these weights ({cause}). "
        "Give a whole .safetensors file, or one made by torch.save(model.state_dict())."
    )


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
        ids = [category.id for category in COCO_CLASSES[:slots]] if by_coco else range(slots)
        classes = [Category(number, None) for number in ids]
        return weights._replace(spec=weights.spec.changed(classes=classes))
    if weights.spec.classes == COCO_CLASSES:
        reporter.note(
            f"{weights.path} names no classes and has 80, so they are taken for COCO's. If its "
            "labels are your own category ids, --set detr.class_ids=raw."
        )
    return weights


def write_weights(
    path: Path, tensors: dict[str, Tensor], spec: ModelSpec, notes: Mapping[str, str] | None = None
) -> str:
    """Returns the file's SHA-256. `notes` join its metadata."""
    return write_tensors(path, tensors, {SPEC_KEY: spec.model_dump_json(), **(notes or {})})


def _described(path: Path, tensors: dict[str, Tensor], stated: Mapping[str, Any]) -> Weights:
    if spec := stored_spec(path):
        return Weights(path, tensors, spec, is_checkpoint=True)
    if rfdetr_files.is_rfdetr(tensors):
        shapes = {key: tensor.shape for key, tensor in tensors.items()}
        try:
            spec = rfdetr_files.rfdetr_spec(shapes, stated or config_beside(path))
        except ValueError as error:
            raise InputError(
                f"{path} holds an RF-DETR that cannot be built here: {first_line(error)}."
            ) from None
        return Weights(path, rfdetr_files.from_rfdetr(tensors, spec), spec)
    if rtdetr_files.is_upstream(tensors):
        try:
            spec = rtdetr_files.upstream_spec(tensors)
        except (ValueError, KeyError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{path} holds an RT-DETR that cannot be built here: {cause}."
            ) from None
        return Weights(path, rtdetr_files.from_upstream(tensors), spec, guessed_classes=True)
    if not any(key.startswith("model.decoder.layers.") for key in tensors):
        return Weights(path, tensors, None)
    if not (spec := transformers_spec(path.parent)):
        raise InputError(
            f"{path} has no config.json of a DETR, RT-DETR or RT-DETRv2 beside it. Name the "
            "folder that transformers' save_pretrained wrote."
        )
    caveat = preprocessing_caveat(path.parent, spec)
    return Weights(path, rtdetr_files.from_transformers(tensors), spec, caveat=caveat)


def _read_torch(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the settings that the rfdetr package saves beside them."""
    with torch.serialization.safe_globals([argparse.Namespace]):  # It only holds values.
        stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    stated: dict[str, Any] = {}
    for key in ("args", "model_config") if isinstance(stored, Mapping) else ():
        settings = vars(part) if isinstance(part := stored.get(key), argparse.Namespace) else part
        stated |= settings if isinstance(settings, dict) else {}
    for key in _WRAPPER_KEYS:
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    if not isinstance(stored, Mapping) or not all(map(torch.is_tensor, stored.values())):
        raise ValueError("it is not a state dict")
    return {str(name).removeprefix("module."): value for name, value in stored.items()}, stated


def _cached(file: str) -> Path:
    return Path(torch.hub.get_dir()) / "checkpoints" / file
