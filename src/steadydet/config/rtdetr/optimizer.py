"""Translate the optimizer with its parameter groups, the two schedulers, and EMA."""

from steadydet.config.blocks import Block
from steadydet.config.rtdetr.model import Model

_USUAL_DECAY = {"AdamW": 0.01, "Adam": 0.0, "SGD": 0.0}  # These are torch's defaults.


def translate_optimizer(root: Block, model: Model) -> None:
    optimizer = root.sub("optimizer")
    if (kind := optimizer.get("type", "AdamW")) not in _USUAL_DECAY:
        optimizer.mark("substituted", f"AdamW stands in for {kind}.", "type")
        kind = "AdamW"
    optimizer.put("optimizer.name", kind.lower(), "type")
    rate = optimizer.carry("lr", "optimizer.lr", 1e-3)
    optimizer.carry("weight_decay", "optimizer.weight_decay", _USUAL_DECAY[kind])
    if kind == "SGD":
        optimizer.carry("momentum", "optimizer.momentum", 0.0)
    else:
        betas = optimizer.all("betas", float) or [0.9, 0.999]
        optimizer.put("optimizer.momentum", betas[0], "betas")
        optimizer.put("optimizer.square_decay", betas[-1], "betas")
        optimizer.carry("eps", "optimizer.eps", 1e-8)
    if not model.name.is_rtdetr:
        optimizer.mark("not-needed", "--model names another model.", "params")
    elif rate > 0:  # The schema refuses any other rate, and names its line.
        _translate_groups(optimizer, rate)
    root.carry("clip_max_norm", "optimizer.clip_norm", 0.0)
    _translate_ema(root)
    _translate_schedule(root.sub("lr_scheduler"), rate)
    warmup = root.sub("lr_warmup_scheduler")
    steps = max(warmup.get("warmup_duration", 1) - 1, 0)  # The last step is at the full rate.
    warmup.put("schedule.warmup_steps", steps, "type", "warmup_duration")
    warmup.mark_if_empty()


def _translate_groups(optimizer: Block, rate: float) -> None:
    groups = []
    for group in optimizer.each("params"):
        group.mark_if_empty()
        if group.names():
            pattern, factor = group.get("params", ""), group.get("lr", rate) / rate
            decay = next(iter(group.all("weight_decay", float)), None)
            groups.append({"pattern": pattern, "lr_factor": factor, "weight_decay": decay})
            group.mark("translated", "this is in optimizer.groups.", "params", "lr", "weight_decay")
    optimizer.settings["optimizer.groups"] = groups


def _translate_ema(root: Block) -> None:
    ema = root.sub("ema")
    if not root.get("use_ema", False):
        root.put("optimizer.ema_decay", 0.0, "use_ema")
        ema.mark("not-needed", "use_ema is off.")
        return
    root.put("optimizer.ema_decay", ema.carry("decay", "optimizer.ema_decay", 0.9999), "use_ema")
    ema.carry("warmups", "optimizer.ema_warmup", 2000)
    ema.mark("kept", "the average is what is scored and saved.", "type")


def _translate_schedule(scheduler: Block, rate: float) -> None:
    kind = scheduler.get("type", "")
    scheduler.settings |= {"schedule.in_epochs": True, "schedule.by_epoch": True}
    if kind == "MultiStepLR":
        epochs, gamma = sorted(scheduler.all("milestones", int)), scheduler.get("gamma", 0.1)
        scheduler.put("schedule.name", "manual", "type")
        scheduler.put("schedule.boundaries", epochs, "milestones")
        scheduler.put("schedule.factors", [gamma ** (n + 1) for n in range(len(epochs))], "gamma")
    elif kind == "CosineAnnealingLR":
        scheduler.put("schedule.name", "cosine", "type")
        scheduler.carry("T_max", "schedule.total_steps", 1)
        scheduler.carry("eta_min", "schedule.final_factor", 0.0, lambda least: least / (rate or 1))
    elif kind == "StepLR":
        scheduler.put("schedule.name", "exponential", "type")
        scheduler.carry("step_size", "schedule.decay_steps", 1)
        scheduler.carry("gamma", "schedule.gamma", 0.1)
        scheduler.settings["schedule.final_factor"] = 0.0
    else:
        scheduler.settings |= {"schedule.name": "constant", "schedule.by_epoch": False}
        scheduler.mark("substituted", f"a constant rate stands in for {kind or 'none'}.")
    scheduler.mark("not-needed", "this is left from an included file.", "milestones", "gamma")
