"""Faults in the middle of a run."""

import errno
import itertools
import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file

import steadydet
from steadydet.data.loading import sample
from steadydet.engine import step
from steadydet.engine.learner import Learner
from steadydet.inference import batching
from steadydet.runtime.devices import Device
from steadydet.runtime.out_of_memory import GPU, PAGE_FILE, PINNED, RAM, exhausted_memory
from steadydet.training import checkpoints
from steadydet.training import loop as training
from steadydet.training.loop import Training

CUDA_OOM = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
CPU_OOM = RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes")
# Plain SGD keeps rounding small; Adam turns the sign of a near-zero gradient into a full step.
STABLE = {"optimizer": {"name": "sgd", "lr": 0.002}}


def once_training(patch, install):
    """The plan's probes pass; the fault comes later."""
    run = Training.run
    patch.setattr(Training, "run", lambda self: (install(), run(self))[1])


def fail_calls(patch, owner, name, numbers, error, *, after=False):
    real, calls = getattr(owner, name), itertools.count(1)

    def wrapper(*arguments, **keywords):
        if next(calls) in numbers:
            if after:
                real(*arguments, **keywords)
            raise type(error)(*error.args)
        return real(*arguments, **keywords)

    once_training(patch, lambda: patch.setattr(owner, name, wrapper))


def last_weights(run):
    return load_file(max((run / "checkpoints").glob("step-*")) / "model.safetensors")


@pytest.fixture(scope="module", params=tiny.SLOWLY_CHECKED)
def undisturbed(request, shapes, tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    return request.param, run, steadydet.train(**tiny.options(shapes, run, request.param, **STABLE))


@pytest.mark.parametrize(
    ("owner", "name", "numbers", "error", "after"),
    [
        pytest.param(step, "backward_pass", {2, 4}, CPU_OOM, False, id="forward"),
        pytest.param(Learner, "backward", {2, 4}, CUDA_OOM, True, id="backward"),
        pytest.param(torch, "_fused_sgd_", {3}, CUDA_OOM, False, id="optimizer"),
        pytest.param(torch, "_foreach_lerp_", {2}, CUDA_OOM, False, id="ema"),
        pytest.param(sample, "_composed", {3}, MemoryError(), False, id="loading"),
        pytest.param(training, "gives_finite_losses", {1}, CUDA_OOM, False, id="saving"),
        pytest.param(batching, "predict_batch", {2}, MemoryError(), False, id="evaluation"),
    ],
)
def test_running_out_of_memory_changes_only_rounding(
    undisturbed, owner, name, numbers, error, after, shapes, tmp_path, monkeypatch
):
    family, reference, expected = undisturbed
    fail_calls(monkeypatch, owner, name, numbers, error, after=after)
    summary = steadydet.train(**tiny.options(shapes, tmp_path, family, **STABLE))
    assert len(tiny.events(tmp_path, "memory")) == len(numbers)
    for event, expected_event in zip(
        *(tiny.events(run, "step") for run in (tmp_path, reference)), strict=True
    ):
        assert event["batch_id"] == expected_event["batch_id"]
        assert event["loss"] == pytest.approx(expected_event["loss"], rel=1e-4)
    torch.testing.assert_close(last_weights(tmp_path), last_weights(reference), atol=2e-5, rtol=0)
    assert summary["metrics"]["bbox"] == pytest.approx(expected["metrics"]["bbox"], abs=1e-3)


def test_an_adamw_update_that_fails_halfway_is_finished_exactly(shapes, tmp_path, monkeypatch):
    expected = steadydet.train(**tiny.options(shapes, tmp_path / "a", micro_batch=1))
    fail_calls(monkeypatch, torch, "_fused_adamw_", {6}, CUDA_OOM)  # The second of two groups.
    summary = steadydet.train(**tiny.options(shapes, tmp_path / "b", micro_batch=1))
    assert len(tiny.events(tmp_path / "b", "memory")) == 1
    assert summary["weights_sha256"] == expected["weights_sha256"]


def test_when_nothing_helps_the_run_is_saved_and_says_what_holds_the_memory(
    shapes, tmp_path, monkeypatch
):
    fail_calls(monkeypatch, step, "backward_pass", range(3, 100), CPU_OOM)
    with pytest.raises(
        steadydet.DoesNotFitError, match=r"one image at a time.*runtime.*--ram \d+M"
    ):
        steadydet.train(**tiny.options(shapes, tmp_path))
    assert (tmp_path / "checkpoints" / "step-00000002").exists()


def test_other_errors_are_not_mistaken_for_memory(shapes, tmp_path, monkeypatch):
    fail_calls(monkeypatch, step, "backward_pass", {1}, RuntimeError("shapes do not match"))
    with pytest.raises(RuntimeError, match="shapes do not match"):
        steadydet.train(**tiny.options(shapes, tmp_path))


@pytest.mark.parametrize(
    ("error", "memory"),
    [
        (CUDA_OOM, {GPU}),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), {GPU}),
        (RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"), {GPU}),
        (OSError("[WinError 1455] The paging file is too small"), {PAGE_FILE}),
        (RuntimeError("could not create a primitive"), {RAM, PAGE_FILE}),
        (RuntimeError("could not create a primitive descriptor for a convolution"), {None}),
        (RuntimeError("cannot pin 'torch.cuda.FloatTensor'"), {None}),
        (MemoryError(), {RAM, PAGE_FILE}),
    ],
)
def test_errors_are_told_apart(error, memory):
    assert exhausted_memory(error) in memory


