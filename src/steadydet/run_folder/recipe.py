"""The settings that a model was trained with, as its weights file carries them. No torch.

Only what shapes the weights is kept. Paths, budgets, length and evaluation stay out: the file
gets shared, and its hash must not change with any of them.
"""

import json
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from steadydet.core.urls import without_secrets
from steadydet.models.spec import ModelSpec, stored_json

_KEY, _VERSION = "steadydet.config", 1
_KEPT = (
    *("model", "weights", "freeze", "size", "resize", "batch", "seed", "crowds_are_objects"),
    *("tile", "balance", "optimizer", "schedule", "augment"),
)


def recipe_metadata(resolved: Mapping[str, Any], spec: ModelSpec) -> dict[str, str]:
    """`resolved` is a run record's flat settings."""
    kept = (*_KEPT, spec.parsed_name.family.section)
    config = {k: v for k, v in resolved.items() if k.partition(".")[0] in kept and v is not None}
    if PureWindowsPath(config.get("weights", "")).anchor:  # It takes both kinds of slash.
        config["weights"] = "a local file"
    return {_KEY: json.dumps({"version": _VERSION, "config": config}, sort_keys=True)}


def stored_recipe(path: Path) -> dict[str, Any] | None:
    return without_secrets((stored_json(path, _KEY) or {}).get("config"))
