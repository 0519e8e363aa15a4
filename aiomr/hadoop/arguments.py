"""Parses a Hadoop Streaming command line into options and properties."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from aiomr.errors import UsageError, brief
from aiomr.hadoop.paths import local_path
from aiomr.hadoop.properties import Properties

_GENERIC = {"D", "conf", "files", "archives", "libjars", "fs", "jt", "tokenCacheFile"}
_SWITCHES = {"lazyOutput", "verbose", "debug", "background"}
_LISTS = {"input", "file", "cmdenv", "jobconf", "cacheFile", "cacheArchive"}  # each takes one value or more
_SINGLE = {
    *("output", "mapper", "combiner", "reducer", "numReduceTasks", "partitioner", "inputformat", "outputformat"),
    *("inputreader", "io", "mapdebug", "reducedebug", "dfs", "additionalconfspec"),
}
_OPTIONS = _GENERIC | _SWITCHES | _LISTS | _SINGLE


@dataclass
class Arguments:
    """A parsed command line. `options` maps each option's name, without the dash, to all of its values."""

    properties: Properties = field(default_factory=Properties)
    options: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    others: list[str] = field(default_factory=list)  # words that are not Hadoop's, such as aiomr's own flags

    def first(self, option: str) -> str | None:
        """Where an option that takes one value is repeated, Hadoop uses the first."""
        return next(iter(self.options[option]), None)

    @property
    def variables(self) -> dict[str, str]:
        """The variables that -cmdenv sets. Hadoop cuts at spaces, and drops any piece that is not NAME=VALUE."""
        pieces = (piece.partition("=") for piece in " ".join(self.options["cmdenv"]).split(" "))
        return {name: value for name, equals, value in pieces if name and equals}


def parse_arguments(argv: Sequence[str]) -> Arguments:
    parsed, words, first_streaming = Arguments(), deque(argv), None
    while words:
        word = words.popleft()
        if word.startswith("-D") and word != "-D":
            words.appendleft(word[2:])
            word = "-D"
        name = word.removeprefix("-").removeprefix("-")
        if name not in _OPTIONS or name == word:
            parsed.others.append(word)
            continue
        if name not in _GENERIC:
            first_streaming = first_streaming or word
        elif first_streaming:
            raise UsageError(f"{word} is a generic option, so Hadoop wants it before {first_streaming}. Move it there")
        parsed.options[name] += [word] if name in _SWITCHES else _values(word, words, several=name in _LISTS)
    for path in parsed.options["conf"] + parsed.options["additionalconfspec"][:1]:
        parsed.properties.load(local_path(path, UsageError))
    for assignment in parsed.options["D"] + parsed.options["jobconf"]:
        parsed.properties.assign(assignment)
    return parsed


def _values(option: str, words: deque[str], *, several: bool) -> list[str]:
    values: list[str] = []
    while words and not words[0].startswith("-") and (several or not values):
        values.append(words.popleft())
    if not values:
        raise UsageError(f"{option} needs a value" + (f", but {brief(words[0])} follows it" if words else ""))
    return values
