"""Live batch norm, parameter groups and EMA's warm-up, against plain torch."""

import math

import pytest
import tiny
import torch
from torch import nn

import steadydet
from steadydet import InputError
from steadydet.config.schema import OptimizerConfig
from steadydet.engine.learner import Learner
from steadydet.engine.optimizers import parameter_groups
from steadydet.models.norms import LiveNorm
from steadydet.runtime.devices import Device

RATES = {"lr": 1e-3, "backbone_lr_factor": 1, "weight_decay": 0.5}
LIVE = {"backbone_norm": "live", "head_norm": "live"}


@pytest.mark.parametrize("frugal", [False, True])
def test_running_statistics_move_once_a_step_as_torchs_do_and_are_averaged(frugal):
    model = tiny.model("rtdetr", **LIVE)
    model.set_frugal(frugal)
    settings = OptimizerConfig(**RATES, ema_decay=0.9, ema_warmup=2, clip_norm=0.1)
    learner, norm = (
        Learner(model, settings, Device("cpu", "fp32")),
        model.model.encoder.fpn_blocks[0].conv1.norm,
    )
    assert isinstance(norm, LiveNorm)
    inputs, stock, average = [], nn.BatchNorm2d(len(norm.weight)), norm.running_var.clone()
    norm.register_forward_pre_hook(lambda _, given: inputs.append(given[0].detach()))
    for step in range(1, 4):
        learner.backward(sum(model.losses(*tiny.batch([1], seed=9)).values()), 1)  # Thrown away.
        learner.zero_gradients()
        learner.backward(sum(model.losses(*tiny.batch([2, 3], seed=step)).values()), 2)
        learner.finish_gradients(float(learner.gradient_norm()))
        learner.update(1)
        stock(inputs[-1])
        average.lerp_(stock.running_var, 1 - 0.9 * (1 - math.exp(-step / 2)))
    torch.testing.assert_close(norm.running_mean, stock.running_mean)
    torch.testing.assert_close(norm.running_var, stock.running_var)
    with learner.averaged():
        torch.testing.assert_close(norm.running_var, average)


@pytest.mark.parametrize("name", ["rtdetr-r18", "rtdetr-test_resnet"])
def test_rtdetrs_patterns_pick_the_layers_that_they_do_upstream(name):
    model = tiny.model("rtdetr", name, **LIVE)
    groups = [
        {"pattern": "^(?=.*backbone)(?!.*norm).*$", "lr_factor": 0.1},
        {"pattern": "^(?=.*(?:encoder|decoder))(?=.*(?:norm|bn)).*$", "weight_decay": 0},
    ]
    found = parameter_groups(model, OptimizerConfig(**RATES, groups=groups))
    got = {(rate, decay): set(members) for members, rate, decay in found}
    norms = {
        p for m in model.modules() if isinstance(m, LiveNorm | nn.LayerNorm) for p in m.parameters()
    }
    body = set(model.backbone_parameters())
    assert got[1e-4, 0.5] == body - norms
    assert got[1e-3, 0] == norms - body
    assert len(got) == 3


def test_a_parameter_in_two_groups_is_an_error():
    settings = OptimizerConfig(**RATES, groups=[{"pattern": "backbone"}, {"pattern": "conv"}])
    with pytest.raises(InputError, match=r"both 'backbone' and 'conv' match backbone\."):
        list(parameter_groups(tiny.model("rtdetr"), settings))


def test_the_plan_says_when_a_split_is_inexact(shapes, tmp_path, capsys):
    options = tiny.options(shapes, tmp_path, "rtdetr", **tiny.RTDETR_RECIPE)
    steadydet.plan(**options)
    assert "inexact" not in capsys.readouterr().err
    steadydet.plan(**options, micro_batch=2)
    assert (
        "sees 2 images of the batch's 4 at a time, so this split is inexact"
        in capsys.readouterr().err
    )


def test_a_size_that_rtdetr_cannot_take_is_refused_with_one_that_it_can(shapes, tmp_path):
    with pytest.raises(InputError, match="Use --size 320,320"):
        steadydet.train(**tiny.options(shapes, tmp_path / "run", "rtdetr", size=300))
