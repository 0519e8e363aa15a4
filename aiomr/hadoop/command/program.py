"""An external program as a mapper, combiner or reducer, speaking Hadoop Streaming's lines."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import pyarrow.compute as pc

from aiomr import system
from aiomr.columns import objects
from aiomr.columns.arrays import BYTES, TEXT, Column
from aiomr.errors import UsageError, brief
from aiomr.formats.base import Chunk, Pairs
from aiomr.hadoop.command import launching
from aiomr.hadoop.command.cache import DistributedCache
from aiomr.hadoop.command.child import Child
from aiomr.hadoop.command.environment import side_folder, task_variables
from aiomr.hadoop.command.stderr import Listener
from aiomr.hadoop.fields import RecordLines, Rows, as_text, joined, lines_of, separator_bytes, whole_lines
from aiomr.job import Program
from aiomr.shuffle.block import PairBlock
from aiomr.task_context import context


class Command(Program):
    """A program that reads lines and prints lines. Each task starts it once, and no shell is involved.

    A printed line is cut into a str key and a str value at its `key_fields`-th `separator`. As a combiner or
    reducer, it reads the sorted pairs as key, `input_separator`, value. It runs in the current folder, unless
    `files` or `archives` are given: then each task has a folder of its own that holds them.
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
        if type(key_fields) is not int or key_fields < 1:
            raise UsageError(f"the number of key fields must be a whole number from 1 up, not {brief(key_fields)}")
        self._name = command if isinstance(command, str) else shlex.join(self.words)
        self._separator, self._input_separator = separator_bytes(separator), separator_bytes(input_separator)
        self._key_fields, self._check, self._reporter_prefix = key_fields, check, reporter_prefix
        self._env = {name: str(value) for name, value in (env or {}).items()}
        self._cache = (
            None if files is None and archives is None else DistributedCache.parse(files or (), archives or ())
        )

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Command({self._name!r})"

    def map(self, chunks: Iterator[Chunk]) -> Pairs:
        lines = map(self._input_lines, chunks)
        first = next(lines, b"")  # only now does the task know its file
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
            # Each look-up hashes all of `given`, so it waits for as much output as that, and no longer.
            if pairs and (not pair or size > given.nbytes + (1 << 20)):
                keys, values = (objects.concat(side) for side in zip(*pairs))
                pairs, size = [], 0
                yield self._original_keys(keys, given), values

    def reduce(self, blocks: Iterator[PairBlock]) -> Pairs:
        lines = filter(len, chain.from_iterable(map(self._lines, blocks)))
        if (first := next(lines, None)) is not None:
            yield from self._run("reducer", chain([first], lines))
        else:  # as in Hadoop: it runs, and may fail, but nothing that it prints counts
            for _ in self._run("reducer", lines, counts=False):
                pass

    def _input_lines(self, chunk: Chunk) -> bytes:
        if isinstance(chunk.data, RecordLines):
            return chunk.data.data
        return chunk.data if isinstance(chunk.data, bytes) else self._record_lines(chunk)

    def _record_lines(self, chunk: Chunk) -> bytes:
        """Records that are not lines, as lines. Tuples spread over fields, and dicts and lists become JSON."""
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
        """The keys that a combiner was given, for the text that it printed, so that they keep their type and order."""
        places = pc.index_in(printed.view(BYTES), value_set=as_text(given))
        if places.null_count:
            (changed,) = objects.to_list(printed.filter(places.is_null())[:1])
            raise UsageError(
                f"the combiner `{self}` printed the key {brief(changed)}, which it was not given. A combiner must "
                "keep the key. If keys are tuples, pass their length, as in aiomr.Command(..., key_fields=2)"
            )
        return given.take(places)

    def _run(self, role: str, lines: Iterator[bytes | memoryview], *, counts: bool = True) -> Pairs:
        listener, side_files = Listener(self._reporter_prefix, counts=counts), side_folder(context())
        os.makedirs(side_files, exist_ok=True)
        with self._start() as child:
            yield from self._pairs(child.filter(lines, listener.hear))
        listener.finish()
        if child.left_input or (child.status and self._check):
            raise ChildProcessError(self._describe_failure(role, child, listener))
        if left := os.listdir(side_files):
            raise UsageError(
                f"the {role} `{self}` left {brief(left[0])} in $mapreduce_task_output_dir, but only parts can be "
                "published. Print that data, or write it to a folder of your own"
            )

    def _start(self) -> Child:
        folder = self._cache.lay_out(self.words[0]) if self._cache else os.getcwd()
        environment = {**os.environ, "PWD": folder, **task_variables(context()), **self._env}
        search_path = os.pathsep.join(os.get_exec_path(environment) + os.get_exec_path())
        words = launching.resolve(self.words, folder, search_path)
        try:
            return Child(words, folder, environment)
        except OSError as error:
            raise launching.explain_refusal(self.words[0], error) from None

    def _describe_failure(self, role: str, child: Child, listener: Listener) -> str:
        task = context()
        early = " before it had read all its input (a broken pipe)" if child.left_input else ""
        lines = [f"the {role} `{self}` {system.describe_exit(child.status)}{early}"]
        if task.partition is not None:
            lines.append(f"  input:  partition {task.partition} of the map output")
        elif task.span and role == "mapper":
            lines.append("  split:  bytes {} to {}".format(*task.span))
        if listener.status:
            lines.append(f"  status: {listener.status[:200]}")
        if said := listener.last_lines:
            lines += ["  the end of its standard error:", *(f"    {line}" for line in said)]
        return "\n".join(lines)


def _words(command: object) -> list[str]:
    words = launching.split_command(command) if isinstance(command, str) else command
    words = [words] if isinstance(words, os.PathLike) else words
    if not isinstance(words, list | tuple) or not words or not all(isinstance(w, str | os.PathLike) for w in words):
        raise UsageError(f'a command is a str such as "python3 mapper.py", or a list of words, not {brief(command)}')
    return [os.fspath(word) for word in words]
