"""The flags of RT-DETR's `tools/train.py`, v1 and v2, rewritten as our options."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import steadydet
from steadydet.cli.flags import VERBS, for_eval, take, take_positional, value_of, values_of
from steadydet.core.errors import InputError
from steadydet.core.reporter import Reporter

_SHORT = {"-c": "--config", "-r": "--resume", "-t": "--tuning", "-u": "--update"}
_RENAMED = {"--config": "{}", "--tuning": "--weights={}", "--output-dir": "--out={}"}
_NO_EFFECT = {
    "--summary-dir": "TensorBoard's files are in the run folder",
    "--print-method": "progress goes to standard error",
    "--print-rank": "only the first rank prints",
    "--local-rank": "",  # Old launchers pass this flag to every rank, so it gets no note.
    "--local_rank": "",
}
_SWITCHES = ("--amp", "--use-amp", "--test-only")


def rewrite(arguments: Sequence[str], reporter: Reporter) -> list[str]:
    if not arguments or arguments[0] not in VERBS:
        return list(arguments)
    (flags, updates, rest), verb = _split(arguments[1:]), arguments[0]
    for name, reason in _NO_EFFECT.items():
        if name in flags and reason:
            reporter.note(f"{name} has no effect: {reason}.")
    if flags.keys() & {"--amp", "--use-amp"}:
        reporter.note("Mixed precision needs no flag: it is used wherever it is faster.")
    if "--resume" in flags and "--tuning" in flags:
        raise InputError("-r and -t both name weights to start from. Keep one.")
    if (verb == "eval" and (flags or updates)) or (verb == "train" and "--test-only" in flags):
        return ["eval", *_eval_arguments(verb, flags, updates, rest, reporter)]
    checkpoint = flags.get("--resume") or flags.get("--tuning")
    if checkpoint and value_of(rest, "--weights") and not _run_folder(flags.get("--resume", "")):
        raise InputError(f"{checkpoint} and --weights both name weights to start from. Keep one.")
    if "--tuning" in flags:
        flags["--tuning"] = _run_or_file(flags["--tuning"], reporter)
    options = [form.format(flags[name]) for name, form in _RENAMED.items() if name in flags]
    if start := flags.get("--resume"):
        if run := _run_folder(start):
            reporter.note(f"-r is not needed: the same command resumes {run}.")
            weights = steadydet.translate(Path(run, "config.yaml"))["config"]["weights"]
            if not value_of(rest, "--weights"):
                options.append(f"--weights={weights}")  # A run resumes only with its first weights.
            options += (
                [] if "--output-dir" in flags or value_of(rest, "--out") else [f"--out={run}"]
            )
        else:
            reporter.note(
                f"-r takes the weights of {start}. The optimizer and the epochs start anew."
            )
            options.append(f"--weights={start}")
    return [verb, *options, *(f"--update={update}" for update in updates), *rest]


def _split(arguments: Sequence[str]) -> tuple[dict[str, str], list[str], list[str]]:
    arguments = [re.sub(r"^-d(?==|$)", "--device", argument) for argument in arguments]
    valued = {*_SHORT, *_SHORT.values(), *_RENAMED, *_NO_EFFECT}
    taken, rest = take(arguments, valued, _SWITCHES, listing=("-u", "--update"))
    taken = [(_SHORT.get(flag, flag), value) for flag, value in taken]
    flags = {flag: value for flag, value in taken if flag != "--update"}
    return flags, [value for flag, value in taken if flag == "--update"], rest


def _eval_arguments(
    verb: str, flags: dict[str, str], updates: list[str], rest: list[str], reporter: Reporter
) -> list[str]:
    config, model = flags.get("--config"), flags.get("--resume") or flags.get("--tuning")
    holds_out = bool(value_of(rest, "--val-split"))
    if verb == "train":
        config, rest = take_positional(rest, config)
        model = model or value_of(rest, "--weights")
        flags.setdefault("--output-dir", value_of(rest, "--out") or "")
        detr = [f"--set={text}" for text in values_of(rest, "--set") if text.startswith("detr.")]
        rest = for_eval(rest, "--val" if value_of(rest, "--val") else "--data") + detr
    else:
        model, rest = take_positional(rest, model)
    translated: dict[str, Any] = {"config": {}}
    if config:  # Any path serves as `data`: it keeps a missing training set from being an error.
        remap = values_of(rest, "--remap")
        translated = steadydet.translate(config, update=updates, remap=remap, data=config)
    settings = translated["config"]
    model = model or _run_folder(flags.get("--output-dir") or settings.get("out") or "")
    if not model and settings.get("weights") not in (None, "imagenet", "none"):
        model = settings["weights"]
    if not model:
        raise InputError("There is nothing to score. Name a checkpoint or a run folder with -r.")
    model, options = _run_or_file(model, reporter), []
    if config and not _run_folder(model):  # A run folder stores its model's settings.
        if translated["problems"]:
            raise InputError("\n".join(translated["problems"]))
        options += _model_options(settings, rest)
    if config and not (value_of(rest, "--data") or (holds_out and _run_folder(model))):
        if translated["fields"] and not settings["val"]:  # Only RT-DETR's YAML has fields.
            raise InputError(
                f"{config}: val_dataloader's ann_file was not found. Correct it, use --remap "
                "OLD=NEW, or name the labels with --data. `steadydet eval RUN` scores a run on "
                "its own validation images."
            )
        for note in translated["notes"]:
            reporter.note(note)
        files = {"--data": "val", "--images": "val_images", "--labels": "val_labels"}
        options += _unless_given({option: settings[key] for option, key in files.items()}, rest)
    return [model, *options, *rest]


def _model_options(settings: dict[str, Any], rest: list[str]) -> list[str]:
    size = ",".join(map(str, settings["size"] or ()))
    options = _unless_given({"--size": size, "--max-dets": settings["max_dets"]}, rest)
    detr = {f"detr.{key}": value for key, value in settings["detr"].items()}
    return options + [
        f"--set={key}={json.dumps(value) if isinstance(value, list) else value}"
        for key, value in (detr | {"resize": settings["resize"]}).items()
        if value is not None
    ]


def _unless_given(options: dict[str, Any], rest: list[str]) -> list[str]:
    stated = {flag: value for flag, value in options.items() if value}
    return [f"{flag}={value}" for flag, value in stated.items() if not value_of(rest, flag)]


def _run_or_file(path: str, reporter: Reporter) -> str:
    if (run := _run_folder(path) or path) != path:
        reporter.note(f"{path} stands for the best checkpoint of {run}.")
    return run


def _run_folder(path: str) -> str | None:
    """The run folder that `path` names. RUN/last.pth and RUN/best.pth, never written, mean RUN."""
    folder = path if os.path.exists(path) else str(Path(path).parent)
    return folder if path and os.path.isfile(Path(folder, "checkpoints", "index.json")) else None
