"""The plan and the governor, on the CPU and on a simulated GPU."""

import gc
import json
import re
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import coco_files
import numpy as np
import pytest
import tiny
import torch
from notes import Notes
from simulated_gpu import CONTEXT, SimulatedCuda, SimulatedDevice, simulated_gpu

import steadydet
from steadydet.config.schema import Resources
from steadydet.core.classes import Category
from steadydet.core.geometry.instances import Detections
from steadydet.core.geometry.resize import Resize
from steadydet.core.reporter import SILENT
from steadydet.core.sizes import GIB, MIB
from steadydet.memory.budget import Budget
from steadydet.memory.machine import Limit
from steadydet.metrics.diagnosis import Diagnosis
from steadydet.metrics.scorer import Scorer
from steadydet.models.weights.files import Weights, write_weights
from steadydet.models.weights.transfer import transfer
from steadydet.report.events import Events
from steadydet.runtime import governor as governor_module
from steadydet.runtime import heap
from steadydet.runtime.devices import Device
from steadydet.runtime.forecast import Forecast, Workload, measure_workload, too_little_vram
from steadydet.runtime.governor import Governor, Phase
from steadydet.runtime.out_of_memory import Exhausted, attempt, exhausted_memory
from steadydet.runtime.pace import Pace
from steadydet.runtime.ram_guard import RamGuard
from steadydet.runtime.ranks import Ranks
from steadydet.training.loop import Training

RESERVED = CONTEXT + 256 * MIB  # What the allocator may not have.
every_family = pytest.mark.parametrize("family", tiny.SLOWLY_CHECKED)


def on_gpu(verb, total, options, **gpu):
    gc.collect()
    with simulated_gpu(total, **gpu) as cuda:
        return verb(**options), cuda


@every_family
def test_a_small_gpu_splits_the_batch_and_learns_the_same(family, shapes, tmp_path):
    losses, micro_batches = [], []
    for name, vram in (("small", 460 * MIB), ("large", 2 * GIB)):
        options = tiny.options(
            shapes, tmp_path / name, family, size=256, batch=8, steps=1, vram=vram
        )
        summary, cuda = on_gpu(steadydet.train, 4 * GIB, options)
        (plan,) = tiny.events(tmp_path / name, "plan")
        assert cuda.lowest_fraction * cuda.total == pytest.approx(vram - RESERVED)
        assert cuda.highest + RESERVED == pytest.approx(plan["vram_bytes"], abs=0.05 * cuda.highest)
        assert sum(plan["vram_parts"].values()) == plan["vram_bytes"] <= vram
        assert cuda.pinned_buffers > 0
        losses.append(tiny.events(tmp_path / name, "step")[0]["loss"])
        micro_batches.append(summary["micro_batch"])
    assert micro_batches[0] < micro_batches[1] == 8
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@every_family
def test_checkpointing_is_the_last_resort_and_then_the_advice_works(family, shapes, tmp_path):
    options = tiny.options(shapes, None, family, size=640, batch=1, precision="fp32")
    roomy, _ = on_gpu(steadydet.plan, 8 * GIB, options)
    assert not roomy["activation_checkpointing"]
    tight, _ = on_gpu(steadydet.plan, 8 * GIB, options | {"vram": roomy["vram_bytes"]})
    assert tight["activation_checkpointing"]
    assert tight["vram_parts"]["activations"] < 0.9 * roomy["vram_parts"]["activations"]

    # RF-DETR-Seg samples as many mask points at any size, so a smaller one saves it little.
    too_few_mib = {"tf-ssd": 40, "rfdetr": 24, "rfdetr-seg": 64}.get(family, 75)
    too_small = options | {"vram": RESERVED + too_few_mib * MIB}
    with pytest.raises(steadydet.DoesNotFitError, match=r"GPU memory.*context.*weights") as refusal:
        on_gpu(steadydet.plan, 8 * GIB, too_small)
    vram, size = re.search(r"--vram (\w+), or --size (\d+,\d+)", str(refusal.value)).groups()
    assert on_gpu(steadydet.plan, 8 * GIB, too_small | {"vram": vram})[0]["fits"]
    assert on_gpu(steadydet.plan, 8 * GIB, too_small | {"size": size})[0]["fits"]


