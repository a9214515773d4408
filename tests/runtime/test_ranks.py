"""Several gloo ranks, as torchrun starts them."""

import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap

import pytest
import tiny
import torch
import windows
from safetensors.torch import load_file

import steadydet
from steadydet.config.schema import Resources
from steadydet.core.reporter import SILENT
from steadydet.core.sizes import GIB, MIB
from steadydet.data.shapes import write_shapes
from steadydet.memory import budget
from steadydet.runtime import device_choice
from steadydet.runtime.forecast import too_little_ram
from steadydet.runtime.ranks import Ranks

STABLE = {"optimizer": {"name": "sgd", "lr": 0.002}}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
RENDEZVOUS_BY_FILE = [
    "--rdzv-backend=c10d",
    "--rdzv-conf=store_type=file",
    "--local-addr=127.0.0.1",
]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def start(command, environment=()):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | ONE_THREAD | dict(environment), **pipes)


def torchrun(arguments, ranks=1, nodes=1, node=0, port=None):
    options = [f"--nproc-per-node={ranks}", f"--nnodes={nodes}", f"--node-rank={node}"]
    launcher, environment = [sys.executable, "-m", "torch.distributed.run"], {}
    if windows.IS_WINDOWS and nodes == 1:  # The line of docs/windows.md.
        options += RENDEZVOUS_BY_FILE
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    else:
        options += ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return start([*launcher, *options, *map(str, arguments)], environment)


def bare_ranks(commands):
    """Without a launcher, which would cost one more import of torch and end the others for us."""
    size = str(len(commands))
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": size}
    return [
        start(list(map(str, command)), shared | {"RANK": str(rank)})
        for rank, command in enumerate(commands)
    ]


def output(*processes):
    """The one JSON object that they print between them."""
    try:
        streams = [process.communicate(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), streams
    return json.loads("".join(printed for printed, _ in streams))


def assert_learned_the_same(run, reference):
    actual, expected = ({e["step"]: e for e in tiny.events(r, "step")} for r in (run, reference))
    assert actual.keys() == expected.keys()
    for step, event in actual.items():
        assert event["batch_id"] == expected[step]["batch_id"]
        assert event["loss"] == pytest.approx(expected[step]["loss"], rel=1e-4)
    weights = [
        load_file(max((r / "checkpoints").glob("step-*")) / "model.safetensors")
        for r in (run, reference)
    ]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)


@pytest.fixture(scope="module")
def alone(shapes, tmp_path_factory):
    """A run of one rank for each family. Its batch of 3 does not divide evenly."""
    runs = {}

    def run(family, out):
        settings = tiny.options(shapes, out, family, batch=3, steps=6, eval_every=3, **STABLE)
        if family not in runs:
            runs[family] = tmp_path_factory.mktemp("alone")
            steadydet.train(**settings | {"out": runs[family]})
        return settings, runs[family]

    return run


def test_one_two_and_three_ranks_score_alike(trained, tmp_path):
    write_shapes(tmp_path / "data", images=21, side=80, seed=5)
    results, files = [], []
    for ranks in (1, 2, 3):
        command = ["-m", "steadydet", "eval", trained, "--data", tmp_path / "data", "--json"]
        command += ["--device=cpu", "--save-detections", tmp_path / f"{ranks}.json"]
        results.append(output(*bare_ranks([[sys.executable, *command]] * ranks)))
        del results[-1]["peak_ram_bytes"]
        files.append((tmp_path / f"{ranks}.json").read_bytes())
    assert results[0] == results[1] == results[2]
    assert files[0] == files[1] == files[2]
    assert results[0]["images"] == 21 and results[0]["metrics"]["segm"]["AP"] > 0


