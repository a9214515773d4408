"""The monitor's verdict, on generated timelines."""

import math
import pickle

import numpy as np
import pytest

from steadydet.core.sizes import GIB, MIB
from steadydet.memory.gpus import GpuLoad
from steadydet.memory.machine import Limit
from steadydet.memory.timeline import Reading, Timeline
from steadydet.memory.tree import Member
from steadydet.memory.trend import Trace, growth
from steadydet.report.monitor import text as monitor_text

LIMIT = Limit("container limit", 8 * GIB, 0)
# In MiB, over 600 s. `p` is a period, which differs from seed to seed.
FLAT = {
    "constant": lambda t, p: 500,
    "start-up": lambda t, p: min(t / 240, 1) * 900,
    "warming cache": lambda t, p: 900 - 600 * math.exp(-t / 50),
    "one jump": lambda t, p: 500 + 300 * (t > 7 * p),
    "two jumps": lambda t, p: 500 + 300 * (t > 4 * p) + 100 * (t > 7 * p),
    "sawtooth": lambda t, p: 500 + 4 * (t % p),
    "long teeth": lambda t, p: 500 + t % (6 * p),
    "evaluations": lambda t, p: 500 + 700 * (t % (2 * p) < 15),
    "shrinking": lambda t, p: 900 - t,
    "burst at the end": lambda t, p: 500 + 40 * max(t - 570, 0),
}
LEAKING = {  # By half a MiB a second.
    "steady": lambda t, p: 500 + t / 2,
    "after start-up": lambda t, p: min(t / 200, 1) * 2000 + t / 2,
    "after a spike": lambda t, p: 500 + 3000 * (t < 90) + t / 2,
    "under a sawtooth": lambda t, p: 500 + 4 * (t % p) + t / 2,
    "under evaluations": lambda t, p: 500 + 700 * (t % p < 8) + t / 2,
    "once an epoch": lambda t, p: 500 + t // p * p / 2,
    "with a stall": lambda t, p: 500 + (350 if 350 < t < 400 + p else t) / 2,
    "late": lambda t, p: 500 + max(t - 420, 0) / 2,
    "until a slow shutdown": lambda t, p: min(t / 150, 1) * 2000 + min(t, 520) / 2,
    "until shutdown": lambda t, p: (500 + t / 2) * min((600 - t) / 30, 1),
}


def traced(shape, seed):
    rng, trace = np.random.default_rng(seed), Trace()
    period = rng.uniform(20, 80)
    for time in np.arange(0, 600, rng.choice([0.25, 1, 2])):
        trace.add(time, (shape(time, period) + rng.normal(0, 1.5)) * MIB)
    return trace


@pytest.mark.parametrize("name", FLAT)
def test_what_does_not_keep_growing_is_flat(name):
    assert [growth(traced(FLAT[name], seed)) for seed in range(20)] == [0] * 20


@pytest.mark.parametrize("name", LEAKING)
def test_a_leak_is_measured(name):
    rates = [growth(traced(LEAKING[name], seed)) / MIB for seed in range(20)]
    assert rates == pytest.approx([0.5] * 20, rel=0.2)


def test_a_burst_counts_when_the_program_was_killed_in_it():
    assert growth(traced(FLAT["burst at the end"], 0), killed=True) == pytest.approx(40 * MIB, 0.1)
    assert not any(growth(traced(FLAT["sawtooth"], seed), killed=True) for seed in range(20))


def verdict_of(members, seconds=300, gpus=lambda t: ()):
    timeline = Timeline()
    for time in range(seconds):
        processes = [
            Member(role, pid, *(int(n * MIB) for n in sizes)) for role, pid, *sizes in members(time)
        ]
        timeline.add(
            Reading(time, processes, sum(m.ram for m in processes), LIMIT, gpus=gpus(time))
        )
    return timeline.verdict()


