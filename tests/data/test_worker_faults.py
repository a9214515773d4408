"""Only an image's own faults count as a corrupt image."""

import errno
import os
import signal
import sys

import pytest
from coco_files import picture
from notes import Notes
from PIL import Image, ImageFile

from steadydet.core.errors import DoesNotFitError
from steadydet.data.loading import loader
from steadydet.data.loading.sample import NO_ROOM, Placement, SamplePlan, load_if_room
from steadydet.data.pixels.colour import Colour
from steadydet.data.pixels.warp import Warp
from steadydet.data.worker import WorkerFailedError

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")


@pytest.fixture
def plan(tmp_path):
    return SamplePlan(
        (40, 30), (Placement(0, picture(tmp_path / "a.png"), 1, Warp.whole((40, 30))),)
    )


def loaded(plan, workers=1):
    with_workers = loader.Loader(workers, 10**6, Notes())
    try:
        return next(with_workers.stream([plan]))
    finally:
        with_workers.close()


def crash(plan):
    os.kill(os.getpid(), signal.SIGSEGV)


def be_killed(plan):
    os.kill(os.getpid(), signal.SIGKILL)


def leave(plan):
    os._exit(7)


def test_a_bug_surfaces_with_its_traceback(plan):
    buggy = plan._replace(placements=(plan.first._replace(colour=None),))
    with pytest.raises(WorkerFailedError, match=r"(?s)Traceback.*decode.*AttributeError"):
        loaded(buggy)
    with pytest.raises(AttributeError):
        loaded(buggy, workers=0)


def test_a_bug_that_pillow_notices_is_still_ours(plan, monkeypatch):
    monkeypatch.setattr(Colour, "apply", lambda _, image: image.resize((-1, -1)))
    with pytest.raises(ValueError, match="must be > 0"):
        load_if_room([plan])


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (MemoryError(), NO_ROOM),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), NO_ROOM),
        (ImageFile._get_oserror(-9, encoder=False), NO_ROOM),
        (OSError("image file is truncated"), "image file is truncated"),
    ],
)
def test_a_lack_of_memory_is_not_corruption(error, fault, plan, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(Image, "open", fail)
    assert load_if_room([plan])[0].fault == fault


@posix_only
def test_only_a_crash_blames_the_image(plan, monkeypatch):
    monkeypatch.setattr(loader, "load_if_room", crash)
    assert loaded(plan).fault == "it crashes the decoder"
    monkeypatch.setattr(loader, "load_if_room", be_killed)
    with pytest.raises(DoesNotFitError, match="RAM runs out"):
        loaded(plan)


def test_workers_that_keep_ending_stop_the_work(plan, monkeypatch):
    monkeypatch.setattr(loader, "load_if_room", leave)
    with pytest.raises(WorkerFailedError, match=r"exit status 7.*workers=0"):
        loaded(plan)