def test_another_program_taking_the_gpu_is_survived(shapes, tmp_path, monkeypatch):
    with simulated_gpu(GIB) as cuda:
        run = Training.run

        def crowded_run(self):
            cuda.others = cuda.total - CONTEXT - (cuda.live + cuda.highest) // 2
            return run(self)

        monkeypatch.setattr(Training, "run", crowded_run)
        summary = steadydet.train(**tiny.options(shapes, tmp_path, size=192, steps=2))
    assert cuda.refusals > 0
    assert "Ran out of GPU memory" in tiny.events(tmp_path, "memory")[0]["message"]
    assert (summary["samples"], summary["status"]) == (8, "completed")
    assert summary["micro_batch"] < 4


def test_float16_gradients_that_overflow_are_redone_at_a_lower_scale(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("steadydet.engine.learner._FIRST_LOSS_SCALE", 2.0**22)
    norms = []
    for precision in ("fp32", "fp16"):
        options = tiny.options(shapes / "train", tmp_path / precision, precision=precision)
        summary = steadydet.train(**options | {"steps": 1, "batch": 1, "val_split": 0})
        assert summary["skipped_steps"] == 0
        norms.append(tiny.events(tmp_path / precision, "step")[0]["gradient_norm"])
    record = json.loads((tmp_path / "fp16" / "checkpoints" / "index.json").read_text())
    assert 1 < record["learner"]["loss_scale"] < 2**22
    assert norms[1] == pytest.approx(norms[0], rel=0.2)


@pytest.mark.parametrize(
    ("capability", "precision"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 6), "bf16")]
)
def test_precision_follows_the_gpu(capability, precision):
    cuda = SimulatedCuda(8 * GIB, capability=capability)
    assert SimulatedDevice(Resources(), Ranks(), SILENT, cuda).precision == precision


def test_the_gpu_budget_leaves_out_what_other_programs_hold():
    lines = Notes()
    for vram in (None, 8 * GIB):
        cuda = SimulatedCuda(8 * GIB, others=5 * GIB)
        assert (
            2.5 * GIB
            < SimulatedDevice(Resources(vram=vram), Ranks(), lines, cuda).vram_budget
            < 3.4 * GIB
        )
    assert len(lines) == 1
    assert "--vram is more than GPU 0 has free" in lines[0]


def test_a_budget_too_small_for_torch_is_refused_with_one_that_works(shapes, tmp_path):
    options = tiny.options(shapes, tmp_path / "run", steps=1)
    refused = subprocess.run(
        tiny.command("train", options | {"ram": "200M"}), capture_output=True, text=True
    )
    assert refused.returncode == 3
    assert json.loads(refused.stdout)["fits"] is False
    assert not (tmp_path / "run").exists()
    advice = re.search(r"Not enough RAM.*runtime.*Use --ram (\w+)", refused.stderr)[1]
    done = subprocess.run(
        tiny.command("train", options | {"ram": advice}), capture_output=True, text=True
    )
    assert json.loads(done.stdout)["status"] == "completed"


@pytest.mark.parametrize(
    "grow",
    [
        lambda small: small.float(),
        lambda small: torch.conv2d(
            small.view(torch.float32).view(1, 1, 512, 512), torch.ones(8, 1, 1, 1)
        ),
        lambda small: torch.zeros(4 * MIB, dtype=torch.uint8),
        lambda small: small.new_ones((4, MIB)),
    ],
)
def test_the_guard_stops_an_operation_whose_output_would_pass_the_limit(grow):
    small = torch.zeros(MIB, dtype=torch.uint8)
    with RamGuard(SimpleNamespace(sample=lambda: 95 * MIB), 100 * MIB):
        assert small.add(1).max() == 1
        with pytest.raises(Exhausted):
            grow(small)


class Rig:
    """A governor over made-up readings."""

    def __init__(self, monkeypatch, **more_parts):
        self.held, self.free = 500 * MIB, 8 * GIB
        monkeypatch.setattr(governor_module, "_MACHINE_CHECK_SECONDS", 0)
        monkeypatch.setattr(
            governor_module, "tightest_limit", lambda: Limit("container limit", 9 * GIB, self.free)
        )
        self.watch = watch = SimpleNamespace(take_recent_peak=lambda: self.held, peak=self.held)
        place = SimpleNamespace(
            device=Device("cpu", "fp32"),
            ram=Budget(GIB, "--ram", GIB),
            watch=watch,
            ranks=Ranks(),
            events=Events(),
        )
        self.planned = Pace(micro_batch=4, workers=2, prefetch=20 * MIB)
        parts = {"runtime": 400 * MIB, "activations": 200 * MIB, "loader": 100 * MIB} | more_parts
        forecast = Forecast(self.planned, Workload((64, 64), 1, MIB, MIB, 4, 0), parts)
        self.governor = Governor(tiny.model(), place, forecast)

    def steps(self, count):
        for _ in range(count):
            self.governor.review(Phase.STEP)
        return self.governor.pace


