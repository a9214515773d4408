"""`steadydet.translate`: show what a config file becomes."""

from typing import Any

from steadydet.api import arguments
from steadydet.config.options import Settings
from steadydet.config.translation import Translation
from steadydet.formats.discovery.layout import PathLike


def translate(
    config: PathLike | None = None, *, set: Settings = None, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Return the settings that `train` would use, and what became of each field of `config`.

    It takes the arguments of `train`, and prints nothing whatever `quiet` is.
    """
    settings, translation = arguments.config_of(config, options, set)
    translation = translation or Translation(overrides={})
    return {
        "config": settings.model_dump(mode="json"),
        "fields": [
            {"path": f.path, "status": f.status, "note": f.note} for f in translation.fields
        ],
        "notes": translation.notes,
        "problems": translation.problems,
    }
