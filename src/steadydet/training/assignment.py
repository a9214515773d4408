"""From a Config to what a run is asked to do: data opened, defaults chosen, resuming checked.

Imports no torch, so a mistake is reported at once and a tiny budget is never passed.
"""

import math
import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from steadydet.config.options import refuse_foreign_settings
from steadydet.config.rtdetr.classes import report_class_count
from steadydet.config.schema import NAMED_WEIGHTS, Config, ScheduleConfig
from steadydet.core.errors import InputError
from steadydet.core.geometry.resize import Resize
from steadydet.core.reporter import Reporter
from steadydet.core.tensorflow.saved import find_saved, is_saved_by_tensorflow
from steadydet.core.urls import without_secrets
from steadydet.data.combining.class_edits import ClassEdits
from steadydet.data.dataset import Split
from steadydet.data.finding.run_data import open_for_training
from steadydet.data.loading.augment import Augmentation
from steadydet.data.loading.batches import TrainingBatches
from steadydet.data.loading.epochs import Epochs
from steadydet.data.loading.user_transform import Transform
from steadydet.data.options import DataOptions
from steadydet.data.size_advice import size_advice
from steadydet.families.family import ModelName
from steadydet.families.names import coco_source, parse_name
from steadydet.memory.gpus import find_gpus
from steadydet.models.tensorflow.description import configured_spec
from steadydet.models.weights.hub import DownloadError, hub_file, is_hub_name
from steadydet.models.weights.rtdetr_files import stored_name
from steadydet.models.weights.transformers_config import described_spec
from steadydet.run_folder.folder import Record, RunFolder, local_weights
from steadydet.runtime.forecast import Workload, measure_workload
from steadydet.runtime.ranks import Ranks
from steadydet.training.label_check import check_labels, report_sampling, report_tiny_objects
from steadydet.training.resuming import fixed_settings, refuse_changes, resumed_config

_SHORTEST_EVAL_INTERVAL = 10


