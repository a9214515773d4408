"""Build a checked Config from the defaults, then one config file, then the options."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from steadydet.config.rtdetr.recipe import is_rtdetr_yaml, translate_rtdetr
from steadydet.config.schema import CONFIG_VERSION, NAMED_WEIGHTS, Config
from steadydet.config.tfod.pipeline import is_pipeline, translate_pipeline, translate_trained_model
from steadydet.config.translation import Translation
from steadydet.config.yaml_file import WINDOWS_PATHS, parse_yaml
from steadydet.core.errors import InputError, brief, did_you_mean
from steadydet.core.files import whole_file
from steadydet.core.urls import is_url, without_secrets
from steadydet.families.names import parse_name

Settings = TypeVar("Settings", bound=BaseModel)
_PATH_KEYS = ("data", "val", "labels", "val_labels", "images", "val_images", "cache_dir", "out")
_LENGTHS = ("steps", "epochs")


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


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `--set key=value`. Only a JSON list or null is converted; the schema does the rest."""
    settings = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(f"--set {assignment}: write it as key=value, like optimizer.lr=1e-4.")
        try:
            settings[key] = json.loads(text) if text.startswith(("[", "null")) else text
        except (ValueError, RecursionError):
            settings[key] = text
    return settings


def flatten(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if not isinstance(value, Mapping):
            yield f"{prefix}{key}", value
        elif value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", None


def validate(
    schema: type[Settings], flat: Mapping[str, Any], origins: Mapping[str, str] | None = None
) -> Settings:
    """Check settings with dotted keys. `origins` says where each was written, for errors."""
    origins = origins or {}
    known = list(_keys(schema))
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        if value is None and any(name.startswith(f"{key}.") for name in known):
            continue  # The key names a section, and the section is empty.
        if key not in known and key in _keys(Config):
            raise InputError(f"{key} is a setting of `train`, and not of this command. Remove it.")
        if key not in known:
            inside = [name for name in known if key in name.split(".")]
            hint = f" Did you mean {inside[0]}?" if inside else did_you_mean(key, known)
            raise InputError(
                f"{origins.get(key, '')}unknown setting {brief(key)}.{hint} "
                "docs/configuration.md lists them all."
            )
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return schema.model_validate(nested)
    except ValidationError as error:
        raise InputError(_explain(error, flat, origins)) from None


def _keys(schema: type[BaseModel]) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from (f"{name}.{key}" for key in _keys(type(field.default)))
        else:
            yield name


def _explain(error: ValidationError, flat: Mapping[str, Any], origins: Mapping[str, str]) -> str:
    causes: dict[str, list[str]] = {}
    for fault in error.errors():
        place = [str(part) for part in fault["loc"]]
        key = ".".join(place[:2]) if ".".join(place[:2]) in flat else "".join(place[:1])
        cause = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
        causes.setdefault(key, []).append(cause[0].lower() + cause[1:])
    lines = []
    for key, alternatives in causes.items():
        cause = ", or ".join(dict.fromkeys(alternatives))
        if key in flat:
            lines.append(f"{origins.get(key, '')}{key} = {brief(flat[key])}: {cause}.")
        elif inside := [name for name in flat if name.startswith(f"{key}.")]:
            lines.append(f"{origins.get(inside[0], '')}{cause}.")
        else:
            lines.append(f"No {key} was given. Name it with --{key}." if key else f"{cause}.")
    return "\n".join(lines)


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
