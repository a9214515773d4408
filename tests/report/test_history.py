import random
import tracemalloc

import pytest
from logs import Log

from steadydet import InputError
from steadydet.core.sizes import GIB, MIB
from steadydet.report.history import History
from steadydet.report.page.verdict import status_of, verdict
from steadydet.report.series import Series


def findings(log):
    history = History(log.run / "events.jsonl")
    return {f.topic: f for f in verdict(history, {}, status_of(history, is_running=False))}


def test_bins_hold_the_mean_and_the_peak_of_their_steps():
    rng, series = random.Random(0), Series()
    values = {step: rng.random() for step in range(701, 9000) if rng.random() < 0.9}
    for step, value in values.items():
        series.add(step, {"x": value})
    (_, means), (_, peaks), bins = series.means("x"), series.peaks("x"), {}
    for step, value in values.items():
        bins.setdefault((step - min(values)) // series.width, []).append(value)
    assert 256 <= len(bins) <= 512
    assert means == pytest.approx(
        [sum(values_in_bin) / len(values_in_bin) for values_in_bin in bins.values()]
    )
    assert peaks.tolist() == list(map(max, bins.values()))


def test_reading_a_log_takes_no_more_memory_when_it_is_longer(tmp_path):
    peaks = []
    for rounds in (450, 1800):
        with Log(tmp_path) as log:
            log.start()
            for _ in range(rounds):
                log.train(10)
                log.emit("memory", message="RAM reached its budget.")
                log.evaluate(0.5, best=log.step == 30)
        tracemalloc.start()
        history = History(tmp_path / "events.jsonl")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert {30, 10 * rounds} <= history.scores.keys() and 200 <= len(history.scores) <= 402
    assert peaks[1] < 1.15 * peaks[0] < 10 * MIB


def test_steps_that_were_redone_count_once_and_their_time_twice(tmp_path):
    with Log(tmp_path) as log:
        log.start()
        log.train(10, loss=1)
        log.evaluate(0.2)
        log.train(10, loss=99)
        log.evaluate(0.9)
        log.start(step=20)
        log.train(5, loss=99)
        log.start(step=10)
        log.train(5, loss=2)
    history = History(tmp_path / "events.jsonl")
    assert history.series.means("loss")[1].tolist() == [1] * 10 + [2] * 5
    assert (history.best["step"], list(history.scores)) == (10, [10])
    expected = {"total": 6, "train": 3, "data_wait": 0, "eval": 2, "checkpoint": 1}
    assert history.seconds == pytest.approx(expected, abs=1e-3)
    state = findings(log)["Run"]
    assert state.answer == "Killed at step 15 of 1,000" and "from step 10" in state.detail


@pytest.mark.parametrize(
    ("ram", "answer", "phrase"),
    [
        (lambda step: 900 * MIB + step * 7919 % 200 * MIB, "Flat", "around step"),
        (lambda step: min(500 + 4 * step, 900) * MIB, "Flat", "900 MiB"),
        (
            lambda step: (1048 + step // 2) * MIB,
            "RAM grows 500 MiB in 1,000 steps",
            "near step 2,00",
        ),
        (lambda step: (900 if step < 800 else 1100) * MIB, "RAM grew by 200 MiB", "1.07 GiB"),
    ],
    ids=["noise", "warm-up", "leak", "jump"],
)
def test_growth_is_told_from_noise_and_warm_up(ram, answer, phrase, tmp_path):
    with Log(tmp_path) as log:
        log.start()
        log.train(1000, ram=ram)
    growth = findings(log)["Memory growth"]
    assert growth.answer.startswith(answer) and phrase in growth.detail
    assert ("reaches the budget" in growth.detail) == ("near" in phrase)


@pytest.mark.parametrize(
    ("plan", "steps", "evaluation", "advice"),
    [
        ({"device": "cpu"}, {}, {}, "Use a GPU"),
        ({}, {}, {}, "Use smaller images"),
        ({"precision": "fp32"}, {}, {}, "Use half precision"),
        ({}, {"micro_batch": 1}, {}, "Give it more GPU memory"),
        ({}, {"wait": 0.1}, {}, "Load with more workers"),
        ({}, {}, {"seconds": 20}, "Evaluate less often"),
        ({}, {}, {"saving": 20}, "Save less often"),
    ],
)
def test_the_advice_goes_for_what_took_the_time(plan, steps, evaluation, advice, tmp_path):
    with Log(tmp_path) as log:
        log.start(**plan)
        for _ in range(4):
            log.train(100, **steps)
            log.evaluate(0.5, **evaluation)
    assert findings(log)["To go faster"].answer == advice


def test_a_peak_is_held_against_the_budget_that_it_ran_under(tmp_path):
    with Log(tmp_path) as log:
        log.start()
        log.train(5, ram=lambda step: 1900 * MIB)
        log.start(step=5)
        log.train(5, ram_budget_bytes=GIB)
    peak = findings(log)["Peak memory"]
    assert peak.answer == "900 MiB of 1.00 GiB RAM, 3.00 GiB of 4.00 GiB GPU memory"
    assert not peak.is_bad


def test_damaged_lines_are_counted_and_a_later_format_is_refused(tmp_path):
    with Log(tmp_path) as log:
        log.start()
        log.train(2)
        log.train(1, loss=float("nan"))
        log.train(1, seconds="long")
        log.train(1, lr="high")
        log.train(1, losses=[1])
        log.train(1, step=10**30)
        log.emit("step")
        log.emit("start", step=None, steps=None)
        log.emit("note", message="\udcff")
    path = tmp_path / "events.jsonl"
    path.write_bytes(path.read_bytes() + b'\0\0\xff\n[1]\n{"version": 1, "ti')
    history = History(path)
    assert (history.counts["damaged"], history.series.means("loss")[1].tolist()) == (8, [1, 1])
    assert "8 damaged log lines" in findings(log)["Run"].detail
    path.write_text('{"version": 2, "time": 0, "kind": "start"}\n')
    with pytest.raises(InputError, match="Upgrade"):
        History(path)


@pytest.mark.parametrize(
    ("pace", "advice"),
    [
        ({"micro_batch": 2}, "Load with more workers"),
        ({"prefetch": 0}, "Give it more RAM"),
        ({"workers": 0}, "Give it more RAM"),
    ],
)
def test_more_ram_is_advised_only_where_loading_was_cut_back(pace, advice, tmp_path):
    with Log(tmp_path) as log:
        log.start(prefetch_bytes=MIB)
        log.emit("memory", **{"micro_batch": 4, "workers": 2, "prefetch": MIB} | pace)
        log.train(100, wait=0.1)
    assert findings(log)["To go faster"].answer == advice


@pytest.mark.parametrize(
    ("scores", "small", "rare", "change"),
    [
        ([0.2, 0.35, 0.5], 0.5, 0.5, "Train longer"),
        ([0.0, 0.0, 0.0], -1, 0.5, "Train longer"),
        ([0.6, 0.55, 0.5], 0.5, 0.5, "Augment more, or add images"),
        ([0.49, 0.49, 0.5], 0.1, 0.5, "Show small objects larger"),
        ([0.49, 0.49, 0.5], 0.5, 0.1, "Show rare classes more"),
        ([0.49, 0.49, 0.5], 0.5, 0.5, "No clear weakness"),
    ],
)
def test_the_likeliest_gain_in_ap_is_named(scores, small, rare, change, tmp_path):
    classes = [{"objects": n, "bbox": {"AP": score}} for n, score in ((100, 0.5), (5, rare))]
    with Log(tmp_path) as log:
        log.start(steps=30)
        for count, score in enumerate(scores, 1):
            log.train(10)
            figures = {"AP": score, "AP50": score, "APs": small, "APm": 0.7, "APl": -1}
            fields = {"metrics": {"bbox": figures}, "per_class": classes, "seconds": 1}
            fields |= {"best": score == max(scores[:count]), "images": 9, "estimate": False}
            log.emit("evaluation", step=log.step, **fields)
    assert findings(log)["To raise AP"].answer == change