@pytest.mark.parametrize("family", ["mask-rcnn", "retinanet", "rtdetr", "detr", "rfdetr-seg"])
def test_two_ranks_learn_what_one_does_though_one_runs_out_of_memory(family, alone, tmp_path):
    settings, reference = alone(family, tmp_path / "run")
    fault = """
        import sys, torch
        from steadydet.cli.main import main
        from steadydet.inference import batching
        from steadydet.engine import learner
        from steadydet.training import loop as training

        def fail_once(owner, name):
            real, errors = getattr(owner, name), [torch.OutOfMemoryError("CUDA out of memory.")]

            def wrapper(*arguments):
                result = real(*arguments)
                if errors:
                    raise errors.pop()
                return result

            setattr(owner, name, wrapper)

        def run(self, real=training.Training.run):
            fail_once(learner.Learner, "backward")
            fail_once(batching, "predict_batch")
            return real(self)

        training.Training.run = run
        main()
    """
    command = tiny.command("train", settings)
    faulty = [sys.executable, "-c", textwrap.dedent(fault), *command[3:]]
    summary = output(*bare_ranks([command, faulty]))
    assert (summary["ranks"], summary["samples"], summary["evaluations"]) == (2, 18, 2)
    assert [event["rank"] for event in tiny.events(tmp_path / "run", "memory")] == [1, 1]
    assert_learned_the_same(tmp_path / "run", reference)


@pytest.mark.skipif(
    windows.IS_WINDOWS and torch.__version__ < "2.16", reason="this torch may have no libuv"
)
def test_two_torchrun_nodes_train_together_with_no_shared_folder(alone, shapes, tmp_path):
    (settings, reference), port = alone("mask-rcnn", tmp_path / "run"), free_port()
    elsewhere = {"data": shutil.copytree(shapes, tmp_path / "copy"), "out": tmp_path / "unused"}
    nodes = [
        torchrun(tiny.command("train", node_settings)[1:], nodes=2, node=node, port=port)
        for node, node_settings in enumerate((settings, settings | elsewhere))
    ]
    assert output(*nodes)["status"] == "completed"
    assert not (tmp_path / "unused").exists()
    actual, expected = (
        json.loads((run / "diagnostics.json").read_bytes()) for run in (tmp_path / "run", reference)
    )
    assert actual["by_threshold"]["detections"][0] == expected["by_threshold"]["detections"][0] > 0
    assert (actual["objects"], len(actual["worst"])) == (expected["objects"], 5)
    assert_learned_the_same(tmp_path / "run", reference)


def with_fault(statement):
    """The command line, in which rank 1 does this in place of its third step."""
    return textwrap.dedent(f"""
        import psutil, steadydet
        from steadydet.cli.main import main
        from steadydet.training.loop import Training

        def step(self, real=Training._step):
            if (self._ranks.rank, self._record.step) == (1, 2):
                {statement}
            real(self)

        Training._step = step
        main()
    """)


def test_another_ranks_error_reaches_the_run_folder(shapes, tmp_path):
    command = tiny.command("train", tiny.options(shapes, tmp_path))
    script = with_fault("raise steadydet.DoesNotFitError('no room')")
    processes = bare_ranks([[sys.executable, "-c", script, *command[3:]]] * 2)
    assert not any("Traceback" in process.communicate(timeout=240)[1] for process in processes)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["error"], summary["saved_step"]) == ("Rank 1 ended: no room", 2)


def test_a_killed_rank_ends_the_job_which_resumes_on_other_ranks(alone, tmp_path):
    settings, reference = alone("mask-rcnn", tmp_path)
    if windows.IS_WINDOWS:  # There the job can end before the leader has saved.
        settings["checkpoint"] = {"steps": 1}
    command = tiny.command("train", settings)
    (tmp_path / "dying.py").write_text(with_fault("psutil.Process().kill()"))
    job = torchrun([tmp_path / "dying.py", *command[3:]], ranks=2)
    job.communicate(timeout=240)
    assert job.returncode != 0
    ram = (8 if windows.IS_WINDOWS else 3) * GIB  # There each rank's libraries count too.
    summary = output(torchrun([*command[1:], f"--ram={ram}"], ranks=3))
    assert tiny.events(tmp_path, "start")[-1]["step"] == 2
    assert summary["peak_ram_bytes"] < summary["ram_budget_bytes"] <= ram
    assert_learned_the_same(tmp_path, reference)


def test_ranks_with_other_settings_are_refused(shapes, tmp_path):
    commands = [tiny.command("train", tiny.options(shapes, tmp_path, seed=n)) for n in (0, 1)]
    for process in bare_ranks(commands):
        assert "Rank 1 differs from rank 0 in: seed" in process.communicate(timeout=120)[1]
        assert process.returncode == 2


