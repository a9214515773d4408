"""The flags of the TensorFlow Object Detection API's four scripts, rewritten as our options.

The flags come in absl's spellings: --a=v, --a v, -a v, --flag, --noflag and --flag=false.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import steadydet
from steadydet.cli.flags import VERBS, for_eval, take, take_positional, value_of, values_of
from steadydet.core.errors import InputError
from steadydet.core.reporter import Reporter
from steadydet.core.urls import is_url

_BLOCK_FLAGS = {
    "model_config_path": "model",
    "train_config_path": "train_config",
    "input_config_path": "train_input_reader",
    "eval_config_path": "eval_config",
}
_RANKS = "several GPUs or machines are started with torchrun"
_LOGS = "progress always goes to standard error, and to the run's events.jsonl"
_NO_EFFECT = {  # Each flag's reason, and the default value that needs no note.
    "master": (_RANKS, ""),
    "task": (_RANKS, "0"),
    "ps_tasks": (_RANKS, "0"),
    "num_clones": (_RANKS, "1"),
    "worker_replicas": (_RANKS, "1"),
    "num_workers": (_RANKS, "1"),
    "tpu_name": ("there is no TPU support", ""),
    "eval_timeout": ("watching ends when the run does", None),
    "max_eval_retries": ("an evaluation that runs out of memory is redone", "0"),
    "hparams_overrides": ("use --set key=value", ""),
    "num_eval_steps": ("every evaluation covers every image", ""),
    "throttle_secs": ("evaluation takes a share of the run's time; see --eval-share", ""),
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
    "eval_dir",
    *_BLOCK_FLAGS,
    *_NO_EFFECT.keys() - _SWITCHES,
}
_TRUTH = dict.fromkeys(("true", "t", "1"), "true") | dict.fromkeys(("false", "f", "0"), "false")


def rewrite(arguments: Sequence[str], reporter: Reporter) -> list[str]:
    if not arguments or arguments[0] not in VERBS:
        return list(arguments)
    (flags, rest), verb = _split(arguments[1:]), arguments[0]
    for name, (reason, harmless) in _NO_EFFECT.items():
        if flags.pop(name, harmless) != harmless:
            reporter.note(f"--{name} has no effect: {reason}.")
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
        verb, options = "eval", _eval_arguments(verb, flags, rest, reporter)
    else:
        options = [*_train_arguments(flags), *rest]
    for name in flags:
        reporter.note(f"--{name} has no effect on `{verb}`.")
    return [verb, *options]


def _split(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    negated = {f"no{name}": name for name in _SWITCHES}
    taken, rest = take(arguments, _spellings(_VALUED), _spellings([*_SWITCHES, *negated]))
    flags = {}
    for flag, value in taken:
        if (name := flag.lstrip("-")) in _VALUED:
            flags[name] = value
        elif name in negated:
            if value:
                raise InputError(f"{flag} takes no value. Leave out ={value}.")
            flags[negated[name]] = "false"
        elif truth := _TRUTH.get((value or "true").lower()):
            flags[name] = truth
        else:
            raise InputError(f"{flag}={value}: this flag must be true or false.")
    return flags, rest


def _spellings(names: Iterable[str]) -> set[str]:
    return {dashes + name for name in names for dashes in ("-", "--")}


def _train_arguments(flags: dict[str, str]) -> list[str]:
    """Removes the flags that it uses from `flags`."""
    forms = {"pipeline_config_path": "{}", "model_dir": "--out={}", "train_dir": "--out={}"}
    forms |= {"num_train_steps": "--steps={}", "checkpoint_every_n": "--set=checkpoint.steps={}"}
    if "pipeline_config_path" not in flags:
        forms |= {flag: f"--config-part={block}={{}}" for flag, block in _BLOCK_FLAGS.items()}
    options = [form.format(flags.pop(flag)) for flag, form in forms.items() if flag in flags]
    return options + _subset("--eval-subset", flags, "sample_1_of_n_eval_examples", 1)


def _eval_arguments(
    verb: str, flags: dict[str, str], rest: list[str], reporter: Reporter
) -> list[str]:
    """Removes the flags that it uses from `flags`."""
    on_training = flags.pop("eval_training_data", "") + flags.pop("eval_on_train_data", "")
    from steadydet.core.tensorflow.saved import find_saved  # Imported late, to keep --help quick.

    config, names_data = flags.pop("pipeline_config_path", None), False
    if verb == "train":  # TensorFlow evaluates when --checkpoint_dir is added to a training line.
        config, rest = take_positional(rest, config)
        names_data = bool(value_of(rest, "--data"))
        rest = for_eval(rest, "--data" if on_training else "--val")
    has_data = bool(value_of(rest, "--data"))
    folder, model_dir = flags.pop("checkpoint_dir", None), flags.pop("model_dir", None)
    if is_url(folder):
        raise InputError(f"--checkpoint_dir {folder}: a run folder must be on this machine.")
    options = [folder] + ["--watch"] * (not flags.pop("run_once", None)) if folder else []
    options = options or ([model_dir] if model_dir else [])
    if config and options and find_saved(Path(options[0]).expanduser()):
        options.append(f"--set=pipeline_config={config}")
    if is_url(eval_dir := flags.pop("eval_dir", None)):
        reporter.note(f"--eval_dir {eval_dir} is not on this machine, so scores are only printed.")
    elif eval_dir:
        options.append(f"--out={eval_dir}")
    if on_training:
        if not (config or has_data):
            raise InputError("To score the training images, give --pipeline_config_path or --data.")
        options += _subset("--subset", flags, "sample_1_of_n_eval_on_train_examples", 5)
    else:
        options += _subset("--subset", flags, "sample_1_of_n_eval_examples", 1)
    if config and not (has_data or names_data):  # Otherwise `eval` finds the data by itself.
        options += _data_options(config, rest, "data" if on_training else "val", reporter)
    return options + rest


def _data_options(config: str, rest: list[str], split: str, reporter: Reporter) -> list[str]:
    translated = steadydet.translate(config, remap=values_of(rest, "--remap"))
    settings = translated["config"]
    if translated["problems"] or not settings[split]:
        if split == "data":
            raise InputError("\n".join(translated["problems"]))
        reporter.note(
            f"Not all of {config}'s files were found, so the run's own validation set is scored."
        )
        return []
    labels = (settings["val_labels"] if split == "val" else None) or settings["labels"]
    paths = settings[split] if isinstance(settings[split], list) else [settings[split]]
    return [f"--data={path}" for path in paths] + [f"--labels={labels}"] * bool(labels)


def _subset(option: str, flags: dict[str, str], name: str, default: int) -> list[str]:
    every = flags.pop(name, str(default))
    if not (every.isdecimal() and int(every)):
        raise InputError(f"--{name}={every}: this must be a whole number, 1 or more.")
    return [f"{option}={1 / int(every)}"] if int(every) > 1 else []