@dataclass(frozen=True)
class Assignment:
    config: Config
    requested: dict[str, Any]
    training: Split
    validation: Split | None
    saved: Record | None  # Set when there is a checkpoint to resume from.
    ranks: Ranks
    started: float  # By `time.perf_counter`.
    timed_steps: int | None  # The steps that fill --time, once they are known.
    transform: Transform | None = None

    @property
    def name(self) -> ModelName:
        assert self.config.model
        return parse_name(self.config.model)

    @property
    def resizing(self) -> Resize:
        assert self.config.size
        return self.name.resizing(self.config.size, self.config.resize)

    @property
    def model_settings(self) -> dict[str, Any]:
        return self.config.spec_settings(self.name.family.section)

    @property
    def schedule(self) -> ScheduleConfig:
        """The schedule, with its lengths counted in steps."""
        stated = self.config.schedule
        unit = self.steps_per_epoch if stated.in_epochs else 1
        total, warmup = stated.total_steps, stated.warmup_steps
        if self.config.time and not self.config.first_step:  # Shorten a config's own schedule.
            total, warmup = None, warmup and min(warmup, self.steps // 10)
        return stated.model_copy(
            update={
                "boundaries": tuple(unit * boundary for boundary in stated.boundaries),
                "total_steps": total and unit * total,
                "warmup_steps": warmup,
                "decay_steps": unit * stated.decay_steps,
            }
        )

    @property
    def augmentation(self) -> Augmentation:
        return Augmentation(**self.config.augment.model_dump())

    @cached_property
    def epochs(self) -> Epochs:
        config = self.config
        return Epochs(self.training, config.batch, tile=config.tile, balance=config.balance)

    @property
    def size_advice(self) -> str | None:
        return None if self.config.tile else size_advice(self.training, self.resizing)

    @property
    def steps_per_epoch(self) -> int:
        return self.epochs.steps

    @property
    def steps(self) -> int:
        epoch = self.steps_per_epoch
        stated = self.timed_steps or self.config.steps or (self.config.epochs or 0) * epoch
        return stated or max(12 * epoch, min(30 * epoch, 2000), 200)

    @property
    def weight_copies(self) -> int:
        optimizer = self.config.optimizer
        return 1 + (1 if optimizer.name == "sgd" else 2) + bool(optimizer.ema_decay)

    def eval_interval(self, step_seconds: float, eval_seconds: float) -> int:
        """Steps between evaluations: the user's choice, or the fewest that keep to `eval_share`."""
        every, share = self.config.eval_every, self.config.eval_share
        if every:
            return self.steps_per_epoch if every == "epoch" else every
        if (pause := self.config.eval_pause) is not None:
            return max(math.ceil(pause / max(step_seconds, 1e-6)), 1)
        affordable = eval_seconds * (1 - share) / share / max(step_seconds, 1e-6)
        return max(math.ceil(affordable), _SHORTEST_EVAL_INTERVAL)

    def data_digests(self) -> dict[str, str | None]:
        validation = self.validation.store.digest if self.validation else None
        return {"data": self.training.store.digest, "val": validation}

    def batches(self) -> TrainingBatches:
        return TrainingBatches(
            self.training,
            batch=self.config.batch,
            resize=self.resizing,
            augmentation=self.augmentation,
            seed=self.config.seed,
            masks=self.name.family.masks,
            epochs=self.epochs,
            steps=self.steps,
        )

    def workload(self) -> Workload:
        return measure_workload(
            self.training,
            self.validation,
            resize=self.resizing,
            batch=self.config.batch,
            masks=self.name.family.masks,
            max_dets=self.config.max_dets,
            augmentation=self.augmentation,
            ranks=self.ranks.size,
            tile=self.config.tile,
        )


def run_folder(config: Config) -> RunFolder:
    """By default the same command names the same folder, so that it resumes."""

    def named_after(given: str) -> Path:
        data = Path(given).resolve()
        label = data.name if data.is_dir() else f"{data.parent.name}-{data.stem}"
        return Path("runs", re.sub(r"[^\w.-]+", "-", "-".join(filter(None, (label, config.model)))))

    first = str(config.data[0] if isinstance(config.data, tuple) else config.data)
    earlier = named_after(first)  # An earlier release kept an address's secrets in the name.
    return RunFolder(
        config.out or (earlier if os.path.exists(earlier) else named_after(without_secrets(first)))
    )


def read_assignment(
    config: Config,
    record: Record | None,
    ranks: Ranks,
    reporter: Reporter,
    translated: Collection[str] = (),
) -> Assignment:
    """`translated` names the settings that came from a foreign config."""
    started = time.perf_counter()
    name = parse_name(config.model) if config.model else None
    if name:
        refuse_foreign_settings(config, name)  # Before the data, which can take long to index.
        name.resizing(config.size or name.default_size, config.resize)
    saved = record if record and record.kept else None
    options = DataOptions(
        format=config.format,
        images=config.images,
        val_images=config.val_images,
        remap=config.remap,
        cache_dir=config.cache_dir,
        crowds_are_objects=config.crowds_are_objects,
        labels=str(config.labels) if config.labels else None,
        val_labels=str(config.val_labels) if config.val_labels else None,
        masks=name is None or name.family.masks,
        reporter=reporter,
    )
    training, validation = open_for_training(
        config.data,
        config.val,
        config.val_split,
        options,
        saved.data_digests if saved else None,
        ClassEdits(config.keep_class, config.rename_class),
    )
    reporter.note(f"Training on {training.describe()}.")
    if validation:
        reporter.note(f"Validating on {validation.describe()}.")
    asked = config = _with_absolute_weights(config, saved)
    requested = fixed_settings(config)
    if saved:
        config = resumed_config(config, saved)
    else:
        config = _with_model_defaults(config, training, reporter)
    timed_steps = saved.timed_steps if saved and saved.time_budget == config.time else None
    assignment = Assignment(
        config, requested, training, validation, saved, ranks, started, timed_steps
    )
    if saved:
        digests, folder = assignment.data_digests(), run_folder(asked).path
        refuse_changes(saved, requested, digests, translated, folder, reporter)
    if config.first_step >= assignment.steps and not config.time:
        raise InputError(
            f"{config.weights} is at step {config.first_step:,}, and the run ends at "
            f"{assignment.steps:,}. Raise --num_train_steps, or score it with `steadydet eval`."
        )
    if config.patience and not validation:
        reporter.note(
            "With no validation set, --patience acts only on the scores of `eval --watch`."
        )
    if config.batch < ranks.size:
        reporter.note(
            f"A batch of {config.batch} leaves some of the {ranks.size} ranks idle. Raise --batch."
        )
    check_labels(training, assignment.name, reporter)
    report_sampling(assignment.epochs, assignment.resizing, reporter)
    report_tiny_objects(training, assignment.resizing, config.tile, reporter)
    if advice := assignment.size_advice:
        reporter.note(advice)
    if config.time:
        _report_timed_schedule(config, reporter)
    report_class_count(config.detr, training.store.classes, training.source, reporter)
    if (config.schedule.warmup_steps or 0) >= assignment.steps > 1 and not config.time:
        reporter.note(
            f"The warm-up ({config.schedule.warmup_steps:,} steps) outlasts the run "
            f"({assignment.steps:,}), so the full rate is never reached. "
            "--set schedule.warmup_steps=N shortens it."
        )
    return assignment


def _report_timed_schedule(config: Config, reporter: Reporter) -> None:
    schedule, augment = config.schedule, config.augment
    if config.first_step:
        reporter.note("A continued run keeps its config's schedule, which --time may not complete.")
        return
    if schedule.name in ("manual", "exponential"):
        reporter.note(
            f"The {schedule.name} schedule counts its own steps, so --time may end before it "
            "does. --set schedule.name=cosine follows the run's length."
        )
    if schedule.warmup_steps or schedule.total_steps:
        reporter.note(
            "With --time, the warm-up lasts at most a tenth of the run, and schedule.total_steps "
            "is the run's length."
        )
    if augment.stop_epoch or augment.stop_sample:
        reporter.note("--time may end before the point where the config stops augmenting.")


def refuse_unlike_ranks(assignment: Assignment) -> None:
    """Ranks can differ, since each machine has its own command line and copy of the data."""
    ours = assignment.requested | assignment.data_digests()
    ours["length"] = assignment.steps, assignment.config.time
    del ours["weights"]  # Only the leader reads them.
    first, *others = assignment.ranks.gather(ours)
    for rank, theirs in enumerate(others, 1):
        if keys := [key for key in first if theirs.get(key) != first[key]]:
            raise InputError(
                f"Rank {rank} differs from rank 0 in: {', '.join(keys)}. Give every machine the "
                "same command, and the same label files."
            )


def with_optimizer_defaults(
    config: Config, name: ModelName, *, pretrained: str, weight_spread: float
) -> Config:
    """`pretrained` is "detector", "backbone" or "nothing". New layers need a higher rate.

    Adam's steps do not grow with the weights, and timm's ResNets have weights ten times the usual
    size, so a backbone's rate follows `weight_spread`, their standard deviation.
    """
    rates = name.family.rates(name)
    if config.optimizer.name in ("sgd", "rmsprop"):  # With an epsilon of 1, RMSProp acts like SGD.
        rate = rates.sgd * min(config.batch, 128) / 16
        defaults = {"lr": rate, "backbone_lr_factor": 1.0, "weight_decay": 1e-4}
    else:
        spread_factor = round(min(max(8 * weight_spread, 0.2), 2), 1)
        rate, backbone_factor = {
            "detector": (rates.from_detector, rates.detector_backbone_factor),
            "backbone": (rates.from_backbone, spread_factor * rates.imagenet_backbone_factor),
            "nothing": (rates.from_nothing, 1.0),
        }[pretrained]
        defaults = {
            "lr": rate * math.sqrt(min(config.batch, 16) / 4),
            "backbone_lr_factor": backbone_factor,
            "weight_decay": 0.05 if config.optimizer.name == "adamw" else 0.0,
        }
    unset = {
        key: value for key, value in defaults.items() if getattr(config.optimizer, key) is None
    }
    return config.model_copy(update={"optimizer": config.optimizer.model_copy(update=unset)})


def _with_absolute_weights(config: Config, saved: Record | None) -> Config:
    """Make a local --weights path absolute, so that config.yaml works from any folder."""
    if config.weights is None or config.weights in NAMED_WEIGHTS:
        return config
    path = os.path.abspath(os.path.expanduser(config.weights))
    was_local = saved and saved.resolved["weights"] == path
    is_local = os.path.exists(path) or was_local or find_saved(Path(path))
    return config.model_copy(update={"weights": path}) if is_local else config


def _with_model_defaults(config: Config, training: Split, reporter: Reporter) -> Config:
    spec, held = None, None
    if config.weights and config.weights not in NAMED_WEIGHTS:
        start = local_weights(Path(config.weights))
        if not start and not config.model and is_hub_name(config.weights):
            with suppress(DownloadError):  # Reported later, with more to say.
                start = hub_file(config.weights, reporter)
        if start and is_saved_by_tensorflow(start):
            spec = None if config.tf_network else configured_spec(start)
        else:
            spec = described_spec(start) if start else None
        if start and not config.model:
            held = spec.name if spec else stored_name(start)
    name = parse_name(config.model or held or _default_model(config, training, reporter))
    tile_size = (config.tile, config.tile) if config.tile else None
    chosen = {
        "model": name.text,
        "weights": config.weights or _default_weights(name, reporter),
        "size": config.size or tile_size or (spec.size if spec else name.default_size),
        "tile": spec.tile if spec and config.tile is None else config.tile,
        "resize": config.resize or (spec.resize if spec and spec.name == name.text else None),
    }
    refuse_foreign_settings(config, name)
    return config.model_copy(update=chosen)


def _default_weights(name: ModelName, reporter: Reporter) -> str:
    if not (published := coco_source(name)):
        return "none" if name.is_tensorflows else "imagenet"
    if backbone := name.family.backbone_weights:
        try:
            hub_file(published, reporter)
        except DownloadError:
            reporter.note(
                f"Warning: {published} cannot be downloaded, so {name.text} starts from {backbone} "
                "with an untrained decoder. It will need longer, and may end lower. To start from "
                "the published model, fetch it elsewhere and name it with --weights."
            )
            return backbone
    return "coco"


def _default_model(config: Config, training: Split, reporter: Reporter) -> str:
    on_gpu = False
    if config.device != "cpu" and find_gpus():  # Only then is it worth importing torch to ask.
        from steadydet.runtime.doctor import cuda_obstacle

        on_gpu = cuda_obstacle(0) is None
    masks = training.store.mask_count > 0
    name = f"{'mask' if masks else 'faster'}-rcnn-{'r50' if on_gpu else 'r18'}"
    reporter.note(
        f"No --model was given, so it is {name}: the data has {'masks' if masks else 'no masks'}, "
        f"and there is {'a' if on_gpu else 'no'} CUDA GPU to use."
    )
    return name
