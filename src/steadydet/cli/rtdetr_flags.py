"""The flags of RT-DETR's `tools/train.py`, v1 and v2, rewritten as our options."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import steadydet
from steadydet.cli.tfod_flags import for_eval, option_pairs
from steadydet.core.errors import InputError
from steadydet.core.problems import Say

_SHORT = {"-c": "--config", "-r": "--resume", "-t": "--tuning", "-u": "--update", "-d": "--device"}
_RENAMED = {"--config": "{}", "--tuning": "--weights={}", "--output-dir": "--out={}"}
_NO_EFFECT = {
    "--summary-dir": "TensorBoard's files are in the run folder",
    "--print-method": "progress goes to standard error",
    "--print-rank": "the first rank prints",
    "--local-rank": "",  # Old launchers pass it to every rank.
    "--local_rank": "",
}
_SWITCHES = ("--amp", "--use-amp", "--test-only")


def rewrite(arguments: Sequence[str], say: Say) -> list[str]:
    if not arguments or arguments[0] not in ("train", "plan", "eval", "config"):
        return list(arguments)
    (flags, updates, rest), verb = _split(arguments[1:]), arguments[0]
    for name, reason in _NO_EFFECT.items():
        if name in flags and reason:
            say(f"{name} has no effect: {reason}.")
    if flags.keys() & {"--amp", "--use-amp"}:
        say("Mixed precision needs no flag: it is on wherever the hardware gains by it.")
    if "--resume" in flags and "--tuning" in flags:
        raise InputError("-r and -t both name weights to start from. Keep one.")
    if (verb == "eval" and (flags or updates)) or (verb == "train" and "--test-only" in flags):
        return ["eval", *_evaluating(flags, updates, rest, say, from_train=verb == "train")]
    ours = [form.format(flags[name]) for name, form in _RENAMED.items() if name in flags]
    if start := flags.get("--resume"):
        if run := _our_run(start):
            say(f"-r is not needed: the same command resumes {run}.")
            first = steadydet.translate(Path(run, "config.yaml"))["config"]["weights"]
            ours += [] if _value(rest, "--weights") else [f"--weights={first}"]  # As -t gave them.
            ours += [] if "--output-dir" in flags or _value(rest, "--out") else [f"--out={run}"]
        else:
            say(f"-r takes the weights of {start}. The optimizer and the epochs start anew.")
            ours.append(f"--weights={start}")
    return [verb, *ours, *(f"--update={update}" for update in updates), *rest]


def _split(arguments: Sequence[str]) -> tuple[dict[str, str], list[str], list[str]]:
    flags, updates, rest, pending = {}, [], [], list(reversed(arguments))
    while pending:
        argument = pending.pop()
        name, has_value, value = argument.partition("=")
        name = _SHORT.get(name, name)
        if name in _SWITCHES:
            flags[name] = ""
        elif name in (*_RENAMED, *_NO_EFFECT, "--resume", "--update"):
            if not (has_value or pending):
                raise InputError(f"{argument} needs a value.")
            value = value if has_value else pending.pop()
            if name != "--update":
                flags[name] = value
                continue
            updates.append(value)
            while pending and "=" in pending[-1] and not pending[-1].startswith("-"):
                updates.append(pending.pop())
        else:
            rest.append(name + has_value + value)
    return flags, updates, rest


def _evaluating(
    flags: dict[str, str], updates: list[str], rest: list[str], say: Say, *, from_train: bool
) -> list[str]:
    config, model = flags.get("--config"), flags.get("--resume") or flags.get("--tuning")
    if from_train:
        if rest and not rest[0].startswith("-"):
            config, *rest = rest
        model = model or _value(rest, "--weights")
        flags.setdefault("--output-dir", _value(rest, "--out") or "")
        rest = for_eval(rest, "--val" if _value(rest, "--val") else "--data")
    elif rest and not rest[0].startswith("-"):
        model, *rest = rest
    remap = [value for value in [_value(rest, "--remap")] if value]
    settings = steadydet.translate(config, update=updates, remap=remap)["config"] if config else {}
    model = model or _our_run(flags.get("--output-dir") or settings.get("out") or "")
    if not model:
        raise InputError("There is nothing to score. Name a checkpoint or a run folder with -r.")
    if run := _our_run(model):  # It knows its settings, and its validation images.
        if run != model:
            say(f"{model} stands for the best checkpoint of {run}.")
        return [run, *rest]
    return [model, *(_from_config(settings, rest) if config else []), *rest]


def _from_config(settings: dict[str, Any], rest: list[str]) -> list[str]:
    options = {
        "--size": ",".join(map(str, settings["size"] or ())),
        "--max-dets": settings["max_dets"],
    }
    if not _value(rest, "--data"):
        options |= {"--data": settings["val"], "--images": settings["val_images"]}
        options |= {"--labels": settings["val_labels"]}
    ours = [
        f"{name}={value}" for name, value in options.items() if value and not _value(rest, name)
    ]
    own = {f"detr.{key}": value for key, value in settings["detr"].items()}
    return ours + [
        f"--set={key}={json.dumps(value) if isinstance(value, list) else value}"
        for key, value in (own | {"resize": settings["resize"]}).items()
        if value is not None
    ]


def _our_run(path: str) -> str | None:
    """People go on naming last.pth or best.pth in the output folder, which we do not write."""
    folder = path if os.path.exists(path) else str(Path(path).parent)
    return folder if path and os.path.isfile(Path(folder, "checkpoints", "index.json")) else None


def _value(arguments: list[str], option: str) -> str | None:
    return next((value for name, value in option_pairs(arguments) if name == option), None)
