"""Fill one of our networks with the variables of a TensorFlow file."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from steadydet.core.errors import InputError, listing, plural
from steadydet.core.reporter import Reporter
from steadydet.core.tensorflow.saved import open_variables
from steadydet.core.tensorflow.variables import AVERAGE
from steadydet.models.build import network_class
from steadydet.models.norms import FrozenNorm
from steadydet.models.spec import ModelSpec
from steadydet.models.tensorflow.base import TensorflowDetector
from steadydet.models.tensorflow.description import class_names, configured_spec, fitted_to
from steadydet.models.tensorflow.layers import Origin
from steadydet.models.weights.files import Weights

_NORM_LEAVES = {
    **{"weight": "gamma", "bias": "beta"},
    **{"running_mean": "moving_mean", "running_var": "moving_variance"},
}
_KERAS_LEAVES = {
    **{"kernel": "weights", "bias": "biases"},
    **{"depthwise_kernel": "depthwise_weights", "pointwise_kernel": "pointwise_weights"},
}
# Layers that TensorFlow builds and saves, and that no detection depends on.
_UNUSED = re.compile(
    r"FirstStageFeatureExtractor/resnet_v1_\d+/block4/|(^|/)(top_(conv2d|bn)|[lL]ogits)/"
    r"|stack_6/block_[1-9]"
)


class Source(NamedTuple):
    """The variable that one of our tensors comes from."""

    name: str  # The end of its name, with TensorFlow 1's word after the last slash.
    shape: tuple[int, ...]
    origin: Origin


class Pairing(NamedTuple):
    found: dict[str, tuple[str, Source]]  # For each of our tensors, its variable's whole name.
    faults: dict[str, str]  # Why each other tensor has none.
    spare: list[str]  # The variables that none of our tensors takes.


def read_tensorflow(
    file: Path,
    reporter: Reporter,
    labels: str | None = None,
    wanted: ModelSpec | None = None,
    pipeline_config: str | None = None,
) -> Weights:
    """`wanted` is the model of a run's own config. Its heads may differ from the checkpoint's."""
    variables = open_variables(file)
    spec = fitted_to(wanted or configured_spec(file, pipeline_config), variables)
    restored = spec.network.restored
    if wanted and (restored != "all" or not spec.classes):
        spec = spec.changed(classes=wanted.classes, head_norm="group")
    elif spec.classes:
        classes = class_names(file, len(spec.classes), labels, pipeline_config, reporter)
        spec = spec.changed(classes=classes)
    else:
        raise InputError(f"{file} has no class predictor of {spec.name}. {_advice(None)}")
    with torch.device("meta"):
        model = cast(TensorflowDetector, network_class(spec.parsed_name)(spec))
    new = () if restored == "all" else model.head_layers
    new += ("backbone.fpn.",) if restored == "backbone" else ()
    found, faults, spare = pair(model, variables.shapes, new)
    for key, fault in faults.items():
        if not (wanted and key.startswith(model.head_layers)):
            raise InputError(f"{file} does not hold {spec.name}: {fault}. {_advice(wanted)}")
    tensors, averages = {}, 0
    for key, (name, source) in found.items():
        if is_averaged := spec.network.averaged and name + AVERAGE in variables.shapes:
            averages += 1
        values = torch.from_numpy(variables.read(name + AVERAGE if is_averaged else name).copy())
        tensors[key] = _as_ours(values, source.origin)
    if averages:
        reporter.note(f"{file}'s moving averages are taken, as eval_config asks.")
    if faults:
        first = next(iter(faults.values()))
        reporter.note(f"{plural(len(faults), 'tensor')} of the heads start untrained: {first}.")
    elif spare and restored == "all":
        reporter.note(
            f"Warning: {file} has {plural(len(spare), 'variable')} that {spec.name} does not use "
            f"({listing(spare, 2)}). Its config may be another model's."
        )
    return Weights(file, tensors, spec, untrained=tuple(model.state_dict().keys() - tensors.keys()))


def pair(
    model: TensorflowDetector, shapes: Mapping[str, tuple[int, ...]], new: tuple[str, ...] = ()
) -> Pairing:
    """Tensors whose keys start with one of `new` are left out."""
    names = [name for name in shapes if not (name.endswith(AVERAGE) or _UNUSED.search(name))]
    endings, found, faults = _by_ending(names), {}, {}
    for key, source in sources(model):
        matches = endings.get(source.name, [])
        matches = [name for name in matches if name.count("/") == source.name.count("/")] or matches
        if key.startswith(new) or (not matches and source.name.endswith(("/gamma", "/beta"))):
            continue  # A norm may have no scale, or no shift.
        if len(matches) != 1:
            faults[key] = f"it has several {source.name}" if matches else f"it lacks {source.name}"
        elif (shape := shapes[matches[0]]) != source.shape:
            faults[key] = (
                f"{matches[0]} is {list(shape)}, and the config makes it {list(source.shape)}"
            )
        else:
            found[key] = matches[0], source
    taken = {name for name, _ in found.values()}
    return Pairing(found, faults, [name for name in names if name not in taken])


def sources(model: TensorflowDetector) -> Iterator[tuple[str, Source]]:
    for path, layer in model.named_modules():
        if (origin := vars(layer).get("origin")) is None:
            continue
        for leaf, tensor in layer.state_dict().items():
            rows, *rest = tensor.shape
            name, shape = "biases", (rows - origin.spare_rows, *rest)
            if isinstance(layer, FrozenNorm):
                name = _NORM_LEAVES[leaf]
            elif origin.kernel == "depthwise_weights" and leaf == "weight":
                name, shape = origin.kernel, (*rest[1:], layer.groups, rows // layer.groups)
            elif leaf == "weight":
                name, shape = origin.kernel, (*rest[1:], *rest[:1], shape[0]) if rest else (rows, 1)
            yield f"{path}.{leaf}", Source(f"{origin.scope}/{name}", shape, origin)


def _by_ending(names: Collection[str]) -> dict[str, list[str]]:
    """Names start differently in each release of TensorFlow, so they are known by their ends."""
    endings: dict[str, list[str]] = {}
    for name in names:
        *scopes, leaf = name.split("/")[-9:]
        for start in range(len(scopes)):
            ending = "/".join([*scopes[start:], _KERAS_LEAVES.get(leaf, leaf)])
            endings.setdefault(ending, []).append(name)
    return endings


def _as_ours(values: Tensor, origin: Origin) -> Tensor:
    """TensorFlow's kernels are height, width, in, out."""
    if values.ndim == 4:
        is_depthwise = origin.kernel == "depthwise_weights"
        values = (values.flatten(2)[:, :, None] if is_depthwise else values).permute(3, 2, 0, 1)
    elif values.ndim == 2:
        values = values[:, 0] if origin.kernel == "bifpn_combine_weights" else values.T
    if origin.is_boxes:
        values = values.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
    return torch.cat([values.new_zeros((origin.spare_rows, *values.shape[1:])), values])


def _advice(wanted: ModelSpec | None) -> str:
    if wanted:
        return "Name a checkpoint of this config's network, or start from --weights coco."
    return "Put the pipeline.config that it was trained with beside it."
