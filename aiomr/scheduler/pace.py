"""How fast a running attempt is going."""

from __future__ import annotations

from collections import deque

_LEAST_OBSERVED = 0.25  # seconds before a rate means anything
_LEAST_WINDOW = 1.0  # seconds over which a rate is averaged; the window grows with the attempt's age
_TRACE_POINTS = 64
_WAITING_CPU = 0.1  # an attempt that uses less than this share of a core is waiting for something
_COLLAPSE = 4  # a rate has collapsed when it has fallen by this factor
_COLLAPSE_STEPS = 4  # fewer advances than this could be a pause or two, and show no new rate


class Pace:
    """An attempt's progress reports, and the rates that follow from them.

    An attempt is *silent* while it neither consumes input nor shows any other sign of work, even if it sends reports.
    """

    __slots__ = (
        "_active_cpu",
        "_delays",
        "_recent",
        "active",
        "cpu",
        "done",
        "heard",
        "longest_silence",
        "started",
        "stopped",
        "ticks",
        "trace",
    )

    def __init__(self, now: float) -> None:
        self.started = now
        self.done = 0.0
        self.ticks = 0
        self.cpu = 0.0
        self.active = now  # when it last showed any sign of work
        self.longest_silence = 0.0  # the longest gap so far between two signs of work
        self.trace = [(now, 0.0)]  # an even sample of (time, done), for the history
        self.heard = now  # when it last sent a report, with or without progress
        self._active_cpu = 0.0
        # (time, done, cpu) over the window. It opens at the first progress, so that imports and `setup` do not count.
        self._recent: deque[tuple[float, float, float]] = deque()
        self.stopped = 0.0  # the seconds for which its process has been stopped since its last sign of work
        self._delays: deque[tuple[float, float]] = deque()  # (time, seconds lost) over the window

    def observe(self, now: float, done: float, ticks: int, cpu: float) -> None:
        self.cpu, self.heard = cpu, now
        if done <= self.done and ticks == self.ticks:
            return
        self.longest_silence = max(self.longest_silence, now - self.active)
        self.active, self.ticks, self._active_cpu, self.stopped = now, ticks, cpu, 0.0
        if done <= self.done:
            return
        self.done = done
        self._recent.append((now, done, cpu))
        window = self._window(now)
        while len(self._recent) > 2 and self._recent[1][0] <= now - window:
            self._recent.popleft()
        # The newest point is provisional, so that the trace stays even however long the attempt runs.
        if len(self.trace) > 1 and self.trace[-1][0] - self.trace[-2][0] < (now - self.started) / _TRACE_POINTS:
            self.trace.pop()
        self.trace.append((now, done))
        if len(self.trace) > 2 * _TRACE_POINTS:
            del self.trace[1:-1:2]

    def note_delay(self, now: float, seconds: float, stopped: bool) -> None:
        """Record that its process was kept from running for `seconds`: stopped, or else starved of a core."""
        self.stopped = self.stopped + seconds if stopped else 0.0
        self._delays.append((now, seconds))
        while self._delays[0][0] <= now - self._window(now):
            self._delays.popleft()

    def _window(self, now: float) -> float:
        return max(_LEAST_WINDOW, min((now - self.started) / 4, 60))

    def delay_share(self, now: float) -> float:
        """Return the share of its recent time for which its process was kept from running."""
        if not self._delays:
            return 0.0
        window = self._window(now)
        lost = sum(seconds for time, seconds in self._delays if time > now - window)
        return min(lost / max(min(window, now - self.started), 2 * _LEAST_OBSERVED), 1.0)

    def rate_before_collapse(self) -> float | None:
        """Return its earlier average rate, if it has since settled at a far lower one."""
        # The trace is used because the window holds too few points of an attempt that advances seldom.
        end, done = self.trace[-1]
        longest, start, least = 0.0, end, self._window(end) / 2
        for steps, (time, before) in enumerate(self.trace[-2:0:-1], 1):
            longest, start = max(longest, start - time), time
            # The longest gap is left out, so that one long wait or call is not taken for a lower rate.
            if steps >= _COLLAPSE_STEPS and (span := end - start - longest) >= least:
                past = before / max(start - self.started, _LEAST_OBSERVED)
                # A small past may be only the first of many bursts, whose wait had not yet begun.
                return past if before >= done - before and past >= _COLLAPSE * (done - before) / span else None
        return None

    def measured_rate(self, least: float = _LEAST_OBSERVED) -> float | None:
        """Return the input consumed per second up to its latest progress, or None if it is too early to say."""
        if not self._recent:
            return None
        (start, before, _), (end, after, _) = self._recent[0], self._recent[-1]
        return (after - before) / (end - start) if end - start >= least else None

    @property
    def advanced(self) -> float:
        """When it last consumed input."""
        return self.trace[-1][0]

    def is_waiting(self) -> bool:
        """Whether its reports show it both silent and off the CPU. A sort is silent too, but busy."""
        silence = self.heard - self.active
        return silence >= _LEAST_OBSERVED and self.cpu - self._active_cpu < _WAITING_CPU * silence

    def rate(self, now: float, usual_silence: float, patience: float) -> float | None:
        """Return the measured rate, lowered by any unusual silence. After `patience` seconds of silence it is 0."""
        silence = now - self.active
        if silence > patience:
            return 0.0
        rate = self.measured_rate()
        if rate is None:
            return None
        window = self._recent[-1][0] - self._recent[0][0]
        return rate * window / (window + max(silence - 2 * max(usual_silence, self.longest_silence), 0))

    def cpu_share(self, now: float) -> float:
        """Return the share of a core that it has used recently or, if it is silent, since it fell silent."""
        is_silent = now - self.active > _LEAST_OBSERVED or not self._recent
        start, cpu = (self.active, self._active_cpu) if is_silent else self._recent[0][::2]
        return (self.cpu - cpu) / (now - start) if now > start else 1.0
