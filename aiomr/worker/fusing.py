"""Run several per-record steps as one loop. For `Map(f) | Filter(g) | FlatMap(h)` it is in essence:

    for x in records:
        x = f(x)
        if not g(x): continue
        for x in h(x):
            yield x

Each step has lines of its own, so a traceback tells which one failed, and the loop needs no handlers.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from types import CodeType, GeneratorType, NoneType
from typing import Any

from aiomr.columns.collect import as_pair
from aiomr.errors import UsageError, brief
from aiomr.job import is_async
from aiomr.steps import Filter, Map, MapperStep, Step
from aiomr.worker.attempt import WorkerAttempt
from aiomr.worker.calls import Caller, OnError, quickest, yielded
from aiomr.worker.cursor import Cursor

MOST_STEPS = 16  # in one loop, since Python nests at most twenty blocks
_PLAINLY_TRUE_OR_FALSE = frozenset({NoneType, int, str, list, re.Match})  # spared the slower checks


class FusedLoop:
    """`run(records)` is a generator, or an async one if any of the steps is async."""

    def __init__(self, steps: Sequence[Step]) -> None:
        names: dict[str, Any] = {"quick": (list, GeneratorType), "as_pair": as_pair}
        lines, self._steps, depth = [" for x in records:"], dict[int, Step](), 2
        for at, step in enumerate(steps):
            names[f"fn{at}"], names[f"check{at}"] = quickest(step.fn), partial(_checked, step)
            statements, opens_loop = _statements(step, at, is_last=at == len(steps) - 1)
            for statement in statements:
                lines.append(" " * depth + statement)
                self._steps[len(lines) + 1] = step
            depth += opens_loop
        head = "async def" if any(is_async(step.fn) for step in steps) else "def"
        source = [f"{head} run(records, {', '.join(f'{name}={name}' for name in names)}):", *lines]
        exec(_compiled("\n".join([*source, " " * depth + "yield x"])), names)
        self.run: Callable[[Iterable[Any]], Any] = names.pop("run")

    def failed_step(self, error: BaseException | None) -> Step | None:
        """Return the step from which an error came, if it came from this loop."""
        for each in (error, error and error.__cause__):  # a StopIteration becomes the cause of a RuntimeError
            trace = each.__traceback__ if each else None
            while trace:
                if trace.tb_frame.f_globals is self.run.__globals__:
                    return self._steps.get(trace.tb_lineno)
                trace = trace.tb_next
        return None


@lru_cache(maxsize=64)
def _compiled(source: str) -> CodeType:
    return compile(source, f"{__file__} (written out)", "exec")


def _statements(step: Step, at: int, *, is_last: bool) -> tuple[list[str], bool]:
    """Write one step, and say whether the later ones go inside a loop that it opens."""
    call = f"await fn{at}(x)" if is_async(step.fn) else f"fn{at}(x)"
    if isinstance(step, Map):
        return [f"x = {call}"], False
    if isinstance(step, Filter):
        return [f"if (kept := {call}) is not True and (kept is False or not check{at}(kept)): continue"], False
    if inspect.isasyncgenfunction(quickest(step.fn)):
        loop = [f"async for x in fn{at}(x):"]
    else:
        loop = [f"some{at} = {call}", f"for x in some{at} if type(some{at}) in quick else check{at}(some{at}):"]
    if isinstance(step, MapperStep) and not is_last:
        loop.append(" if type(x) is not tuple or len(x) != 2: x = as_pair(x, 'mapper')")
    return loop, True


def _checked(step: Step, returned: Any) -> Any:
    """Return what a Filter gave as a truth value, or what any other step gave as an iterable."""
    if isinstance(step, MapperStep):
        return yielded(returned, "mapper")
    if isinstance(step, Filter) and type(returned) in _PLAINLY_TRUE_OR_FALSE:
        return bool(returned)
    if inspect.iscoroutine(returned):
        returned.close()
        raise UsageError(f"{step.name} returned a coroutine. Define its function with `async def`, and await there")
    if isinstance(step, Filter) and isinstance(returned, Iterator | AsyncIterator | Awaitable):
        raise UsageError(
            f"{step.name} returned {brief(returned)}, which is true whatever it holds. "
            "Return a truth value, as from any() or all() of an iterator, or from awaiting a future"
        )
    return bool(returned) if isinstance(step, Filter) else records_in(returned, step.name)


def records_in(returned: Any, who: str) -> Iterable[Any]:
    if returned is None:
        return ()
    if isinstance(returned, str | bytes | Mapping) or not isinstance(returned, Iterable):
        raise UsageError(
            f"{who} must yield records or return a list of them, but it returned {brief(returned)}. "
            "For one record at a time, use aiomr.Map"
        )
    return returned


class StepsCaller(Caller):
    """Calls per-record steps. Those up to the last async one work on many records at once, and the rest in order."""

    def __init__(self, steps: Sequence[Step], attempt: WorkerAttempt) -> None:
        super().__init__(None, "step", attempt)
        self._steps = steps
        self._fuse(steps)

    def _fuse(self, steps: Sequence[Step]) -> None:
        concurrent = max((at + 1 for at, step in enumerate(steps) if is_async(step.fn)), default=0)
        self._concurrent = FusedLoop(steps[:concurrent]) if concurrent else None
        self._ordered = FusedLoop(steps[concurrent:])
        self.function = self._ordered.run

    def setup(self) -> None:
        for step in self._steps:
            self.hook("setup", step.fn)

    def last_outputs(self) -> Iterator[Any]:
        """Yield what each step's `finish` gives, once it has passed through the later steps."""
        for at, step in enumerate(self._steps):
            if (returned := self.hook("finish", step.fn)) is not None:
                self._fuse(self._steps[at + 1 :])
                items = iter(records_in(returned, f"the finish() of {step.label}"))
                yield from self.outputs(Cursor([], 0, 0), (items,), None)

    def failed_step(self, error: BaseException | None) -> str | None:
        loops = filter(None, (self._concurrent, self._ordered))
        step = next(filter(None, (loop.failed_step(error) for loop in loops)), self._steps[-1] if self._steps else None)
        return step.label if step else None

    def outputs(self, cursor: Cursor, arguments: tuple[Iterator[Any], ...], on_error: OnError | None) -> Iterator[Any]:
        (records,) = arguments
        each: Iterator[Iterable[Any]] = zip(records)  # all that one record has become so far
        if self._concurrent:
            each = self.awaiter.in_order(self._concurrent.run, zip(each), cursor, iter, on_error, self.note)
            records = chain.from_iterable(each)
        return chain.from_iterable(self._all_or_nothing(zip(each), on_error)) if on_error else self.function(records)
