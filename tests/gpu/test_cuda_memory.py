"""The VRAM budget against the driver's figure, and real out-of-memory errors."""

import json
import re
import sys

import pytest
import tiny
import torch

import steadydet
from steadydet.core.sizes import MIB
from steadydet.training import loop as training

pytest_plugins = ["cards"]
pytestmark = pytest.mark.usefixtures("is_simulated")  # It skips before any other fixture works.
BUDGET = 1500 * MIB
SLACK = 8 * MIB  # The allocator rounds up.
fills_the_device = pytest.mark.skipif(
    sys.platform != "linux", reason="on Windows the driver spills into RAM, and raises nothing"
)


def test_the_driver_sees_no_more_than_the_budget(card, shapes, tmp_path):
    options = tiny.options(shapes, tmp_path / "run", device="cuda", size=640, batch=24, steps=2)
    done = card.run(tiny.command("train", options | {"vram": BUDGET}))
    assert done.status == 0, done.errors
    assert done.result["evaluations"] == 1
    assert done.result["micro_batch"] < 24  # So the budget was what held it.
    assert BUDGET / 4 < done.peak <= BUDGET


def test_too_small_a_budget_is_refused_with_one_that_works(card, shapes, tmp_path):
    options = tiny.options(shapes, tmp_path / "run", device="cuda", steps=1)
    refused = card.run(tiny.command("train", options | {"vram": "64M"}))
    assert refused.status == 3, refused.errors
    assert json.loads(refused.output)["fits"] is False
    assert not (tmp_path / "run").exists()
    advice = re.search(r"Not enough GPU memory.*--vram (\w+)", refused.errors)[1]
    done = card.run(tiny.command("train", options | {"vram": advice}))
    assert done.status == 0, done.errors


@pytest.fixture
def take(card):
    """Returns a function that holds so many bytes of the GPU in place of the last."""
    held = []

    def hold(count):
        held.clear()
        card.cuda.empty_cache()
        if count:
            held.append(torch.empty(count, dtype=torch.uint8, device=card.device))

    yield hold
    hold(0)


@fills_the_device
def test_a_gpu_that_another_program_has_filled_is_refused(card, take, shapes, tmp_path):
    take(card.cuda.mem_get_info(0)[0] - 64 * MIB)
    refused = card.run(tiny.command("train", tiny.options(shapes, tmp_path, device="cuda")))
    assert refused.status == 3, refused.errors
    assert "Traceback" not in refused.errors


@pytest.fixture
def crowded_run(card, take, shapes, tmp_path, monkeypatch):
    """Before its second step, all but a share of the room for its activations is taken."""
    options = tiny.options(shapes, tmp_path / "run", device="cuda", size=512, batch=8, steps=2)
    options |= {"vram": BUDGET}

    def run(limit, share):
        step = training.train_step

        def crowded(*arguments):
            if tiny.events(tmp_path / "run", "step"):
                parts = tiny.events(tmp_path / "run", "plan")[0]["vram_parts"]
                card.cuda.empty_cache()
                room = BUDGET - parts["context"] - card.cuda.memory_reserved(0)
                if limit == "device":  # Then it is the driver that refuses, not torch's cap.
                    card.cuda.set_per_process_memory_fraction(1.0, 0)
                    room = card.cuda.mem_get_info(0)[0]
                take(room - int(share * parts["activations"]) - SLACK)
            return step(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(training, "train_step", crowded)
            return steadydet.train(**options)

    return run, options


@pytest.mark.parametrize("limit", ["budget", pytest.param("device", marks=fills_the_device)])
def test_a_step_that_runs_out_is_redone_in_pieces(limit, crowded_run, tmp_path):
    run, options = crowded_run
    calm = steadydet.train(**options | {"out": tmp_path / "calm"})
    summary = run(limit, share=0.5)
    assert (summary["status"], summary["samples"]) == ("completed", 16)
    assert summary["micro_batch"] < calm["micro_batch"]
    assert "Ran out of GPU memory" in tiny.events(tmp_path / "run", "memory")[0]["message"]
    redone, whole = (tiny.events(tmp_path / name, "step")[1] for name in ("run", "calm"))
    assert redone["loss"] == pytest.approx(whole["loss"], rel=0.02)
    assert redone["gradient_norm"] == pytest.approx(whole["gradient_norm"], rel=0.1)


def test_with_no_room_left_it_says_so_and_goes_on_later(crowded_run, take):
    run, options = crowded_run
    with pytest.raises(steadydet.DoesNotFitError, match=r"GPU memory.*one image at a time"):
        run("budget", share=0)
    take(0)
    assert steadydet.train(**options)["status"] == "completed"
