"""Turn the public functions' arguments into paths and data options, without loading the trainer."""

import os
from collections.abc import Sequence
from pathlib import Path

from steadydet.core.reporter import Reporter
from steadydet.data.options import DataOptions
from steadydet.formats.discovery.layout import PathLike


def data_options(
    images: PathLike | None,
    remap: Sequence[str] | None,
    cache_dir: PathLike | None,
    labels: PathLike | None,
    format_name: str | None,
    reporter: Reporter,
) -> DataOptions:
    return DataOptions(
        format=format_name,
        images=optional_path(images),
        remap=[remap] if isinstance(remap, str) else remap or (),
        cache_dir=optional_path(cache_dir),
        labels=None if labels is None else os.path.expanduser(labels),
        reporter=reporter,
    )


def optional_path(value: PathLike | None) -> Path | None:
    return None if value is None else Path(value).expanduser()
