import json

import pytest
import tiny

import steadydet


def test_a_function_sees_the_log_and_its_stop_resumes_exactly(shapes, tmp_path):
    seen = []

    def stop_at_two(event):
        seen.append(json.dumps(event))
        is_second = event["kind"] == "step" and event["step"] == 2
        event.clear()  # It has a copy, and only "stop" stops.
        return "stop" if is_second else True

    options = tiny.options(shapes, tmp_path / "stopped", "faster-rcnn", steps=3)
    summary = steadydet.train(**options, on_event=stop_at_two)
    assert (summary["status"], summary["saved_step"]) == ("interrupted", 2)
    assert seen == (tmp_path / "stopped/events.jsonl").read_text().splitlines()
    whole = steadydet.train(
        **options | {"out": tmp_path / "whole"},
        on_event=lambda event: "stop" if event["kind"] == "evaluation" else None,
    )
    assert whole["status"] == "completed"  # Its only evaluation is the last.
    assert steadydet.train(**options)["weights_sha256"] == whole["weights_sha256"]


def test_a_functions_error_comes_after_the_run_is_saved(shapes, tmp_path):
    def faulty(event):
        return event["kind"] == "step" and event["misspelled"]

    with pytest.raises(KeyError, match="misspelled"):
        steadydet.train(**tiny.options(shapes, tmp_path, "faster-rcnn"), on_event=faulty)
    assert json.loads((tmp_path / "summary.json").read_bytes())["saved_step"] == 1
    with pytest.raises(steadydet.InputError, match="give a function"):
        steadydet.train(data=shapes, on_event="stop")