def test_the_growing_worker_is_named_with_the_time_left():
    result = verdict_of(lambda t: [("main", 1, 1000), ("w0", 2, 50), ("w1", 3, 50 + 2 * t)])
    (found,) = result["growing"]
    assert (result["verdict"], found["process"], found["pid"]) == ("growing", "w1", 3)
    left = (8192 - 1100 - 2 * 299) / 2
    assert result["memory"]["RAM"]["seconds_to_limit"] == pytest.approx(left)
    assert "w1 (pid 3) grows by 2.0 MiB/s of RAM" in monitor_text.verdict(result)
    assert "(container limit) in about 54 min" in monitor_text.verdict(result)


@pytest.mark.parametrize("epoch", [20, 70, 130, 170])
def test_a_worker_that_is_replaced_each_epoch_never_reaches_the_limit(epoch):
    result = verdict_of(lambda t: [("main", 1, 1000), ("w", 2 + t // epoch, 3 * (t % epoch))])
    (found,) = result["growing"]
    assert (result["verdict"], found["process"], found["freed_on_exit"]) == ("sawtooth", "w", True)
    assert found["bytes_per_second"] == pytest.approx(3 * MIB)
    assert result["memory"]["RAM"]["seconds_to_limit"] is None


def test_a_slow_leak_shows_beside_workers_that_come_and_go():
    def members(t):
        return [("main", 1, 1000 + t / 2)] + [("w", 2 + t // 40, 900)] * (t % 40 < 33)

    (found,) = verdict_of(members)["growing"]
    assert (found["process"], found["bytes_per_second"]) == ("main", pytest.approx(MIB / 2, 0.01))


@pytest.mark.parametrize(("inherited", "left"), [(2000, None), (9000, (8192 - 1598) / 2)])
def test_copy_on_write_ends_when_all_is_copied(inherited, left):
    result = verdict_of(lambda t: [("main", 1, 1000), ("w", 2, 2 * t, 0, inherited - 2 * t)])
    assert [finding["cause"] for finding in result["growing"]] == ["copy-on-write"]
    assert result["memory"]["RAM"]["seconds_to_limit"] == pytest.approx(left)


def test_kept_batches_and_processes_that_pile_up_are_told_apart():
    (found,) = verdict_of(lambda t: [("main", 1, 500 + t, t)])["growing"]
    assert found["cause"] == "shared memory"
    (found,) = verdict_of(lambda t: [(f"w{n}", n + 1, 20) for n in range(1 + t // 2)])["growing"]
    assert (found["process"], found["bytes_per_second"]) == (None, pytest.approx(10 * MIB))


@pytest.mark.parametrize(
    ("users", "named"),
    [(lambda t: {1: t * MIB}, ["main"]), (lambda t: {}, [None]), (lambda t: {1: MIB}, [])],
    ids=["ours", "the driver does not say", "another program's"],
)
def test_gpu_growth(users, named):
    def gpus(t):
        return [GpuLoad(0, (t + 1) * MIB, GIB, 50, users(t))]

    result = verdict_of(lambda t: [("main", 1, 500)], gpus=gpus)
    assert [finding["process"] for finding in result["growing"]] == named
    assert result["memory"]["GPU 0"]["seconds_to_limit"] == pytest.approx(724 if named else None)


def test_a_week_takes_no_more_room_than_a_day_and_keeps_its_peak():
    timeline, sizes = Timeline(), []
    for minute in range(7 * 1440):
        held = GIB + minute * MIB // 60 + GIB * (minute == 777)
        members = [Member("main", 1, held), Member(f"job{minute // 8}", 2 + minute // 8, MIB)]
        timeline.add(Reading(60 * minute, members, held, LIMIT))
        if minute % 1440 == 1439:
            sizes.append(len(pickle.dumps(timeline)))
    assert max(sizes) < 1.5 * sizes[0]
    assert timeline.totals["RAM"].columns()[2].max() > 2 * GIB
    assert "main (pid 1) grows by 1.0 MiB/h" in monitor_text.verdict(timeline.verdict())
