"""A step on the simulated GPU: how many kernels it launches, how often it waits, and graphs."""

import gc
from contextlib import nullcontext

import pytest
import tiny
import torch
from simulated_gpu import CONTEXT, SimulatedCuda, SimulatedDevice, simulated_gpu
from simulated_streams import Graph

import steadydet
from benchmarks.measures.training.operations import Operations, in_a_steady_step
from steadydet.config.schema import Resources
from steadydet.core.reporter import SILENT
from steadydet.core.sizes import GIB
from steadydet.engine import feed, step
from steadydet.models.rcnn.network import Rcnn
from steadydet.runtime.out_of_memory import attempt
from steadydet.runtime.ranks import Ranks
from steadydet.runtime.workplace import Workplace
from steadydet.training import graph_trial
from steadydet.training.loop import Training

every_family = pytest.mark.parametrize("family", tiny.FAMILIES)


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    """Guarding RAM and repeating each probe would be most of these tests' time."""
    monkeypatch.setattr(Workplace, "guarded", lambda place, work: attempt(work))
    monkeypatch.setattr("steadydet.engine.probe._REPEAT_UNDER_SECONDS", 0)


def unscored(shapes, out, family="mask-rcnn", **changes):
    """SGD keeps rounding small."""
    options = {"val_split": 0, "steps": 2, "optimizer": {"name": "sgd", "lr": 0.002}} | changes
    return tiny.options(shapes / "train", out, family, **options)


def losses(run):
    return [event["loss"] for event in tiny.events(run, "step")]


def counted_step(options):
    """Its operations by name, and its waits."""
    with simulated_gpu(4 * GIB) as cuda:

        def count(work):
            before = cuda.waits
            with Operations() as operations:
                work()
            return operations.counts, cuda.waits - before

        return in_a_steady_step(count, options)


@every_family
def test_a_larger_batch_adds_hardly_any_kernels_and_no_waits(family, shapes, tmp_path):
    (small, few_waits), (large, waits) = (
        counted_step(unscored(shapes, tmp_path / str(batch), family, batch=batch))
        for batch in (4, 16)
    )
    assert large.total() <= 1.15 * small.total(), large - small
    assert waits == few_waits == 1 + ("detr" in family)  # The step's figures, and the matching.
    assert not large["outer product"]  # torch gives those to Triton, which needs a compiler.


def test_a_mask_head_with_many_places_waits_once_more_for_its_count(shapes, tmp_path):
    options = unscored(shapes, tmp_path, batch=2)
    options["rcnn"] = options["rcnn"] | {"rois": 160}
    assert counted_step(options)[1] == 2


def test_pieces_share_one_wait_and_take_one_upload_each(shapes, tmp_path):
    with simulated_gpu(4 * GIB) as cuda:

        def count(work):
            before = cuda.waits, cuda.pinned_buffers
            work()
            return cuda.waits - before[0], cuda.pinned_buffers - before[1]

        options = unscored(shapes, tmp_path, batch=6, micro_batch=2, steps=3)
        assert in_a_steady_step(count, options) == (1, 3)


def test_the_next_batch_is_sent_before_the_wait_and_changes_nothing(shapes, tmp_path, monkeypatch):
    options, order = unscored(shapes, tmp_path / "cpu", steps=3, micro_batch=2), []
    steadydet.train(**options)

    def noting(name, function):
        return lambda *arguments: (order.append(name), function(*arguments))[1]

    monkeypatch.setattr(feed, "upload_labelled", noting("send", feed.upload_labelled))
    monkeypatch.setattr(step, "_result_of", noting("read", step._result_of))
    with simulated_gpu(4 * GIB):
        steadydet.train(**options | {"out": tmp_path / "gpu"})
    assert " ".join(order) == "send send send read send send read send read"
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=1e-5)


def test_work_waits_for_an_upload_and_keeps_its_memory(monkeypatch):
    cuda, entered, recorded = SimulatedCuda(GIB), [], []
    cuda.stream = lambda stream: nullcontext(entered.append(stream))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: recorded.append(stream))
    for _ in range(2):
        SimulatedDevice(Resources(), Ranks(), SILENT, cuda).send(torch.zeros(1))
    working = cuda.current_stream(0)
    assert entered == [working.waited_for] * 2 != recorded == [working] * 2


