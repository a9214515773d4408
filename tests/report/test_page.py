import base64
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from logs import Log, diagnose

import steadydet
from steadydet.cli.main import run
from steadydet.run_folder.folder import RunFolder

NAMES = ["<script>alert(1)</script>", "=1+1", "[bold]", "$x^$", "{{ 7*7 }}", '"><img src=x>', "猫"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_a_thousand_classes_stay_small_and_their_names_stay_text(tmp_path, capsys):
    names = [*NAMES, "\x1b[2J\udc80", "long" * 5000, *map(str, range(991))]
    with Log(tmp_path) as log:
        log.start()
        log.train(3000)
        log.evaluate(0.25, names=names)
        log.end("failed", error=" ".join(names[:8]))
        diagnose(log, names)
    assert run(["report", str(tmp_path)]) == 0
    page, printed = Page(tmp_path / "report.html"), capsys.readouterr().out
    assert (tmp_path / "report.html").stat().st_size < 1_000_000
    for name in (*NAMES, r"\x1b[2J\udc80"):
        assert page.texts.count(name) >= 3 and name in printed  # Its row, and the matrix's two.
    assert "script" not in page.tags and all(link.startswith("data:") for link in page.links)
    assert "990" in page.texts and "15 most confused of 1,000 classes" in page.text
    assert page.text.index("box 0.250 at step 3,000") < page.text.index("Losses")
    assert "F1 0.500" in page.text and "GPU memory" in page.texts


def test_a_folder_of_the_first_release_is_drawn_without_torch(tmp_path):
    with Log(tmp_path) as log:
        log.start(steps=60)
        log.train(60)
        log.evaluate(0.5)
        log.end()
    script = (
        "import sys, steadydet as s; s.write_report(sys.argv[1]); print('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n", "")
    page = Page(tmp_path / "report.html")
    assert "Finished at step 60" in page.texts and "no diagnostics" in page.text
    chart = base64.b64decode(page.links[1].partition(",")[2]).decode()
    assert {"loss", "step", "60"} <= set(re.findall(r">([^<>]+)</text>", chart))


def test_a_run_with_no_step_is_running_while_its_lock_is_held(tmp_path):
    folder = RunFolder(tmp_path)
    with folder.locked():
        with Log(tmp_path) as log:
            log.start(eval_seconds=0.0)
        assert steadydet.write_report(tmp_path)["status"] == "running"
    result = steadydet.write_report(tmp_path, out=tmp_path / "other.html")
    assert result["status"] == "killed"
    assert "has no validation set" in Page(tmp_path / "other.html").text


@pytest.mark.parametrize("content", ["{", '{"version": 1}', '{"version": 2}'])
def test_bad_diagnostics_cost_only_their_part(content, tmp_path):
    with Log(tmp_path) as log:
        log.start()
        log.evaluate(0.5)
    (tmp_path / "diagnostics.json").write_text(content)
    steadydet.write_report(tmp_path)
    page = Page(tmp_path / "report.html")
    assert "cat" in page.texts and re.search("diagnostics.json (is damaged|has format)", page.text)


def test_what_is_not_a_run_is_refused(tmp_path):
    def refused(phrase, *arguments, **keywords):
        with pytest.raises(steadydet.InputError, match=phrase):
            steadydet.write_report(*arguments, **keywords)

    refused("does not exist", tmp_path / "absent")
    refused("has no events.jsonl", tmp_path)
    (tmp_path / "events.jsonl").write_text("hello\n")
    refused("not the log of", tmp_path)
    with Log(tmp_path) as log:
        log.start()
    refused("ends in .html", tmp_path, out=tmp_path / "events.jsonl")
    refused("cannot draw", tmp_path, out=tmp_path / "absent" / "page.html")
