"""Each page's commands and Python run in order, in a folder where the quick start has been done.

Models and runs are shrunk, `export` works in this process, and torchrun's command runs as one rank.
With STEADYDET_TEST_ALL=1, `export` has its child process and an R-CNN, and torchrun starts ranks.
"""

import importlib
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rtdetr_projects
import tf_files
import tiny
import torch
import typer
import windows
from manual import PAGES, how_to_pages, our_arguments, prose, snippets, spans, text
from PIL import Image
from pipelines import pipeline
from torch.distributed import run as torchrun

import steadydet
from steadydet.cli.main import app, run
from steadydet.config.dotted import flatten, parse_assignments
from steadydet.core.sizes import parse_bytes
from steadydet.data.shapes import write_shapes

IN_FULL = bool(os.environ.get("STEADYDET_TEST_ALL"))
ALBUMENTATIONS, RTDETR_DATA_SET = "import albumentations", "from ...core import register"
# `follow` runs any other snippet. Each of these has the file that runs it, and words of that file.
RUN_ELSEWHERE = {
    "python bootstrap.py demo": ("tests/docs/test_readme.py", "def test_the_demo_command"),
    "python bootstrap.py test": (".ci/run", "python3 bootstrap.py test\n"),
    "python bootstrap.py lint": (".ci/run", "python3 bootstrap.py lint "),
    "pip install .": ("benchmarks/measures/platforms/install.py", '"pip", "install"'),
    ALBUMENTATIONS: (__file__, "def test_the_albumentations_example"),
    RTDETR_DATA_SET: (__file__, "def test_the_data_set_for_rtdetr"),
}
# These take minutes, Wine or a GPU, so no how-to page may have one.
FOR_DEVELOPERS = ("python -m benchmarks ", "python bootstrap.py ", 'pip install ".[')
VERBS = typer.main.get_command(app).commands
QUICK_START = "docs/start.md"
RTDETR_CONFIG = "configs/rtdetr/rtdetr_r18vd_6x_coco.yml"
RTDETR_SHAPE = {"channels": 32, "encoder_channels": 16, "expansion": 0.5, "queries": 20}
RTDETR_SHAPE |= {"encoder_heads": 8, "decoder_heads": 8}
ON_A_CPU = {"device": "cpu", "precision": "fp32"}


def small_run(options):
    """Options that override the manual's, so that its run takes about a second."""
    if options.get("config") == "training/pipeline.config":  # Its model is small already.
        return with_no_workers(options)
    one_step = {"steps": 1, "batch": 1, "epochs": None, "time": None}
    if options.get("config") == RTDETR_CONFIG:  # So is this one's.
        return one_step | ON_A_CPU | {"set": ["workers=0", "report.html=false"]}
    small = dict(flatten(tiny.options(None, None, "faster-rcnn", **one_step)))
    del small["data"], small["out"]
    given = options.get("set") or {}
    given = given if isinstance(given, dict) else parse_assignments(given)
    return dict.fromkeys(small.keys() & options.keys()) | {"set": given | small}


def with_no_workers(options):
    return ON_A_CPU | {"set": [*(options.get("set") or ()), "workers=0"]}


SHRINKING = {"train": small_run, "plan": small_run, "export": lambda options: {}}
SHRINKING |= dict.fromkeys(("predict", "load"), lambda options: ON_A_CPU)
SHRINKING |= dict.fromkeys(("evaluate", "compare"), with_no_workers)


def shrunk(verb, changes):
    def call(*arguments, **options):
        # A budget would count all that earlier tests left in this process.
        if ram := options.pop("ram", None):
            parse_bytes(ram)
        return verb(*arguments, **options | changes(options))

    return call


def export_here(task, events):
    from steadydet.inference.export_job import write_onnx

    return write_onnx(task, events) | {"peak_ram_bytes": 1}


