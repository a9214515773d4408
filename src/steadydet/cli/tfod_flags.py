"""The flags of the TensorFlow Object Detection API's four scripts, rewritten as our options.

They come in absl's spellings: --a=v, --a v, -a v, --flag, --noflag and --flag=false.
"""

import re
from collections.abc import Sequence
from typing import Any

import steadydet
from steadydet.core.errors import InputError
from steadydet.core.problems import Say

_PARTS = {
    "model_config_path": "model",
    "train_config_path": "train_config",
    "input_config_path": "train_input_reader",
    "eval_config_path": "eval_config",
}
_RANKS = "several GPUs or machines are started with torchrun"
_LOGS = "progress always goes to standard error, and to the run's events.jsonl"
_ENDS = "watching ends when the run does"
_NO_EFFECT = {  # The reason, and the value at which there is nothing to say.
    "master": (_RANKS, ""),
    "task": (_RANKS, "0"),
    "ps_tasks": (_RANKS, "0"),
    "num_clones": (_RANKS, "1"),
    "worker_replicas": (_RANKS, "1"),
    "num_workers": (_RANKS, "1"),
    "tpu_name": ("there is no TPU support", ""),
    "eval_dir": (
        "scores are printed, and a live run puts its watcher's in its own tensorboard folder",
        "",
    ),
    "eval_timeout": (_ENDS, None),
    "max_eval_retries": ("an evaluation that runs out of memory is redone", "0"),
    "hparams_overrides": ("use --set key=value", ""),
    "num_eval_steps": ("every evaluation covers every image", ""),
    "throttle_secs": ("evaluation takes a share of the clock; see --eval-share", ""),
    **dict.fromkeys(("v", "verbosity", "stderrthreshold"), (_LOGS, None)),
    "log_dir": (_LOGS, ""),
    "logtostderr": (_LOGS, "true"),
    "alsologtostderr": (_LOGS, "true"),
}
_SWITCHES = {
    *("logtostderr", "alsologtostderr", "record_summaries", "use_tpu", "clone_on_cpu"),
    *("run_once", "eval_training_data", "eval_on_train_data"),
}
_VALUED = {
    *("pipeline_config_path", "model_dir", "train_dir", "checkpoint_dir", "num_train_steps"),
    *("checkpoint_every_n", "sample_1_of_n_eval_examples", "sample_1_of_n_eval_on_train_examples"),
    *_PARTS,
    *_NO_EFFECT.keys() - _SWITCHES,
}
_TRUTH = dict.fromkeys(("true", "t", "1"), "true") | dict.fromkeys(("false", "f", "0"), "false")
_ONLY_FOR_TRAINING = (
    *("--data", "--val", "--val-split", "--model", "--weights", "--batch", "--steps", "--epochs"),
    *("--seed", "--out", "--eval-share", "--eval-every", "--patience", "--metric", "--eval-subset"),
    "--set",
)


def rewrite(arguments: Sequence[str], say: Say) -> list[str]:
    if not arguments or arguments[0] not in ("train", "plan", "eval", "config"):
        return list(arguments)
    (flags, rest), verb = _split(arguments[1:]), arguments[0]
    for name, (reason, harmless) in _NO_EFFECT.items():
        if flags.pop(name, harmless) != harmless:
            say(f"--{name} has no effect: {reason}.")
    if flags.pop("use_tpu", "false") == "true":
        raise InputError(
            "--use_tpu: there is no TPU support. Leave it out, to use a GPU or the CPU."
        )
    if flags.pop("clone_on_cpu", "false") == "true":
        rest.append("--device=cpu")
    if flags.pop("record_summaries", "true") == "false" and verb != "eval":
        rest.append("--set=report.tensorboard=false")
    flags = {name: value for name, value in flags.items() if value not in ("", "false")}
    if verb == "eval" or (verb == "train" and "checkpoint_dir" in flags):
        verb, ours = "eval", _evaluating(flags, rest, say, from_train=verb == "train")
    else:
        ours = [*_training(flags), *rest]
    for name in flags:
        say(f"--{name} has no effect on `{verb}`.")
    return [verb, *ours]


