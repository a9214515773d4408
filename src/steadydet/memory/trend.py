"""A series of any length in bounded memory, and whether it keeps growing."""

from array import array

import numpy as np
from numpy.typing import NDArray

from steadydet.core.sizes import MIB

Floats = NDArray[np.float64]

_MOST_POINTS = 1024
_FEWEST_POINTS = 8
_ENDING = 0.15  # The share of a run that may be the program's shutdown.
# Growth is judged from each of these shares of the run to its end. Starting at 0.75 finds a late
# leak, and starting at 0.2 finds one that rises in a few large steps.
_STARTS = (0.5, 0.75, 0.2)
_LAST_MOMENTS = (0.9, 0.97, 0.99)  # Also tried for a killed program, to find a last burst.
# A heap drifts as it fragments, so a rise below these shares and sizes is not growth.
_PROCESS_SHARE, _PROGRAM_SHARE, _DRIFT_BYTES = 0.01, 0.03, (8 * MIB, 64 * MIB)


class Trace:
    """Values over time. When full, neighbouring points merge and keep their lowest and highest."""

    def __init__(self) -> None:
        self._points = array("d")  # Time, low and high, in turn.
        self._step = 0.0
        self.first = self.last = self.latest = self.peak = 0.0

    def add(self, time: float, value: float) -> None:
        if not self._points:
            self.first = time
        self.last, self.latest, self.peak = time, value, max(self.peak, value)
        if len(self._points) >= 3 * _MOST_POINTS:
            self._step = 2 * self.seconds / _MOST_POINTS
            points, self._points = self._points, array("d")
            for start in range(0, len(points), 3):
                self._merge(*points[start : start + 3])
        self._merge(time, value, value)

    @property
    def seconds(self) -> float:
        return self.last - self.first

    def columns(self) -> Floats:
        """Three rows: the times, the lows and the highs."""
        return np.array(self._points).reshape(-1, 3).T

    def recent_peak(self) -> float:
        times, _, highs = self.columns()
        return float(highs[times >= min(self.last - self.seconds / 4, times[-1])].max())

    def _merge(self, time: float, low: float, high: float) -> None:
        points = self._points
        if self._step and points and time // self._step == points[-3] // self._step:
            points[-2], points[-1] = min(points[-2], low), max(points[-1], high)
        else:
            points.extend((time, low, high))


def growth(trace: Trace, program_bytes: float = 0.0, killed: bool = False) -> float:
    """Bytes a second, or 0 unless both the troughs and the peaks keep rising to the end.

    Start-up, a single jump and a sawtooth are therefore not growth. A burst at the end counts only
    if the program was `killed` during it. `program_bytes` is what all its processes hold.
    """
    times, lows, highs = trace.columns()
    if len(times) < _FEWEST_POINTS:
        return 0.0
    ending = np.count_nonzero(times >= times[-1] - _ENDING * (times[-1] - times[0]))
    at_top = highs[-ending:] >= highs[-ending:].max() - _jitter(highs)
    peak = len(times) - ending + int(at_top.argmax()) + 1
    stretches = [(start, peak) for start in _STARTS] + [(_STARTS[0], len(times) - ending)]
    stretches += [(start, peak) for start in _LAST_MOMENTS if killed]
    program_drift = np.clip(_PROGRAM_SHARE * program_bytes, *_DRIFT_BYTES)
    drift = max(program_drift, _PROCESS_SHARE * highs[peak - 1])
    rates = (
        _steady_rise(times[:end], lows[:end], highs[:end], start, drift) for start, end in stretches
    )
    return next(filter(None, rates), 0.0)


def _steady_rise(times: Floats, lows: Floats, highs: Floats, start: float, drift: float) -> float:
    first, early = np.searchsorted(times, times[0] + np.array([start, 0.4]) * np.ptp(times))
    # Peaks count from before the middle, or one long sawtooth would pass for growth.
    ceiling = np.maximum.accumulate(highs[min(first, early) :])[max(first - early, 0) :]
    times, lows, highs = times[first:], lows[first:], highs[first:]
    if len(times) < _FEWEST_POINTS // 2:
        return 0.0
    floor = np.minimum.accumulate(lows[::-1])[::-1]
    # Take the median of three slopes, since a single dip or spike can tilt any one of them.
    overall = np.ptp(floor + ceiling) / 2 / np.ptp(times)
    rate = float(np.median([_slope_beneath(times, lows), -_slope_beneath(times, -highs), overall]))
    rise = rate * np.ptp(times)
    if rise < max(drift, 4 * _jitter(lows)):
        return 0.0
    thirds = np.linspace(times[0], times[-1], 4)
    gains = [np.diff(np.interp(thirds, times, edge)) for edge in (floor, ceiling)]
    levels_off = all(gain[0] > 3 * gain[-1] for gain in gains)
    return rate if np.min(gains) >= rise / 9 and not levels_off else 0.0


def _jitter(values: Floats) -> float:
    return float(np.median(np.abs(np.diff(values, 2))))


def _slope_beneath(times: Floats, values: Floats) -> float:
    """The slope of the highest line under the points, which follows a sawtooth's troughs."""
    hull: list[tuple[float, float]] = []
    for point in zip(times.tolist(), values.tolist(), strict=True):
        while len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], point):
            hull.pop()
        hull.append(point)
    middle = (times[0] + times[-1]) / 2
    after = next(index for index, (time, _) in enumerate(hull) if time > middle)
    return _slope(hull[after - 1], hull[after])


def _slope(earlier: tuple[float, float], later: tuple[float, float]) -> float:
    return (later[1] - earlier[1]) / (later[0] - earlier[0])