@pytest.mark.parametrize("cause", ["budget", "machine"])
def test_pressure_sheds_loading_then_splits_and_calm_takes_it_back(cause, monkeypatch, capsys):
    rig = Rig(monkeypatch)
    assert rig.steps(50) == rig.planned
    rig.held, rig.free = (1020 * MIB, 8 * GIB) if cause == "budget" else (500 * MIB, 10 * MIB)
    shed = [Pace(4, 2, 0), Pace(4, 0, 0), Pace(2, 0, 0), Pace(1, 0, 0), Pace(1, 0, 0, frugal=True)]
    assert [rig.steps(1) for _ in shed] == shed
    assert len(capsys.readouterr().err.splitlines()) == len(shed)
    rig.held, rig.free = 935 * MIB, 8 * GIB
    assert rig.steps(100) == shed[-1]  # Calm, but with no room.
    rig.held = 500 * MIB
    assert rig.steps(120) == rig.planned
    assert capsys.readouterr().err.count("There is room again") == len(shed)


@pytest.mark.parametrize(
    ("held", "free", "reuse", "keeps", "relaxed"),
    [
        (500, 8000, 20, True, True),
        (500, 8000, 0, False, True),  # The plan had no room for it.
        (750, 8000, 20, False, True),  # Gaps have grown past twice the forecast's.
        (900, 8000, 150, False, False),  # Near the budget.
        (500, 400, 20, False, False),  # The machine is nearly full.
    ],
)
def test_pages_are_kept_only_far_from_every_limit(held, free, reuse, keeps, relaxed, monkeypatch):
    rig, releases, modes = Rig(monkeypatch, reuse=reuse * MIB), [], [False]
    monkeypatch.setattr(heap, "release_free_memory", lambda: releases.append(1))
    monkeypatch.setattr(heap, "keep_freed", modes.append)
    rig.held, rig.free = held * MIB, free * MIB
    assert rig.steps(10) == rig.planned
    assert (len(releases), modes[-1], rig.watch.relaxed) == (1 if keeps else 10, keeps, relaxed)
    releases.clear()
    rig.governor.review(Phase.EVALUATION)
    assert (len(releases), modes[-1], rig.watch.relaxed) == (1, False, False)


@pytest.mark.parametrize("phase", [Phase.EVALUATION, Phase.SAVING])
def test_kept_pages_go_back_before_other_work_starts(phase, monkeypatch):
    rig, calls = Rig(monkeypatch, reuse=20 * MIB), []
    monkeypatch.setattr(heap, "release_free_memory", lambda: calls.append("release"))
    monkeypatch.setattr(heap, "keep_freed", calls.append)
    rig.held, rig.free = 500 * MIB, 8000 * MIB
    rig.steps(10)
    calls.clear()
    seen = rig.governor.survive(lambda: (*calls, rig.watch.relaxed), phase)
    assert seen == (False, "release", False)


@pytest.mark.parametrize(("budget", "reuse"), [(4096, 300 * MIB), (2500, None)])
def test_reuse_is_planned_only_where_the_worst_gaps_fit(budget, reuse, monkeypatch):
    monkeypatch.setattr(heap, "can_keep_freed", lambda: True)
    parts = {"runtime": 400 * MIB, "activations": 1000 * MIB}
    forecast = Forecast(Pace(1, 0, 0), Workload((64, 64), 1, MIB, MIB, 4, 0), parts)
    planned = heap.with_reuse_part(forecast, Budget(budget * MIB, "--ram", 8 * GIB))
    assert planned.ram_parts.get("reuse") == reuse