def test_the_evaluator_for_other_loops_joins_its_ranks(tmp_path):
    script = """
        import json, torch.distributed as distributed
        from types import SimpleNamespace
        from steadydet.metrics import CocoEvaluator

        distributed.init_process_group("gloo")
        rank, objects = distributed.get_rank(), {"category_id": 1, "bbox": [0, 0, 9, 9], "area": 81}
        truth = {n: [objects | {"image_id": n}] for n in range(4)}
        api = SimpleNamespace(imgs=dict.fromkeys(truth, {}), cats={1: {}}, imgToAnns=truth)
        evaluator = CocoEvaluator(api, ["bbox"])
        hit = {"boxes": [[0, 0, 9, 9]], "labels": [1], "scores": [1]}
        evaluator.update([{0: hit, 2: hit}, {1: hit, 3: {}, 0: hit}][rank])
        evaluator.synchronize_between_processes()
        evaluator.accumulate()
        assert evaluator.coco_eval["bbox"].eval["recall"][0, 0, 0, -1] == 0.75
        print(json.dumps(sorted(evaluator.img_ids)) if rank else "")
        distributed.destroy_process_group()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert output(*bare_ranks([command] * 2)) == [0, 1, 2, 3]


def test_ranks_share_what_the_launcher_leaves_and_advice_is_for_the_machine(monkeypatch):
    monkeypatch.setattr(budget, "_launcher_bytes", lambda: 124 * MIB)
    shared = budget.ram_budget(GIB, SILENT, 3)
    assert (shared.bytes, shared.total) == (300 * MIB, GIB)
    error = too_little_ram(shared, {"runtime": 500 * MIB}, None)
    assert error.facts["ram_bytes"] == 1624 * MIB
    assert "the 3 ranks on this machine do not fit in --ram 1.00 GiB" in str(error)


def test_each_local_rank_takes_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(device_choice, "cuda_obstacle", lambda index: None)
    monkeypatch.setattr(device_choice, "CudaDevice", lambda index, *_: index)
    assert device_choice.open_device(Resources(), Ranks(3, 4, 1, 2), SILENT) == 1
    with pytest.raises(steadydet.InputError, match="--nproc-per-node 2"):
        device_choice.open_device(Resources(), Ranks(0, 3, 0, 3), SILENT)
    with pytest.raises(steadydet.InputError, match="CUDA_VISIBLE_DEVICES"):
        device_choice.open_device(Resources(device="cuda:1"), Ranks(0, 2, 0, 2), SILENT)


def test_two_ranks_with_live_batch_norm_equal_one_that_splits_the_same_way(shapes, tmp_path):
    """With one image in a micro-batch, who holds which image cannot matter."""
    settings = tiny.options(shapes, tmp_path / "a", "rtdetr", batch=2, micro_batch=1, **STABLE)
    settings["detr"] = settings["detr"] | {"backbone_norm": "live", "head_norm": "live"}
    steadydet.train(**settings)
    output(*bare_ranks([tiny.command("train", settings | {"out": tmp_path / "b"})] * 2))
    assert_learned_the_same(tmp_path / "b", tmp_path / "a")


@pytest.mark.parametrize(
    ("variables", "local_size"),
    [
        ({"MASTER_ADDR": "127.0.0.1", "LOCAL_RANK": "0"}, 4),
        ({"MASTER_ADDR": "localhost", "LOCAL_RANK": "1"}, 4),
        ({"LOCAL_RANK": "1", "SLURM_NTASKS_PER_NODE": "2"}, 2),
        ({"LOCAL_RANK": "0"}, 1),
        ({"LOCAL_RANK": "1"}, None),
    ],
)
def test_a_launcher_need_not_count_a_machines_ranks(variables, local_size, monkeypatch):
    monkeypatch.setattr(
        os, "environ", {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "head"} | variables
    )
    if local_size:
        assert Ranks.from_environment().local_size == local_size
    else:
        with pytest.raises(steadydet.InputError, match="Set LOCAL_WORLD_SIZE"):
            Ranks.from_environment()


def test_a_host_name_that_maps_to_loopback_gets_advice_on_several_machines(monkeypatch):
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "head"})
    monkeypatch.setattr("socket.gethostbyname", lambda name: "127.0.1.1")
    monkeypatch.setattr("socket.if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    assert (
        "GLOO_SOCKET_IFNAME to an interface that they can (eth0)"
        in Ranks(0, 4, 0, 2).network_advice()
    )
    assert not Ranks(0, 2, 0, 2).network_advice()
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    assert not Ranks(0, 4, 0, 2).network_advice()
