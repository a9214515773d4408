"""Settings with dotted keys, such as optimizer.lr: parse them, and check them against a schema."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from steadydet.config.schema import Config
from steadydet.core.errors import InputError, brief, did_you_mean

Settings = TypeVar("Settings", bound=BaseModel)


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
