"""What a `Committer` needs from the place where an output goes: a disk, or a store."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Protocol

from aiomr.storage.files import File


class LostRace(Exception):
    """Another job has published the output first, or is doing so now."""


class Destination(Protocol):
    """An output's place, and the hidden *staging folder* beside it where its parts wait to be published."""

    final: str
    staging: str

    @property
    def earlier(self) -> object:
        """The `version` of the output when the job began."""

    def open(self) -> None:
        """Do whatever must come before the output's place is looked at. `close` undoes it."""

    def create(self) -> None:
        """Make the staging folder ready for attempts."""

    def close(self) -> None: ...

    # The output's place

    def kind(self) -> Literal["file", "folder"] | None: ...

    def holds(self, path: str) -> bool: ...

    def version(self) -> object:
        """Return what tells the output that is in place now from any other, or None if there is none."""

    def sort_out(self) -> tuple[list[str], list[str]]:
        """Return the paths in the folder that may be deleted with an earlier output, and those that may not."""

    def why_not_creatable(self) -> str | None: ...

    def why_not_replaceable(self) -> str | None: ...

    # The staging folder

    def sign(self) -> str:
        """Return something that a node can see only if it can reach the staging folder."""

    def files(self, paths: Sequence[str]) -> list[File]:
        """Return the staged files that winning attempts have written."""

    def remaining(self, files: Sequence[File]) -> set[File]:
        """Return those of the staged files that have not been deleted."""

    def discard(self, folder: str) -> None: ...

    def put_in_place(self, parts: Mapping[str, File], check: Callable[[], list[str]]) -> None:
        """Publish staged files under these names, or raise and leave the place as it was.

        `check` raises unless a folder that is in the way may be replaced, and returns the paths to delete from it.
        """

    def interrupt(self) -> None:
        """From another thread, have `put_in_place` give up, if it takes long and it is not too late."""
