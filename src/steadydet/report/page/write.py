"""Write report.html, of a run or an evaluation: one file, with no scripts or requests."""

import json
import os
import time
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from steadydet.core.errors import InputError
from steadydet.core.files import read_versioned_json, whole_file
from steadydet.core.urls import without_secrets
from steadydet.report.history import History
from steadydet.report.page import charts, tables, verdict
from steadydet.report.text import duration, printable, shortened

_LONGEST_NAME, _LONGEST_SETTINGS = 120, 50_000
_TIME_FORMAT = "%Y-%m-%d %H:%M %Z"
_ERROR_KINDS = {
    "class": "on an object, with another class",
    "location": "the right class, but an IoU of only 0.1 to 0.5",
    "duplicate": "on an object that was already found",
    "background": "any other wrong detection",
    "missed": "objects not found, not even in the wrong class or place",
}


def write_page(run: Path, out: Path, *, is_running: bool) -> dict[str, Any]:
    history = History(run / "events.jsonl")
    if not history.counts["start"]:
        raise InputError(f"{run / 'events.jsonl'} is not the log of a steadydet run that began.")
    summary, status = _summary(run, history), verdict.status_of(history, is_running=is_running)
    findings, scored = verdict.verdict(history, summary, status), history.best or history.newest
    details, why_no_diagnostics = _diagnostics_content(run, scored)
    diagnostics = details.get("diagnostics")
    is_same_step = diagnostics and scored and diagnostics["step"] == scored["step"]
    seconds = verdict.seconds_of(history, summary)
    content = {
        "name": Path(os.path.abspath(run)).name,
        "history": history,
        "as_of": time.strftime(_TIME_FORMAT, time.localtime(history.time)),
        "findings": findings,
        "phases": {verdict.PHASES[phase]: spent for phase, spent in seconds.items()},
        "charts": charts.run_charts(history),
        "scored": scored,
        "overall": scored and tables.overall(scored),
        "per_class": scored and tables.per_class(scored, diagnostics if is_same_step else None),
        "diagnostics": None,
        "why_no_diagnostics": why_no_diagnostics,
        "error_kinds": _ERROR_KINDS,
        "settings": _settings(run),
    }
    with whole_file(out) as file:
        file.writelines(_template().generate(content | details))
    return {
        "report": str(out),
        "status": status,
        "steps": history.step,
        "verdict": [{"topic": f.topic, "answer": f.answer, "detail": f.detail} for f in findings],
    }


def write_analysis_page(
    out: Path, subject: str, scored: dict[str, Any], diagnostics: dict[str, Any]
) -> None:
    """The page of `eval --out`, which has the parts of a run's page that need no run."""
    content = {
        "name": "Error analysis",
        "subject": without_secrets(subject),
        "history": None,
        "as_of": time.strftime(_TIME_FORMAT),
        "scored": scored,
        "overall": tables.overall(scored),
        "per_class": tables.per_class(scored, diagnostics),
        "error_kinds": _ERROR_KINDS,
    }
    with whole_file(out) as file:
        file.writelines(_template().generate(content | _drawn(diagnostics)))


def refresh_page(run: str, is_running: bool) -> None:
    """The entry point of the helper process that a run starts to draw its page."""
    write_page(Path(run), Path(run, "report.html"), is_running=is_running)


def _summary(run: Path, history: History) -> dict[str, Any]:
    """The run's summary.json, or nothing if the run was resumed after writing it."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary, ending = json.loads((run / "summary.json").read_bytes()), history.ending or {}
        if (summary["status"], summary["steps"]) == (ending["status"], ending["step"]):
            return summary
    return {}


def _diagnostics_content(run: Path, scored: dict[str, Any] | None) -> tuple[dict[str, Any], str]:
    """The page's variables for diagnostics.json, or else the reason why there are none."""
    path = run / "diagnostics.json"
    if not scored:
        return {}, ""
    if not path.exists():
        return {}, (
            "This run has stored no diagnostics: a watcher made its scores, an earlier release "
            "trained it, or its disk was full. The next evaluation by the run itself adds them."
        )
    try:
        return _drawn(read_versioned_json(path, 1)), ""
    except InputError as error:
        return {}, str(error)
    except (LookupError, TypeError, ValueError) as error:
        return {}, f"{path} is damaged ({error!r})."


def _drawn(diagnostics: dict[str, Any]) -> dict[str, Any]:
    return {
        "diagnostics": diagnostics,
        "diagnostic_charts": charts.diagnostic_charts(diagnostics),
        "confusion": tables.confusion(diagnostics),
    }


def _settings(run: Path) -> str:
    with suppress(OSError), (run / "config.yaml").open(encoding="utf-8", errors="replace") as file:
        return without_secrets(file.read(_LONGEST_SETTINGS))
    return ""


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"text": printable, "duration": duration}
    environment.filters["name"] = partial(shortened, longest=_LONGEST_NAME)
    environment.filters["count"] = "{:,}".format
    source = files("steadydet.report.page").joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(source)
