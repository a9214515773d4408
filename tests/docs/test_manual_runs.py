"""Each page's commands and Python run in order, in a folder where the quick start has been done."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import rtdetr_projects
import tf_files
import tiny
from manual import PAGES, our_arguments, snippets, text
from pipelines import pipeline

import steadydet
from steadydet.cli.main import run
from steadydet.config.dotted import flatten, parse_assignments
from steadydet.core.sizes import parse_bytes
from steadydet.data.shapes import write_shapes

# Any other snippet must run. Output and listings go in a ```text fence.
NOT_RUN = {
    "pip install ": "it needs the network",
    "python bootstrap.py ": "it installs an environment",
    "python -m benchmarks ": "it takes minutes, or a GPU",
    "torchrun ": "it needs GPUs; tests/runtime/test_ranks.py runs ranks on CPUs",
    "import albumentations": "it needs an OpenCV build that clashes with the tracker's",
    "from ...core import register": "it is a file of RT-DETR's own package",
}
QUICK_START = "docs/start.md"
RTDETR_CONFIG = "configs/rtdetr/rtdetr_r18vd_6x_coco.yml"
ON_A_CPU = {"device": "cpu", "precision": "fp32"}


def small_run(options):
    """Options that override the manual's, so that its run takes about a second."""
    family = "rtdetr" if options.get("config") == RTDETR_CONFIG else "faster-rcnn"
    if options.get("config") == "training/pipeline.config":  # Its model is small already.
        return with_no_workers(options)
    one_step = {"steps": 1, "batch": 1, "epochs": None, "time": None}
    small = dict(flatten(tiny.options(None, None, family, **one_step)))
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


def follow(page, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        for name, changes in SHRINKING.items():  # The commands call these too.
            patch.setattr(steadydet, name, shrunk(getattr(steadydet, name), changes))
        names = {}  # A snippet may use what the page's earlier ones defined.
        for language, code in to_run(page):
            print(code)
            if language == "yaml":
                Path("base.yaml").write_text(code, encoding="utf-8")
            elif language == "python":
                script = folder / "snippet.py"  # A whole path, for workers that import it again.
                script.write_text(code, encoding="utf-8")
                names = runpy.run_path(str(script), names, run_name="__main__")
            else:
                arguments = language == "shell" and our_arguments(code)
                assert arguments, "This cannot be run here. Give the reason in NOT_RUN."
                assert run(arguments) == 0


def to_run(page):
    return [
        (language, code)
        for language, code in snippets(page)
        if language != "text"
        and not any(line.startswith(tuple(NOT_RUN)) for line in code.splitlines())
    ]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    write_shapes(folder / "my-export/train", images=3, side=80, seed=0)
    write_shapes(folder / "my-export/valid", images=2, side=80, seed=1)
    for name in ("photo.jpg", "photos/a.jpg", "more/day/b.jpg", "survey/c.jpg"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "my-export/valid/0001.jpg", folder / name)
    (folder / "train.py").write_text("print('A script of the user.')")
    follow(QUICK_START, folder)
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


def rtdetr_checkpoint(folder, data):
    steadydet.train(**tiny.options(data, folder / "detr", "rtdetr", steps=1, batch=1))
    saved = folder / "detr/checkpoints/step-00000001"
    shutil.copytree(saved, folder / "runs/first/checkpoints/step-00000300")


WHAT_THE_READER_HAS = {
    "docs/tensorflow.md": tensorflow_project,
    "docs/carry-over.md": tensorflow_run,
    "docs/rtdetr.md": rtdetr_project,
    "docs/models.md": rtdetr_checkpoint,
}


def test_the_quick_start_leaves_a_model_and_predictions(started):
    assert (started / "runs/first/checkpoints/step-00000001/model.safetensors").exists()
    assert (started / "predictions/pictures/a.jpg").exists()


@pytest.mark.parametrize("page", [page for page in PAGES if page != QUICK_START and to_run(page)])
def test_a_page_can_be_followed(page, started, tmp_path):
    if "steadydet export " in text(page) and not os.environ.get("STEADYDET_TEST_ALL"):
        pytest.skip("tracing takes as long as all the other pages; set STEADYDET_TEST_ALL=1")
    folder = shutil.copytree(started, tmp_path / "project")
    if prepare := WHAT_THE_READER_HAS.get(page):
        prepare(folder, started / "my-export")
    follow(page, folder)
