"""Translate the optimizer, its schedule, EMA, clipping and weight decay."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from steadydet.config.blocks import Block

_NAMES = {"momentum_optimizer": "sgd", "adam_optimizer": "adam", "rms_prop_optimizer": "rmsprop"}
_RATE_FIELDS = (
    *("learning_rate", "initial_learning_rate", "learning_rate_base", "warmup_learning_rate"),
    *("burnin_learning_rate", "min_learning_rate"),
)


class _Schedule(NamedTuple):
    peak: float
    rates: dict[str, Any]  # These settings become shares of the peak.
    shape: dict[str, Any]  # These settings are used as they are.


def translate_optimizer(
    training: Block, model: Block, evaluation: Block, *, stock_recipe: bool
) -> None:
    block = training.sub("optimizer")
    _translate_average(block, evaluation)
    _translate_clipping(training)
    if not (chosen := block.choice()):
        training.translation.add_absent("train_config.optimizer", "the default optimizer is used.")
        return
    if chosen.name not in _NAMES:
        raise chosen.error(f"this optimizer is unknown. Use one of {', '.join(_NAMES)}.")
    name = _NAMES[chosen.name]
    training.settings["optimizer.name"] = name
    if is_replaced := training.setting("optimizer.name") != name:
        stock_recipe = True
    elif name == "adam":
        chosen.carry("epsilon", "optimizer.eps", 1e-8)
    else:
        chosen.carry("momentum_optimizer_value", "optimizer.momentum", 0.9)
        if name == "rmsprop":
            chosen.carry("decay", "optimizer.square_decay", 0.9)
            # Our default RMSProp rate suits only the large epsilon of TensorFlow's sample configs.
            stock_recipe &= chosen.carry("epsilon", "optimizer.eps", 1.0) >= 0.1
    _translate_schedule(chosen.sub("learning_rate").choice(), stock_recipe)
    if is_replaced:
        chosen.mark("not-needed", "an option sets optimizer.name.")
    else:
        _translate_decay(training, model)
    chosen.mark_if_empty("translated", f"optimizer.name = {name}")


def _translate_average(optimizer: Block, evaluation: Block) -> None:
    """TensorFlow keeps the average by default, and by default evaluates without it."""
    fields = ("use_moving_average", "moving_average_decay")
    is_used = optimizer.get(fields[0], True) and evaluation.get("use_moving_averages", False)
    decay = optimizer.get(fields[1], 0.9999) if is_used else 0.0
    if optimizer.get(fields[0], True) and not is_used:
        optimizer.mark("not-needed", "eval_config does not use the average.", *fields)
    optimizer.put("optimizer.ema_decay", decay, *fields)
    evaluation.put("optimizer.ema_decay", decay, "use_moving_averages")


def _translate_clipping(training: Block) -> None:
    field = "gradient_clipping_by_norm"
    if training.get(field, 0.0):
        training.carry(field, "optimizer.clip_norm", 0.0)
    elif "optimizer.clip_norm" not in training.overrides:
        note = "batch norm is frozen, so gradients are clipped at 10, unless optimizer.clip_norm=0."
        training.mark("substituted", note, field)
        if not training.has(field):
            training.translation.add_absent(f"train_config.{field}", note)
    training.mark("not-needed", "an option sets optimizer.clip_norm.", field)


def _translate_decay(training: Block, model: Block) -> None:
    """TensorFlow's L2 weights act as weight decay. We have one decay, so the largest is used."""
    regularizers = list(_regularizers(model))
    weights = [block.get("weight", 1.0) for block in regularizers]
    decay = max(weights, default=0.0) * training.get("add_regularization_loss", True)
    training.put("optimizer.weight_decay", decay, "add_regularization_loss")
    for block, weight in zip(regularizers, weights, strict=True):
        if weight != decay:
            block.mark("substituted", f"one weight decay, {decay:g}, holds for the whole model.")
        block.put("optimizer.weight_decay", decay)


def _regularizers(block: Block) -> Iterator[Block]:
    for inner in block.blocks():
        yield from [inner] if inner.name == "l2_regularizer" else _regularizers(inner)


