"""What is learned and found on CUDA, against the CPU and against an unbroken run."""

import json
import sys

import pytest
import tiny
import torch

import steadydet
from benchmarks.measures.training.operations import in_a_steady_step
from steadydet.core.sizes import MIB
from steadydet.models.rcnn.network import Rcnn

pytest_plugins = ["cards"]
pytestmark = pytest.mark.usefixtures("is_simulated")  # It skips before any other fixture works.
every_family = pytest.mark.parametrize("family", tiny.FAMILIES)
STEADY = {"schedule": {"name": "constant", "warmup_steps": 0}}


def losses(run):
    return [step["loss"] for step in tiny.events(run, "step")]


@pytest.fixture
def as_on_a_cpu(monkeypatch):
    """Whole float32 in convolutions."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@every_family
def test_it_trains_evaluates_and_resumes(card, family, precision, shapes, tmp_path):
    chosen = {"device": "cuda", "precision": precision}
    options = tiny.options(shapes, None, family, **chosen, **STEADY)
    for name, steps in (("unbroken", 4), ("resumed", 2), ("resumed", 4)):
        summary = steadydet.train(**options | {"out": tmp_path / name, "steps": steps})
        assert (summary["status"], summary["skipped_steps"]) == ("completed", 0)
    run = tmp_path / "resumed"
    plan = tiny.events(run, "plan")[-1]
    assert (plan["device"], plan["precision"]) == ("cuda:0", precision)
    assert [start["step"] for start in tiny.events(run, "start")] == [0, 2]
    # CUDA adds in no fixed order, so two runs drift apart.
    drift = 0.02 if precision == "fp32" else 0.1
    assert losses(run) == pytest.approx(losses(tmp_path / "unbroken"), rel=drift)
    scores = steadydet.evaluate(run, **chosen)["metrics"]
    assert scores["bbox"] == pytest.approx(summary["metrics"]["bbox"], abs=0.02)


def test_it_learns_as_much_as_the_cpu(card, precision, trained, tmp_path):
    out = tmp_path / "run"
    on_cuda = steadydet.train(trained / "config.yaml", out=out, device="cuda", precision=precision)
    on_cpu = json.loads((trained / "summary.json").read_text())
    for kind in ("bbox", "segm"):
        assert on_cuda["metrics"][kind]["AP50"] > 0.6 * on_cpu["metrics"][kind]["AP50"] > 0


def test_a_trained_model_scores_as_on_the_cpu(card, precision, trained):
    on_cuda = steadydet.evaluate(trained, device="cuda", precision=precision)["metrics"]
    on_cpu = json.loads((trained / "summary.json").read_text())["metrics"]
    for kind in ("bbox", "segm"):
        assert on_cuda[kind]["AP"] == pytest.approx(on_cpu[kind]["AP"], abs=0.05)


@every_family
def test_float32_losses_and_detections_are_the_cpus(card, family, as_on_a_cpu, shapes, tmp_path):
    steps, found = [], []
    for device in ("cpu", "cuda"):
        steadydet.train(**tiny.options(shapes, tmp_path / device, family, steps=1, device=device))
        steps += tiny.events(tmp_path / device, "step")
        file = tmp_path / f"{device}.json"
        steadydet.evaluate(tmp_path / "cpu", device=device, precision="fp32", save_detections=file)
        found.append(json.loads(file.read_text()))
    assert steps[1]["losses"] == pytest.approx(steps[0]["losses"], rel=5e-3, abs=1e-5)
    assert steps[1]["gradient_norm"] == pytest.approx(steps[0]["gradient_norm"], rel=0.02)

    def same(one, other):
        return (
            all(one[key] == other[key] for key in ("image_id", "category_id"))
            and one["score"] == pytest.approx(other["score"], rel=1e-3, abs=1e-5)
            and one["bbox"] == pytest.approx(other["bbox"], abs=0.1)
        )

    # A new model's scores lie so close that rounding can swap the last few.
    shared = sum(any(same(one, other) for other in found[1]) for one in found[0])
    assert shared > 0.9 * max(map(len, found))


@every_family
def test_a_step_waits_for_the_device_twice_at_most(card, family, shapes, tmp_path):
    options = tiny.options(shapes, tmp_path, family, device="cuda", batch=6, micro_batch=6, steps=3)
    assert 1 <= in_a_steady_step(card.count_waits, options) <= 2


@every_family
def test_graphs_learn_what_eager_steps_do(card, family, precision, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("steadydet.training.graph_trial._MOST_TIME", float("inf"))
    options = tiny.options(shapes, None, family, device="cuda", precision=precision, **STEADY)
    for name in ("eager", "graphs"):
        steadydet.train(**options | {"out": tmp_path / name, "cuda_graphs": name == "graphs"})
    assert tiny.events(tmp_path / "graphs", "plan")[0]["cuda_graphs"]
    drift = 0.02 if precision == "fp32" else 0.1
    assert losses(tmp_path / "graphs") == pytest.approx(losses(tmp_path / "eager"), rel=drift)


def test_a_counted_mask_head_learns_what_the_cpus_does(card, as_on_a_cpu, shapes, tmp_path):
    for device in ("cpu", "cuda"):
        options = tiny.options(shapes, tmp_path / device, steps=1, device=device)
        steadydet.train(**options | {"rcnn": options["rcnn"] | {"rois": 160}})
    assert losses(tmp_path / "cuda") == pytest.approx(losses(tmp_path / "cpu"), rel=5e-3)


def test_a_failed_capture_leaves_memory_flat(card, shapes, tmp_path, monkeypatch, capsys):
    features = Rcnn.features  # Reading a value makes the host wait, which a graph cannot capture.
    monkeypatch.setattr(Rcnn, "features", lambda m, x: (x.sum().item(), features(m, x))[1])
    options = tiny.options(shapes, tmp_path, device="cuda", size=384, steps=40, eval_every=40)
    steadydet.train(**options, cuda_graphs=True)
    assert "Running without CUDA graphs: capturing failed" in capsys.readouterr().err
    held = [step["vram_bytes"] for step in tiny.events(tmp_path, "step")]
    assert max(held[30:]) < max(held[:10]) + 24 * MIB  # The uploads between them are 35 MiB.


def test_two_ranks_learn_what_one_does(card, shapes, tmp_path):
    if not card.has_two:
        pytest.skip("it takes two GPUs and NCCL")
    options = tiny.options(shapes, tmp_path / "one", device="cuda", batch=3)
    options |= {"optimizer": {"name": "sgd", "lr": 0.002}}
    steadydet.train(**options)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1"]
    done = card.run(torchrun + tiny.command("train", options | {"out": tmp_path / "two"})[1:])
    assert done.status == 0, done.errors
    assert done.result["ranks"] == 2
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=0.02)
    one, two = (tiny.events(tmp_path / name, "step")[0] for name in ("one", "two"))
    assert two["gradient_norm"] == pytest.approx(one["gradient_norm"], rel=0.05)
