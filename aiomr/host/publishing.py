"""Turn the winning attempts' files into a job's output."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from aiomr.formats.base import Format
from aiomr.formats.memory.stored import StoredFile, StoredPairs, StoredRecords
from aiomr.history import History
from aiomr.scheduler.events import Committed
from aiomr.storage.commit import Committer
from aiomr.storage.files import File


def publish(committer: Committer, output: Format, winners: Sequence[Committed], history: History) -> None:
    """Make one part of each winner's files, or of the pieces of each reduce task that was split, and publish them."""
    parts: list[list[File]] = []
    for _, group in groupby(winners, lambda each: each.index if each.output.is_piece else (each.attempt,)):
        first, *others = group
        if first.output.is_piece:
            parts.append(_write_part(committer, output, [first, *others], history))
        else:
            parts.append(list(map(File, first.output.paths)))
    if not parts:  # there was no input and so no task, but an empty table still has its columns
        parts = [[file] for file in output.write_folder(committer.folder_for(0), iter(())) if file.size()]
    output.reconcile([file for files in parts for file in files])
    committer.publish(parts, output.suffix)


def _write_part(committer: Committer, output: Format, pieces: list[Committed], history: History) -> list[File]:
    stored = [StoredFile(path, each.output.records, each.output.size) for each in pieces for path in each.output.paths]
    pairs = (StoredRecords if output.takes_records else StoredPairs)(stored).pairs()
    files = output.write_folder(committer.folder_for(f"pieces-{pieces[0].index}"), pairs)
    first = next(attempt for attempt in history.attempts if attempt.id == pieces[0].attempt)
    first.figures["reduce.out.bytes"] = sum(file.size() for file in files)
    return files
