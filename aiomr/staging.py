"""Publish a job's output whole or not at all: parts are written beside their place, then renamed into it."""

from __future__ import annotations

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from aiomr.errors import OutputError, OutputExists
from aiomr.scratch import STAGING_MARK

_OURS = re.compile(r"_SUCCESS|part-\d{5,}(\.\w+)*")


class Staging:
    def __init__(self, output: str, *, overwrite: bool) -> None:
        self._named = output
        self.final = Path(os.path.realpath(os.path.expanduser(output)))
        self._overwrite = overwrite
        # On the output's own file system, where a rename is one step. Missing parents are made only on success.
        home = next((parent for parent in self.final.parents if parent.exists()), self.final)
        self.path = str(home / f"{STAGING_MARK}{uuid.uuid4().hex[:12]}")

    def check(self, inputs: Iterable[str] = ()) -> None:
        if not self.final.exists():
            return
        if not self._overwrite:
            raise OutputExists(
                f"the output {self._named} already exists. Choose another, or replace an earlier job's "
                "output with overwrite=True (--overwrite)"
            )
        if not self.final.is_dir():
            raise OutputExists(f"the output {self._named} is a file. An output is a folder; choose another name")
        if any(self.final in Path(os.path.realpath(path)).parents for path in inputs):
            raise OutputExists(f"the output {self._named} holds an input of this job; choose another")
        entries = sorted(self.final.iterdir())
        foreign = [entry.name for entry in entries if not _OURS.fullmatch(entry.name) or not entry.is_file()]
        if foreign or (entries and not (self.final / "_SUCCESS").exists()):
            found = f"holds {foreign[0]!r}" if foreign else "has no _SUCCESS"
            raise OutputExists(
                f"the output {self._named} {found}, so it is not just an earlier job's output. "
                "It will not be overwritten; choose another"
            )

    def create(self) -> None:
        try:
            os.mkdir(self.path)
        except OSError as error:
            raise OutputError(f"cannot write the output {self._named}: {error.strerror}") from None

    def publish(self, parts: Sequence[Sequence[str]], suffix: str) -> None:
        """`parts` has the file, if any, of each part in order."""
        ready, width = Path(self.path, "ready"), max(5, len(str(len(parts) - 1)))
        aside = self.final.with_name(f".{self.final.name[:200]}.replaced-{uuid.uuid4().hex[:8]}")
        try:
            ready.mkdir()
            for number, files in enumerate(parts):
                for file in files:
                    os.rename(file, ready / f"part-{number:0{width}}{suffix}")
            (ready / "_SUCCESS").touch()
            self.check()  # again, since something may have been put there while the job ran
            self.final.parent.mkdir(parents=True, exist_ok=True)
            if replaces := self.final.exists():
                shutil.copymode(self.final, ready)
                self.final.rename(aside)
            try:
                ready.rename(self.final)
            except OSError:
                if replaces:
                    aside.rename(self.final)
                raise
        except OutputExists:
            raise
        except OSError as error:
            raise OutputError(f"cannot publish the output {self._named}: {error}") from None
        if replaces:
            shutil.rmtree(aside, ignore_errors=True)
