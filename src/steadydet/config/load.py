"""Build a checked Config from the defaults, then one config file, then the options."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from steadydet.config.dotted import flatten, validate
from steadydet.config.rtdetr.recipe import is_rtdetr_yaml, translate_rtdetr
from steadydet.config.schema import CONFIG_VERSION, NAMED_WEIGHTS, Config
from steadydet.config.tfod.pipeline import is_pipeline, translate_pipeline, translate_trained_model
from steadydet.config.translation import Translation
from steadydet.config.yaml_file import WINDOWS_PATHS, parse_yaml
from steadydet.core.errors import InputError, brief
from steadydet.core.files import whole_file
from steadydet.core.urls import is_url, without_secrets
from steadydet.families.names import parse_name

_PATH_KEYS = ("data", "val", "labels", "val_labels", "images", "val_images", "cache_dir", "out")
_LENGTHS = ("steps", "epochs", "time")


def load_config(file: Path | None, overrides: Mapping[str, Any]) -> Config:
    """Load steadydet's YAML. `overrides` has dotted keys, such as "optimizer.lr"."""
    settings = _read_yaml(file) if file else {}
    return _merged(settings, dict.fromkeys(settings, f"{file}: "), overrides)


def load_any_config(
    files: Mapping[str, Path],
    overrides: Mapping[str, Any],
    *,
    as_written: bool,
    updates: Sequence[str] = (),
    ranks: int = 1,
    began_as: Mapping[str, Any] | None = None,
) -> tuple[Config, Translation | None]:
    """`files` maps "" to a whole config, or the names of pipeline.config blocks to their files."""
    for_tensorflow = bool(files) and (files.keys() != {""} or is_pipeline(files[""]))
    for_rtdetr = bool(files) and not for_tensorflow and is_rtdetr_yaml(files[""])
    if as_written and not for_tensorflow:
        raise InputError("--as-written goes with a pipeline.config, and none was given.")
    if updates and not for_rtdetr:
        raise InputError("-u goes with RT-DETR's YAML. For our own settings, use --set key=value.")
    if not (for_tensorflow or for_rtdetr):
        return load_config(files.get(""), overrides), None
    given = {key: value for key, value in flatten(overrides) if value is not None}
    checked = dict(flatten(validate(Config, {"data": "."} | given).model_dump()))
    given = {key: checked.get(key) for key in given}
    if for_rtdetr:
        translation = translate_rtdetr(files[""], given, updates, ranks)
    else:
        translation = translate_pipeline(files, given, as_written=as_written, began_as=began_as)
    return _merged(translation.settings, translation.origins, overrides), translation


def load_tensorflow_model(file: Path) -> tuple[str, dict[str, Any], list[Path]]:
    """From a trained model's pipeline.config: its name, its spec's settings, and its label maps."""
    translation, label_maps = translate_trained_model(file)
    config = _merged(translation.settings, translation.origins, {"data": "."})
    name = translation.settings["model"]
    return name, config.spec_settings(parse_name(name).family.section), label_maps


def save_config(config: Config, file: Path) -> None:
    """`out` is saved as ".", so that a run folder can be moved. Other paths become absolute."""
    paths = {key: _each_path(getattr(config, key), os.path.abspath) for key in _PATH_KEYS}
    settings = config.model_dump(mode="json") | paths | {"out": "."}
    settings["remap"] = [_remap_from(Path.cwd(), rule) for rule in config.remap]
    with whole_file(file) as stream:
        ordered = {"version": CONFIG_VERSION} | without_secrets(settings)
        yaml.safe_dump(ordered, stream, sort_keys=False, allow_unicode=True)


def _merged(
    settings: Mapping[str, Any], origins: Mapping[str, str], overrides: Mapping[str, Any]
) -> Config:
    given = dict(flatten(overrides))
    if any(given.get(key) is not None for key in _LENGTHS):
        settings = {key: value for key, value in settings.items() if key not in _LENGTHS}
    merged = {**settings, **given}
    for key in merged.keys() & _PATH_KEYS:
        merged[key] = _each_path(merged[key], partial(_path, setting=key))
    return validate(Config, merged, {key: origins[key] for key in origins.keys() - given})


def _each_path(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a local path or to each one in a list. Other values stay as they are."""
    if isinstance(value, list | tuple):
        return [_each_path(member, change) for member in value]
    return change(value) if isinstance(value, str | os.PathLike) and not is_url(value) else value


def _read_yaml(file: Path) -> dict[str, Any]:
    document = parse_yaml(file, lambda text: yaml.load(text, _StrictLoader))
    if not isinstance(document, dict | None):
        raise InputError(f"{file} must hold settings, one `key: value` a line.")
    settings: dict[str, Any] = {}
    for key, value in flatten(document or {}):
        if key in settings:
            raise InputError(f"{file}: {brief(key)} is set twice. Remove one.")
        settings[key] = value
    version = str(settings.get("version"))
    if version.isdecimal() and float(version) > CONFIG_VERSION:
        raise InputError(f"{file} has format version {version}. Upgrade steadydet.")
    return settings | _paths_beside(file, settings)


def _paths_beside(file: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A relative path in a file starts at that file's folder."""

    def beside(text: str, key: str) -> str:
        return str(file.parent / _path(text, f"{file}: {key}"))

    paths = {
        key: _each_path(settings[key], partial(beside, key=key))
        for key in settings.keys() & _PATH_KEYS
    }
    # Weights can also be a keyword or a hub name.
    weights = settings.get("weights")
    if (
        isinstance(weights, str)
        and weights not in NAMED_WEIGHTS
        and os.path.exists(beside(weights, "weights"))
    ):
        paths["weights"] = beside(weights, "weights")
    if rules := settings.get("remap"):
        rules = rules if isinstance(rules, list) else [rules]
        paths["remap"] = [_remap_from(file.parent, rule) for rule in rules]
    return paths


def _path(value: str | os.PathLike[str], setting: str) -> Path:
    text = os.fspath(value)
    if not text or min(text) < " ":  # In double quotes, YAML reads the \t of C:\train as a tab.
        fix = WINDOWS_PATHS if text else "Name one, or remove the setting."
        raise InputError(f"{setting} = {brief(text)}: this is not a path. {fix}")
    return Path(os.path.expanduser(text))


def _remap_from(folder: Path, rule: Any) -> Any:
    if not isinstance(rule, str) or "=" not in rule or is_url(rule.partition("=")[2]):
        return rule  # A URL needs no folder, and a malformed rule is refused later.
    old, _, new = rule.partition("=")
    return f"{old}={folder / os.path.expanduser(new)}"


class _StrictLoader(yaml.SafeLoader):
    """Leaves values as text for the schema, since YAML reads 010 as 8 and `batch: yes` as 1."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix("tag:yaml.org,2002:")
        if isinstance(node, yaml.ScalarNode) and kind != "null" and kind != node.tag:
            return node.value
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:  # PyYAML would silently keep the last value.
                problem = f"{brief(key.value)} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)
