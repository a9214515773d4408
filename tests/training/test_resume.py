import pytest
import tiny
import torch

import steadydet
from steadydet.core import files
from steadydet.run_folder import folder, removal
from steadydet.training import loop as training


class Killed(BaseException):
    """Nothing catches it, so nothing is saved on the way out."""


def die_at_call(patch, owner, name, number):
    real, calls = getattr(owner, name), iter(range(1, 10_000))

    def wrapper(*arguments):
        is_counted = name != "rename" or arguments[0].is_dir()  # Only a checkpoint's renaming.
        if is_counted and next(calls) == number:
            raise Killed
        return real(*arguments)

    patch.setattr(owner, name, wrapper)


def essentials(summary):
    return [summary[key] for key in ("weights_sha256", "metrics", "best_step", "evaluations")]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in tiny.SLOWLY_CHECKED),
        ("mask-rcnn", {"optimizer": {"name": "sgd", "ema_decay": 0}}),
        ("rtdetr", tiny.RTDETR_RECIPE),
    ],
)
def test_a_run_killed_after_every_step_ends_as_an_unbroken_one(family, changes, shapes, tmp_path):
    settings = {"steps": 5, "eval_every": 2, "checkpoint": {"minutes": 1e-9}} | changes
    unbroken = steadydet.train(**tiny.options(shapes, tmp_path / "a", family, **settings))
    options = tiny.options(shapes, tmp_path / "b", family, **settings)
    for _ in range(4):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
            die_at_call(patch, training, "train_step", 2)
            steadydet.train(**options)
    assert essentials(steadydet.train(**options)) == essentials(unbroken)
    assert [event["step"] for event in tiny.events(tmp_path / "b", "start")] == [0, 1, 2, 3, 4]
    assert len(list((tmp_path / "b" / "checkpoints").glob("step-*"))) <= 3


@pytest.mark.parametrize(
    ("module", "name", "call"),
    [
        (files, "sync_tree", 2),
        (files, "rename", 2),
        (folder, "write_json", 3),
        (folder, "write_json", 4),
    ],
)
def test_a_kill_inside_a_save_leaves_a_run_that_resumes(module, name, call, shapes, tmp_path):
    settings = {"steps": 3, "eval_every": 2, "checkpoint": {"minutes": 1e-9, "keep": 1}}
    unbroken = steadydet.train(**tiny.options(shapes, tmp_path / "a", **settings))
    options = tiny.options(shapes, tmp_path / "b", **settings)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        die_at_call(patch, module, name, call)
        patch.setattr(removal.shutil, "rmtree", lambda *_, **__: None)  # A kill cleans nothing up.
        steadydet.train(**options)
    with (tmp_path / "b" / "events.jsonl").open("a") as log:
        log.write('{"kind": "half a li')
    assert essentials(steadydet.train(**options)) == essentials(unbroken)
    assert tiny.events(tmp_path / "b", "start")[-1]["step"] > 0
    assert not list((tmp_path / "b").rglob("*.partial"))


def test_only_budgets_devices_and_length_may_change(shapes, tmp_path):
    first = steadydet.train(**tiny.options(shapes, tmp_path, steps=2))
    assert essentials(steadydet.train(**tiny.options(shapes, tmp_path, steps=2))) == essentials(
        first
    )
    assert essentials(steadydet.train(tmp_path / "config.yaml")) == essentials(first)
    with pytest.raises(
        steadydet.InputError, match=r"(?s)batch: 4 -> 2.*optimizer.lr: 0.001 -> 0.5"
    ):
        steadydet.train(**tiny.options(shapes, tmp_path, batch=2, optimizer={"lr": 0.5}))
    with pytest.raises(steadydet.InputError, match="val: its labels are not the ones"):
        steadydet.train(**tiny.options(shapes, tmp_path, val=shapes / "train"))
    longer = steadydet.train(**tiny.options(shapes, tmp_path, steps=3, ram="8G", micro_batch=1))
    assert (longer["steps"], longer["micro_batch"]) == (3, 1)
    assert [event["step"] for event in tiny.events(tmp_path, "step")] == [1, 2, 3]


def test_a_folder_with_someone_elses_files_is_not_written_over(shapes, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(steadydet.InputError, match="not a steadydet run"):
        steadydet.train(**tiny.options(shapes, tmp_path))
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_run_from_a_later_release_is_refused(shapes, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "index.json").write_text('{"version": 2}')
    with pytest.raises(steadydet.InputError, match=r"format version 2.*Upgrade"):
        steadydet.train(**tiny.options(shapes, tmp_path))


def test_a_moved_run_resumes_from_its_own_config(shapes, tmp_path):
    steadydet.train(**tiny.options(shapes, tmp_path / "old", steps=1))
    moved = (tmp_path / "old").rename(tmp_path / "new")
    with torch.no_grad():  # As a caller's notebook may have it.
        steadydet.train(moved / "config.yaml", steps=2)
    assert [event["step"] for event in tiny.events(moved, "step")] == [1, 2]
    assert not (tmp_path / "old").exists()