def _split(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    flags, rest, pending = {}, [], iter(arguments)
    for argument in pending:
        match = re.fullmatch(r"--?(\w+)(?:=(.*))?", argument, re.DOTALL)
        name, value = match.groups() if match else ("", None)
        if name in _VALUED:
            if value is None and (value := next(pending, None)) is None:
                raise InputError(f"--{name} needs a value.")
            flags[name] = value
        elif name in _SWITCHES:
            if (truth := _TRUTH.get((value or "true").lower())) is None:
                raise InputError(f"--{name}={value}: this flag is true or false.")
            flags[name] = truth
        elif name.startswith("no") and name[2:] in _SWITCHES and value is None:
            flags[name[2:]] = "false"
        else:
            rest.append(argument)
    return flags, rest


def _training(flags: dict[str, str]) -> list[str]:
    """Takes the flags that it uses out of `flags`."""
    forms = {"pipeline_config_path": "{}", "model_dir": "--out={}", "train_dir": "--out={}"}
    forms |= {"num_train_steps": "--steps={}", "checkpoint_every_n": "--set=checkpoint.steps={}"}
    if "pipeline_config_path" not in flags:
        forms |= {flag: f"--config-part={block}={{}}" for flag, block in _PARTS.items()}
    ours = [form.format(flags.pop(flag)) for flag, form in forms.items() if flag in flags]
    return ours + _subset("--eval-subset", flags, "sample_1_of_n_eval_examples", 1)


def _evaluating(flags: dict[str, str], rest: list[str], say: Say, *, from_train: bool) -> list[str]:
    on_training = flags.pop("eval_training_data", "") + flags.pop("eval_on_train_data", "")
    config, names_data = flags.pop("pipeline_config_path", None), False
    if from_train:  # The same line as for training, with one more flag.
        if rest and not rest[0].startswith("-"):
            config, *rest = rest
        names_data = any(name == "--data" for name, _ in option_pairs(rest))
        rest = for_eval(rest, "--data" if on_training else "--val")
    has_data = any(name == "--data" for name, _ in option_pairs(rest))
    folder, model_dir = flags.pop("checkpoint_dir", None), flags.pop("model_dir", None)
    if folder and "://" in folder:
        raise InputError(f"--checkpoint_dir {folder}: a run folder must be on this machine.")
    ours = [folder] + ["--watch"] * (not flags.pop("run_once", None)) if folder else []
    ours = ours or ([model_dir] if model_dir else [])
    if on_training:
        if not (config or has_data):
            raise InputError("To score the training images, give --pipeline_config_path or --data.")
        ours += _subset("--subset", flags, "sample_1_of_n_eval_on_train_examples", 5)
    else:
        ours += _subset("--subset", flags, "sample_1_of_n_eval_examples", 1)
    if config and not (has_data or names_data):  # Else the run knows its validation set.
        ours += _data_of(config, rest, "data" if on_training else "val", say)
    return ours + rest


def _data_of(config: str, rest: list[str], split: str, say: Say) -> list[str]:
    remap = [value for name, value in option_pairs(rest) if name == "--remap" and value]
    translated = steadydet.translate(config, remap=remap)
    settings: dict[str, Any] = translated["config"]
    if translated["problems"] or not settings[split]:
        if split == "data":
            raise InputError("\n".join(translated["problems"]))
        say(f"Not all of {config}'s files were found, so the run's own validation set is scored.")
        return []
    labels = (settings["val_labels"] if split == "val" else None) or settings["labels"]
    paths = settings[split] if isinstance(settings[split], list) else [settings[split]]
    return [f"--data={path}" for path in paths] + [f"--labels={labels}"] * bool(labels)


def _subset(option: str, flags: dict[str, str], name: str, default: int) -> list[str]:
    every = flags.pop(name, str(default))
    if not (every.isdecimal() and int(every)):
        raise InputError(f"--{name}={every}: this is a whole number, from 1.")
    return [f"{option}={1 / int(every)}"] if int(every) > 1 else []


def option_pairs(arguments: list[str]) -> list[tuple[str, str | None]]:
    """Each argument, with the value that would go with it if it took one."""
    following = [*arguments[1:], None]
    return [
        (own.partition("=")[0], own.partition("=")[2] if "=" in own else value)
        for own, value in zip(arguments, following, strict=False)
    ]


def for_eval(arguments: list[str], scored: str) -> list[str]:
    """`train`'s options as `eval`'s. Those that are left out are already in the run folder."""
    from steadydet.config.schema import EvalOptions

    kept, pending = [], iter(arguments)
    renamed = {scored: "--data", "--eval-subset": "--subset"}
    for argument in pending:
        name, has_value, value = argument.partition("=")
        if name not in (*_ONLY_FOR_TRAINING, "--as-written"):
            kept.append(argument)
        elif name != "--as-written":
            value = value if has_value else next(pending, "")
            is_for_eval = name == "--set" and value.partition("=")[0] in EvalOptions.model_fields
            if name in renamed or is_for_eval:
                kept.append(f"{renamed.get(name, name)}={value}")
    return kept
