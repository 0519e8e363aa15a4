"""`Command`: an external program as a mapper, combiner or reducer, using Hadoop Streaming's line protocol."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

import numpy as np
import pyarrow.compute as pc

from aiomr import system
from aiomr.checks import POSITIVE_COUNT
from aiomr.columns import objects
from aiomr.columns.arrays import BYTES, TEXT, Column
from aiomr.errors import UsageError, brief
from aiomr.formats.base import Chunk, Pairs
from aiomr.hadoop.command import launching, surroundings
from aiomr.hadoop.command.cache import DistributedCache
from aiomr.hadoop.command.child import Child
from aiomr.hadoop.command.environment import side_folder, task_variables
from aiomr.hadoop.command.stderr import StderrReader
from aiomr.hadoop.fields import RecordLines, Rows, as_text, joined, lines_of, separator_bytes, whole_lines
from aiomr.job import Program
from aiomr.shipping.fingerprint import Slow
from aiomr.shuffle.block import PairBlock
from aiomr.task_context import context


class Command(Program):
    """An external program as a mapper, combiner or reducer, as in Hadoop Streaming.

    A mapper reads one record on each line of its standard input. A combiner or reducer reads one pair on each line,
    sorted by key. Each line that the program prints becomes a str key and a str value. No shell is involved.

    Args:
        command: The program and its arguments: a list of words, or a str that is split at spaces and quote marks.
        separator: What separates the fields of a printed line.
        key_fields: How many of those fields make up the key. The rest of the line is the value.
        input_separator: What stands between key and value in the lines that a combiner or reducer reads.
        env: Environment variables to add for the program.
        files: Files or folders that the program needs, each as PATH or PATH#NAME. With `files` or `archives`, each
            task runs in a folder of its own that holds them. Otherwise it runs in the current folder.
        archives: Zip or tar files to unpack in the task's folder, named in the same way.
        check: Whether an exit status other than 0 fails the attempt.
        reporter_prefix: The start of those lines on standard error that set the status or add to a counter, as in
            "reporter:counter:GROUP,NAME,1".

    Example:
        job = aiomr.Job(aiomr.Command(["awk", "{ print $1 }"]), aiomr.Count())
        result = aiomr.run_sync(job, aiomr.items(["GET /a", "GET /b", "PUT /a"]))
        assert result.to_dict() == {"GET": 2, "PUT": 1}
    """

    def __init__(
        self,
        command: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        separator: str = "\t",
        key_fields: int = 1,
        input_separator: str = "\t",
        env: Mapping[str, str] | None = None,
        files: Iterable[str | os.PathLike[str]] | None = None,
        archives: Iterable[str | os.PathLike[str]] | None = None,
        check: bool = True,
        reporter_prefix: str = "reporter:",
    ) -> None:
        self.words = _words(command)
        self._key_fields: int = POSITIVE_COUNT.check("key_fields", key_fields)
        self._name = command if isinstance(command, str) else shlex.join(self.words)
        self._separator, self._input_separator = separator_bytes(separator), separator_bytes(input_separator)
        self._check, self._reporter_prefix = check, reporter_prefix
        self._env = {name: str(value) for name, value in (env or {}).items()}
        self._cache = (
            None if files is None and archives is None else DistributedCache.parse(files or (), archives or ())
        )

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Command({self._name!r})"

    def __fingerprint__(self) -> object:
        environment = {**os.environ, **self._env}
        shipped = [*self._cache.files.values(), *self._cache.archives.values()] if self._cache else []
        files = Slow(partial(surroundings.files_of, self.words, shipped, os.getcwd(), environment))
        return vars(self), surroundings.lasting_variables(environment), files

    def map(self, chunks: Iterator[Chunk]) -> Pairs:
        lines = map(self._input_lines, chunks)
        first = next(lines, b"")  # the program's environment names the file, which is known only after a read
        yield from self._run("mapper", chain([first], lines))

    def combine(self, blocks: Iterator[PairBlock]) -> Pairs:
        held = list(blocks)  # one partition of one spill
        printed = self._run("combiner", chain.from_iterable(map(self._lines, held)))
        if all(block.keys.type == TEXT for block in held):
            yield from printed
            return
        given = objects.concat([block.keys for block in held])
        pairs, size = [], 0
        for pair in chain(printed, [None]):
            if pair:
                pairs.append(pair)
                size += pair[0].nbytes + pair[1].nbytes
            # Each look-up hashes all of `given`, so gather about that much output first. More would waste memory.
            if pairs and (not pair or size > given.nbytes + (1 << 20)):
                keys, values = (objects.concat(side) for side in zip(*pairs))
                pairs, size = [], 0
                yield self._original_keys(keys, given), values

    def reduce(self, blocks: Iterator[PairBlock]) -> Pairs:
        lines = filter(len, chain.from_iterable(map(self._lines, blocks)))
        if (first := next(lines, None)) is not None:
            yield from self._run("reducer", chain([first], lines))
        else:  # as in Hadoop, a reducer with no input runs and may fail, but its output and counters are dropped
            for _ in self._run("reducer", lines, counts=False):
                pass

    def _input_lines(self, chunk: Chunk) -> bytes:
        if isinstance(chunk.data, RecordLines):
            return chunk.data.data
        return chunk.data if isinstance(chunk.data, bytes) else self._record_lines(chunk)

    def _record_lines(self, chunk: Chunk) -> bytes:
        """Write Python records as lines. Tuples spread over fields, and dicts and lists become JSON."""
        lines = [joined(record).removesuffix(b"\n").removesuffix(b"\r") for record in chunk.data]
        data = b"\n".join([*lines, b""])
        if data.count(b"\n") > len(lines):
            index = next(index for index, line in enumerate(lines) if b"\n" in line)
            raise self._line_break(f"{chunk.place(index)}, {brief(chunk.data[index])},")
        return data

    def _lines(self, block: PairBlock) -> Iterator[memoryview]:
        keys, values = block.pairs()
        lines = lines_of(keys, values, self._input_separator)
        if np.count_nonzero(np.frombuffer(lines, np.uint8) == 10) > len(keys):
            pairs = zip(objects.iterate(keys), objects.iterate(values))
            broken = next(pair for pair in pairs if b"\n" in joined(pair))
            raise self._line_break(f"the pair {brief(broken)}")
        yield lines

    def _pairs(self, printed: Iterator[bytes]) -> Pairs:
        return map(self._cut, whole_lines(printed))

    def _cut(self, lines: bytes) -> tuple[Column, Column]:
        return Rows.of_lines(lines, self._separator).cut(self._key_fields)

    def _line_break(self, what: str) -> UsageError:
        return UsageError(f"{what} holds a line break, so `{self}` would read it as two. Escape it, as JSON does")

    def _original_keys(self, printed: Column, given: Column) -> Column:
        """Map the keys that a combiner printed back to those it was given, so that they keep their type and order."""
        places = pc.index_in(printed.view(BYTES), value_set=as_text(given))
        if places.null_count:
            (changed,) = objects.to_list(printed.filter(places.is_null())[:1])
            raise UsageError(
                f"the combiner `{self}` printed the key {brief(changed)}, which it was not given. A combiner must "
                "keep the key. If keys are tuples, pass their length, as in aiomr.Command(..., key_fields=2)"
            )
        return given.take(places)

    def _run(self, role: str, lines: Iterator[bytes | memoryview], *, counts: bool = True) -> Pairs:
        stderr, side_files = StderrReader(self._reporter_prefix, counts=counts), side_folder(context())
        os.makedirs(side_files, exist_ok=True)
        with self._start() as child:
            yield from self._pairs(child.filter(lines, stderr.feed))
        stderr.finish()
        if child.left_input_unread or (child.status and self._check):
            raise ChildProcessError(self._describe_failure(role, child, stderr))
        if left := os.listdir(side_files):
            raise UsageError(
                f"the {role} `{self}` left {brief(left[0])} in $mapreduce_task_output_dir, but only parts can be "
                "published. Print that data, or write it to a folder of your own"
            )

    def _start(self) -> Child:
        folder = self._cache.localize(self.words[0]) if self._cache else os.getcwd()
        environment = {**os.environ, "PWD": folder, **task_variables(context()), **self._env}
        search_path = os.pathsep.join(os.get_exec_path(environment) + os.get_exec_path())
        words = launching.resolve(self.words, folder, search_path)
        try:
            return Child(words, folder, environment)
        except OSError as error:
            raise launching.explain_refusal(self.words[0], error) from None

    def _describe_failure(self, role: str, child: Child, stderr: StderrReader) -> str:
        task = context()
        early = " before it had read all its input (a broken pipe)" if child.left_input_unread else ""
        lines = [f"the {role} `{self}` {system.describe_exit(child.status)}{early}"]
        if task.partition is not None:
            lines.append(f"  input:  partition {task.partition} of the map output")
        elif task.span and role == "mapper":
            lines.append("  split:  bytes {} to {}".format(*task.span))
        if stderr.status:
            lines.append(f"  status: {stderr.status[:200]}")
        if last := stderr.last_lines:
            lines += ["  the end of its standard error:", *(f"    {line}" for line in last)]
        return "\n".join(lines)


def _words(command: object) -> list[str]:
    words = launching.split_command(command) if isinstance(command, str) else command
    words = [words] if isinstance(words, os.PathLike) else words
    if not isinstance(words, list | tuple) or not words or not all(isinstance(w, str | os.PathLike) for w in words):
        raise UsageError(f'a command is a str such as "python3 mapper.py", or a list of words, not {brief(command)}')
    return [os.fspath(word) for word in words]