@pytest.fixture
def any_speed(monkeypatch):
    """A simulated graph is no faster."""
    monkeypatch.setattr(graph_trial, "_MOST_TIME", float("inf"))
    monkeypatch.setattr(graph_trial, "_TIMED_PASSES", 1)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in ("mask-rcnn", "ssdlite", "detr")),
        ("retinanet", {"freeze": [r"^backbone\.", "regression_head"]}),
        ("rtdetr", tiny.RTDETR_RECIPE | {"optimizer": {"name": "sgd", "lr": 0.002}}),
    ],
)
def test_graphs_learn_what_eager_steps_do(
    family, changes, any_speed, shapes, tmp_path, monkeypatch
):
    options = unscored(shapes, None, family, steps=3, micro_batch=2, **changes)
    replay, run, replays = Graph.replay, Training.run, []

    def run_without_the_plans_traces(training):
        replays.clear()
        cuda.highest = cuda.live
        return run(training)

    steadydet.train(**options | {"out": tmp_path / "eager"})
    monkeypatch.setattr(Graph, "replay", lambda graph: (replays.append(1), replay(graph)))
    monkeypatch.setattr(Training, "run", run_without_the_plans_traces)
    with simulated_gpu(4 * GIB) as cuda:
        steadydet.train(**options | {"out": tmp_path / "graphs", "cuda_graphs": True})
    assert len(replays) == 3 * 2 * 2  # Steps, pieces, and the two directions.
    assert losses(tmp_path / "graphs") == pytest.approx(losses(tmp_path / "eager"), rel=1e-4)
    (plan,) = tiny.events(tmp_path / "graphs", "plan")
    counted = plan["vram_bytes"] - plan["vram_parts"]["context"]
    assert plan["cuda_graphs"]
    assert counted - plan["vram_parts"]["graphs"] < cuda.highest <= counted


@pytest.mark.parametrize("fault", ["failed", "differs", "do not fit", "no faster"])
def test_graphs_that_do_not_serve_are_dropped_with_one_line(
    fault, any_speed, shapes, tmp_path, monkeypatch, capsys
):
    options = unscored(shapes, tmp_path, size=128, steps=1, micro_batch=4)
    features = Rcnn.features
    if fault == "failed":  # Reading a value is a wait, which no graph can hold.
        monkeypatch.setattr(Rcnn, "features", lambda m, x: (x.sum().item(), features(m, x))[1])
    elif fault == "differs":
        monkeypatch.setattr(Graph, "replay", lambda graph: None)
    elif fault == "no faster":
        monkeypatch.setattr(graph_trial, "_MOST_TIME", 0)
    else:
        with simulated_gpu(4 * GIB):
            plan = steadydet.plan(**options)
        options["vram"] = plan["vram_bytes"] + plan["vram_parts"]["activations"] // 2
    gc.collect()
    with simulated_gpu(4 * GIB):
        summary = steadydet.train(**options, cuda_graphs=True)
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "CUDA graphs" in line)
    assert line.startswith("Running without CUDA graphs") and fault in line
    assert (summary["status"], summary["micro_batch"]) == ("completed", 4)
    assert not tiny.events(tmp_path, "plan")[0]["cuda_graphs"]


def test_where_all_shapes_do_not_fit_the_commonest_keep_their_graphs(
    any_speed, shapes, tmp_path, monkeypatch
):
    tried, try_graphs = [], graph_trial._try_graphs

    def with_room_for_one(forecast, canvases, *others):
        tried.append(len(canvases))
        if len(canvases) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return try_graphs(forecast, canvases, *others)

    monkeypatch.setattr(graph_trial, "_try_graphs", with_room_for_one)
    options = unscored(shapes, tmp_path, "ssdlite", batch=1, steps=30, cuda_graphs=True)
    with simulated_gpu(4 * GIB):
        plan = steadydet.plan(**options, augment={"batch_scales": [1, 1.5, 2]})
    assert (tried, plan["cuda_graphs"]) == ([3, 1], True)


def test_graphs_go_first_when_memory_runs_out(any_speed, shapes, tmp_path, monkeypatch):
    with simulated_gpu(GIB) as cuda:
        run = Training.run

        def crowded_run(self):
            cuda.others = cuda.total - CONTEXT - cuda.live - 1000
            return run(self)

        monkeypatch.setattr(Training, "run", crowded_run)
        summary = steadydet.train(**unscored(shapes, tmp_path, cuda_graphs=True))
    assert "without CUDA graphs" in tiny.events(tmp_path, "memory")[0]["message"]
    assert summary["status"] == "completed"


def test_a_run_resumes_with_graphs_asked_for_on_a_cpu(shapes, tmp_path, capsys):
    steadydet.train(**unscored(shapes, tmp_path, steps=1))
    assert steadydet.train(**unscored(shapes, tmp_path, cuda_graphs=True))["steps"] == 2
    assert "Running without CUDA graphs: the device is cpu." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "precision", "norm", "is_last"),
    [
        ((8, 6), "auto", "frozen", True),
        ((8, 6), "auto", "group", False),
        ((7, 5), "fp16", "frozen", True),
        ((7, 5), "fp32", "frozen", False),
    ],
)
def test_channels_go_last_for_tensor_cores(capability, precision, norm, is_last):
    cuda = SimulatedCuda(GIB, capability=capability)
    device = SimulatedDevice(Resources(precision=precision), Ranks(), SILENT, cuda)
    model = device.hold(tiny.model(backbone_norm=norm))
    for tensor in (next(model.parameters()), model.normalised(tiny.batch([1])[0])):
        assert tensor.is_contiguous(memory_format=torch.channels_last) == is_last
