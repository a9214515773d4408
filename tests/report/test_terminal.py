import io
import sys

import numpy as np
from PIL import Image

from steadydet.core.geometry.instances import Detections
from steadydet.core.geometry.masks import Polygons
from steadydet.core.sizes import GIB
from steadydet.report import text
from steadydet.report.drawing import pictures
from steadydet.report.events import Events
from steadydet.report.terminal import write

STEP = {"step": 5, "steps": 5, "mean_loss": 1.25, "images_per_second": 3.5, "seconds_left": 3700}
STEP |= {"ram_bytes": GIB, "ram_budget_bytes": 2 * GIB, "vram_bytes": 0, "vram_budget_bytes": 0}


class Tty(io.StringIO):
    def isatty(self):
        return True


def test_the_live_line_shows_loss_speed_time_and_memory_and_yields_to_notes(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Tty())
    monkeypatch.setenv("COLUMNS", "80")
    events = Events()
    events.emit("step", **STEP)
    events.note("a note")
    line = "5/5  loss 1.250  3.5 images/s  1 h 1 min left  RAM 1.00 GiB of 2.00 GiB"
    assert screen.getvalue() == f"\r{line}\r{' ' * len(line)}\ra note\n"


def test_class_names_stay_text():
    names = ["[bold]x[/bold]", "\x1b[2Jwiped\n", "猫"]
    figures = {"AP": 0.5, "AP50": -1.0}
    classes = [{"name": name, "objects": 1, "bbox": figures} for name in names]
    shown = text.scores({"metrics": {"bbox": figures}, "per_class": classes, "max_dets": 100})
    assert [line.split()[0] for line in shown.splitlines()[-3:]] == [
        names[0],
        r"\x1b[2Jwiped\n",
        "猫",
    ]


def test_a_narrow_code_page_does_not_end_a_run():
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    write(console, "é猫")
    assert console.buffer.getvalue() == b"\xe9\\u732b"


def test_a_mask_is_tinted_where_it_is():
    mask = Polygons([[20, 20, 60, 20, 20, 60]]).to_rle(80, 80)
    found = Detections(np.array([[20.0, 20, 40, 40]]), np.array([0]), np.array([0.9]), [mask])
    picture = Image.new("RGB", (160, 160))
    pictures.draw(picture, 2, found, ["thing"])
    assert picture.getpixel((60, 60)) != (0, 0, 0) == picture.getpixel((105, 105))