def _translate_schedule(block: Block, stock_recipe: bool) -> None:
    readers = {
        "exponential_decay_learning_rate": _exponential,
        "manual_step_learning_rate": _manual,
        "cosine_decay_learning_rate": _cosine,
        "constant_learning_rate": _constant,
    }
    if block and block.name not in readers:
        raise block.error(f"this schedule is unknown. Use one of {', '.join(readers)}.")
    peak, rates, shape = readers.get(block.name, _constant)(block)
    if peak <= 0:
        raise block.error("the learning rate is never over 0, so nothing would be learned.")
    if stock_recipe:
        note = "the schedule keeps its shape, but warms up to the model's default rate."
        for holder in (block, *block.each("schedule")):
            holder.mark("substituted", note, *_RATE_FIELDS)
        if not shape["warmup_steps"]:
            del shape["warmup_steps"]
            rates.pop("warmup_from", None)
            shape.pop("warmup_flat", None)
    else:
        block.put("optimizer.lr", peak, *_RATE_FIELDS[:3])
    for key, rate in rates.items():
        shape[key] = [member / peak for member in rate] if isinstance(rate, list) else rate / peak
    block.settings.update({f"schedule.{key}": value for key, value in shape.items()})
    total, steps, notes = shape.get("total_steps"), block.setting("steps"), block.translation.notes
    if "time" in block.overrides:
        block.mark("substituted", "--time sets where the schedule ends.", "total_steps")
    elif "epochs" in block.overrides:
        notes += [f"The rate is 0 after step {total:,} (total_steps)."] if total else []
    elif total and steps and steps > total:
        notes.append(f"The rate is 0 after step {total:,} (total_steps), before the run ends.")
    elif steps and steps <= shape.get("warmup_steps", 0):
        notes.append(f"The run ends within its warm-up of {shape['warmup_steps']:,} steps.")
    block.mark("translated", f"schedule.name = {shape['name']}, with these values")


def _constant(block: Block) -> _Schedule:
    return _Schedule(block.get("learning_rate", 0.002), {}, {"name": "constant", "warmup_steps": 0})


def _exponential(block: Block) -> _Schedule:
    peak = block.get("initial_learning_rate", 0.002)
    rates = {
        "warmup_from": block.get("burnin_learning_rate", 0.0) or peak,
        "final_factor": block.get("min_learning_rate", 0.0),
    }
    shape = {
        "name": "exponential",
        "warmup_steps": block.get("burnin_steps", 0),
        "warmup_flat": True,
        "gamma": block.get("decay_factor", 0.95),
        "decay_steps": block.get("decay_steps", 4_000_000),
        "staircase": block.get("staircase", True),
    }
    return _Schedule(peak, rates, shape)


def _manual(block: Block) -> _Schedule:
    stages = block.each("schedule")
    entries = [(stage.get("step", 0), stage.get("learning_rate", 0.002)) for stage in stages]
    if any(later <= earlier for (earlier, _), (later, _) in pairwise(entries)):
        raise block.error("the steps of the schedule must rise.")
    if not entries or entries[0][0]:  # An entry for step 0 replaces the initial rate.
        entries.insert(0, (0, block.get("initial_learning_rate", 0.002)))
    steps, rates = map(list, zip(*entries, strict=True))
    warmup = steps[1] if block.get("warmup", False) and len(steps) > 1 else 0
    shape = {"name": "manual", "warmup_steps": warmup, "boundaries": steps}
    return _Schedule(max(rates), {"warmup_from": rates[0], "factors": rates}, shape)


def _cosine(block: Block) -> _Schedule:
    rates = {"warmup_from": block.get("warmup_learning_rate", 0.0002), "final_factor": 0.0}
    shape = {
        "name": "cosine",
        "warmup_steps": block.get("warmup_steps", 10_000),
        "hold_steps": block.get("hold_base_rate_steps", 0),
        "total_steps": block.get("total_steps", 4_000_000),
    }
    return _Schedule(block.get("learning_rate_base", 0.002), rates, shape)