def follow(pieces, folder):
    """Returns the names that the Python defined."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        for name, changes in SHRINKING.items():  # The commands call these too.
            patch.setattr(steadydet, name, shrunk(getattr(steadydet, name), changes))
        if not IN_FULL:  # Each child would import torch and the tracer anew.
            patch.setattr("steadydet.api.export.export_within", export_here)
        names = {}  # A snippet may use what the page's earlier ones defined.
        for language, code in pieces:
            print(code)
            if language == "yaml":
                Path("base.yaml").write_text(code, encoding="utf-8")
            elif language == "python":
                script = folder / "snippet.py"  # A whole path, for workers that import it again.
                script.write_text(code, encoding="utf-8")
                names = runpy.run_path(str(script), names, run_name="__main__")
            else:
                assert language == "shell", (
                    "Output goes in a text fence, and commands in a bare one."
                )
                run_line(code, patch)
        return names


def run_line(line, patch):
    if variable := re.fullmatch(r"set (\w+)=(\w+)", line):
        patch.setenv(*variable.groups())
    elif line.startswith("pip install "):
        resolve_offline(shlex.split(line, comments=True))
    else:
        arguments = our_arguments(line)
        assert arguments, "Nothing runs this. Teach `run_line`, or name its test in RUN_ELSEWHERE."
        if line.startswith("torchrun "):
            words = shlex.split(line)[1:]
            launch = torchrun.parse_args(words)
            assert (launch.module, launch.training_script_args) == (True, arguments)
            if IN_FULL and (launch.rdzv_conf or not windows.IS_WINDOWS):
                return start_ranks(words[: words.index("-m")], int(launch.nnodes[0]), arguments)
        assert run(arguments) == 0


def resolve_offline(words):
    """pip finds the extra, and all that it needs, among what is installed. It changes nothing."""
    command = [sys.executable, "-m", *words, "--dry-run", "--no-index"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "does not provide the extra" not in done.stderr, done.stderr


def start_ranks(options, nodes, arguments):
    """Two CPU ranks in all, on this machine. A later option overrides the page's."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        options = [*options, "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    small = ["--steps=1", "--batch=2", "--ram=4G", "--device=cpu", "--precision=fp32"]
    small += ["--set=workers=0", "--set=report.html=false"]
    if RTDETR_CONFIG not in arguments:
        small += ["--model=faster-rcnn-test_resnet-nano", "--weights=none", "--size=64"]
    launcher = [sys.executable, "-m", torchrun.__name__, *options, f"--nproc-per-node={2 // nodes}"]
    jobs = [
        subprocess.Popen([*launcher, f"--node-rank={node}", "-m", "steadydet", *arguments, *small])
        for node in range(nodes)
    ]
    try:
        assert [job.wait(timeout=240) for job in jobs] == [0] * nodes
    finally:
        for job in jobs:
            job.terminate()


def is_run_elsewhere(language, code):
    if language == "python":
        return ALBUMENTATIONS in code or RTDETR_DATA_SET in code
    return code.partition("#")[0].strip() in RUN_ELSEWHERE


def to_run(page):
    left_out = () if page in how_to_pages() else FOR_DEVELOPERS
    return [
        (language, code)
        for language, code in snippets(page)
        if language != "text"
        and not is_run_elsewhere(language, code)
        and not code.startswith(left_out)
    ]


def snippet(page, words):
    (code,) = (code for _, code in snippets(page) if words in code)
    return code


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    write_shapes(folder / "my-export/train", images=3, side=80, seed=0)
    write_shapes(folder / "my-export/valid", images=2, side=80, seed=1)
    for name in ("photo.jpg", "photos/a.jpg", "more/day/b.jpg", "survey/c.jpg"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "my-export/valid/0001.jpg", folder / name)
    (folder / "train.py").write_text("print('A script of the user.')")
    follow(to_run(QUICK_START), folder)
    return folder


def tensorflow_project(folder, data):
    steadydet.convert(data, folder / "data", "tfrecord")
    records = ("data/train.record", "data/val.record")
    pipeline(folder, records=records, labels="data/label_map.pbtxt")


def tensorflow_run(folder, data):
    tensorflow_project(folder, data)
    records = ("../data/train.record", "../data/val.record")
    tf_files.training_folder(folder / "training", records=records, labels="../data/label_map.pbtxt")


def rtdetr_project(folder, data):
    rtdetr_projects.project(folder, data)
    (folder / RTDETR_CONFIG).parent.mkdir()
    (folder / RTDETR_CONFIG).write_text("__include__: ['../mine.yml']")
    model = tiny.model("rtdetr", "rtdetrv2-r18", **RTDETR_SHAPE)
    torch.save({"model": rtdetr_projects.upstream_state(model)}, folder / "coco.pth")


def quickly_traced_run(folder, data):
    if not IN_FULL:
        shutil.rmtree(folder / "runs/first")
        settings = {"steps": 1, "batch": 1, "one_stage": {"channels": 16, "maps": 2}}
        steadydet.train(**tiny.options(data, folder / "runs/first", "ssdlite", **settings))


def video(folder, data):
    av = pytest.importorskip("av")
    with av.open(folder / "clip.mp4", "w") as container, Image.open(folder / "photo.jpg") as photo:
        stream = container.add_stream("mpeg4", 10, width=photo.width, height=photo.height)
        for frame in (av.VideoFrame.from_image(photo), av.VideoFrame.from_image(photo), None):
            container.mux(stream.encode(frame))


def rtdetr_checkpoint(folder, data):
    steadydet.train(**tiny.options(data, folder / "detr", "rtdetr", steps=1, batch=1))
    saved = folder / "detr/checkpoints/step-00000001"
    shutil.copytree(saved, folder / "runs/detr/checkpoints/step-00000300")


WHAT_THE_READER_HAS = {
    "docs/predict.md": video,
    "docs/deploying.md": quickly_traced_run,
    "docs/tensorflow.md": tensorflow_project,
    "docs/carry-over.md": tensorflow_run,
    "docs/rtdetr.md": rtdetr_project,
    "docs/models.md": rtdetr_checkpoint,
}


def test_the_quick_start_leaves_a_model_and_predictions(started):
    assert (started / "runs/first/checkpoints/step-00000001/model.safetensors").exists()
    assert (started / "predictions/pictures/a.jpg").exists()


