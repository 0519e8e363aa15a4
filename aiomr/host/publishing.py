"""Turn the winning attempts' files into a job's output."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import groupby

from aiomr.errors import OutputError, brief
from aiomr.formats.base import Format, Pairs
from aiomr.formats.memory.stored import StoredFile, StoredPairs, StoredRecords
from aiomr.history import History
from aiomr.scheduler.events import Committed
from aiomr.settings import RunSettings
from aiomr.shipping.environment import HostEnvironment
from aiomr.storage.commit import Committer
from aiomr.storage.files import File
from aiomr.storage.output_folder import Draft
from aiomr.storage.urls import is_remote


def committer_for(output: Format, settings: RunSettings, environment: HostEnvironment) -> Committer:
    return Committer(output.paths[0], overwrite=settings.overwrite, folder=environment.folder, storage=output.storage)


def _require_columns(winners: Sequence[Committed]) -> None:
    """Refuse a column that no record has. No one task can tell, because the others' records may have it."""
    lacking = [set(winner.output.lacking) for winner in winners if winner.output.records]
    if lacking and (names := set.intersection(*lacking)):
        name = brief(min(names))
        raise OutputError(
            f"columns= has {name}, but no record has that entry. Check its spelling or, if the column may be "
            f"absent from every record, give its type, as in types={{{name}: str}}"
        )


class Publisher:
    """Does the host's share of writing an output, in a thread. `scratch` is a local folder that the job owns."""

    def __init__(self, committer: Committer, output: Format, scratch: str) -> None:
        self.committer, self._output, self._scratch = committer, output, scratch

    def restore(self, name: str, saved: dict[str, File]) -> dict[str, str]:
        """Stage a task's files from a checkpoint, as an attempt called `name` would have. Returns their paths."""
        draft = self._draft(name)
        files = [draft.folder.file(path) for path in saved]
        for file, new in zip(saved.values(), files):
            file.copy_to(new)
        return dict(zip(saved, draft.hand_in(files)))

    def publish(self, winners: Sequence[Committed], history: History) -> None:
        """Make a part of each winner's files, or of the pieces of each reduce task that was split, and publish them."""
        _require_columns(winners)
        parts: list[list[str]] = []
        for _, group in groupby(winners, lambda each: each.index if each.output.is_piece else (each.attempt,)):
            first, *others = group
            parts.append(self._join([first, *others], history) if first.output.is_piece else first.output.paths)
        if not parts:  # there was no input and so no task, but an empty table still has its columns
            draft = self._draft("0")
            files = [file for file in self._output.write_folder(draft.folder, iter(())) if file.size()]
            parts = [[path] for path in draft.hand_in(files)]
        staged = self.committer.staged(parts)
        self._output.reconcile([file for files in staged for file in files])
        self.committer.publish(staged, self._output.suffix)

    def _join(self, pieces: list[Committed], history: History) -> list[str]:
        draft = self._draft(f"pieces-{pieces[0].index}")
        files = self._output.write_folder(draft.folder, (block for piece in pieces for block in self._read(piece)))
        first = next(attempt for attempt in history.attempts if attempt.id == pieces[0].attempt)
        first.figures["reduce.out.bytes"] = sum(file.size() for file in files)
        return draft.hand_in(files)

    def _read(self, piece: Committed) -> Pairs:
        reader = StoredRecords if self._output.takes_records else StoredPairs
        for path in piece.output.paths:
            local = File(os.path.join(self._scratch, "piece") if is_remote(path) else path)
            if local != path:
                self._output.storage.file(path).copy_to(local)
            yield from reader([StoredFile(local, piece.output.records, piece.output.size)]).pairs()

    def _draft(self, name: str) -> Draft:
        return Draft(self.committer.folder_for(name), os.path.join(self._scratch, name), self._output.storage)
