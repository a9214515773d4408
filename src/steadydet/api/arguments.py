"""Turn the arguments of the public functions into configs and budgets."""

import importlib.util
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from steadydet.api.data_arguments import optional_path
from steadydet.config.load import load_any_config
from steadydet.config.options import Settings, overrides
from steadydet.config.schema import NAMED_WEIGHTS, Config, ReportConfig, Resources
from steadydet.config.translation import Translation
from steadydet.core.errors import InputError, pip_install
from steadydet.core.reporter import SILENT
from steadydet.core.urls import is_url
from steadydet.data.indexing.cache import cache_folder
from steadydet.data.indexing.record_files import local_copy
from steadydet.data.user_samples import holds_samples, stored_samples
from steadydet.formats.discovery.layout import PathLike
from steadydet.formats.remote import Url
from steadydet.inference.early_check import checkpoint_spec
from steadydet.memory.allocator import use_huge_pages
from steadydet.memory.budget import Budget, ram_budget
from steadydet.report.events import Events
from steadydet.runtime.forecast import torch_fits
from steadydet.runtime.ranks import Ranks
from steadydet.training.assignment import run_folder
from steadydet.training.side_sizes import TRACKER_BYTES

_ANY_SUBSTITUTE = {"model": "faster-rcnn-r50"}


def budget_of(resources: Resources, ranks: Ranks, events: Events) -> Budget:
    """The RAM budget. If torch fits in it, also set up the allocator and join the other ranks."""
    ram = ram_budget(resources.ram, events, ranks.local_size)
    if torch_fits(ram):
        use_huge_pages()
        if advice := ranks.network_advice():  # A rank that cannot be reached may only wait.
            events.note(f"Warning:{advice}")
        ranks.join()
    return ram


def refuse_missing_trackers(settings: ReportConfig) -> None:
    for name in TRACKER_BYTES:
        if getattr(settings, name) and not importlib.util.find_spec(name):
            install = pip_install(f'"steadydet[{name}]"')
            raise InputError(
                f"report.{name} needs {name}. Use --set report.{name}=false, or run: {install}"
            )


def config_of(
    file: PathLike | None, options: Mapping[str, Any], settings: Settings
) -> tuple[Config, Translation | None]:
    options, files = dict(options), {}
    if is_url(file):
        cache = cache_folder(optional_path(options.get("cache_dir")))
        files[""] = local_copy(Url(file), cache, SILENT)
    elif file is not None:
        files[""] = Path(file).expanduser()
    for part in options.pop("config_part", None) or ():  # TensorFlow 1 allows a file per block.
        files[part.partition("=")[0]] = Path(part.partition("=")[2]).expanduser()
    as_written = bool(options.pop("as_written", False))
    updates = options.pop("update", None) or ()
    load = partial(
        load_any_config,
        files,
        overrides(options, settings),
        as_written=as_written,
        updates=[updates] if isinstance(updates, str) else updates,
        ranks=Ranks.from_environment().size,
    )
    config, translation = load()
    if translation and config.weights not in (None, *NAMED_WEIGHTS) and not config.tf_network:
        with suppress(InputError):  # `train` reports weights that cannot be read.
            start = checkpoint_spec(config.weights or "")
            if start and start.parsed_name.is_tensorflows and not options.get("model"):
                load = partial(load, began_as={"model": start.name})
                config, translation = load()
    if not (translation and (config.tf_network or config.out)):
        return config, translation
    # A stored run keeps its network, whichever TensorFlow checkpoints have since come or gone.
    folders = [run_folder(config)]
    if not config.out:  # The default folder is named after the model.
        folders.append(run_folder(load(began_as=_ANY_SUBSTITUTE)[0]))
    for folder in folders:
        with suppress(InputError):  # `train` reports a damaged record.
            record = folder.read()
            if record and record.kept and (config.tf_network or record.resolved.get("tf_network")):
                began_as = record.resolved
                break
    else:
        return config, translation
    return load(began_as=began_as)


def runnable_config(
    file: PathLike | None, options: Mapping[str, Any], settings: Settings, events: Events
) -> tuple[Config, set[str]]:
    """Like `config_of`, but refuse a translation's problems and report what it changed.

    Also returns the settings that the translation chose, and the user's options did not.
    """
    if sampled := [key for key in ("data", "val") if holds_samples(options.get(key))]:
        # Check the other settings first, since a generator can be read only once.
        early, _ = config_of(file, {**options, **dict.fromkeys(sampled, "samples")}, settings)
        cache = cache_folder(early.cache_dir)
        options = {**options, **{k: stored_samples(options[k], k, cache, events) for k in sampled}}
    config, translation = config_of(file, options, settings)
    if translation:
        if translation.problems:
            raise InputError("\n".join(translation.problems))
        heading = "These config fields are not used as written (`steadydet config` lists all):"
        events.note("\n".join([heading, *translation.summary()]))
        for note in translation.notes:
            events.note(note)
    return config, translation.settings.keys() - translation.overrides if translation else set()