@pytest.mark.parametrize("page", [page for page in PAGES if page != QUICK_START and to_run(page)])
def test_a_page_can_be_followed(page, started, tmp_path, request):
    folder = shutil.copytree(started, tmp_path / "project")
    if page == "docs/errors.md":  # Only a model that finds something has best thresholds.
        shutil.rmtree(folder / "runs/first")
        shutil.copytree(request.getfixturevalue("trained"), folder / "runs/first")
    if prepare := WHAT_THE_READER_HAS.get(page):
        prepare(folder, started / "my-export")
    follow(to_run(page), folder)


def test_the_albumentations_example_trains(started, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # Or importing it asks PyPI for news.
    reason = "albumentations is no dev dependency: its OpenCV build clashes with the tracker's"
    pytest.importorskip("albumentations", reason=reason)
    folder = shutil.copytree(started, tmp_path / "project")
    names = follow([("python", snippet("docs/extending.md", ALBUMENTATIONS))], folder)
    assert (folder / "runs/sheared/checkpoints/step-00000001").exists()
    # That run was of boxes alone.
    image, masks = np.zeros((40, 60, 3), np.uint8), np.zeros((2, 40, 60), np.uint16)
    masks[1, 10:30, 20:40] = 1
    _, boxes, moved = names["albumented"](image, np.float32([[20, 10, 40, 30, 1]]), masks, 0)
    assert (boxes.shape, moved.shape, moved.dtype) == ((1, 5), masks.shape, masks.dtype)
    assert np.unique(moved[1]).tolist() == [0, 1]


RTDETR_STAND_INS = {
    "core.py": "def register(): return lambda cls: cls",
    "data/dataset/_dataset.py": "class DetDataset: pass",
    "data/_misc.py": "def convert_to_tv_tensor(boxes, key, box_format, size): return boxes, size",
}


@pytest.mark.parametrize(("remap", "first_label"), [(False, 1), (True, 0)])
def test_the_data_set_for_rtdetr_loads(remap, first_label, shapes, tmp_path, monkeypatch):
    package = f"rtdetr_from_{first_label}"
    files = {"data/dataset/steady.py": snippet("docs/own-loop.md", RTDETR_DATA_SET)}
    (tmp_path / package / "data/dataset").mkdir(parents=True)
    for name, code in (RTDETR_STAND_INS | files).items():
        (tmp_path / package / name).write_text(code, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    steady = importlib.import_module(f"{package}.data.dataset.steady")
    labels = shapes / "train/_annotations.coco.json"
    data = steady.SteadyDetection(shapes / "train", labels, None, False, remap)
    items = [data.load_item(index) for index in range(len(data))]
    for image, target in items:
        boxes, size = target["boxes"]
        assert (boxes.shape, size) == ((len(target["labels"]), 4), (image.height, image.width))
    found = {label for _, target in items for label in target["labels"].tolist()}
    assert found == set(range(first_label, first_label + 3))


@pytest.mark.parametrize("command", RUN_ELSEWHERE)
def test_what_is_said_to_run_a_command_exists(command):
    file, words = RUN_ELSEWHERE[command]
    assert words in text(file).replace(f'"{words}")', "")  # The table itself is no evidence.
    assert any(command in text(page) for page in how_to_pages())


def is_a_command(words):
    """A program with an option, a known one with arguments, or PowerShell. Not `eval --out`."""
    if words.partition(" ")[0] in VERBS:
        return False
    known = r"(steadydet|python3?|pip|torchrun) \S+ \S"
    return bool(re.match(rf"[\w./][\w./-]*( \S+)* --?[a-zA-Z]|{known}|\$env:|\[\w+\]::", words))


def run_by_nothing(page):
    """Commands outside the fences that run, unless their paragraph says that they have not."""
    outputs = [code for language, code in snippets(page) if language == "text"]
    found = [line.strip() for code in outputs for line in code.splitlines()]
    for paragraph in prose(page).split("\n\n"):
        admitted = "has not been run" in " ".join(paragraph.split())
        found += [span for span in spans(paragraph) if our_arguments(span) or not admitted]
    return [words for words in found if is_a_command(words) and words not in RUN_ELSEWHERE]


@pytest.mark.parametrize("page", how_to_pages())
def test_a_how_to_page_has_no_command_that_nothing_runs(page):
    assert run_by_nothing(page) == []


@pytest.mark.parametrize(
    "markdown",
    [
        "Run `labelme batch2 --labels labels.txt`.",
        "Run `steadydet report runs/first`. It has not been run.",
        "```text\ntorchrun --nproc-per-node 2 train.py\n```",
    ],
)
def test_a_command_outside_the_fences_that_run_would_be_noticed(markdown, tmp_path):
    (tmp_path / "page.md").write_text(markdown)
    assert run_by_nothing(tmp_path / "page.md")


@pytest.mark.parametrize("fence", ["```\nlabelme batch2\n```", "```sh\nsteadydet doctor\n```"])
def test_a_fence_that_cannot_be_run_would_be_noticed(fence, tmp_path):
    (tmp_path / "page.md").write_text(fence)
    with pytest.raises(AssertionError):
        follow(to_run(tmp_path / "page.md"), tmp_path)