def test_a_refused_pinned_buffer_is_not_blamed_on_the_gpu(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: out of memory")

    device = Device("cpu", "fp32")
    device.pins_memory = True
    monkeypatch.setattr(torch, "empty", refuse)
    with pytest.raises(Exception, match=PINNED):
        device.host_buffer(1)


def poison_steps(patch, numbers):
    """The third image of these steps gets a mask target of NaN."""
    real, calls = training.train_step, itertools.count(1)

    def wrapper(learner, governor, samples, *others):
        if next(calls) in numbers:
            targets = samples[2].targets
            masks = np.full(targets.masks.shape, np.nan, np.float32)
            samples[2] = samples[2]._replace(targets=targets._replace(masks=masks))
        return real(learner, governor, samples, *others)

    patch.setattr(training, "train_step", wrapper)


def test_a_non_finite_loss_skips_the_step_and_names_the_image(shapes, tmp_path, monkeypatch):
    poison_steps(monkeypatch, {2})
    summary = steadydet.train(**tiny.options(shapes, tmp_path, micro_batch=1))
    (event,) = tiny.events(tmp_path, "non_finite")
    assert (event["step"], len(event["images"])) == (2, 1)
    assert event["images"][0] in event["message"]
    assert (summary["status"], summary["skipped_steps"]) == ("completed", 1)
    assert all(value.isfinite().all() for value in last_weights(tmp_path).values())


def test_a_streak_stops_the_run_at_its_last_good_checkpoint(shapes, tmp_path, monkeypatch):
    poison_steps(monkeypatch, range(3, 100))
    options = tiny.options(shapes, tmp_path, steps=30, checkpoint={"minutes": 1e-9})
    with pytest.raises(steadydet.SteadydetError, match=r"10 steps in a row.*step-00000002"):
        steadydet.train(**options)
    assert max((tmp_path / "checkpoints").glob("step-*")).name == "step-00000002"


def test_a_full_disk_keeps_the_previous_checkpoint(shapes, tmp_path, monkeypatch, capsys):
    options = tiny.options(shapes, tmp_path / "a", checkpoint={"minutes": 1e-9, "keep": 1})
    expected = steadydet.train(**options | {"out": tmp_path / "unbroken"})
    with monkeypatch.context() as patch:
        full = OSError(errno.ENOSPC, "No space left on device")
        fail_calls(patch, checkpoints, "write_tensors", range(2, 100), full, after=True)
        with pytest.raises(steadydet.SteadydetError, match=r"No space left.*step-00000001"):
            steadydet.train(**options)
    assert "Could not save step 2" in capsys.readouterr().err
    assert [p.name for p in (tmp_path / "a" / "checkpoints").glob("step-*")] == ["step-00000001"]
    assert steadydet.train(**options)["weights_sha256"] == expected["weights_sha256"]


def test_images_that_turn_out_corrupt_are_named_once_and_counted(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    broken = [data / "train" / "0003.jpg", data / "valid" / "0002.jpg"]
    for path in broken:
        path.write_bytes(path.read_bytes()[:900])  # The header survives, so the first check passes.
    summary = steadydet.train(**tiny.options(data, tmp_path / "run", steps=8, workers=1))
    named = [event["path"] for event in tiny.events(tmp_path / "run", "unreadable_image")]
    assert named == [str(path) for path in broken]
    assert (summary["status"], summary["unreadable_images"]) == ("completed", 2)
    assert tiny.events(tmp_path / "run", "evaluation")[-1]["images"] == 5


def test_when_the_data_disappears_the_run_saves_and_stops(shapes, tmp_path, monkeypatch):
    data = shutil.copytree(shapes, tmp_path / "data")
    options = tiny.options(data, tmp_path / "run")
    expected = steadydet.train(**options | {"out": tmp_path / "unbroken"})
    with monkeypatch.context() as patch:
        real = training.train_step
        patch.setattr(
            training, "train_step", lambda *a: (data.rename(tmp_path / "away"), real(*a))[1]
        )
        with pytest.raises(steadydet.InputError, match="Check that their drive"):
            steadydet.train(**options)
    (tmp_path / "away").rename(data)
    assert steadydet.train(**options)["weights_sha256"] == expected["weights_sha256"]
    assert tiny.events(tmp_path / "run", "start")[-1]["step"] == 1


def test_weights_that_overflow_are_never_saved_as_good(shapes, tmp_path):
    options = tiny.options(shapes, tmp_path, optimizer={"lr": 1e12}, eval_every=1)
    with pytest.raises(steadydet.SteadydetError, match=r"no finite loss.*checkpoint: none yet"):
        steadydet.train(**options)


def test_a_gradient_that_no_scale_mends_leaves_the_scale_alone(shapes, tmp_path, monkeypatch):
    norms = itertools.chain([float("nan")] * 4, itertools.repeat(1.0))
    monkeypatch.setattr("steadydet.engine.learner._FIRST_LOSS_SCALE", 8.0)
    monkeypatch.setattr(Learner, "finish_gradients", lambda *_: next(norms))
    options = tiny.options(
        shapes / "train", tmp_path, precision="fp16", batch=1, steps=2, val_split=0
    )
    assert steadydet.train(**options)["skipped_steps"] == 1
    assert (
        json.loads((tmp_path / "checkpoints" / "index.json").read_text())["learner"]["loss_scale"]
        == 8
    )


def test_a_resumed_run_keeps_its_split_and_then_takes_the_room_back(shapes, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fail_calls(patch, step, "backward_pass", {1}, CPU_OOM)
        assert steadydet.train(**tiny.options(shapes, tmp_path, steps=1))["micro_batch"] == 2
    monkeypatch.setattr("steadydet.runtime.governor._FIRST_CALM_STEPS", 2)
    steadydet.train(**tiny.options(shapes, tmp_path, steps=4))
    assert [event["micro_batch"] for event in tiny.events(tmp_path, "step")] == [2, 2, 4, 4]