@pytest.mark.parametrize(("free", "memory"), [(20 * MIB, "GPU memory"), (GIB, None)])
def test_a_library_that_cannot_start_lacks_memory_only_on_a_full_gpu(free, memory, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, 8 * GIB))
    assert exhausted_memory(RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED")) == memory


def test_a_run_that_stays_over_its_budget_ends(monkeypatch):
    rig = Rig(monkeypatch)
    rig.held = 1100 * MIB
    with pytest.raises(steadydet.DoesNotFitError, match="nothing left to shed"):
        rig.steps(6)


def test_shedding_the_loader_mid_run_skips_no_sample(shapes, tmp_path, monkeypatch):
    options = tiny.options(shapes, tmp_path / "a", workers=1)
    expected = steadydet.train(**options)
    limits = iter([8 * GIB, MIB, MIB])
    monkeypatch.setattr(governor_module, "_MACHINE_CHECK_SECONDS", 0)
    monkeypatch.setattr(
        governor_module, "tightest_limit", lambda: Limit("free RAM", 9 * GIB, next(limits, 8 * GIB))
    )
    summary = steadydet.train(**options | {"out": tmp_path / "b"})
    assert [event["workers"] for event in tiny.events(tmp_path / "b", "memory")] == [1, 0]
    assert summary["weights_sha256"] == expected["weights_sha256"]


def test_the_drivers_own_wording_of_a_full_gpu_is_recognised():
    assert exhausted_memory(RuntimeError("CUDA driver error: out of memory")) == "GPU memory"
    assert exhausted_memory(RuntimeError("CUDA driver error: invalid argument")) is None


def test_scoring_many_classes_stays_inside_its_forecast(tmp_path):
    count = 2000
    categories = [{"id": n, "name": f"class {n}"} for n in range(count)]
    annotations = [coco_files.annotation(id=n, category_id=n) for n in range(count)]
    coco_files.picture(tmp_path / "1.png")
    split, _ = coco_files.split(
        coco_files.write(tmp_path / "a.json", coco_files.coco(annotations, None, categories))
    )
    objects = split.store.objects(0, masks=False)
    found = Detections(objects.xywh[:100], objects.labels[:100], np.ones(100))
    workload = measure_workload(
        None, split, resize=Resize((64, 64)), batch=1, masks=False, max_dets=100
    )
    scorer = Scorer(split.store, ["bbox"], 100, "coco")
    scorer.update(0, (40, 30), found)
    tracemalloc.start()
    diagnosis = Diagnosis(count)
    result = scorer.result(), diagnosis.result(scorer.tallies)
    json.dumps(result)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result[0]["metrics"]["bbox"]["AP"] == pytest.approx(100 / count)
    assert workload.metric_bytes / 4 < peak < workload.metric_bytes


def test_running_out_of_ram_while_loading_weights_is_no_mismatch(tmp_path, monkeypatch):
    model = tiny.model()
    weights = Weights(tmp_path, model.state_dict(), model.spec)

    def no_room(*_):
        raise Exhausted("RAM")

    monkeypatch.setattr(torch.Tensor, "copy_", no_room)
    with pytest.raises(Exhausted):
        attempt(lambda: transfer(model, weights, model.spec, SILENT))


def test_strided_layers_see_no_single_column_in_bfloat16_on_a_cpu():
    widths, expected = [], tiny.model("ssdlite", maps=6).backbone(torch.ones(1, 3, 96, 64))
    model = Device("cpu", "bf16").hold(tiny.model("ssdlite", maps=6))
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d) and layer.stride[1] == 2:
            layer.register_forward_hook(
                lambda _, inputs, output: widths.append(inputs[0].shape[-1])
            )
    torch.testing.assert_close(
        model.backbone(torch.ones(1, 3, 96, 64)), expected, atol=1e-3, rtol=1e-3
    )
    assert min(widths) == 2 and expected[-2].shape[-1] == 1


def test_a_refusal_counts_the_weights_of_many_classes(shapes, tmp_path):
    classes = [Category(number, None) for number in range(5000)]
    model, file = tiny.model("ssdlite", "ssd-test_resnet", classes), tmp_path / "model.safetensors"
    write_weights(file, model.state_dict(), model.spec)
    command = [sys.executable, "-m", "steadydet", "predict", file, shapes / "valid", "--ram=600M"]
    refused = subprocess.run([*command, "--out", tmp_path / "out"], capture_output=True, text=True)
    assert refused.returncode == 3
    assert f"weights {file.stat().st_size / MIB:.0f} MiB" in refused.stderr


def test_the_guard_counts_the_copy_that_ranking_makes():
    scores, nothing_held = torch.zeros(1, MIB), SimpleNamespace(sample=lambda: 0)
    with RamGuard(nothing_held, 15 * MIB):
        scores.sigmoid()
        with pytest.raises(Exhausted):
            scores.topk(5)


def test_an_estimate_that_would_have_fitted_is_not_the_advice():
    refusal = too_little_vram(GIB, {"weights": 100 * MIB}, None, "")
    assert "more than was estimated" in str(refusal)
    assert refusal.facts["suggested_vram_bytes"] > 1.4 * GIB
